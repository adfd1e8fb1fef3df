"""The vendor's math library, for functions that Triton lacks or only approximates."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

from opreg.core.language import INERT, jit, tl

# Compilers put their own library in the place of the generic one. Huawei's does not, and its
# library is `cann` from triton-ascend 3.2.1 on.
_HOMES = ("triton.language.extra.cann", "triton.language.extra.ascend", "triton.language.extra")
libdevice = INERT if tl is INERT else import_module(f"{next(filter(find_spec, _HOMES))}.libdevice")

if hasattr(libdevice, "exp"):

    @jit
    def precise_exp(x: tl.tensor) -> tl.tensor:
        """On GPUs the error of `tl.exp` grows with its argument, to 40 units in the last place."""
        return libdevice.exp(x)

else:

    @jit
    def precise_exp(x: tl.tensor) -> tl.tensor:
        return tl.exp(x)
