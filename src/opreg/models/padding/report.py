"""What the summary says of the padding."""

from __future__ import annotations

from typing import Any

from torch import nn

from opreg.models.head import LogitlessHead
from opreg.models.padding.head import is_overheard, projection_of
from opreg.models.padding.stack import Stack
from opreg.models.padding.state import is_config, state_of
from opreg.models.swap import swap_of


def padding_in(model: nn.Module) -> str:
    """As the model stands now. Each call looks again."""
    stacks = [each for each in model.modules() if isinstance(swap_of(type(each)), Stack)]
    heads = [each for each in model.modules() if isinstance(swap_of(type(each)), LogitlessHead)]
    texts = [_padding_in(each, heads) for each in stacks]
    if not texts and any(is_config(vars(each).get("config")) for each in model.modules()):
        return "kept, as its layers do not attend under a plain causal mask of transformers'"
    return "; ".join(dict.fromkeys(texts))


def _padding_in(stack: Any, heads: list[Any]) -> str:
    swap, state = swap_of(type(stack)), state_of(stack)
    if state is None:
        return "kept, as every module has hooks"
    if why := swap.why_keeps_padding(stack, state):
        return f"kept, as {why}"
    if swap.zeros:
        return "skipped, and its outputs are zeros"
    head = next((each for each in heads if stack in each.modules()), None)
    if head is None:
        why = "its logits are always computed"
    elif not state.may_replay():
        why = "FSDP runs its layers, or a reentrant checkpoint with DDP or gradient hooks"
    elif projection_of(head) is None:
        why = "its head is more than a plain nn.Linear"
    elif is_overheard(head):
        why = "its base model has hooks"
    else:
        return "skipped in training steps with labels, and computed if it is read"
    return f"kept, as {why}. drop_padding=True would skip it"
