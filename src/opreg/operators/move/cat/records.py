"""Hand the inputs' records to a kernel: as arguments if they are few, or else in a table."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from operator import mul
from typing import Any

import torch

from opreg.core.plan import OUT, TABLE, Launch, Plan, PointerTable
from opreg.operators.move.cat.problem import Cat

MAX_SLOTS = 8

# Starts, kinds, and then byte strides dim by dim; each has a value for every input.
Columns = list[tuple[int, ...]]


def slots_for(count: int) -> int:
    """How many records travel as arguments; 0 for a table. Each spare one costs both sides time."""
    return 2 if count <= 2 else 4 if count <= 4 else MAX_SLOTS if count <= MAX_SLOTS else 0


def kinds_of(traits: list[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """The distinct traits, in an order that is not the inputs', and each input's index there."""
    distinct = sorted(set(traits), key=str)
    return distinct, tuple(map(distinct.index, traits))


def columns_of(
    lengths: list[int], kinds: tuple[int, ...], itemsizes: list[int], dims: Iterable[Sequence[int]]
) -> Columns:
    columns = [(0, *accumulate(lengths[:-1])), kinds]
    for strides in dims:
        columns.append(tuple(map(mul, itemsizes, strides)))
    return columns


def plan_with_records(
    cat: Cat,
    shape_class: str,
    size: int,
    columns: Columns,
    kernel: Any,
    programs: int,
    word: torch.dtype,
    scalars: tuple[Any, ...],
    constants: dict[str, Any],
    wide: bool,
) -> Plan:
    """Put the records in front of a kernel's own arguments. It writes `word`s."""
    count = len(cat.inputs)
    slots = slots_for(count)
    constants["AXIS"], constants["TABLE"] = cat.axis, not slots
    if slots:
        sources = tuple(cat.positions)
        if spare := slots - count:
            # Spare slots start past every lane, so that none owns a place.
            padding = (2**63 - 1 if wide else 2**31 - 1,) * spare
            sources, columns = sources + (OUT,) * spare, [each + padding for each in columns]
        scalars = (count, tuple(columns), *scalars)
        launch = Launch(
            kernel, programs, (sources, OUT), (torch.int8, word), scalars, constants, wide
        )
        return Plan(cat.result, (launch,), shape_class, size)
    scalars = (count, 0, *scalars)
    launch = Launch(kernel, programs, (TABLE, OUT), (torch.int64, word), scalars, constants, wide)
    words = array("q" if wide else "i", chain.from_iterable(columns))
    return Plan(
        cat.result, (launch,), shape_class, size, PointerTable(cat.positions, words.tobytes())
    )
