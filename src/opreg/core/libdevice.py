"""The vendor's math library, for functions that Triton lacks or only approximates."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

import triton
import triton.language as tl

# Compilers put their own library in the place of the generic one. Huawei's does not.
_HUAWEI = "triton.language.extra.ascend"
libdevice = import_module(f"{_HUAWEI if find_spec(_HUAWEI) else 'triton.language.extra'}.libdevice")

if hasattr(libdevice, "exp"):

    @triton.jit
    def precise_exp(x: tl.tensor) -> tl.tensor:
        """On GPUs the error of `tl.exp` grows with its argument, to 40 units in the last place."""
        return libdevice.exp(x)

else:

    @triton.jit
    def precise_exp(x: tl.tensor) -> tl.tensor:
        return tl.exp(x)
