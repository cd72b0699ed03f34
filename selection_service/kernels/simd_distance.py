"""SIMD primitives that compare one point with a panel of 32 others.

A panel is a float32 array [dimensions, LANE_COUNT] with one point per column, or lane. Each lane
has a weight, which is NaN if the lane is empty. The dimension count is a multiple of
STAGE_DIMENSIONS.

`filter_by_distance` accumulates squared distances STAGE_DIMENSIONS at a time, and exits once every
lane exceeds its limit. On principal axes that usually takes one or two stages. Where it does not,
`filter_by_product` uses a matrix product, which needs half the operations but cannot separate
points whose distance is small relative to their norms.

The filters return a bit mask of lanes, called hits. Callers widen each limit by the rounding
bounds below, so there are no false negatives, and verify hits with `compute_squared_distance`.

The primitives emit portable LLVM vector instructions, because numba does not keep such
accumulators in registers by itself. Kernels call them without the `builder` argument.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from skysift_core.runtime.jit import IrHelpers, compile_subroutine, define_intrinsic

LANE_COUNT = 32
STAGE_DIMENSIONS = 8

_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_LANE_MASK = ir.IntType(LANE_COUNT)
_INT64 = ir.IntType(64)
_DOUBLE_LANE_COUNT = 8


@compile_subroutine
def compute_rounding_factor(dimension_count: int) -> float:
    """Return the relative error bound of a float32 squared distance.

    The computed value is at most the true value times this factor, plus `compute_rounding_slack`.
    """
    return 1.001 + 2e-7 * dimension_count


@compile_subroutine
def compute_rounding_slack(squared_norm: float) -> float:
    """Return the absolute error bound from rounding to float32, given either point's squared norm.

    Rounding changes a distance d by at most s = 2^-23 * norm beyond a relative error, and
    (d + s)^2 <= d^2 * (1 + 1/2000) + 2001 * s^2. The constant term covers underflow.
    """
    return 3e-11 * squared_norm + 1e-36


@compile_subroutine
def compute_product_slack(squared_norm: float, dimension_count: int) -> float:
    """Return one point's contribution to the rounding error bound of `filter_by_product`."""
    return 1.2e-7 * (dimension_count + 4) * squared_norm


def _load_vector(builder: Any, array: Any, offset: Any, width: int = LANE_COUNT) -> Any:
    vector = ir.VectorType(array.type.pointee, width)
    address = builder.bitcast(builder.gep(array, [offset]), vector.as_pointer())
    return builder.load(address, align=1)


def _broadcast_value(builder: Any, value: Any, width: int = LANE_COUNT) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, _INT64(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))


def _broadcast_element(builder: Any, array: Any, index: Any) -> Any:
    return _broadcast_value(builder, builder.load(builder.gep(array, [index])))


def _store_vector(builder: Any, lanes: Any, array: Any) -> None:
    builder.store(lanes, builder.bitcast(array, _FLOAT_VECTOR.as_pointer()), align=1)


def _emit_multiply_add(builder: Any, first: Any, second: Any, total: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=["contract"]), flags=["contract"])


def _emit_limits(builder: Any, weights: Any, gain: Any, base: Any) -> Any:
    """Emit gain * weight + base, the squared distance limit of each lane."""
    lanes = _load_vector(builder, weights, _INT64(0))
    return _emit_multiply_add(
        builder, lanes, _broadcast_value(builder, gain), _broadcast_value(builder, base)
    )


def _emit_maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _emit_lane_mask(builder: Any, squared_distances: Any, limits: Any) -> Any:
    """Emit a bit for each lane that is within its limit. A NaN limit gives 0."""
    return builder.bitcast(builder.fcmp_ordered("<=", squared_distances, limits), _LANE_MASK)


