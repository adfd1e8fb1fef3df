"""A card that PyTorch drives through `torch.cuda`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from opreg.core import compiler, torch_private
from opreg.core.device import Device, Launcher, Limits
from opreg.core.plan import Launch

INLINE_BYTES = 2**16  # a larger copy from pageable memory may wait for the stream


class GpuDevice(Device):
    graph_class = "CUDAGraph"

    def __init__(
        self, device: torch.device, make_launcher: Callable[..., Launcher], target: Any
    ) -> None:
        properties = torch.cuda.get_device_properties(device)
        super().__init__(device, properties.name, Limits(properties.multi_processor_count))
        self.compile_target = target
        self.architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
        self._index = device.index
        self._make_launcher = make_launcher
        empty, self._current_index, self._stream_of = torch_private.cuda_shortcuts()
        self.empty = empty  # type: ignore[method-assign]  # half the cost of torch.empty

    def load(self, launch: Launch) -> Launcher:
        compiled = compiler.compile_launch(launch, self.compile_target)
        return self._make_launcher(launch, compiled, self._stream_of, self._index)

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        # From pageable memory the driver takes the bytes before it returns. They also reach the
        # device sooner than by a transfer from pinned memory.
        if host.nbytes > INLINE_BYTES:
            host = host.pin_memory()
        return host.to(self.device, non_blocking=True)

    def guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def is_current(self) -> bool:
        return self._current_index() == self._index

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()
