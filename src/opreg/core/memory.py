"""Tell running out of memory from other errors."""

from __future__ import annotations

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """Some vendors' allocators raise a plain `RuntimeError`, as the CPU's does."""
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    is_told = "out of memory" in text or "can't allocate memory" in text
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)
