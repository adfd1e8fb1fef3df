"""What transformers do between their matmuls, and layouts that other models bring."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.runtime.edges import (
    DTYPES,
    Edge,
    Mover,
    edges_of_rows,
    whole_numbers,
)
from opreg.runtime.samples import NEAR_THE_FLOOR, SHORT_NAMES, Case, Workloads, random, sector_bytes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "silu_backward": torch.ops.aten.silu_backward.default,
    "gelu_backward": torch.ops.aten.gelu_backward.default,
    "copy_": lambda x, source: x.copy_(source),
}


def _read(*args: Any) -> int:
    return sum(sector_bytes(each) for each in args if isinstance(each, Tensor))


def _case(op: str, name: str, build: Callable[[], tuple[Any, ...]]) -> Case:
    function = FUNCTIONS.get(op) or getattr(torch, op)
    return Case(op, name, function, build, _read, NEAR_THE_FLOOR, inplace=op == "copy_")


def _name(kind: str, shape: tuple[int, ...], dtype: torch.dtype = BF16) -> str:
    return f"{kind} {'x'.join(map(str, shape))} {SHORT_NAMES[dtype]}"


def same_shape(op: str, operands: int, *shape: int, dtype: torch.dtype = BF16) -> Case:
    def build() -> tuple[Tensor, ...]:
        return tuple(random(*shape, dtype=dtype) for _ in range(operands))

    return _case(op, _name("same shape", shape, dtype), build)


def with_number(op: str, number: float, *shape: int, dtype: torch.dtype = BF16) -> Case:
    name = _name(f"with {number}", shape, dtype)
    return _case(op, name, lambda: (random(*shape, dtype=dtype), number))


def mixed(*shape: int) -> Case:
    name = _name("fp32 and", shape)
    return _case("add", name, lambda: (random(*shape, dtype=FP32), random(*shape)))


def over_rows(rows: int, width: int, dtype: torch.dtype = BF16) -> Case:
    name = _name("over rows", (rows, width), dtype)
    return _case("mul", name, lambda: (random(width), random(rows, width, dtype=dtype)))


def over_columns(rows: int, width: int, dtype: torch.dtype = BF16) -> Case:
    name = _name("over columns", (rows, width), dtype)
    return _case(
        "mul", name, lambda: (random(rows, width, dtype=dtype), random(rows, 1, dtype=FP32))
    )


def _heads(batch: int, heads: int, tokens: int, width: int) -> Tensor:
    """As attention sees a projection's output."""
    return random(batch, tokens, heads, width).transpose(1, 2)


def rotary(*shape: int) -> Case:
    batch, _, tokens, width = shape
    name = _name("over heads", shape)
    return _case("mul", name, lambda: (_heads(*shape), random(batch, 1, tokens, width)))


def two_layouts(*shape: int) -> Case:
    return _case("add", _name("two layouts", shape), lambda: (_heads(*shape), random(*shape)))


