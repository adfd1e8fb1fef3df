"""Round batches and lengths up, so that few graphs serve all of them."""

from __future__ import annotations

SMALL = 2**28  # bytes of cache, up to which fewer graphs matter more than memory
LEAST, GRAIN = 256, 64  # slots
AHEAD = 1024  # tokens, for which a small cache has room


def rounded(count: int, grain: int = 1) -> int:
    """To one of four steps for each doubling, so at most a quarter is spare."""
    step = max(grain, 2 ** max(0, (count - 1).bit_length() - 3))
    return -(-count // step) * step


def capacity_for(length: int, longest: float, slot_bytes: int) -> int:
    """Room for the step after `length` tokens and for some more, but not for all that may come."""
    ahead = max(GRAIN, length // 8, min(AHEAD, SMALL // 2 // slot_bytes))
    wanted = int(max(length + 1, min(longest, length + ahead)))
    doubled = max(LEAST, 2 ** (wanted - 1).bit_length())
    return doubled if doubled * slot_bytes <= SMALL else rounded(wanted, GRAIN)


def window_capacity(window: int | None, capacity: int) -> int:
    """When these slots are full, the window's keys move to their start."""
    return capacity if window is None else min(capacity, rounded(window + LEAST, GRAIN))
