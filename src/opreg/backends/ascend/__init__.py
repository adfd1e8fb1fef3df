"""Huawei Ascend NPUs, through `torch_npu` and `triton-ascend`. Never run on the hardware."""

from functools import partial
from importlib import import_module

import torch

from opreg.core.backend import Backend, probe_extension
from opreg.core.device import Device, Limits

# Neither torch_npu nor the driver reports it. Later chips have more.
UNIFIED_BUFFER_BYTES = 192 * 1024
PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW: those that strides describe


def _limits(vector_cores: int) -> Limits:
    return Limits(
        vector_cores,
        UNIFIED_BUFFER_BYTES,
        max_programs=65535,
        lacks={torch.float64, torch.complex128},
        # An assertion needs a print buffer, which the launcher passes only under
        # TRITON_DEVICE_PRINT=1.
        asserts=False,
        contiguous_results=True,
        # Some releases of torch_npu have only their `out=` forms, and PyTorch then allocates.
        unsure_layout={"gelu", "softplus_backward"},
        matrix_cores=max(1, vector_cores // 2),  # two vector cores serve each cube core
    )


def _open(device: torch.device) -> Device:
    from opreg.core.compiler import driver_properties
    from opreg.core.jit_device import JitDevice

    properties = torch.get_device_module(device).get_device_properties(device.index)
    # Older releases of torch_npu do not count vector cores.
    cores = getattr(properties, "vector_core_num", 0)
    cores = cores or driver_properties(device.index)["num_vectorcore"]
    return JitDevice(device, properties.name, _limits(cores), "NPUGraph")


def _simulate() -> Device:
    from opreg.core.interpreter import SimulatedDevice

    return SimulatedDevice("Ascend910B2", _limits(48))


def _refuse(tensor: torch.Tensor) -> str | None:
    if tensor.device.type == "npu":
        if int(import_module("torch_npu").get_npu_format(tensor)) not in PLAIN_FORMATS:
            return "a tensor is in a private layout, such as FRACTAL_NZ"
    return None


BACKEND = Backend(
    name="ascend",
    package=__name__,
    device_type="npu",
    dispatch_key="PrivateUse1",
    probe=partial(probe_extension, "torch_npu", "npu"),
    open=_open,
    simulate=_simulate,
    refuse=_refuse,
)
