"""Combine's second transport: each row is stored straight into its owner's window."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opreg.core.torch_private import group_timeout
from opreg.distributed import blocks
from opreg.distributed.agreement import payload_is_sent
from opreg.distributed.channel import Channel, is_capturing
from opreg.distributed.route import Route
from opreg.operators.moe.unpermute import unpermute_rows
from opreg.operators.table.take_rows import look_up

TRANSPORTS = ("collective", "one_sided")


def window_for(channel: Channel, windows: dict[Any, Any], rows: Tensor, slots: int) -> Any:
    """One of `windows`, with `slots` places for such rows. All ranks make it, or none does."""
    from opreg.distributed.window import Window  # imports Triton

    row_bytes = rows.shape[1] * rows.element_size()
    key = rows.device.type, row_bytes
    window = windows.get(key)
    if window is None or window.rows < slots:
        if is_capturing(rows):
            raise RuntimeError("make one eager call with this transport before capture")
        group = channel.group
        capacity = 1 << max(slots - 1, 0).bit_length()  # so that growing is rare
        grown = Window(group, capacity, row_bytes, rows.device, group_timeout(group, rows.device))
        if window is not None and windows is channel.windows:
            window.close()
        elif window is not None:
            windows[key, window.rows] = window  # a captured graph may still use it
        window = windows[key] = grown
    return window


def put_and_sum(
    window: Any, rows: Tensor, addresses: Tensor, route: Route, weights: Tensor, keep: bool
) -> tuple[Tensor, Tensor]:
    """Send row i to slot `addresses[1, i]` of rank `addresses[0, i]`, and sum what arrives.

    With `keep`, also returns a copy of the rows that arrived, in the order of `route.sources`.
    """
    stored, slots = window.exchange(rows, addresses[0], addresses[1], route.slots >= 0)
    payload_is_sent()
    # Only a backward pass would read the sources.
    out = unpermute_rows(stored, slots, slots.new_empty(len(stored)), weights)
    if not keep:
        return out, rows.new_empty(0)
    return out, look_up(stored, blocks.pick(slots.view(-1), route.sources))


def check_punctual(channel: Channel, name: str, window: Any) -> None:
    late = [channel.name_rank(rank) for rank, missed in enumerate(window.late.tolist()) if missed]
    if late:
        raise RuntimeError(f"{name}: the rows of {', '.join(late)} did not arrive in time")
