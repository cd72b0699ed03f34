"""Compilation of kernels with numba, and the thread pool that runs them.

This is the only module that uses numba's private APIs. `tests/skysift_core/test_numba_internals.py`
checks each of them.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from skysift_core.runtime.cancellation import raise_if_cancelled
from skysift_core.runtime.cpu_count import count_usable_cores

# Kernels allocate nothing, so reference counting (`_nrt`) is off: its atomic updates on shared
# arrays would cost more than the arithmetic, and make threads contend.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
# Several slices per core balance the load when the work differs between slices.
_SLICES_PER_CORE = 8


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL and is cached on disk."""
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, **_OPTIONS)(function))
    except RuntimeError:  # No cache directory is writable, as in a read-only container.
        return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))


def compile_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that is inlined into kernels. Python must not call it."""
    options = {"no_cpython_wrapper": True, "forceinline": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def compile_fastmath_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine whose sums may be reassociated, so that they can be vectorised."""
    options = {"no_cpython_wrapper": True, "fastmath": {"reassoc", "contract"}, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def define_intrinsic(
    result_type: Any, *parameter_types: Any
) -> Callable[[Any], Callable[..., Any]]:
    """Return a decorator that turns `emit(builder, *values)` into a function for kernels.

    `emit` receives an llvmlite `IRBuilder` and one LLVM value per argument, and returns the LLVM
    value of the result.

    Args:
        result_type: The numba type of the result.
        parameter_types: For each argument, the numba type to cast it to, or None for a contiguous
            array, which `emit` receives as a pointer to its first element.
    """

    def decorate(emit: Any) -> Callable[..., Any]:
        def generate_code(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            return emit(
                builder,
                *(
                    context.make_array(argument_type)(context, builder, value).data
                    if parameter_type is None
                    else context.cast(builder, value, argument_type, parameter_type)
                    for value, argument_type, parameter_type in zip(
                        values, signature.args[0], parameter_types, strict=True
                    )
                ),
            )

        def resolve_signature(typing_context: Any, *argument_types: Any) -> Any:
            return result_type(types.StarArgTuple.from_types(argument_types)), generate_code

        return cast(Callable[..., Any], intrinsic(resolve_signature))

    return decorate


class IrHelpers:
    """The parts of `numba.core.cgutils` that an intrinsic may use."""

    allocate_variable = staticmethod(cgutils.alloca_once_value)
    """(builder, value): allocate a stack variable that holds `value`, and return its pointer."""
    emit_range_loop = staticmethod(cgutils.for_range_slice)
    """(builder, start, stop, step): a context manager for a loop body; yields (index, count)."""
    void_pointer_type = cgutils.voidptr_t
    """The LLVM type of the result of an intrinsic that returns `types.none`."""


def get_read_only_view(array: np.ndarray) -> np.ndarray:
    """Return a read-only view, so that writable and read-only inputs share one compiled version."""
    view = array.view()
    view.flags.writeable = False
    return view


class KernelThreadPool(ThreadPoolExecutor):
    """The threads of one call, one per usable core.

    numba's own threading layer is not used, because it may abort the process on concurrent calls.
    """

    def __init__(self) -> None:
        self._core_count = count_usable_cores()
        super().__init__(self._core_count, thread_name_prefix="kernel")

    def run_slices(self, task: Callable[[slice], object], count: int, grain: int) -> None:
        """Run `task` on slices that partition `range(count)`, each from a multiple of `grain`.

        A single slice runs on the calling thread. Cancellation is checked after each slice.
        """
        step = grain * max(1, count // (grain * _SLICES_PER_CORE * self._core_count))
        slices = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        try:
            for _ in self.map(task, slices) if len(slices) > 1 else map(task, slices):
                raise_if_cancelled()
        except BaseException:
            self.shutdown(cancel_futures=True)  # Otherwise the queued slices would still run.
            raise
