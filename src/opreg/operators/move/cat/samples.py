"""Stacks of every layout, KV caches and rotary half heads."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opreg.operators.move.cat.function import cat
from opreg.runtime.edges import (
    DTYPES,
    Edge,
    Mover,
    far_apart,
    into_a_slice,
    whole_numbers,
)
from opreg.runtime.samples import SHORT_NAMES, Case, Goal, Workloads, random, sector_bytes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
AT_THE_FLOOR = Goal(1.08)


def _bytes_read(tensors: Sequence[Tensor], dim: int = 0) -> int:
    return sum(map(sector_bytes, tensors))


def _matrix(layout: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    if layout == "transposed":
        return random(width, rows, dtype=dtype).t()
    if layout == "sliced":
        return random(rows, 2 * width, dtype=dtype)[:, width:]
    return random(rows, width, dtype=dtype)


def vstack(
    layout: str,
    count: int,
    rows: int,
    width: int,
    dtypes: Sequence[torch.dtype] = (BF16,),
    ragged: bool = False,
) -> Case:
    def build() -> tuple[list[Tensor]]:
        heights = [rows // 2 + 1 + (i * 7919) % rows if ragged else rows for i in range(count)]
        return (
            [_matrix(layout, n, width, dtypes[i % len(dtypes)]) for i, n in enumerate(heights)],
        )

    kinds = "+".join(SHORT_NAMES[dtype] for dtype in dtypes)
    name = f"vstack {count} {layout} {'~' * ragged}{rows}x{width} {kinds}"
    goal = Goal(1.15) if layout == "transposed" else AT_THE_FLOOR
    return Case("cat", name, torch.vstack, build, _bytes_read, goal)


def side_by_side(rows: int, *widths: int) -> Case:
    def build() -> tuple[list[Tensor], int]:
        return [random(rows, width) for width in widths], 1

    listed = "+".join(map(str, widths)) if len(widths) < 5 else f"({len(widths)} of {widths[0]})"
    return Case("cat", f"last dim {rows}x{listed}", torch.cat, build, _bytes_read, AT_THE_FLOOR)


def kv_cache(batch: int, heads: int, tokens: int, width: int) -> Case:
    def build() -> tuple[list[Tensor], int]:
        new = random(batch, 1, heads, width).transpose(1, 2)
        return [random(batch, heads, tokens, width), new], 2

    name = f"KV cache {batch}x{heads}x{tokens}x{width}"
    return Case("cat", name, torch.cat, build, _bytes_read, AT_THE_FLOOR)


def rotary(batch: int, heads: int, tokens: int, width: int) -> Case:
    def build() -> tuple[list[Tensor], int]:
        q = random(batch, tokens, heads, width).transpose(1, 2)
        return [-q[..., width // 2 :], q[..., : width // 2]], 3

    name = f"rotary {batch}x{heads}x{tokens}x{width}"
    return Case("cat", name, torch.cat, build, _bytes_read, AT_THE_FLOOR)


def _stack(layout: str, count: int, width: int, dtypes: list[torch.dtype], size: int) -> Case:
    rows = max(1, size // (count * width * dtypes[-1].itemsize))
    # Transposed inputs are aligned if their height is.
    return vstack(layout, count, rows // 8 * 8 or rows, width, dtypes, ragged=width % 16 > 0)


def _of_dtypes(first: torch.dtype, second: torch.dtype, to: Mover) -> Tensor:
    return cat([to(whole_numbers(9, 67, dtype=first)), to(whole_numbers(9, 61, dtype=second))], 1)


WORKLOADS = Workloads(
    benchmarks=[
        vstack("contiguous", 2, 2048, 4096),
        vstack("contiguous", 2, 32768, 4096),
        vstack("contiguous", 5, 1500, 2880, ragged=True),
        vstack("contiguous", 3, 3001, 4097),
        vstack("contiguous", 4, 2048, 2048, [FP32]),
        vstack("contiguous", 32, 512, 4096),
        vstack("contiguous", 200, 64, 5120, ragged=True),
        vstack("contiguous", 1000, 32, 2048),
        vstack("contiguous", 100, 99, 4097),
        vstack("contiguous", 500, 4, 768),
        vstack("sliced", 4, 4096, 2048),
        vstack("sliced", 3, 3001, 4097),
        vstack("sliced", 64, 256, 2048, [FP16]),
        vstack("contiguous", 2, 4096, 4096, [BF16, FP32]),
        vstack("contiguous", 3, 2001, 4097, [FP16, BF16]),
        vstack("contiguous", 48, 128, 4096, [BF16, FP16, FP32]),
        vstack("transposed", 2, 4096, 4096),
        vstack("transposed", 4, 2000, 2880, [FP32]),
        vstack("transposed", 64, 128, 4096),
        vstack("transposed", 3, 3001, 4096),
        vstack("transposed", 3, 4096, 3001),
        vstack("transposed", 3, 3001, 4097),
        side_by_side(8192, 4096, 1024, 1024),
        side_by_side(262144, 67, 61),
        side_by_side(32768, *[64] * 16),
        kv_cache(8, 8, 4097, 128),
        kv_cache(1, 8, 1000, 64),
        rotary(2, 32, 4096, 128),
        rotary(4, 32, 3001, 64),
    ],
    samples=[
        *(
            partial(_stack, layout, count, width, dtypes)
            for count in (3, 24, 300)
            for layout, width, dtypes in [
                ("contiguous", 3072, [BF16]),
                ("contiguous", 3071, [BF16]),
                ("contiguous", 3072, [BF16, FP32]),
                ("sliced", 1536, [BF16]),
                ("sliced", 1531, [BF16]),
            ]
        ),
        partial(_stack, "transposed", 3, 3072, [BF16]),
        partial(_stack, "transposed", 24, 1536, [BF16]),
        partial(_stack, "transposed", 3, 3072, [FP32]),
        partial(_stack, "transposed", 3, 3080, [BF16]),
        partial(_stack, "transposed", 3, 3071, [BF16]),
        lambda size: kv_cache(2, 6, max(1, size // 2304), 96),
        lambda size: rotary(1, 24, max(1, size // 4608), 96),
        lambda size: side_by_side(max(1, size // 180), 51, 39),
    ],
    small=[
        vstack("contiguous", 2, 8, 512),
        vstack("contiguous", 3, 8, 512),
        kv_cache(1, 8, 100, 64),
    ],
    growing=lambda n: kv_cache(1, 2, n, 64),
    edges=[
        *(Edge("cat", f"{dtype}", partial(_of_dtypes, dtype, dtype)) for dtype in DTYPES),
        *(Edge("cat", f"{dtype} with bf16", partial(_of_dtypes, dtype, BF16)) for dtype in DTYPES),
        Edge(
            "cat",
            "an empty input of another rank",
            lambda to: cat([to(whole_numbers(0)), to(whole_numbers(1, 2, 3, 8))], -2),
        ),
        Edge("cat", "2,000 inputs", lambda to: cat(to(whole_numbers(4000, 8)).split(2))),
        Edge(
            "cat",
            "cat into a slice",
            lambda to: into_a_slice(lambda out: cat([to(whole_numbers(5, 67))] * 2, out=out), to),
        ),
        Edge("cat", "cat past 2^31", lambda to: cat([far_apart(to, 64)] * 2)),
    ],
)
