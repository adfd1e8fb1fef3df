"""What a stack gets when it asks transformers for a mask."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from opreg.models.contained import instructions_of
from opreg.models.stock import rebound, undecorated

CAUSAL, SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
MAKERS = CAUSAL, SLIDING, "create_chunked_causal_mask"
HOME = "transformers.masking_utils"
CACHES = "cache", "past_key_values"  # transformers 5.24 renamed the argument
UNCACHED = {"use_cache": False, "return_dict": True}  # how opreg calls a stack
_USUAL = {"config", "inputs_embeds", "attention_mask", "position_ids", *CACHES}

# For the call of a stack that is running. It takes transformers' function and its keywords.
maker: ContextVar[Callable[[Any, dict[str, Any]], Any]] = ContextVar("maker")


def makers_in(forward: Any) -> list[str]:
    named = {
        each.argval
        for each in instructions_of(undecorated(forward).__code__)
        if "GLOBAL" in each.opname
    }
    return [name for name in MAKERS if name in named]


def with_makers(forward: Any, file: Any) -> Any:
    """A copy of a stack's `forward` that leaves its masks to `maker`."""
    return rebound(forward, {name: partial(_make, file, name) for name in makers_in(forward)})


def _make(file: Any, name: str, *args: Any, **options: Any) -> Any:
    stock = getattr(file, name)
    return stock(*args, **options) if args else maker.get()(stock, options)


def of_stock(arguments: dict[str, Any], stock: Any, options: dict[str, Any]) -> Any:
    """Given even an empty cache, it would let the sequences of `cu_seq_lens_q` see each other."""
    cache = cache_in(options)
    if (
        arguments.get("cu_seq_lens_q") is not None
        and is_dynamic(cache)
        and not cache.get_seq_length()
    ):
        options = options | dict.fromkeys(options.keys() & CACHES)
    return stock(**options)


def has_overlay(options: dict[str, Any]) -> bool:
    return any(options[name] is not None for name in options.keys() - _USUAL)


def window_of(stock: Any, options: dict[str, Any]) -> tuple[bool, int | None]:
    """Whether the mask is causal and nothing else but for a window, and that window."""
    config, name = options["config"], stock.__name__
    window = getattr(config, "sliding_window", None) if name == SLIDING else None
    is_plain = (name == CAUSAL or type(window) is int) and getattr(config, "is_causal", True)
    return bool(is_plain) and not has_overlay(options), window


def cache_in(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def without_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in arguments.items() if name not in CACHES}


def is_dynamic(cache: Any) -> bool:
    """Whether it is the plain cache that grows, and gives each layer just the keys so far."""
    return (type(cache).__module__, type(cache).__name__) == (
        "transformers.cache_utils",
        "DynamicCache",
    )
