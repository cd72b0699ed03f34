"""Numerical kernels on plain arrays: Ward clustering, k-center selection and region growing.

The searches filter candidates in float32 with SIMD instructions, and decide among those that pass
in float64, so their results are exact. Compiled functions allocate nothing: their callers pass
output and scratch arrays.

numba's cache does not detect edits to functions in other files. After changing an intrinsic or a
subroutine, delete `__pycache__`.
"""
