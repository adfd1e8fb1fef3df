"""What the commands that run kernels start from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from opreg.core.backend import Backend
from opreg.runtime import environment
from opreg.runtime.detect import choose_backend, real_or_simulated
from opreg.runtime.profile import Profile, profile_for


class NoAccelerator(RuntimeError):
    """There is no card, and none is to be simulated."""


def open_card(
    backend: str | None = None, configs: Path | None = None, simulate: bool = False
) -> tuple[Profile, torch.device]:
    """The back end and the configs default to the environment's, as they do for `enable()`."""
    given = _given()
    chosen = choose_backend(backend or given.get("backend"), simulate)
    if chosen is None:
        raise NoAccelerator("there is no accelerator to run on; `opreg info` shows why")
    profile = profile_for(chosen, simulate, False, configs or given.get("configs"))
    return profile, torch.device("cpu") if simulate else torch.device(chosen.device_type, 0)


def card_or_simulation(backend: str | None) -> tuple[Backend, bool]:
    """The back end, by default the environment's, and whether it can only be simulated here."""
    given = _given()
    return real_or_simulated(backend or given.get("backend"))


def _given() -> dict[str, Any]:
    if environment.is_off():
        raise RuntimeError(f"{environment.DISABLE} switches opreg off; unset it for this command")
    return environment.options()
