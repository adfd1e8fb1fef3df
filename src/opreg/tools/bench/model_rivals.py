"""Other ways to speed a model up, each at its best. They change their process for good."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

COMPILING_THREADS = 8


def apply_liger(model: Any) -> None:
    """With its defaults, which include the fused loss and the fused experts."""
    from liger_kernel import transformers as liger

    getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)


def without_autotuning() -> AbstractContextManager[Any]:
    """Triton's autotuners compile their candidates side by side, and leave timing them for later.

    Liger's experts have 240 of them, which should be timed while no other process uses the card.
    """
    import triton.testing

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with ThreadPoolExecutor(COMPILING_THREADS) as threads, triton.AsyncCompileMode(threads):
            for config in tuner.configs:
                tuner.fn.run(*args, **kwargs | config.all_kwargs() | {"warmup": True})
        tuner.do_bench = partial(triton.testing.do_bench, warmup=2, rep=15)  # milliseconds
        return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

    return patch.object(triton.runtime.Autotuner, "run", run)


def compile_layers(model: Any, dynamic: bool) -> None:
    """Each decoder layer as a whole graph, which all of them share."""
    for number, layer in enumerate(model.base_model.layers):
        compiled = torch.compile(layer.forward, fullgraph=True, dynamic=dynamic)
        layer.forward = partial(_with_own_cache, compiled, number)


def _with_own_cache(
    forward: Callable[..., Tensor], number: int, *args: Any, **kwargs: Any
) -> Tensor:
    for name in ("past_key_values", "cache"):  # by the release of transformers
        if kwargs.get(name) is not None:
            kwargs[name] = _OwnCache(kwargs[name].layers[number])
    return forward(*args, **kwargs)


class _OwnCache:
    """One layer's part of a KV cache. Indexing the whole would compile a graph for each layer."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.layer.update(keys, values)
