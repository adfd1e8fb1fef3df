"""What the commands that measure or compile start from."""

from __future__ import annotations

from pathlib import Path

import torch

from opreg.runtime import environment
from opreg.runtime.detect import choose_backend
from opreg.runtime.profile import Profile, profile_for


class NoAccelerator(RuntimeError):
    """There is no card, and none is to be simulated."""


def open_card(
    backend: str | None = None, configs: Path | None = None, simulate: bool = False
) -> tuple[Profile, torch.device]:
    """The back end and the configs default to the environment's, as they do for `enable()`."""
    if environment.is_off():
        raise RuntimeError(f"{environment.DISABLE} switches opreg off; unset it for this command")
    given = environment.options()
    chosen = choose_backend(backend or given.get("backend"), simulate)
    if chosen is None:
        raise NoAccelerator("there is no accelerator to run on; `opreg info` shows why")
    profile = profile_for(chosen, simulate, False, configs or given.get("configs"))
    return profile, torch.device("cpu") if simulate else torch.device(chosen.device_type, 0)
