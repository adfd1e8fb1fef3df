"""Lookups in a shard of an Engram table."""

from functools import partial

import torch
from torch import Tensor

from opreg.operators.table.functions import take_rows
from opreg.runtime.samples import Case, Workloads, random


def _plain(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.clamp(min=0)).masked_fill_(index[:, None] < 0, 0)


def _bytes_read(table: Tensor, index: Tensor) -> int:
    return len(index.unique()) * table[0].nbytes + index.nbytes


def lookups(count: int, width: int, rows: int) -> Case:
    def build() -> tuple[Tensor, Tensor]:
        return random(rows, width), torch.randint(-1, rows, (count,), dtype=torch.int32)

    name = f"{count} of {rows}x{width} bf16"
    return Case("take_rows", name, _plain, build, _bytes_read, ours=take_rows)


def _sample(width: int, size: int) -> Case:
    count = max(1, size // (2 * width))
    return lookups(count, width, 2 * count)


WORKLOADS = Workloads(
    benchmarks=[
        lookups(512 * 24, 128, 2**19),
        lookups(8192 * 24, 128, 2**19),
        lookups(32768, 2048, 2**17),
    ],
    samples=[partial(_sample, width) for width in (80, 256, 1280, 5120, 333)],
    small=[lookups(24, 128, 1000)],
    growing=lambda n: lookups(n, 128, 1000),
)
