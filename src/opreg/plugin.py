"""What another package needs to add a vendor. `docs/extending.md` has an example."""

import torch

from opreg.core.backend import Backend, Evidence, probe_extension
from opreg.core.device import Device, Limits
from opreg.core.op import Op, Target, override
from opreg.core.plan import OUT, Decline, Launch, Plan, TensorSpec

__all__ = [
    "OUT",
    "Backend",
    "Decline",
    "Device",
    "Evidence",
    "Launch",
    "Limits",
    "Plan",
    "Target",
    "TensorSpec",
    "override",
    "portable_op",
    "probe_extension",
    "simulated_device",
    "triton_device",
]


# These import Triton, which a back end's `__init__` must not do until one of them is called.


def portable_op(name: str) -> Op:
    """The op that `override` replaces. Its `plan` is the portable planner."""
    from opreg.runtime.registry import portable_ops

    return portable_ops()[name]


def triton_device(device: torch.device, name: str, limits: Limits) -> Device:
    """A card driven through `torch.<device type>` and ordinary Triton launches."""
    from opreg.core.jit_device import JitDevice

    return JitDevice(device, name, limits)


def simulated_device(name: str, limits: Limits) -> Device:
    """The CPU under Triton's interpreter, held to a card's limits."""
    from opreg.core.interpreter import SimulatedDevice

    return SimulatedDevice(name, limits)
