"""Ascend's launch options, and which chips may get them."""

from __future__ import annotations

from typing import Any

from opreg.core.op import FLAG, Target
from opreg.core.plan import Config

SIMT_CHIPS = ("Ascend910_95", "Ascend950")

OPTIONS = {"multibuffer": FLAG}
SIMT_OPTIONS = {
    "num_warps": (4, 8, 16, 32, 64),
    "shared_mem_dynamic_size": range(8 * 1024, 216 * 1024 + 1, 1024),
    "enable_simt_reorder_instruction": FLAG,
}


def options_of(target: Target, config: Config) -> dict[str, Any]:
    options = {name: config[name] for name in OPTIONS}
    simt = {name: config[name] for name in SIMT_OPTIONS if name in config}
    if simt and target.device.name.startswith(SIMT_CHIPS):
        options |= simt | {"force_simt_only": False}
    return options
