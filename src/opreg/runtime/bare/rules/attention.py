"""`scaled_dot_product_attention`."""

from __future__ import annotations

from typing import Any

import torch

from opreg.runtime.bare.rules.table import COMPOSITES, rule


@rule("scaled_dot_product_attention", table=COMPOSITES)
def attend(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(*args, **kwargs)
