"""The arithmetic of the ops that rewrite each row from a summary of it.

A summary is two numbers, `a` and `b`. One element has a summary too, so the same code condenses
elements, tiles and parts.

| kind                 | a                      | b                        |
|----------------------|------------------------|--------------------------|
| softmax, log_softmax | the maximum            | the sum of `exp(x - a)`  |
| layer_norm           | the mean               | the sum of `(x - a)**2`  |
| the rest             | a sum                  | unused                   |
"""

from __future__ import annotations

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


# fmt: off
@triton.jit
def term_of(x: tl.tensor, y: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The `a` of one element. Backward ops have the gradient in `x` and the output in `y`."""
    if KIND == "rms_norm":
        return x * x
    elif KIND == "softmax_backward":
        return x * y
    else:
        return x


@triton.jit
def _exp_below(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """A part that is all -inf adds nothing to its row, where `-inf - -inf` would add NaN."""
    return tl.exp(x - tl.where(peak == -INF, 0.0, peak))


@triton.jit
def condense(
    a: tl.tensor, b: tl.tensor, counts: tl.tensor, valid: tl.tensor, total: tl.tensor,
    SUMMARY: tl.constexpr, AXIS: tl.constexpr,
) -> tl.tuple:
    """The summary of `total` elements, from summaries of `counts` each. `b` may be `None`."""
    if SUMMARY == "exponentials":
        a = tl.where(valid, a, -INF)
        joint = tl.max(a, AXIS, keep_dims=True)
        spread = _exp_below(a, joint)
        if b is not None:
            spread = tl.where(valid, spread * b, 0.0)
        return joint, tl.sum(spread, AXIS, keep_dims=True)
    elif SUMMARY == "moments":
        joint = tl.sum(tl.where(valid, a * counts, 0.0), AXIS, keep_dims=True) / total
        spread = (a - joint) * counts * (a - joint)
        if b is not None:
            spread += b
        return joint, tl.sum(tl.where(valid, spread, 0.0), AXIS, keep_dims=True)
    else:
        joint = tl.sum(tl.where(valid, a, 0), AXIS, keep_dims=True)
        return joint, joint


@triton.jit
def join(
    a: tl.tensor, b: tl.tensor, count: tl.tensor,
    next_a: tl.tensor, next_b: tl.tensor, next_count: tl.tensor, SUMMARY: tl.constexpr,
) -> tl.tuple:
    """`condense`, for two summaries. The first may be of no elements."""
    if SUMMARY == "exponentials":
        joint = tl.maximum(a, next_a)
        return joint, b * _exp_below(a, joint) + next_b * _exp_below(next_a, joint)
    elif SUMMARY == "moments":
        gap, share = next_a - a, next_count / (count + next_count)
        return a + gap * share, b + next_b + gap * (count * share) * gap
    else:
        return a + next_a, b


@triton.jit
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


@triton.jit
def rewrite(
    x: tl.tensor, y: tl.tensor, valid: tl.tensor, a: tl.tensor, b: tl.tensor,
    KIND: tl.constexpr, AXIS: tl.constexpr,
) -> tl.tensor:
    """The result. For a norm `b` is now its scale; for cumsum `a` covers only earlier tiles."""
    if KIND == "softmax":
        return _exp_below(tl.where(valid, x, -INF), a) * (1.0 / b)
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
        return a + tl.cumsum(tl.where(valid, x, 0), AXIS)
# fmt: on
