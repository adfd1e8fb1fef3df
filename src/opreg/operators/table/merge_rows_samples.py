"""An Engram table's backward: sort the ids, merge duplicates and sum their gradients."""

from functools import partial

import torch
from torch import Tensor

from opreg.operators.table.functions import merge_rows
from opreg.runtime.samples import THRICE_EAGER, Case, Workloads, random


def _plain(rows: Tensor, ids: Tensor, bound: int, size: int) -> tuple[Tensor, Tensor]:
    unique, inverse = ids.unique(return_inverse=True)
    precise = rows.to(torch.promote_types(rows.dtype, torch.float32))
    sums = precise.new_zeros(len(unique), rows.shape[1]).index_add_(0, inverse, precise)
    return sums.to(rows.dtype), unique


def _trimmed(result: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Ours has a fixed size, and pays for writing the zeros past its count."""
    return result if len(result) == 2 else (result[0][: result[2]], result[1][: result[2]])


def gradients(count: int, width: int, bound: int, zipf: bool) -> Case:
    def build() -> tuple[Tensor, Tensor, int, int]:
        # Under Zipf's law the logarithm of a rank is uniform. A hash then scatters the ranks.
        ranks = (bound ** torch.rand(count)).long() if zipf else torch.randint(bound, (count,))
        ids = (ranks * 2654435761 % bound).int()
        return random(count, width), ids, bound, count

    name = f"{count}x{width} bf16, {'Zipf' if zipf else 'uniform'} ids below {bound}"
    return Case(
        "merge_rows",
        name,
        _plain,
        build,
        lambda rows, ids, *_: rows.nbytes + ids.nbytes,
        THRICE_EAGER,
        merge_rows,
        compared=_trimmed,
    )


def _sample(width: int, zipf: bool, size: int) -> Case:
    return gradients(max(1, size // (8 * width)), width, 300_000, zipf)


WORKLOADS = Workloads(
    benchmarks=[
        gradients(count, width, 2**19, zipf)
        for count, width in [(512 * 24, 128), (4096 * 24, 128), (2**20, 128), (30_000, 1024)]
        for zipf in (False, True)
    ],
    samples=[
        partial(_sample, width, zipf) for width in (96, 256, 1280, 333) for zipf in (False, True)
    ],
    small=[gradients(24, 128, 1000, False)],
    growing=lambda n: gradients(n, 128, 1000, False),
)
