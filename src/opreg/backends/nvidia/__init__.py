"""NVIDIA GPUs. The portable kernels serve as they are."""

import torch

from opreg.core.backend import Backend, Evidence
from opreg.core.device import Device, Limits

# By compute capability: 35 KiB under what a program could have.
ONCHIP_KIB = {(8, 0): 128, (9, 0): 192, (10, 0): 192, (10, 3): 192}


def _probe() -> Evidence:
    if torch.version.cuda is None or torch.version.hip is not None:
        return Evidence(False, f"torch {torch.__version__} is not a CUDA build")
    # Unlike `is_available`, this leaves the driver uninitialised, so the process can still fork.
    count = torch.cuda.device_count()
    return Evidence(count > 0, f"torch is built for CUDA {torch.version.cuda}; GPUs found: {count}")


def _open(device: torch.device) -> Device:
    from opreg.core.compiler import cuda_target
    from opreg.core.cuda import cuda_launcher, driver_version
    from opreg.core.gpu import GpuDevice

    capability = torch.cuda.get_device_capability(device)
    opened = GpuDevice(device, cuda_launcher, cuda_target(*capability))
    opened.runs_ptx = True
    opened.onchip_bytes = 1024 * ONCHIP_KIB.get(capability, 64) * (capability >= (8, 0))
    # Graphs can hold chained launches from CUDA 12.3 on.
    is_recent = driver_version() >= 12030
    opened.looks_ahead = is_recent and capability >= (9, 0)
    return opened


def _simulate() -> Device:
    from opreg.core.interpreter import SimulatedDevice

    simulated = SimulatedDevice("NVIDIA H100 80GB HBM3", Limits(cores=132))
    simulated.architecture = "sm_90"
    return simulated


BACKEND = Backend("nvidia", __name__, "cuda", "CUDA", _probe, _open, _simulate, proven=True)
