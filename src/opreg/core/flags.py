"""All of PyTorch's global state that a planner may read. The gate keys its routes by the same."""

from __future__ import annotations

from typing import NamedTuple

import torch

from opreg.core.torch_private import sdpa_switches


class Flags(NamedTuple):
    deterministic: bool
    only_warns: bool  # where an op has no deterministic form
    default_dtype: torch.dtype
    matmul_tf32: bool
    # Whether a matmul in bf16, and in fp16, may be split along K.
    splits_bf16: bool
    splits_fp16: bool
    # Whether attention may use the flash, efficient, cuDNN, math and overrideable back ends.
    attention: tuple[bool, ...]

    @property
    def chooses_attention(self) -> bool:
        """Turning cuDNN off is a common cure for its planning, and chooses no kernel."""
        flash, efficient, _, math, _ = self.attention
        return not (flash and efficient and math)


def flags() -> Flags:
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, the older flags raise once a program has set the newer ones.
    is_new = hasattr(torch.backends, "fp32_precision")
    return Flags(
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.get_default_dtype(),
        matmul.fp32_precision == "tf32" if is_new else matmul.allow_tf32,
        getattr(matmul, "allow_bf16_reduced_precision_reduction_split_k", True),
        getattr(matmul, "allow_fp16_reduced_precision_reduction_split_k", True),
        sdpa_switches(),
    )