def half_heads(*shape: int) -> Case:
    name = _name("half heads", shape)
    return _case("neg", name, lambda: (_heads(*shape)[..., shape[-1] // 2 :],))


def expanded(rows: int, width: int) -> Case:
    def build() -> tuple[Tensor, float]:
        return random(rows, 1, dtype=FP32).expand(rows, width), width

    return _case("div", _name("expanded gradient", (rows, width), FP32), build)


def stepped(rows: int, width: int) -> Case:
    name = _name("every other column", (rows, width))
    return _case("sigmoid", name, lambda: (random(rows, 2 * width)[:, ::2],))


def with_transpose(rows: int, width: int, dtype: torch.dtype = BF16) -> Case:
    def build() -> tuple[Tensor, Tensor]:
        return random(rows, width, dtype=dtype), random(width, rows, dtype=dtype).t()

    return _case("add", _name("one transposed", (rows, width), dtype), build)


def attention_mask(heads: int, tokens: int) -> Case:
    name = _name("mask over heads", (heads, tokens, tokens))
    return _case("add", name, lambda: (random(heads, tokens, tokens), random(tokens, tokens)))


def _copy(name: str, source: Callable[[], Tensor], dtype: torch.dtype) -> Case:
    def build() -> tuple[Tensor, Tensor]:
        values = source()
        return torch.empty(values.shape, dtype=dtype), values

    return _case("copy_", name, build)


def cast(source: torch.dtype, to: torch.dtype, *shape: int) -> Case:
    name = f"{_name('cast', shape, source)} to {SHORT_NAMES[to]}"
    return _copy(name, lambda: random(*shape, dtype=source), to)


def permuted(order: tuple[int, ...], *shape: int, dtype: torch.dtype = BF16) -> Case:
    name = _name(f"permuted {''.join(map(str, order))}", shape, dtype)
    return _copy(name, lambda: random(*shape, dtype=dtype).permute(order), dtype)


def repeat_kv(repeats: int, *shape: int) -> Case:
    name = _name(f"heads repeated {repeats} times", shape)
    return _copy(name, lambda: _heads(*shape).unsqueeze(2).expand(-1, -1, repeats, -1, -1), BF16)


def _row_mask(rows: int, width: int) -> Tensor:
    return torch.rand(rows, 1) < 0.5


def _triangle(rows: int, width: int) -> Tensor:
    return torch.ones(rows, width, dtype=torch.bool).triu(1)


def _scattered(rows: int, width: int) -> Tensor:
    return torch.rand(rows, width) < 0.5


MASKS = {"rows": _row_mask, "triangle": _triangle, "scattered": _scattered}


def _touched(x: Tensor, mask: Tensor, value: float) -> int:
    """The mask, each sector with a masked element, and again those that keep a part."""
    written = sector_bytes(x, lambda view: view.masked_fill_(mask, True))
    kept = sector_bytes(x, lambda view: view.masked_fill_(~mask, True))
    return mask.nbytes + written + max(0, written + kept - x.nbytes)


def masked(kind: str, *shape: int, inplace: bool = False) -> Case:
    name = _name(kind + " in place" * inplace, shape)
    case = _case("masked_fill", name, lambda: (random(*shape), MASKS[kind](*shape[-2:]), 0.0))
    if not inplace:
        return case
    return case._replace(function=_masked_fill_, bytes_read=_touched, inplace=True)


def _masked_fill_(x: Tensor, mask: Tensor, value: float) -> Tensor:
    return x.masked_fill_(mask, value)


def where(kind: str, *shape: int) -> Case:
    name = _name(kind, shape)
    return _case("where", name, lambda: (MASKS[kind](*shape[-2:]), random(*shape), random(*shape)))


def _rows(make: Callable[[int], Case], row_bytes: int, size: int) -> Case:
    return make(max(2, size // row_bytes // 8) * 8)


# Each makes a case of so many rows, and has the bytes of a row's result.
SAMPLES: list[tuple[Callable[[int], Case], int]] = [
    (lambda n: same_shape("add", 2, n, 256), 512),
    (lambda n: same_shape("silu", 1, n, 256), 512),
    (lambda n: cast(BF16, FP32, n, 256), 1024),
    (lambda n: cast(FP32, BF16, n, 256), 512),
    (lambda n: over_rows(n, 1536), 3072),
    (lambda n: over_columns(n, 3072, FP32), 12288),
    (lambda n: rotary(1, 12, n, 96), 2304),
    (lambda n: repeat_kv(3, 1, 4, n, 96), 2304),
    (lambda n: over_rows(n, 1531), 3062),
    (lambda n: stepped(n, 1536), 3072),
    (lambda n: masked("rows", n, 1536, inplace=True), 3072),
    (lambda n: masked("scattered", n, 1024, inplace=True), 2048),
    (lambda n: permuted((1, 0), n, 3072), 6144),
    (lambda n: with_transpose(n, 1536, FP32), 6144),
    (lambda n: permuted((1, 0), n + 1, 3071), 6142),
]


def _transposing(dtype: torch.dtype, to: Mover) -> Tensor:
    return to(whole_numbers(61, 67, dtype=dtype)).copy_(to(whole_numbers(67, 61, dtype=dtype)).t())


WORKLOADS = Workloads(
    benchmarks=[
        same_shape("add", 2, 8192, 4096),
        same_shape("mul", 2, 5000, 2881, dtype=FP32),
        same_shape("silu", 1, 8192, 8192),
        same_shape("gelu", 1, 8192, 4096, dtype=FP16),
        same_shape("silu_backward", 2, 4096, 8192),
        same_shape("gelu_backward", 2, 4096, 8192),
        with_number("pow", 2, 8192, 2048, dtype=FP32),
        with_number("gt", 0.5, 8192, 8192),
        mixed(8192, 2048),
        cast(BF16, FP32, 8192, 2048),
        cast(FP32, BF16, 8192, 4096),
        cast(FP16, BF16, 10001, 2881),
        over_rows(16384, 2048),
        over_rows(5000, 7168, FP32),
        over_rows(8192, 2881),
        over_columns(8192, 2048, FP32),
        over_columns(32768, 2048),
        over_columns(262144, 128, FP32),
        rotary(4, 32, 2048, 128),
        two_layouts(4, 32, 2048, 64),
        half_heads(8, 32, 2048, 128),
        expanded(16384, 2048),
        stepped(8192, 2880),
        attention_mask(8, 4096),
        repeat_kv(8, 4, 4, 4096, 128),
        permuted((0, 2, 1, 3), 4, 32, 2048, 128),
        permuted((1, 0), 8192, 4096),
        permuted((1, 0), 5001, 4097),
        permuted((0, 2, 3, 1), 64, 256, 56, 56, dtype=FP16),
        permuted((0, 3, 1, 2), 128, 224, 224, 3, dtype=FP32),
        with_transpose(4096, 4096, FP32),
        masked("rows", 32768, 2048),
        masked("rows", 65536, 2048, inplace=True),
        masked("triangle", 16, 2048, 2048, inplace=True),
        masked("scattered", 8192, 4096, inplace=True),
        where("triangle", 8, 2048, 2048),
    ],
    samples=[partial(_rows, make, row_bytes) for make, row_bytes in SAMPLES],
    small=[same_shape("add", 2, 1, 2048), over_columns(1, 2048, FP32), cast(BF16, FP32, 1, 2048)],
    growing=lambda n: over_rows(n, 64),
    edges=[
        *(
            Edge("copy_", f"{dtype} from a transpose", partial(_transposing, dtype))
            for dtype in DTYPES
        ),
        *edges_of_rows("mul", lambda x: x * x[:, :1]),
    ],
)
