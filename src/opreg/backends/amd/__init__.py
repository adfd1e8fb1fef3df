"""AMD GPUs under ROCm, on the portable kernels. Compiled for gfx942, but never run."""

import torch

from opreg.core.backend import Backend, Evidence
from opreg.core.device import Device, Limits


def _probe() -> Evidence:
    # ROCm builds answer to `torch.cuda` too, so only the build tells the vendors apart.
    if torch.version.hip is None:
        return Evidence(False, f"torch {torch.__version__} is not a ROCm build")
    count = torch.cuda.device_count()
    return Evidence(count > 0, f"torch is built for ROCm {torch.version.hip}; GPUs found: {count}")


def _open(device: torch.device) -> Device:
    from opreg.core.compiler import current_target, standard_launcher
    from opreg.core.gpu import GpuDevice

    with torch.cuda.device(device):
        return GpuDevice(device, standard_launcher, current_target())


def _simulate() -> Device:
    from opreg.core.interpreter import SimulatedDevice

    return SimulatedDevice("AMD Instinct MI300X", Limits(cores=304))


BACKEND = Backend("amd", __name__, "cuda", "CUDA", _probe, _open, _simulate)
