"""What the model is given for one token, sorted by how it changes from step to step."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from opreg.models.generation.trust import is_library_code
from opreg.models.stock import Unknown

# transformers 5.24 renamed it.
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
_CONSTANT = bool | int | float | str | None


class Inputs(NamedTuple):
    tokens: Tensor  # [batch, 1]
    positions: Tensor  # [..., batch or 1, 1]. Each step adds one
    mask: Tensor | None  # [batch, tokens so far]
    constants: tuple[tuple[str, Any], ...]
    tensors: dict[str, Tensor]  # that stay the same, such as an image's grid

    @property
    def form(self) -> tuple[Any, ...]:
        """All that a graph depends on, but for the batch and the length."""
        tensors = [(name, each.shape, each.dtype) for name, each in self.tensors.items()]
        return self.positions.shape[:-2], self.constants, *tensors


def inputs_of(model: Any, input_ids: Tensor, kwargs: dict[str, Any]) -> Inputs:
    """Raises `Unknown` unless the model prepares them as most do."""
    if not is_library_code(model.prepare_inputs_for_generation):
        raise Unknown("its prepare_inputs_for_generation may do anything at any length")
    given = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **kwargs)
    given.pop("tokenizer", None)  # which `generate` needed for stop strings, and passes on
    tokens, positions = given.pop("input_ids", None), given.pop("position_ids", None)
    mask, batch = given.pop("attention_mask", None), len(input_ids)
    if given.pop(CACHE, None) is not kwargs[CACHE] or mask is not kwargs.get("attention_mask"):
        raise Unknown("the model replaces its cache or its mask on the way")
    if not isinstance(tokens, Tensor) or tokens.shape != (batch, 1):
        raise Unknown("a step takes more than the last token")
    if tokens.device != input_ids.device:
        raise Unknown("the inputs are not on the model's device")
    if not isinstance(positions, Tensor) or positions.shape[-2:] not in ((batch, 1), (1, 1)):
        raise Unknown("the model takes no position_ids")
    if positions.is_floating_point():
        raise Unknown("its position_ids are not integers")
    tensors = {name: each for name, each in given.items() if not isinstance(each, _CONSTANT)}
    for name, each in tensors.items():
        stays = each is kwargs.get(name) or name.endswith("token_type_ids")
        if not (stays and type(each) is Tensor and each.device == tokens.device):
            raise Unknown(f"a step takes {name}, which a graph cannot follow")
    constants = tuple((name, each) for name, each in given.items() if name not in tensors)
    return Inputs(tokens, positions, mask, constants, tensors)


def catch_up(model: Any, kwargs: dict[str, Any], steps: int) -> dict[str, Any]:
    """The keywords as the ordinary loop would have them, that many steps later."""
    types = kwargs.get("token_type_ids")
    later = model._update_model_kwargs_for_generation({}, kwargs.copy(), num_new_tokens=steps)
    if types is not None:  # transformers would repeat the last few, not the last
        later["token_type_ids"] = types.new_empty(len(types), types.shape[1] + steps)
        later["token_type_ids"].copy_(types[:, -1:])[:, : types.shape[1]] = types
    return later
