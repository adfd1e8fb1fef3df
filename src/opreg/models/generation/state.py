"""What is known of a model in one state: its weights' places, its settings, and those around it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from opreg.core.flags import flags
from opreg.core.locks import fork_safe_lock
from opreg.models.generation import kept
from opreg.models.generation.fingerprint import fingerprint_of
from opreg.models.generation.trust import handles_mask, is_library_code, need_steady
from opreg.models.stock import Unknown, is_unpatched
from opreg.models.table import short_positions
from opreg.runtime.direct.dispatch import deciding_scope

MOST_STATES = 4  # of a model, as when a program switches between adapters

_states: weakref.WeakKeyDictionary[nn.Module, list[State]] = weakref.WeakKeyDictionary()
_numbers = itertools.count()
_lock = fork_safe_lock()


class State:
    def __init__(self, model: Any, marks: list[Any], device: torch.device) -> None:
        self.number, self.marks = next(_numbers), marks
        self.watched = need_steady(model, device)
        self.handles_mask = handles_mask(self.watched)
        dropouts = (each for each in model.modules() if isinstance(each, nn.Dropout))
        self.draws = any(each.training and each.p for each in dropouts)
        self.short_positions = short_positions(model)
        # For each form of step that has been tried: why it cannot be captured, or `None`.
        self.findings: dict[Hashable, str | None] = {}
        self.warmed: set[Hashable] = set()  # the forms, with their rows, that have run uncaptured
        self.failures = 0  # of captures
        weakref.finalize(self, kept.forget, self.number)


def state_of(model: Any, device: torch.device) -> tuple[State, list[Any]]:
    """The state, and the memory that its graphs read. Raises `Unknown` if it can have none."""
    marks, memory = fingerprint_of(model)
    marks.append(_surroundings(model, device))
    with _lock:
        states = _states.setdefault(model, [])
        fitting = (each for each in states if each.marks == marks and is_unpatched(each.watched))
        state = next(fitting, None) or State(model, marks, device)
        states[:] = [state, *(each for each in states if each is not state)][:MOST_STATES]
    return state, memory


def _surroundings(model: Any, device: torch.device) -> tuple[Any, ...]:
    scope = deciding_scope()
    chosen = model.config.get_text_config(decoder=True)._attn_implementation
    attention = ALL_ATTENTION_FUNCTIONS.get(chosen)
    if attention is not None and not is_library_code(attention):
        raise Unknown(f"its attention, {chosen!r}, is not transformers' own")
    matmul = torch.backends.cuda.matmul
    return (
        *(scope and (scope.profile, scope.selected), device, flags(), attention),
        torch.nn.functional.scaled_dot_product_attention,
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.is_inference_mode_enabled(),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    )
