"""`flag_gems.runtime`: what the device is and can do. Nothing is detected until it is asked for."""

from __future__ import annotations

from typing import Any

import torch

from opreg.core.backend import Backend
from opreg.runtime.detect import real_or_simulated
from opreg.runtime.profile import profile_for


class DeviceDetector:
    """Where there is no accelerator, it describes the CPU."""

    @property
    def _backend(self) -> Backend:
        return real_or_simulated(None)[0]

    @property
    def name(self) -> str:
        return self._backend.device_type

    @property
    def vendor_name(self) -> str:
        return self._backend.name

    @property
    def dispatch_key(self) -> str:
        return self._backend.dispatch_key

    @property
    def device_count(self) -> int:
        return int(torch.get_device_module(self.name).device_count())

    @property
    def support_fp64(self) -> bool:
        return self._has(torch.float64)

    @property
    def support_bf16(self) -> bool:
        return self._has(torch.bfloat16)

    @property
    def support_int64(self) -> bool:
        return self._has(torch.int64)

    def _has(self, dtype: torch.dtype) -> bool:
        profile = profile_for(self._backend, False, False, None)
        return (
            self.name == "cpu"
            or dtype not in profile.device(torch.device(self.name, 0)).limits.lacks
        )


device = DeviceDetector()


def __getattr__(name: str) -> Any:
    if name == "torch_device_fn":  # such as `torch.cuda`
        return torch.get_device_module(device.name)
    if name == "torch_backend_device":
        return getattr(torch.backends, device.name, None)
    raise AttributeError(
        f"opreg's stand-in for flag_gems.runtime has no {name!r}. It has device, "
        "torch_device_fn and torch_backend_device"
    )
