"""The arithmetic of the ops that rewrite each row from a summary of it.

A summary is two numbers, `a` and `b`. Those of a row's parts condense into that of the row.

| kind                 | a                      | b                        |
|----------------------|------------------------|--------------------------|
| softmax, log_softmax | the maximum            | the sum of `exp(x - a)`  |
| layer_norm           | the mean               | the sum of `(x - a)**2`  |
| the rest             | a sum                  | unused                   |
"""

from __future__ import annotations

from opreg.blocks.ordered import tile_sum
from opreg.core.language import jit, tl

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


# fmt: off
@jit
def exp_below(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """A part that is all -inf adds nothing to its row, where `-inf - -inf` would add NaN."""
    return tl.exp(x - tl.where(peak == -INF, 0.0, peak))


@jit
def _moments(
    x: tl.tensor, counts: tl.tensor, valid: tl.tensor, total: tl.tensor,
    AXIS: tl.constexpr, FIXED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Of values that each stand for `counts`."""
    share = 1.0 / total
    mean = tile_sum(tl.where(valid, x * counts, 0.0), AXIS, FIXED) * share
    # That mean is rounded, which in a flat row would pass for spread. So it is corrected once.
    drift = tile_sum(tl.where(valid, (x - mean) * counts, 0.0), AXIS, FIXED) * share
    mean += tl.where(drift == drift, drift, 0.0)
    gaps = x - mean
    return mean, tile_sum(tl.where(valid, gaps * counts * gaps, 0.0), AXIS, FIXED)


@jit
def condense_tile(
    x: tl.tensor, y: tl.tensor, valid: tl.tensor, total: tl.tensor,
    KIND: tl.constexpr, SUMMARY: tl.constexpr, AXIS: tl.constexpr, FIXED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The summary of `total` elements. Backward ops have the gradient in `x`, the output in `y`."""
    if SUMMARY == "exponentials":
        peak = tl.max(x, AXIS, keep_dims=True)
        if KIND == "softmax":  # whose result reuses these
            terms = exp_below(x, peak)
        else:  # half the instructions, as it drops the denormals that a sum would not notice
            terms = tl.exp2((x - tl.where(peak == -INF, 0.0, peak)) * LOG2_E)
        return peak, tile_sum(terms, AXIS, FIXED)
    elif SUMMARY == "moments":
        return _moments(x, 1.0, valid, total, AXIS, FIXED)
    else:
        if KIND == "rms_norm":
            x *= x
        elif KIND == "softmax_backward":
            x *= tl.where(valid, y, 0.0)
        summed = tile_sum(x, AXIS, FIXED)
        return summed, summed


@jit
def condense(
    a: tl.tensor, b: tl.tensor, counts: tl.tensor, valid: tl.tensor, total: tl.tensor,
    SUMMARY: tl.constexpr, AXIS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The summary of `total` elements, from summaries of `counts` each."""
    if SUMMARY == "exponentials":
        peak = tl.max(tl.where(valid, a, -INF), AXIS, keep_dims=True)
        return peak, tl.sum(tl.where(valid, b * exp_below(a, peak), 0.0), AXIS, keep_dims=True)
    elif SUMMARY == "moments":
        mean, spread = _moments(a, counts, valid, total, AXIS, False)
        return mean, spread + tl.sum(tl.where(valid, b, 0.0), AXIS, keep_dims=True)
    else:
        summed = tl.sum(tl.where(valid, a, 0), AXIS, keep_dims=True)
        return summed, summed


@jit
def join(
    a: tl.tensor, b: tl.tensor, count: tl.tensor,
    next_a: tl.tensor, next_b: tl.tensor, next_count: tl.tensor, SUMMARY: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`condense`, for two summaries. The first may be of no elements."""
    if SUMMARY == "exponentials":
        joint = tl.maximum(a, next_a)
        return joint, b * exp_below(a, joint) + next_b * exp_below(next_a, joint)
    elif SUMMARY == "moments":
        gap, share = next_a - a, next_count / (count + next_count)
        mean = tl.where(count == 0, next_a, a + gap * share)
        return mean, b + next_b + gap * (count * share) * gap
    else:
        return a + next_a, b


@jit
def scale_of(
    a: tl.tensor, b: tl.tensor, length: tl.tensor, eps: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """A norm's reciprocal standard deviation. `eps` holds the bits of a float as wide as `a`."""
    if a.dtype == tl.float64:
        floor = eps.to(tl.float64, bitcast=True)
    else:
        floor = eps.to(tl.int32).to(tl.float32, bitcast=True)
    if KIND == "layer_norm":
        a = b
    return tl.rsqrt(a / length.to(a.dtype) + floor)


@jit
def rewrite(
    x: tl.tensor, y: tl.tensor, a: tl.tensor, b: tl.tensor,
    KIND: tl.constexpr, AXIS: tl.constexpr,
) -> tl.tensor:
    """The result. For a norm `b` is now its scale; for cumsum `a` covers only earlier tiles."""
    if KIND == "softmax":
        return exp_below(x, a) * (1.0 / b)
    elif KIND == "log_softmax":
        return x - a - tl.log(b)
    elif KIND == "softmax_backward":
        return y * (x - a)
    elif KIND == "log_softmax_backward":
        return x - tl.exp(y) * a
    elif KIND == "layer_norm":
        return (x - a) * b
    elif KIND == "rms_norm":
        return x * b
    else:
        return a + tl.cumsum(x, AXIS)
# fmt: on
