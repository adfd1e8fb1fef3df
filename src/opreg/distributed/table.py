"""What `EngramBuffer` and `EngramEmbedding` share: the settings of a table, agreed by all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.distributed.agreement import Call
from opreg.distributed.channel import Group, channel_named, name_of
from opreg.distributed.checks import check_choice, check_count
from opreg.distributed.endpoint import Endpoint
from opreg.distributed.fetch import BAD_INDEX


class Table:
    def __init__(
        self,
        name: str,
        group: Group,
        max_tokens: int | None,
        storage: str,
        strict: bool,
        static: bool,
        device: torch.device | None = None,
        prompt: bool = False,
    ) -> None:
        """With `prompt`, a checked call raises for a bad index at once, even in static mode."""
        self.group = name_of(group)
        channel = channel_named(self.group)
        with Call(channel, name, near=device) as call:
            if max_tokens is not None or static:
                check_count("max_tokens", max_tokens)
                check_count("max_tokens * ranks", (max_tokens or 0) * channel.ranks)
            check_choice("storage", storage, ("device", "host"))
            self.strict, self.static = bool(strict), bool(static)
            call.terms = {"max_tokens": max_tokens, "strict": self.strict, "static": self.static}
        self.ranks, self.max_tokens, self.host = channel.ranks, max_tokens or 0, storage == "host"
        self.endpoint = Endpoint(channel, (BAD_INDEX,) if strict else ())
        self.key, self.prompt = self.endpoint.key, prompt
        self.rows = self.total = 0  # of one rank, and of all
        self.refusal = ""  # why the table cannot be used at present

    def request(self, train: bool, check: bool, tracked: bool = False) -> tuple[Any, ...]:
        """The arguments of a fetch that follow its tensors."""
        sizes = self.group, self.ranks, self.max_tokens, train, self.key, self.rows, self.total
        modes = self.host, self.strict, self.prompt, self.static
        return *sizes, *modes, bool(check), tracked, self.refusal


def pinned(tensor: Tensor) -> Tensor:
    """`tensor` in host memory, which is pinned if there is a device. It may be `tensor` itself."""
    if not torch.accelerator.is_available():
        return tensor.cpu()
    if tensor.is_cpu and tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
