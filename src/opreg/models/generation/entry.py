"""The methods that an accelerated model gets in place of transformers' decoding loops.

`generate` itself stays, and so prepares inputs, processors and criteria as it always does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from opreg.models.generation import kept
from opreg.models.generation.notes import note
from opreg.models.stock import is_own

LEAST_VERSION = 5, 17  # which marks the caches that users pass in, so that they get copies
_LOOPS = "transformers.generation.utils"
_ORDINARY = {
    "_beam_search": "beams reorder the cache",
    "_assisted_decoding": "assisted decoding takes several tokens a step",
}


def can_generate(kind: type) -> bool:
    """Whether it has transformers' own loop for sampling and greedy search."""
    return is_own(getattr(kind, "_sample", None), _LOOPS)


def methods_for(kind: Any) -> dict[str, Callable[..., Any]]:
    if not can_generate(kind):
        return {}

    @wraps(kind._sample)
    def sample(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not can_generate(kind):  # it has been patched since
            return kind._sample(model, *args, **kwargs)
        if _version_of_transformers() < LEAST_VERSION:
            note(len(args[0]), "native", "a graph needs transformers 5.17 or later")
            return kind._sample(model, *args, **kwargs)
        loop = import_module("opreg.models.generation.loop")  # which needs transformers
        return loop.sample(kind._sample, model, *args, **kwargs)

    @wraps(kind.train)
    def train(model: Any, mode: bool = True) -> Any:
        if mode:
            kept.release()
        return kind.train(model, mode)

    others = {name: _noting(kind, name) for name in _ORDINARY if hasattr(kind, name)}
    return {"_sample": sample, "train": train, **others}


def _version_of_transformers() -> tuple[int, ...]:
    return tuple(map(int, import_module("transformers").__version__.split(".")[:2]))


def _noting(kind: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(kind, name))
    def run(model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        note(len(input_ids), "native", _ORDINARY[name])
        return getattr(kind, name)(model, input_ids, *args, **kwargs)

    return run