@define_intrinsic(types.int64, None, None, types.int64, None, types.float32, types.float32, None)
def filter_by_distance(
    builder: Any,
    panel: Any,
    point: Any,
    dimension_count: Any,
    weights: Any,
    gain: Any,
    base: Any,
    squared_distances: Any,
) -> Any:
    """Return the mask of lanes whose squared distance to `point` is <= gain * weight + base.

    Only the first `dimension_count` dimensions are summed. If any bit is set, `squared_distances`
    [LANE_COUNT] receives the distances of all lanes.
    """
    limits = _emit_limits(builder, weights, gain, base)
    # Two accumulators hide the latency of a multiply-add.
    accumulators = [IrHelpers.allocate_variable(builder, _FLOAT_VECTOR(None)) for _ in range(2)]
    stage_start = IrHelpers.allocate_variable(builder, _INT64(0))
    stage_block, continue_block, store_block, exit_block = (
        builder.append_basic_block() for _ in range(4)
    )
    builder.branch(stage_block)

    builder.position_at_end(stage_block)
    start = builder.load(stage_start)
    for step in range(STAGE_DIMENSIONS):
        axis = builder.add(start, _INT64(step))
        lanes = _load_vector(builder, panel, builder.mul(axis, _INT64(LANE_COUNT)))
        difference = builder.fsub(_broadcast_element(builder, point, axis), lanes)
        accumulator = accumulators[step % 2]
        builder.store(
            _emit_multiply_add(builder, difference, difference, builder.load(accumulator)),
            accumulator,
        )
    total = builder.fadd(*map(builder.load, accumulators))
    hits = _emit_lane_mask(builder, total, limits)
    builder.cbranch(builder.icmp_unsigned("==", hits, _LANE_MASK(0)), exit_block, continue_block)

    builder.position_at_end(continue_block)
    next_start = builder.add(start, _INT64(STAGE_DIMENSIONS))
    builder.store(next_start, stage_start)
    builder.cbranch(builder.icmp_signed("<", next_start, dimension_count), stage_block, store_block)

    builder.position_at_end(store_block)
    _store_vector(builder, total, squared_distances)
    builder.branch(exit_block)

    builder.position_at_end(exit_block)
    return builder.zext(hits, _INT64)


@define_intrinsic(types.int64, None, None, None, None, None, types.float32)
def filter_by_box(
    builder: Any, panel: Any, box_min: Any, box_max: Any, gains: Any, bases: Any, weight: Any
) -> Any:
    """Return the mask of lanes whose squared distance to a box is <= gain * `weight` + base.

    The box spans `box_min` to `box_max` on the first STAGE_DIMENSIONS dimensions. Here `gains` and
    `bases` have one value per lane, and `weight` is a scalar.
    """
    total = _FLOAT_VECTOR(None)
    for axis in range(STAGE_DIMENSIONS):
        lanes = _load_vector(builder, panel, _INT64(axis * LANE_COUNT))
        below = builder.fsub(_broadcast_element(builder, box_min, _INT64(axis)), lanes)
        above = builder.fsub(lanes, _broadcast_element(builder, box_max, _INT64(axis)))
        gap = _emit_maximum(builder, _emit_maximum(builder, below, above), _FLOAT_VECTOR(None))
        total = _emit_multiply_add(builder, gap, gap, total)
    limits = builder.fmul(
        _load_vector(builder, gains, _INT64(0)), _broadcast_value(builder, weight)
    )
    limits = builder.fadd(limits, _load_vector(builder, bases, _INT64(0)))
    return builder.zext(_emit_lane_mask(builder, total, limits), _INT64)


@define_intrinsic(types.none, None, None, types.int64, None)
def multiply_point_pair(
    builder: Any, panel: Any, pair: Any, dimension_count: Any, products: Any
) -> Any:
    """Write the dot products of two points with each lane to `products` [2, LANE_COUNT].

    `pair` is the first point. The second must directly follow it in memory.
    """
    accumulators = [IrHelpers.allocate_variable(builder, _FLOAT_VECTOR(None)) for _ in range(2)]
    with IrHelpers.emit_range_loop(
        builder, _INT64(0), dimension_count, _INT64(STAGE_DIMENSIONS)
    ) as (start, _):
        for step in range(STAGE_DIMENSIONS):
            axis = builder.add(start, _INT64(step))
            lanes = _load_vector(builder, panel, builder.mul(axis, _INT64(LANE_COUNT)))
            for accumulator, offset in zip(
                accumulators, (axis, builder.add(axis, dimension_count)), strict=True
            ):
                factor = _broadcast_element(builder, pair, offset)
                builder.store(
                    _emit_multiply_add(builder, lanes, factor, builder.load(accumulator)),
                    accumulator,
                )
    for point_index, accumulator in enumerate(accumulators):
        _store_vector(
            builder,
            builder.load(accumulator),
            builder.gep(products, [_INT64(point_index * LANE_COUNT)]),
        )
    return IrHelpers.void_pointer_type(None)


