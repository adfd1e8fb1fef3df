"""Outside training, `nn.MultiheadAttention` and encoder layers run as one op, in its own order."""

from __future__ import annotations

import torch

_was_enabled: list[bool] = []


def avoid_fast_path(is_avoided: bool) -> None:
    if is_avoided and not _was_enabled:
        _was_enabled.append(torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
    elif _was_enabled and not is_avoided:
        torch.backends.mha.set_fastpath_enabled(_was_enabled.pop())
