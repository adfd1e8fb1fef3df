"""What a vendor declares. Its package's other modules override ops, and are imported late."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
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
