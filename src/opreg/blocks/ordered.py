"""Sums and roundings that `invariant=True` fixes, for kernels whose results must agree.

`tl.sum` adds in an order that follows the tile's layout, and so its shape, warps and alignment.
"""

from __future__ import annotations

from opreg.core.geometry import next_power_of_two
from opreg.core.language import jit, tl
from opreg.core.op import Target

WIDEST, WIDEST_ON_FEW_CORES = 8192, 256  # a core's buffer must hold a tile of any dtype and stride


def fixed_columns(target: Target, length: int) -> int:
    """The width of the tiles in which a row of this length is walked, from its first element."""
    widest = WIDEST_ON_FEW_CORES if target.device.limits.has_few_cores else WIDEST
    return next_power_of_two(min(length, widest))


# fmt: off
@jit
def tile_sum(x: tl.tensor, AXIS: tl.constexpr, FIXED: tl.constexpr) -> tl.tensor:
    """Of a 2-D tile, keeping the axis. If `FIXED`, neighbours are added in pairs, then those sums
    in pairs, and so on. That has one result in any layout, and zeros at the end do not change it.
    """
    if FIXED:
        for _ in tl.static_range(17):
            if x.shape[AXIS] > 1:
                if AXIS == 0:
                    x = tl.sum(tl.reshape(x, [x.shape[0] // 2, 2, x.shape[1]]), 1)
                else:
                    x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
        return x
    else:
        return tl.sum(x, AXIS, keep_dims=True)


@jit
def as_stored(x: tl.tensor, DTYPE: tl.constexpr, FIXED: tl.constexpr) -> tl.tensor:
    """An fp32 value, and if `FIXED` rounded as it would be between two separate ops."""
    if FIXED:
        return x.to(DTYPE).to(tl.float32)
    else:
        return x
# fmt: on
