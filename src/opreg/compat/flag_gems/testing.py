"""`flag_gems.testing`: comparisons with the tolerances that FlagGems' tests expect."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.core.tensors import map_tensors

_DTYPES_BY_TOLERANCE = {
    0: "bool uint8 int8 int16 int32 int64",
    1e-7: "float64 complex128",
    1.3e-6: "float32 complex64",
    1e-3: "float16 complex32 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz",
    0.016: "bfloat16",
}
RESOLUTION = {
    getattr(torch, name): tolerance
    for tolerance, names in _DTYPES_BY_TOLERANCE.items()
    for name in names.split()
}


def assert_close(
    res: Tensor,
    ref: Tensor,
    dtype: torch.dtype | None,
    equal_nan: bool = False,
    reduce_dim: int = 1,
    atol: float = 1e-4,
) -> None:
    """`res` must have `dtype`, to which `ref` is rounded. `reduce_dim` is a sum's length."""
    dtype = dtype or torch.float32
    if res.dtype != dtype:
        raise AssertionError(f"the result is {res.dtype}, not {dtype}")
    _compare(res, ref.cpu().to(dtype), RESOLUTION[dtype], atol * reduce_dim, equal_nan)


def assert_equal(res: Tensor, ref: Tensor, equal_nan: bool = False) -> None:
    _compare(res, ref, 0, 0, equal_nan)


def _compare(res: Tensor, ref: Tensor, rtol: float, atol: float, equal_nan: bool) -> None:
    """On the CPU, so that no kernel judges itself."""
    res, ref = map_tensors(Tensor.cpu, [res, ref])
    torch.testing.assert_close(res, ref, rtol=rtol, atol=atol, equal_nan=equal_nan)
