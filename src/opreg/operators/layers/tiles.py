"""What the layers' kernels share, beside the tiles of `reductions`."""

from __future__ import annotations

from opreg.blocks.rows.tiles import _pointers
from opreg.core.language import jit, tl
from opreg.core.tasks import as_float


# fmt: off
@jit
def padded(
    origin: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor, rows: tl.tensor,
    length: tl.tensor, step: tl.tensor, pitch: tl.tensor, RUN: tl.constexpr, EVICT: tl.constexpr,
) -> tl.tensor:
    """A tile in fp32, with zeros past its rows and columns."""
    pointers = _pointers(origin, r, c, start, step, pitch, RUN)
    mask = (r < rows) & (c < length - start)
    return tl.load(pointers, mask, 0.0, eviction_policy=EVICT).to(tl.float32)


@jit
def read_weights(
    weight: tl.tensor, offset: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor,
    length: tl.tensor, RUN: tl.constexpr,
) -> tl.tensor:
    """Short ones are read for every row, or the compiler would lay the tile out to suit them."""
    if (c.shape[1] > 1024) | (RUN == 1):
        r = tl.arange(0, 1)[:, None]
    return padded(weight, r, c, start, r.shape[0], length, 1, 0, RUN, "") + as_float(offset)
# fmt: on


@jit
def inverse_rms(squares: tl.tensor, length: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares / length.to(tl.float32) + as_float(eps))
