"""The cosines and sines of the rotary embedding, which generation computes anew for each token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import is_transforming
from opreg.models.formula import Example, Random
from opreg.models.stock import need_contained
from opreg.models.swap import Swap, arguments_of, swap_of
from opreg.models.tracing import Call, Tape

_FIXED = ("default", "linear", "llama3", "yarn")
# These change their frequencies past a certain length. Before it they read them from that buffer.
_GROWING = {"dynamic": "inv_freq", "longrope": "original_inv_freq"}
_SHORT = "_opreg_is_short"


def short_positions(model: Any) -> int:
    """For how many positions its growing RoPE stays as it is. 0 if it has none, or has grown."""
    tables = (each for each in model.modules() if isinstance(swap_of(type(each)), Table))
    return min((_short(each) for each in tables if each.rope_type in _GROWING), default=0)


def _short(module: Any) -> int:
    if module.rope_type == "longrope":
        return module.config.rope_parameters["original_max_position_embeddings"]
    length = module.original_max_seq_len
    return length if module.max_seq_len_cached == length else 0


def promise_short(positions: Tensor) -> None:
    """That they will be among the `short_positions`, so that no layer need read them to see."""
    setattr(positions, _SHORT, True)


def _tables(module: Any, x: Any, angles: Any) -> Any:
    twice, scale = torch.cat((angles, angles), -1), module.attention_scaling
    return (twice.cos() * scale).to(x.dtype), (twice.sin() * scale).to(x.dtype)


def _by_product(module: Any, x: Any, positions: Any) -> Any:
    return _tables(module, x, positions[..., None].float() * module.inv_freq.float())


def _by_matmul(module: Any, x: Any, positions: Any) -> Any:
    column = module.inv_freq[None, :, None].expand(positions.shape[0], -1, 1).float()
    return _tables(module, x, (column @ positions[:, None, :].float()).transpose(1, 2))


class Table(Swap):
    does = "cos and sin, in fewer launches"
    rounds_once = True
    has_gradients = False

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if arguments_of(module) == ("x", "position_ids") and hasattr(module, "rope_type"):
            yield ()

    def need_traceable(self) -> None:
        """Older releases turn autocast off around their matmul. The fused form has none."""
        need_contained(self.stock.forward)

    def references(self) -> list[Callable[..., Any]]:
        return [_by_product, _by_matmul]

    def calls(self, tape: Tape) -> list[Call]:
        return [((tape.input("x"), tape.input("positions")), {})]

    def symbols(self, tape: Tape) -> dict[str, Any]:
        return {"rope_type": "default"}  # each call checks it

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        positions = torch.arange(1000, 1006, device="cpu").view(2, 3)
        return {"inv_freq": weights(4), "rope_type": "default"}, (values(1), positions)

    def why_not(self, module: Any) -> str | None:
        if module.rope_type not in (known := (*_FIXED, *_GROWING)):
            return f"its rope_type is {module.rope_type!r}, not one of {', '.join(known)}"
        return None

    def says(self, module: Any) -> str:
        is_fixed = module.rope_type in _FIXED
        return self.does if is_fixed else "cos and sin in `generate`, up to its original length"

    def forward(self, module: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        name = _GROWING.get(module.rope_type) if hasattr(position_ids, _SHORT) else None
        frequencies = getattr(module, name or "inv_freq")
        if (
            not (name or module.rope_type in _FIXED)
            or not type(frequencies) is type(position_ids) is Tensor
            or position_ids.is_floating_point()
            or frequencies.requires_grad
            or is_transforming()
        ):
            return self.stock.forward(module, x, position_ids)
        twice = frequencies.to(x.device, torch.float32).expand(2, -1)
        angles = (position_ids[..., None, None] * twice).flatten(-2)
        scale = module.attention_scaling
        if scale != 1:
            return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)
        cos, sin = torch.empty_like(angles, dtype=x.dtype), torch.empty_like(angles, dtype=x.dtype)
        return torch.cos(angles, out=cos), torch.sin(angles, out=sin)
