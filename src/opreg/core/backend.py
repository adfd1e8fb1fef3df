"""What a vendor declares. Its package's other modules override ops, and are imported late."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

from opreg.core.device import Device


class Evidence(NamedTuple):
    available: bool
    detail: str


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    package: str  # holds the vendor's op modules
    device_type: str
    dispatch_key: str
    probe: Callable[[], Evidence]  # starts no device, and imports no kernel
    open: Callable[[torch.device], Device]
    simulate: Callable[[], Device]  # a CPU stand-in for one of the vendor's cards
    # Whether the tests have run on the vendor's hardware. If not, kernels are checked at first use.
    proven: bool = False
    # Why a tensor must go native, for what its metadata does not show. Asked on every call.
    refuse: Callable[[torch.Tensor], str | None] | None = None
    configs: Path | None = None  # a plug-in's YAML folder
    # Whether the chip lacks PyTorch's kernels, so that opreg must serve every call: `runtime/bare`.
    bare: bool = False
    set_aside: Container[str] = ()  # aten overloads for which a bare chip's own kernel is not used


def probe_extension(package: str, device_type: str) -> Evidence:
    """For a vendor whose package adds `torch.<device_type>`. Being installed proves nothing."""
    try:
        if not hasattr(torch, device_type):
            import_module(package)
        runtime = getattr(torch, device_type)
        if not runtime.is_available():
            return Evidence(False, f"{package} is loaded, but finds no device")
        return Evidence(True, f"{package} is loaded; devices found: {runtime.device_count()}")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return Evidence(False, f"{package} is not installed")
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return Evidence(False, f"{package} is installed, but fails with {cause}")
