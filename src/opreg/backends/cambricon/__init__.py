"""Cambricon MLUs, through `torch_mlu` and its Triton. Never compiled for or run on the hardware."""

from functools import partial

import torch

from opreg.core.backend import Backend, probe_extension
from opreg.core.device import Device, Limits

COMPILER_NRAM_BYTES = 128 * 1024  # of each core's NRAM, left to the compiler

# torch_mlu stores these in 32-bit parts, so even a plain copy would be wrong.
_LACKS = frozenset({torch.float64, torch.complex128})
_OPTIONS = (("num_warps", 1), ("enable_soft_i64", True))  # one warp is one core


def _open(device: torch.device) -> Device:
    from opreg.core.compiler import driver_properties
    from opreg.core.jit_device import JitDevice

    chip = driver_properties(device.index)
    limits = Limits(
        cores=chip["cluster_num"] * chip["core_num_per_cluster"],
        buffer_bytes=chip["max_nram_size"] - COMPILER_NRAM_BYTES,
        max_programs=chip.get("max_block_task_dim_x", 65535),
        lacks=_LACKS,
        launch_options=_OPTIONS,
    )
    name = torch.get_device_module(device).get_device_properties(device.index).name
    return JitDevice(device, name, limits, "MLUGraph")


def _simulate() -> Device:
    from opreg.core.interpreter import SimulatedDevice

    return SimulatedDevice("MLU370-X8", Limits(16, 640 * 1024, 65535, _LACKS, _OPTIONS))


BACKEND = Backend(
    name="cambricon",
    package=__name__,
    device_type="mlu",
    dispatch_key="PrivateUse1",
    probe=partial(probe_extension, "torch_mlu", "mlu"),
    open=_open,
    simulate=_simulate,
)
