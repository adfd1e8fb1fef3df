"""The one-sided transport signals with atomics on a peer's memory, which not every link has."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
import torch.distributed as dist

from opreg.distributed.agreement import payload_is_sent

NATIVE_ATOMICS = 3  # CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED


def check_atomics(device: torch.device, group: dist.ProcessGroup) -> None:
    """Raise on all ranks unless each one's card has atomics on the memory of every other."""
    cards = _visible_cards()
    own = cards[device.index]
    faults = [
        f"rank {group.rank()} has none on the card of rank {rank}"
        if card in cards
        else f"rank {group.rank()} cannot see the card of rank {rank}"
        for rank, card in enumerate(_gather(own, group))
        if card != own and not (card in cards and _has_atomics(device.index, cards.index(card)))
    ]
    if faults := [fault for each in _gather(faults, group) for fault in each]:
        payload_is_sent()
        raise RuntimeError(
            f'transport="one_sided" needs native atomics between the cards, as over NVLink, but '
            f'{faults[0]}. Use transport="collective".'
        )


def _visible_cards() -> list[str]:
    """By UUID, since ranks may number them differently."""
    return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


def _has_atomics(source: int, target: int) -> bool:
    driver, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    error = driver.cuDeviceGetP2PAttribute(ctypes.byref(answer), NATIVE_ATOMICS, source, target)
    return not error and bool(answer.value)


def _gather(value: object, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
