"""For adding a kernel or a vendor: see `docs/adding-an-op.md` and `adding-a-vendor.md`."""

from typing import TYPE_CHECKING, Any

import torch

from opreg.core.backend import Backend, Evidence, probe_extension
from opreg.core.device import Device, Limits
from opreg.core.floats import float_bits
from opreg.core.geometry import dense_like
from opreg.core.launching import launch
from opreg.core.op import Op, Target, override
from opreg.core.plan import INT32_LIMIT, OUT, Decline, Launch, Plan, TensorSpec, destination, extra
from opreg.runtime.user import op

if TYPE_CHECKING:
    from opreg.core.tasks import as_float, task_launch

__all__ = [
    "INT32_LIMIT",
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
    "as_float",
    "dense_like",
    "destination",
    "extra",
    "float_bits",
    "launch",
    "op",
    "override",
    "portable_op",
    "probe_extension",
    "simulated_device",
    "task_launch",
    "triton_device",
]


# These import Triton, which a back end's `__init__` must not do until one of them is called.


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from opreg.core import tasks

    return getattr(tasks, name)


def portable_op(name: str) -> Op:
    """The op that `override` replaces. Its `plan` is the portable planner."""
    from opreg.runtime.registry import portable_ops

    return portable_ops()[name]


def triton_device(device: torch.device, name: str, limits: Limits, graph_class: str = "") -> Device:
    """A card driven through `torch.<device type>` and ordinary Triton launches.

    `graph_class` names its class there that works like `CUDAGraph`, for `generate` to capture with.
    """
    from opreg.core.jit_device import JitDevice

    return JitDevice(device, name, limits, graph_class)


def simulated_device(name: str, limits: Limits) -> Device:
    """The CPU under Triton's interpreter, held to a card's limits."""
    from opreg.core.interpreter import SimulatedDevice

    return SimulatedDevice(name, limits)