@define_intrinsic(types.int64, None, None, types.float32, None, types.float32, types.float32, None)
def filter_by_product(
    builder: Any,
    products: Any,
    lane_norms: Any,
    point_norm: Any,
    weights: Any,
    gain: Any,
    base: Any,
    squared_distances: Any,
) -> Any:
    """Return the mask of `filter_by_distance`, computed as |a|^2 + |b|^2 - 2 a.b.

    `products` is one row from `multiply_point_pair`. `lane_norms` and `point_norm` are squared
    norms minus their `compute_product_slack`, so `squared_distances` receives lower bounds.
    """
    norms = builder.fadd(
        _load_vector(builder, lane_norms, _INT64(0)), _broadcast_value(builder, point_norm)
    )
    minus_two = _broadcast_value(builder, ir.FloatType()(-2))
    total = _emit_multiply_add(
        builder, _load_vector(builder, products, _INT64(0)), minus_two, norms
    )
    _store_vector(builder, total, squared_distances)
    hits = _emit_lane_mask(builder, total, _emit_limits(builder, weights, gain, base))
    return builder.zext(hits, _INT64)


@define_intrinsic(types.int64, types.int64)
def find_lowest_lane(builder: Any, hits: Any) -> Any:
    """Return the index of the lowest set bit of `hits`, which must not be 0."""
    return builder.cttz(hits, ir.IntType(1)(1))


@define_intrinsic(types.float64, None, types.float64, None, types.int64)
def compute_squared_distance(builder: Any, first: Any, scale: Any, second: Any, length: Any) -> Any:
    """Return the squared distance from `first` * `scale` to the float64 `second`, in float64.

    The summation order is fixed, so equal rows give equal results at every call site.
    """
    result = ir.DoubleType()(0)
    vector_end = builder.and_(length, _INT64(-_DOUBLE_LANE_COUNT))
    for width, start, stop in (
        (_DOUBLE_LANE_COUNT, _INT64(0), vector_end),
        (1, vector_end, length),
    ):
        vector_type = ir.VectorType(ir.DoubleType(), width)
        total = IrHelpers.allocate_variable(builder, vector_type(None))
        with IrHelpers.emit_range_loop(builder, start, stop, _INT64(width)) as (axis, _):
            values = _load_vector(builder, first, axis, width)
            values = values if values.type == vector_type else builder.fpext(values, vector_type)
            scaled = builder.fmul(values, _broadcast_value(builder, scale, width))
            difference = builder.fsub(scaled, _load_vector(builder, second, axis, width))
            square = builder.fmul(difference, difference)
            builder.store(builder.fadd(builder.load(total), square), total)
        for lane in range(width):
            lane_sum = builder.extract_element(builder.load(total), _INT64(lane))
            result = builder.fadd(result, lane_sum)
    return result


def allocate_panels(point_count: int, dimension_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Allocate empty panels with capacity for `point_count` points.

    Return the panels [panels, dimension_count, LANE_COUNT] and NaN weights [panels, LANE_COUNT].
    """
    panel_count = -(-point_count // LANE_COUNT)
    weights = allocate_aligned_zeros(panel_count, LANE_COUNT)
    weights[:] = np.nan
    return allocate_aligned_zeros(panel_count, dimension_count, LANE_COUNT), weights


def fill_panels(panels: np.ndarray, weights: np.ndarray, points: np.ndarray) -> None:
    """Store `points` [points, dimensions] in the first lanes of `panels`, with weight 0."""
    panel, lane = np.divmod(np.arange(len(points)), LANE_COUNT)
    panels[panel, :, lane], weights[panel, lane] = points, 0


def allocate_aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros aligned to a cache line, so that no vector load spans two lines."""
    element_count = math.prod(shape)
    buffer = np.zeros(element_count + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + element_count].reshape(shape)
