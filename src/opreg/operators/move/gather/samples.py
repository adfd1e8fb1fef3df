"""Log-probabilities, full random indices, token selection and KV-cache pruning."""

from functools import partial

import torch
from torch import Tensor

from opreg.operators.move.gather.function import gather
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
AT_THE_FLOOR = Goal(1.15)
AHEAD_OF_PEERS = Goal(1.15, speedup=1.2)


def _bytes_read(x: Tensor, dim: int, index: Tensor) -> int:
    return sector_bytes(index) + sector_bytes(x, lambda view: view.scatter_(dim, index, True))


def _label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def at_random(
    shape: tuple[int, ...],
    dim: int,
    picks: int | None = None,
    dtype: torch.dtype = BF16,
    transposed: bool = False,
    index_dtype: torch.dtype = torch.int64,
) -> Case:
    def build() -> tuple[Tensor, int, Tensor]:
        x = random(*shape[::-1], dtype=dtype).t() if transposed else random(*shape, dtype=dtype)
        picked = (*shape[:dim], picks or shape[dim], *shape[dim + 1 :])
        return x, dim, torch.randint(shape[dim], picked, dtype=index_dtype)

    name = f"{'transposed' if transposed else 'random'} {_label(shape)} dim {dim}"
    name += f" pick {picks}" * bool(picks) + f" {SHORT_NAMES[dtype]}"
    name += ", int32" * (index_dtype == torch.int32)
    goal = AHEAD_OF_PEERS if transposed or dim < len(shape) - 1 else AT_THE_FLOOR
    return Case("gather", name, torch.gather, build, _bytes_read, goal)


def expanded(shape: tuple[int, ...], picks: int, dtype: torch.dtype = BF16) -> Case:
    """Keep `picks` of the rows along the last dim but one."""

    def build() -> tuple[Tensor, int, Tensor]:
        kept = torch.rand(shape[:-1]).argsort(-1)[..., :picks].contiguous()
        return (
            random(*shape, dtype=dtype),
            len(shape) - 2,
            kept[..., None].expand(*kept.shape, shape[-1]),
        )

    name = f"expanded {_label(shape)} keep {picks} {SHORT_NAMES[dtype]}"
    return Case("gather", name, torch.gather, build, _bytes_read, AT_THE_FLOOR)


def _dense(layout: str, line_bytes: int, dtype: torch.dtype, size: int) -> Case:
    line = line_bytes // dtype.itemsize
    lines = max(1, size // line_bytes // 64 * 64 or size // line_bytes)
    if layout == "outer":
        return at_random((line, lines), 0, dtype=dtype)
    return at_random((lines, line), 1, dtype=dtype, transposed=layout == "transposed")


def _of_dtype(dtype: torch.dtype, dim: int, to: Mover) -> Tensor:
    return gather(to(whole_numbers(67, 67, dtype=dtype)), dim, to(torch.randint(67, (50, 61))))


WORKLOADS = Workloads(
    benchmarks=[
        at_random((8192, 32000), 1, picks=1),
        at_random((4096, 4096), 1),
        at_random((32768, 512), 1),
        at_random((3001, 5003), 1),
        at_random((1024, 16384), 1, dtype=FP16),
        at_random((512, 32000), 1),
        at_random((128, 128256), 1),
        at_random((4096, 4096), 1, dtype=FP32),
        at_random((8192, 4096), 1, index_dtype=torch.int32),
        at_random((8192, 8192), 1, picks=1024),
        at_random((8, 32, 2048, 128), 3, picks=64),
        at_random((4096, 4096), 0),
        at_random((512, 32768), 0),
        at_random((5003, 3001), 0),
        at_random((32768, 1024), 0),
        at_random((4096, 4096), 0, dtype=FP32),
        at_random((16, 1024, 1024), 1),
        at_random((4096, 4096), 1, transposed=True),
        at_random((4096, 4096), 0, transposed=True),
        at_random((16384, 1024), 1, transposed=True),
        at_random((3001, 5003), 1, transposed=True),
        at_random((1024, 16384), 1, transposed=True),
        at_random((4096, 4096), 1, dtype=FP32, transposed=True),
        expanded((8, 4096, 4096), 1024),
        expanded((3, 5001, 2880), 2500),
        expanded((8, 8, 8192, 128), 2048),
        expanded((4, 32, 4099, 64), 3000, FP16),
        expanded((4, 4096, 2048), 2048, FP32),
    ],
    samples=[
        lambda size: expanded((2, max(2, size // 6144), 3072), max(1, size // 12288)),
        lambda size: expanded((2, 6, max(2, size // 1536), 96), max(1, size // 2304)),
        lambda size: at_random((max(1, size // 2048), 6144), 1, picks=4),
        lambda size: at_random((max(1, size // 512), 3072), 1, picks=128),
        lambda size: at_random((max(1, size // 2048) * 16, 256), 0, picks=max(1, size // 2048)),
        *(
            partial(_dense, layout, line_bytes, dtype)
            for layout in ("inner", "outer", "transposed")
            for kib in (2, 4, 8, 16, 32, 64, 128, 256)
            for line_bytes, dtype in ((kib * 960, BF16), (kib * 640 + 2, BF16), (kib * 896, FP32))
        ),
        *(partial(_dense, layout, 384, BF16) for layout in ("inner", "outer", "transposed")),
    ],
    small=[at_random((8, 512), 1, picks=4), expanded((2, 64, 128), 8)],
    growing=lambda n: at_random((n, 64), 1, picks=4),
    edges=[
        *(
            Edge("gather", f"{dtype} by {way}", partial(_of_dtype, dtype, dim))
            for dtype in DTYPES
            for dim, way in enumerate(("element", "line"))
        ),
        Edge(
            "gather",
            "negative int32 indices",
            lambda to: gather(
                to(whole_numbers(9, 67)),
                1,
                to(torch.randint(-67, 67, (9, 99), dtype=torch.int32)),
                negative_indices=True,
            ),
        ),
        Edge(
            "gather",
            "rank 5, permuted",
            lambda to: gather(
                to(whole_numbers(3, 5, 7, 6, 11).permute(4, 2, 0, 3, 1)),
                2,
                to(torch.randint(3, (10, 7, 19, 5, 3))),
            ),
        ),
        Edge(
            "gather",
            "gather into a slice",
            lambda to: into_a_slice(
                lambda out: gather(
                    to(whole_numbers(5, 67)), 0, to(torch.randint(5, (10, 67))), out=out
                ),
                to,
            ),
        ),
        Edge(
            "gather",
            "gather past 2^31",
            lambda to: gather(far_apart(to, 64), 0, to(torch.full((2, 1), 2).expand(2, 64))),
        ),
    ],
)
