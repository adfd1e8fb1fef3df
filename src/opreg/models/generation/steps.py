"""The forward passes of one call of `generate`: captured where they can be, and else ordinary.

transformers' cache stays the record of what has been computed. A stretch of captured steps loads
it into buffers, and leaves it views of them. So a stretch can end anywhere, and any other go on.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from math import inf
from typing import Any

from torch import Tensor

from opreg.core.memory import is_out_of_memory
from opreg.core.plan import Decline
from opreg.models.generation import kept, recurrent, sizes
from opreg.models.generation.captured import CapturedStep, Shape
from opreg.models.generation.fingerprint import fingerprint_of
from opreg.models.generation.inputs import CACHE, Inputs, catch_up, inputs_of
from opreg.models.generation.notes import note
from opreg.models.generation.rehearsal import rehearse
from opreg.models.generation.state import State, state_of
from opreg.models.generation.stock_cache import forms_of, has_keys, length_of, windows_tell_masks
from opreg.models.stock import Unknown
from opreg.runtime.profile import Profile

MOST_FAILURES = 3  # another thread can spoil a capture, so one failure proves little


class Steps:
    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        kwargs: dict[str, Any],
        profile: Profile,
        calls_user: bool,
    ) -> None:
        """If the loop `calls_user`, that code may change the model or the cache at any token."""
        self._calls_user = calls_user
        self._model, self.kwargs, self._batch = model, kwargs, len(input_ids)
        self.device, self._ids_device = profile.device(input_ids.device), input_ids.device
        self._checks = not profile.backend.proven
        if self.device.is_capturing():
            raise Unknown("a graph is being captured already")
        mask = kwargs.get("attention_mask")
        if mask is not None and (mask.dim() != 2 or mask.device != input_ids.device):
            raise Unknown("the mask is not a batch of sequences on the inputs' device")
        # Read now, as after the prefill it would mean a wait.
        self._has_gaps = mask is not None and bool((mask[:, 1:] < mask[:, :-1]).any())
        self._has_gaps |= mask is not None and mask.numel() > 0 and not mask[:, -1].all().item()
        self._is_users_cache = getattr(kwargs[CACHE], "_is_user_defined", False)
        self._keeps_cache = self._is_users_cache
        self._seat = kept.take(self.device)
        self._leaving = ExitStack()
        self._leaving.callback(kept.give_back, self._seat)
        self._state: Any = None
        self._step: CapturedStep | None = None
        self._stored: list[Tensor] = []  # the views in the user's cache
        self._has_views = False  # of buffers, in transformers' cache
        self._why_ordinary = ""

    def prefill(self, input_ids: Tensor, config: Any, longest: float) -> Tensor:
        """`longest` is the length of the ids at which generation ends, if not before."""
        self._longest = longest
        self._keeps_cache |= bool(config.return_dict_in_generate)
        text = self._model.config.get_text_config(decoder=True)
        self._last_position = getattr(text, "max_position_embeddings", None) or inf
        return self._note(self._model._prefill(input_ids, config, self.kwargs))

    def can_run_ahead(self, input_ids: Tensor) -> bool:
        """Whether the next pass is wanted unless a row ends, and is cheap and safe to drop."""
        return (
            self._step is not None
            and input_ids.shape[1] < self._longest
            and self._length < min(self._full, self._last_position)
            and not self._state.draws
            and not (self._step.shape.states and (self._keeps_cache or self._calls_user))
        )

    def forward(self, input_ids: Tensor, is_certain: bool) -> Tensor:
        """The logits after these ids. A pass that is not certain counts once it is confirmed."""
        if not self._why_ordinary and (self._step is None or self._length == self._full):
            self._begin_stretch(input_ids)
        if self._step is None:
            note(self._batch, "native", self._why_ordinary)
            given = self._model.prepare_inputs_for_generation(
                input_ids, next_sequence_length=1, **self.kwargs
            )
            outputs = self._model(**given, return_dict=True)
            self._has_views = False
            return self._note(outputs)
        logits = self._step.replay(input_ids[:, -1:])
        if is_certain:
            self.confirm()
        return logits

    def confirm(self) -> None:
        self._length += 1
        if self._is_users_cache:  # which the user's processors and criteria may look at
            self._step.store(self.kwargs[CACHE], self._length)  # type: ignore[union-attr]
            self._stored = self._cached()
        note(self._batch, "graph", "replayed")

    def leave_if_stale(self) -> bool:
        """Whether the user's code has just changed what the graph froze. The rest is ordinary."""
        if self._step is None or not self._calls_user:
            return False
        is_edited = self._is_users_cache and [*map(id, self._cached())] != [*map(id, self._stored)]
        with suppress(Unknown):
            if not is_edited and state_of(self._model, self._ids_device)[0] is self._state:
                return False
        self.kwargs = catch_up(self._model, self.kwargs, self._length - self._first)
        if is_edited:
            self._step = None  # storing it would undo the edit
        self._end_stretch()
        self._go_ordinary("the model or its cache was changed during the call")
        return True

    def _cached(self) -> list[Tensor]:
        layers = filter(has_keys, self.kwargs[CACHE].layers)
        return [each for layer in layers for each in (layer.keys, layer.values)]

    def close(self) -> None:
        with self._leaving:
            self._end_stretch()
            if self._has_views and self._keeps_cache:
                for layer in self.kwargs[CACHE].layers:
                    if has_keys(layer):
                        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
            self._has_views = False

    def _note(self, outputs: Any) -> Tensor:
        self.kwargs = self._model._update_model_kwargs_for_generation(outputs, self.kwargs)
        return outputs.logits[:, -1].to(self._ids_device)

    def _end_stretch(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.store(self.kwargs[CACHE], self._length)
            self._seat.keep((self._state.number, step.shape), step)

    def _begin_stretch(self, input_ids: Tensor) -> None:
        """Or else say why the rest of the call is ordinary."""
        previous = self._step
        if previous is not None:
            self.kwargs = catch_up(self._model, self.kwargs, self._length - self._first)
            if self._length < min(previous.shape.capacity, self._rope_changes):  # a window is full
                previous.store(self.kwargs[CACHE], self._length)
                self._step = None  # until it is whole again
                self._load(previous, inputs_of(self._model, input_ids, self.kwargs))
                self._step = previous
                return
            self._end_stretch()
            del previous  # its buffers are freed one by one as the next are filled
        try:
            self._find_step(input_ids)
        except Exception as error:
            self._go_ordinary(self._explain(error))

    def _go_ordinary(self, reason: str) -> None:
        self._why_ordinary = reason
        decoding = getattr(self._model, "_optimize_model_for_decode", nullcontext)  # to 5.17
        self._leaving.enter_context(decoding())

    def _explain(self, error: Exception) -> str:
        if isinstance(error, Unknown | Decline):
            return str(error)
        if is_out_of_memory(error):
            self._seat.steps.clear()
            kept.release()
            return "there is no memory for the buffers of a graph"
        if self._state is not None:
            self._state.failures += 1
        return f"the capture failed: {_cause(error)}"

    def _find_step(self, input_ids: Tensor) -> None:
        model = self._model
        self._state, self._weights = state_of(model, input_ids.device)
        state: State = self._state
        inputs = inputs_of(model, input_ids, self.kwargs)
        layers = forms_of(self.kwargs[CACHE], self._batch)
        states = recurrent.form_of(self.kwargs[CACHE], self._batch)
        length = length_of(self.kwargs[CACHE])
        if inputs.mask is not None and inputs.mask.shape != (self._batch, length + 1):
            raise Unknown("the mask is not as long as the cache")
        # Spare rows would change what dropout draws, and other inputs may have a row each.
        rows = self._batch if state.draws or inputs.tensors else sizes.rounded(self._batch)
        steps = max(1, self._longest - input_ids.shape[1])  # a program may have raised its limit
        slot_bytes = rows * sum(form.token_bytes for form in layers if form)
        capacity = sizes.capacity_for(length, length + steps, slot_bytes)
        # Phi-3 starts its cache anew at a certain length.
        last = input_ids.shape[1] + int(min(steps, capacity - length)) - 1
        inputs_of(model, input_ids[:, -1:].expand(-1, last), self.kwargs)
        left = state.short_positions and state.short_positions - int(inputs.positions.max())
        self._rope_changes = length + left if left > 0 else inf  # at that length
        for is_masked in (True,) if self._has_gaps else (False, True):
            shape = Shape(rows, capacity, layers, states, inputs.form, is_masked, left > 0)
            if not (reason := self._try(shape, inputs)):
                return
        raise Unknown(reason)

    def _try(self, shape: Shape, inputs: Inputs) -> str | None:
        """Load a step of that shape, capturing it if need be. Else say why there can be none."""
        state, model, cache = self._state, self._model, self.kwargs[CACHE]
        form = shape._replace(rows=0, capacity=0)
        if step := self._seat.steps.pop((state.number, shape), None):
            step.clear()
            self._load(step, inputs)
            self._step = step
            return None
        if shape.is_masked and state.handles_mask:
            return "it needs a mask, from which your own code may take the length"
        if not (
            form in state.findings or shape.is_masked or windows_tell_masks(model, shape.layers)
        ):
            state.findings[form] = "its masks are not told by its windows"
        if reason := state.findings.get(form):
            return reason
        if state.failures >= MOST_FAILURES:
            return "its capture has failed again and again"
        self._load(step := CapturedStep(shape, cache, inputs), inputs)
        capturer, run = self._seat.capturer, shape._replace(capacity=0)
        trials: list[Any] = [] if form in state.findings else [partial(self._rehearse, form)]
        # Under a mask, the libraries' attention may have to plan for each capacity.
        if run not in state.warmed or shape.is_masked:
            trials.append(lambda forward: forward())
        try:
            step.capture(model, cache, capturer, trials, state.draws, self._checks)
        except Unknown as unknown:
            state.findings[form] = str(unknown)
            return str(unknown)
        if state_of(model, inputs.tokens.device)[0] is not state:
            raise Unknown("another thread changed the model or its scope during the capture")
        state.warmed.add(run)
        note(self._batch, "graph", "captured")
        self._step = step
        return None

    def _rehearse(self, form: Shape, forward: Callable[[], Tensor]) -> None:
        before = fingerprint_of(self._model).marks
        try:
            rehearse(self._model, self._state.draws, forward)
        except Exception as error:
            if isinstance(error, Unknown) or is_out_of_memory(error):
                raise
            raise Unknown(f"its forward fails on a cache of fixed size: {_cause(error)}") from None
        if fingerprint_of(self._model).marks != before:
            raise Unknown("its forward changes the model, which a replay would not do")
        self._state.findings[form] = None

    def _load(self, step: CapturedStep, inputs: Inputs) -> None:
        self._first = self._length = length_of(self.kwargs[CACHE])
        self._has_views = True
        self._full = min(step.load(self.kwargs[CACHE], inputs), self._rope_changes)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
