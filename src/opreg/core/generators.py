"""Keep a capture from disturbing the device's default generator, which other threads may use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock

import torch

# Before then a capture claims the generator, and draws outside the capture fail until it ends.
_CAPTURES_CLAIM = torch.__version__ < "2.13"
# Or one thread would put back another's throwaway numbers. No `fork_safe_lock`: it is held around
# captures, whose lock a fork takes first, so the two could wait for each other.
_throwing_away = Lock()


@contextmanager
def throwaway_numbers(device: torch.device, seed: int) -> Iterator[None]:
    """Draws inside are undone. From the program's own seed, another thread's would then repeat."""
    get, put = torch.get_rng_state, torch.set_rng_state
    if device.type != "cpu":
        runtime = torch.get_device_module(device)
        get = partial(runtime.get_rng_state, device)
        put = partial(runtime.set_rng_state, device=device)
    with _throwing_away:
        state, throwaway = get(), torch.Generator(device).manual_seed(seed)
        put(throwaway.get_state())
        try:
            yield
        finally:
            if throwaway.set_state(get()).initial_seed() == seed:  # else another thread has seeded
                put(state)


@contextmanager
def copy_to_claim(device: torch.device) -> Iterator[None]:
    """Around the start of a capture that draws nothing, so that others may draw during it."""
    if not (generator := _claimable(device)):
        yield
        return
    usual, copy = generator.graphsafe_get_state(), generator.clone_state()
    before, not_captured = _place(copy), torch.cuda.stream(torch.cuda.default_stream(device))
    generator.graphsafe_set_state(copy)
    try:
        yield
    finally:
        with not_captured:  # or PyTorch would not tell the copy's place
            if _place(copy) != before:  # another thread used it before it was claimed
                usual.set_state(copy.get_state())
            generator.graphsafe_set_state(usual)


def end_claim(device: torch.device) -> None:
    """Of a capture that failed, which would last for good."""
    if generator := _claimable(device):
        generator.graphsafe_set_state(generator.clone_state())


def _claimable(device: torch.device) -> torch.Generator | None:
    """Other vendors' generators may lack the methods."""
    is_claimed = _CAPTURES_CLAIM and device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_claimed else None


def _place(generator: torch.Generator) -> tuple[int, int]:
    return generator.initial_seed(), generator.get_offset()
