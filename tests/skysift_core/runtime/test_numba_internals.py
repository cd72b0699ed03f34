"""The private numba APIs that `skysift_core.runtime.jit` depends on.

Each test imports that module itself, so that a removed API fails by name and not at collection.
"""

import importlib
import inspect
import re
from pathlib import Path

import numba
import numpy as np
import pytest

REPOSITORY_ROOT = Path(__file__).parents[3]
PACKAGES = ("skysift", "skysift_core", "inference_service", "selection_service", "trainer")
PRIVATE_API_PATTERN = re.compile(
    r"numba\.(core|cpython)\b|from numba import .*\b(core|cpython)\b"
    r"|\b(_nrt|no_cpython_wrapper|no_cfunc_wrapper)\b"
)


def describe_change(api_name):
    return f"{api_name} changed in numba {numba.__version__}; update skysift_core/runtime/jit.py"


def resolve_api(api_name):
    module_name, _, attribute = api_name.rpartition(".")
    try:
        return getattr(importlib.import_module(module_name), attribute)
    except ImportError, AttributeError:
        pytest.fail(describe_change(api_name))


def compile_to_llvm(**options):
    """Return the LLVM IR of an identity function, which increments a reference count."""
    function = numba.njit("float64[:](float64[:])", **options)(lambda values: values)
    return function.inspect_llvm(function.signatures[0])


@pytest.mark.parametrize(
    ("option", "value", "omitted_code"),
    [
        ("_nrt", False, r"call void @NRT_incref"),
        ("no_cpython_wrapper", True, r"define .*@_ZN7cpython"),
        ("no_cfunc_wrapper", True, r"define .*@cfunc\."),
    ],
)
def test_private_option_omits_generated_code(option, value, omitted_code):
    message = describe_change(f"the njit option {option}")
    assert re.search(omitted_code, compile_to_llvm()), message
    try:
        llvm_ir = compile_to_llvm(**{option: value})
    except Exception as error:
        pytest.fail(f"{message}: {error}")
    assert not re.search(omitted_code, llvm_ir), message


@pytest.mark.parametrize(
    ("api_name", "expected_parameters"),
    [
        ("numba.core.cgutils.alloca_once_value", ["builder", "value"]),
        ("numba.core.cgutils.for_range_slice", ["builder", "start", "stop", "step"]),
        ("numba.core.cgutils.unpack_tuple", ["builder", "tup"]),
    ],
)
def test_cgutils_function_has_expected_parameters(api_name, expected_parameters):
    parameters = list(inspect.signature(resolve_api(api_name)).parameters)
    assert parameters[: len(expected_parameters)] == expected_parameters, describe_change(api_name)


def test_void_pointer_type_is_a_pointer():
    api_name = "numba.core.cgutils.voidptr_t"
    assert resolve_api(api_name).is_pointer, describe_change(api_name)


@pytest.mark.parametrize(
    ("class_name", "method"),
    [
        ("numba.core.base.BaseContext", "make_array"),
        ("numba.core.base.BaseContext", "cast"),
        ("numba.core.types.StarArgTuple", "from_types"),
    ],
)
def test_lowering_method_exists(class_name, method):
    assert hasattr(resolve_api(class_name), method), describe_change(f"{class_name}.{method}")


def test_intrinsic_receives_array_pointers_and_cast_scalars():
    from skysift_core.runtime.jit import IrHelpers, define_intrinsic

    @define_intrinsic(numba.float64, None, numba.int64, numba.float64)
    def sum_even_elements(builder, values, length, initial):
        total = IrHelpers.allocate_variable(builder, initial)
        start, step = length.type(0), length.type(2)
        with IrHelpers.emit_range_loop(builder, start, length, step) as (index, _):
            value = builder.load(builder.gep(values, [index]))
            builder.store(builder.fadd(builder.load(total), value), total)
        return builder.load(total)

    kernel = numba.njit(lambda values: sum_even_elements(values, len(values), 100))
    message = describe_change("make_array, cast, alloca_once_value or for_range_slice")
    assert kernel(np.arange(5.0)) == 106, message


def test_only_jit_module_uses_private_numba_apis():
    paths = [
        path.relative_to(REPOSITORY_ROOT).as_posix()
        for package in PACKAGES
        for path in (REPOSITORY_ROOT / package).rglob("*.py")
        if PRIVATE_API_PATTERN.search(path.read_text())
    ]
    assert paths == ["skysift_core/runtime/jit.py"]
