"""Embedding tables, tokens on their way to and from experts, KV caches and full random indices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.runtime.edges import (
    DTYPES,
    Edge,
    Mover,
    whole_numbers,
)
from opreg.runtime.samples import (
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    THRICE_EAGER,
    Case,
    Workloads,
    random,
    sector_bytes,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Shape = tuple[int, ...]
Draw = Callable[[int, int], Tensor]  # so many ids, below a bound


def uniform(count: int, bound: int) -> Tensor:
    return torch.randint(bound, (count,))


def zipf(count: int, bound: int) -> Tensor:
    """The n-th most common id comes about 1/n as often as the first, and may be any id."""
    ranks = (torch.rand(count) * torch.tensor(bound + 1.0).log()).exp().long() - 1
    return torch.randperm(bound)[ranks.clamp(0, bound - 1)]


def padded(count: int, bound: int) -> Tensor:
    """Half of all ids are the last."""
    return uniform(count, bound).masked_fill(torch.rand(count) < 0.5, bound - 1)


def even(count: int, bound: int) -> Tensor:
    """Each id as often as any other, as tokens sorted by expert are. Distinct if they can be."""
    return torch.randperm(max(count, bound))[:count] % bound


def _name(kind: str, shape: Shape, dim: int, count: int, draw: Draw, dtype: torch.dtype) -> str:
    label = "x".join(map(str, shape)) + f" dim {dim}" * bool(dim)
    return f"{kind} {label}, {count} {draw.__name__} {SHORT_NAMES[dtype]}"


def _resized(shape: Shape, dim: int, count: int) -> Shape:
    return (*shape[:dim], count, *shape[dim + 1 :])


def _touched(table: Tensor, dim: int, ids: Tensor) -> int:
    return sector_bytes(table, lambda view: view.index_fill_(dim, ids, True))


def lookup(
    op: str, shape: Shape, count: int, draw: Draw = uniform, dim: int = 0, dtype: torch.dtype = BF16
) -> Case:
    def build() -> tuple[Any, ...]:
        table, ids = random(*shape, dtype=dtype), draw(count, shape[dim])
        return (table, [*[None] * dim, ids]) if op == "index" else (table, dim, ids)

    def bytes_read(table: Tensor, *rest: Any) -> int:
        ids = rest[0][-1] if op == "index" else rest[1]
        return int(ids.nbytes) + _touched(table, dim, ids)

    function = torch.ops.aten.index.Tensor if op == "index" else torch.index_select
    name = _name(op, shape, dim, count, draw, dtype)
    return Case(op, name, function, build, bytes_read, NEAR_THE_FLOOR)


def embedding_backward(shape: Shape, count: int, draw: Draw, dtype: torch.dtype = BF16) -> Case:
    return Case(
        "embedding_dense_backward",
        _name("embedding backward", shape, 0, count, draw, dtype),
        torch.ops.aten.embedding_dense_backward.default,
        lambda: (random(count, shape[1], dtype=dtype), draw(count, shape[0]), shape[0], -1, False),
        lambda grad, ids, *_: grad.nbytes + ids.nbytes,
        THRICE_EAGER,
    )


def update(
    method: str,
    shape: Shape,
    count: int,
    draw: Draw,
    dim: int = 0,
    dtype: torch.dtype = BF16,
) -> Case:
    """Write or add whole slices. A scatter does so through an expanded index."""
    op, inplace = method.rstrip("_"), method.endswith("_")
    adds = op.endswith("add") or op == "index_put"
    sliced = _resized(shape, dim, count)

    def build() -> tuple[Any, ...]:
        table, values = random(*shape, dtype=dtype), random(*sliced, dtype=dtype)
        ids = draw(count, shape[dim])
        if op == "index_put":
            return table, [ids], values, True
        if op.startswith("scatter"):
            ids = ids.view(_resized((1,) * len(shape), dim, count)).expand(sliced)
        return table, dim, ids, values

    def bytes_read(table: Tensor, *rest: Any) -> int:
        index, values = (rest[0][0], rest[1]) if op == "index_put" else rest[1:]
        ids = index.as_strided((count,), (1,))
        if inplace:
            return int(ids.nbytes + values.nbytes) + (1 + adds) * _touched(table, dim, ids)
        overwritten = 0 if adds else _touched(table, dim, ids)
        return int(ids.nbytes + values.nbytes) + table.nbytes - overwritten

    name = _name(method + " expanded" * op.startswith("scatter"), shape, dim, count, draw, dtype)
    goal = THRICE_EAGER if op.endswith("add") else NEAR_THE_FLOOR
    return Case(op, name, getattr(Tensor, method), build, bytes_read, goal, inplace=inplace)


def by_element(method: str, shape: Shape, dim: int, count: int, dtype: torch.dtype = BF16) -> Case:
    """A scatter with an index for each element. Those of a plain one are distinct."""
    op, inplace = method.rstrip("_"), method.endswith("_")
    adds, picked = op == "scatter_add", _resized(shape, dim, count)

    def build() -> tuple[Any, ...]:
        if adds:
            index = torch.randint(shape[dim], picked)
        else:
            index = torch.rand(shape).argsort(dim).narrow(dim, 0, count).contiguous()
        return random(*shape, dtype=dtype), dim, index, random(*picked, dtype=dtype)

    def bytes_read(table: Tensor, dim: int, index: Tensor, values: Tensor) -> int:
        touched = sector_bytes(table, lambda view: view.scatter_(dim, index, True))
        return index.nbytes + values.nbytes + ((1 + adds) * touched if inplace else table.nbytes)

    name = _name(f"{method} random", shape, dim, count, uniform if adds else even, dtype)
    goal = THRICE_EAGER if adds else NEAR_THE_FLOOR
    return Case(op, name, getattr(Tensor, method), build, bytes_read, goal, inplace=inplace)


def points(shape: Shape, count: int) -> Case:
    """One element for each pair of indices."""

    def bytes_read(table: Tensor, ids: list[Tensor]) -> int:
        marks = table.new_ones((), dtype=torch.bool)
        return 2 * ids[0].nbytes + sector_bytes(table, lambda view: view.index_put_((*ids,), marks))

    return Case(
        "index",
        _name("index by pairs", shape, 0, count, uniform, BF16),
        torch.ops.aten.index.Tensor,
        lambda: (random(*shape), [uniform(count, size) for size in shape]),
        bytes_read,
        NEAR_THE_FLOOR,
    )


def _rows(
    make: Callable[..., Case], width: int, table: float, draw: Draw, size: int, **keywords: Any
) -> Case:
    """`size` bytes of rows, and a table of `table` times as many."""
    count = max(2, size // (width * keywords.get("dtype", BF16).itemsize))
    return make((max(2, int(count * table)), width), count, draw, **keywords)


def _elements(method: str, line: int, dim: int, dtype: torch.dtype, size: int) -> Case:
    lines = max(2, size // (line * dtype.itemsize))
    return by_element(method, (lines, line) if dim else (line, lines), dim, line, dtype)


def _index_select(dtype: torch.dtype, to: Mover) -> Tensor:
    return to(whole_numbers(67, 61, dtype=dtype)).index_select(0, to(torch.randint(67, (50,))))


WORKLOADS = Workloads(
    benchmarks=[
        lookup("index_select", (128256, 2048), 16384, zipf),
        lookup("index_select", (32, 8, 4099, 128), 2048, even, dim=2),
        lookup("index_select", (4096, 8192), 4096, dim=1),
        lookup("index", (4096, 2048), 32768, even),
        lookup("index", (8, 4096, 2880), 1500, even, dim=1),
        embedding_backward((32000, 4096), 8192, uniform),
        embedding_backward((32000, 4096), 32768, zipf),
        embedding_backward((50257, 768), 16384, zipf, FP32),
        embedding_backward((128256, 2048), 8192, zipf),
        embedding_backward((151936, 2048), 20001, padded),
        update("index_add_", (32000, 4096), 16384, uniform),
        update("index_add_", (128256, 2048), 32768, zipf),
        update("index_add_", (4096, 2048), 32768, even),
        update("index_add_", (8192, 7168), 2500, even, dtype=FP16),
        update("index_add_", (32000, 2880), 12001, zipf, dtype=FP32),
        update("index_add", (8192, 4096), 16384, even),
        update("index_put_", (4096, 2048), 32768, even),
        update("index_put_", (32768, 2048), 32768, even),
        update("scatter_add_", (8192, 4096), 16384, uniform),
        update("scatter_add", (8, 4096, 2048), 4096, zipf, dim=1),
        by_element("scatter_add_", (4096, 4096), 1, 4096),
        by_element("scatter_add_", (4096, 4096), 0, 4096),
        by_element("scatter_add_", (4096, 4096), 1, 4096, FP32),
        by_element("scatter_add", (4096, 32000), 1, 1),
        update("index_copy_", (65536, 1024), 32768, even),
        update("index_copy_", (8, 8, 8192, 128), 3000, even, dim=2),
        update("scatter", (16384, 4096), 8192, even),
        by_element("scatter_", (4096, 4096), 1, 4096),
        by_element("scatter", (512, 128256), 1, 50, FP32),
    ],
    samples=[
        partial(_rows, partial(lookup, "index_select"), 3072, 2, uniform),
        partial(_rows, partial(lookup, "index"), 1001, 2, uniform),
        lambda size: lookup("index_select", (6, max(2, size // 1152), 96), size // 1152, dim=1),
        lambda size: lookup("index", (max(2, size // 6144), 3072), 3072, dim=1),
        lambda size: lookup("index", (max(2, size // 8192), 40960), 4096, dim=1),
        lambda size: points((max(2, size // 6144), 3072), size // 8),
        partial(_rows, partial(update, "index_copy_"), 1536, 2, even),
        partial(_rows, partial(update, "scatter_"), 96, 2, even),
        partial(_elements, "scatter_", 3072, 1, BF16),
        partial(_elements, "scatter_", 6144, 0, BF16),
        partial(_rows, partial(update, "index_add_"), 1536, 1, zipf, dtype=FP32),
        partial(_elements, "scatter_add_", 6144, 0, FP32),
        partial(_elements, "scatter_add_", 3072, 1, BF16),
        partial(_elements, "scatter_add_", 6144, 0, BF16),
        partial(_elements, "scatter_add_", 49152, 1, BF16),
        partial(_rows, embedding_backward, 3072, 4, zipf),
        partial(_rows, partial(update, "index_add_"), 1536, 1 / 6, even),
        partial(_rows, partial(update, "index_add_"), 3072, 4, zipf),
        partial(_rows, partial(update, "index_put_"), 1536, 2, uniform),
        partial(_rows, partial(update, "index_add_"), 96, 1 / 2, uniform),
        lambda size: update("index_put_", (max(2, size // 512),), max(2, size // 512), uniform),
        lambda size: update("index_add_", (size // 16,), max(2, size // 512), uniform),
    ],
    small=[
        lookup("index_select", (32000, 512), 1),
        lookup("index", (4, 512), 32),
        update("index_add_", (4, 512), 8, uniform),
        update("index_copy_", (1, 8, 512, 64), 1, even, dim=2),
    ],
    growing=lambda n: lookup("index_select", (64, 64), n),
    edges=[Edge("index_select", f"{dtype}", partial(_index_select, dtype)) for dtype in DTYPES],
)
