"""Each pointwise op's values: special ones, mixed dtypes, and Python numbers."""

import itertools
import random
from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from rig import CARD, STANDARD_DTYPES, assert_identical, assert_kernels_ran

import opreg
from opreg.runtime.registry import portable_ops

aten = torch.ops.aten
BOOL, INT32, INT64 = torch.bool, torch.int32, torch.int64
FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FLOATS = (FP32, BF16, FP16, FP64)
INTEGERS = (INT32, torch.uint8, torch.int8, torch.int16, INT64)
NUMBERS, BITS, ANY = FLOATS + INTEGERS, (*INTEGERS, BOOL), tuple(STANDARD_DTYPES)


def nonzero(divide):
    return lambda a, b: divide(a, b if b.is_floating_point() else b + (b == 0))


def named(names, operands, dtypes, home=torch):
    return [(name, getattr(home, name), operands, dtypes) for name in names.split()]


# The op, a call of it, its number of tensors, and its dtypes.
CALLS = [
    *named("add mul maximum minimum eq ne lt le gt ge", 2, ANY),
    *named("logical_and logical_or logical_xor", 2, ANY),
    *named("logical_not reciprocal sqrt rsqrt sigmoid tanh erf sin cos", 1, ANY),
    *named("exp exp2 expm1 log log2 log10 log1p", 1, ANY),
    *named("bitwise_and bitwise_or bitwise_xor", 2, BITS),
    *named("bitwise_not", 1, BITS),
    *named("neg abs sign relu", 1, NUMBERS),
    *named("floor ceil trunc round", 1, FLOATS),
    *named("sub clamp_min clamp_max", 2, NUMBERS),
    *named("div", 2, ANY),
    *named("pow", 2, FLOATS),
    *named("clamp addcmul", 3, NUMBERS),
    *named("addcdiv lerp", 3, FLOATS),
    *named("silu gelu mish softplus elu leaky_relu", 1, FLOATS, F),
    *named("hardsigmoid hardswish", 1, FLOATS[:3], F),
    *named("silu_backward gelu_backward mish_backward", 2, FLOATS, aten),
    *named("sigmoid_backward tanh_backward", 2, FLOATS, aten),
    *named("hardsigmoid_backward hardswish_backward", 2, FLOATS[:3], aten),
    ("add", partial(torch.add, alpha=3), 2, NUMBERS),
    ("sub", partial(torch.sub, alpha=0.5), 2, FLOATS),
    ("div", nonzero(partial(torch.div, rounding_mode="trunc")), 2, (FP32, FP64, *INTEGERS)),
    ("div", nonzero(partial(torch.div, rounding_mode="floor")), 2, (FP32, FP64, *INTEGERS)),
    ("floor_divide", nonzero(torch.floor_divide), 2, (FP32, FP64, *INTEGERS)),
    ("fmod", nonzero(torch.fmod), 2, NUMBERS),
    ("remainder", nonzero(torch.remainder), 2, NUMBERS),
    *[("pow", partial(torch.pow, exponent=n), 1, NUMBERS) for n in (2, 3)],
    *[("pow", partial(torch.pow, exponent=n), 1, FLOATS) for n in (0.5, -0.5, -1, -2, 0, 1, 1.7)],
    ("clamp", partial(torch.clamp, min=1, max=7), 1, NUMBERS),
    ("clamp", partial(torch.clamp, max=0.3), 1, NUMBERS),
    ("lerp", partial(torch.lerp, weight=0.75), 2, FLOATS),
    ("addcmul", partial(torch.addcmul, value=-0.5), 3, FLOATS),
    ("gelu", partial(F.gelu, approximate="tanh"), 1, FLOATS),
    ("gelu_backward", partial(aten.gelu_backward, approximate="tanh"), 2, FLOATS),
    ("threshold_backward", lambda g, x: aten.threshold_backward(g, x, 0), 2, NUMBERS),
    ("leaky_relu_backward", lambda g, x: aten.leaky_relu_backward(g, x, 0.2, False), 2, FLOATS),
    (
        "native_dropout_backward",
        lambda g, x: aten.native_dropout_backward(g, x > 0, 1.25),
        2,
        FLOATS,
    ),
    ("softplus_backward", lambda g, x: aten.softplus_backward(g, x, 2, 10), 2, FLOATS),
    ("hardtanh_backward", lambda g, x: aten.hardtanh_backward(g, x, -1, 7), 2, FLOATS),
    ("elu_backward", lambda g, x: aten.elu_backward(g, 1.5, 2, 0.5, False, x), 2, FLOATS),
    ("elu_backward", lambda g, x: aten.elu_backward(g, 1.5, 2, 0.5, True, x), 2, FLOATS),
    ("where", lambda a, b, c: torch.where(a > 1, b, c), 3, ANY),
    ("masked_fill", lambda a, b: a.masked_fill(b > 1, 1), 2, ANY),
    ("fill_", lambda a: a.clone().fill_(1), 1, ANY),
    ("copy_", lambda a: torch.empty_like(a).copy_(a), 1, ANY),
]

ORDINARY = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -3.5, 7.0, 0.1, -0.993, 1e-3]
SPECIAL = [nan, inf, -inf, 20.5, -87.0, 88.5, -100.0, 1e-8, 12345.678, -3e4]


def values(dtype, operands):
    """Every combination of telling values. With several operands, none overflows on the way."""
    if dtype == BOOL:
        line = torch.tensor([False, True])
    elif dtype.is_floating_point:
        info = torch.finfo(dtype)
        extreme = [info.max, info.min, info.tiny, info.tiny / 4, -info.tiny / 4]
        chosen = {1: SPECIAL + extreme, 2: SPECIAL, 3: SPECIAL[:3]}[operands]
        line = torch.tensor(ORDINARY + chosen, dtype=FP64).to(dtype)
        if operands == 1:
            line = torch.cat([line, 4 * torch.randn(400).to(dtype)])
    else:
        info = torch.iinfo(dtype)
        line = torch.tensor([0, 1, 2, -1, 3, -7, 7, 100, -100, info.max, info.min + 1]).to(dtype)
    return [each.contiguous() for each in torch.meshgrid(*[line] * operands, indexing="ij")]


def some(rig, items, count, seed=""):
    """All of them for a card's own kernels, and otherwise a seeded choice."""
    items = list(items)
    return items if rig is CARD else random.Random(f"{rig}{seed}").sample(items, count)


def run(rig, name, call):
    with rig.use(include=[name]), opreg.record() as log:
        result = call()
    if not (rig.has_own_kernels and log.rows[-1].reason.startswith("the chip has no")):
        assert_kernels_ran(log)
    return result


def check(rig, name, call, *args):
    result, expected = run(rig, name, partial(call, *args)), call(*args)
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    if not CARD and result.dtype in (FP16, BF16):
        # Some CPU kernels round 16-bit floats on the way. To round only once is as good.
        once = call(*[x.float() if torch.is_tensor(x) else x for x in args]).to(result.dtype)
        expected = torch.where(result.isclose(once, 1e-3, 0, equal_nan=True), result, expected)
    try:
        torch.testing.assert_close(result, expected, equal_nan=True)
    except AssertionError as error:
        is_off = ~result.double().isclose(expected.double(), 1.3e-6, 1e-5, equal_nan=True)
        shown = [x.expand_as(result)[is_off][:8] for x in args if torch.is_tensor(x)]
        raise AssertionError(f"{shown}: {result[is_off][:8]}, {expected[is_off][:8]}") from error
    return result


def test_every_op_has_a_call():
    declared = {op.name for op in portable_ops().values() if op.family == "pointwise"}
    assert declared == {name for name, *_ in CALLS}


@pytest.mark.backends("portable", "ascend")
@pytest.mark.parametrize(("name", "call", "operands", "dtypes"), CALLS, ids=[c[0] for c in CALLS])
def test_special_values(rig, name, call, operands, dtypes):
    if len(dtypes) > 5 and name not in ("add", "lt", "div"):  # each dtype is a compile
        dtypes = [dtype for dtype in dtypes if dtype not in (torch.int8, torch.int16, INT64)]
    for dtype in some(rig, dtypes, 1 if rig.has_own_kernels else 3, name):
        tensors = [each.to(rig.device) for each in values(dtype, operands)]
        if name.endswith("_backward"):  # a large gradient only magnifies where a slope cancels
            tensors[0] = tensors[0].clamp(-7, 7)
        if name in ("hardswish_backward", "hardtanh_backward", "elu_backward") and not CARD:
            # The CPU's vector and scalar code disagree on NaN.
            tensors[1] = tensors[1].nan_to_num(0, inf, -inf)
        if name == "gelu" and not CARD:  # some CPUs overflow on the way, and give NaN for infinity
            is_huge = tensors[0] >= torch.finfo(dtype).max
            huge, tensors[0] = tensors[0][is_huge], tensors[0][~is_huge]
            assert_identical(run(rig, name, partial(call, huge)), huge)
        check(rig, name, call, *tensors)


@pytest.mark.parametrize(
    "name", ["neg", "abs", "sqrt", "floor", "ceil", "trunc", "round", "reciprocal"]
)
def test_zeros_and_denormals_are_exact(rig, name):
    x = torch.tensor([0.0, -0.0, 1e-40, 2e-38, -0.25, 0.5, 1.5, 2**23 - 0.5], device=rig.device)
    x = x[x >= 0] if name == "sqrt" else x
    rig.check(partial(getattr(torch, name), x), include=[name])


def test_casts_keep_every_bit(rig):
    for source, to in some(rig, itertools.permutations(STANDARD_DTYPES, 2), 20):
        (x,) = values(source, 1)
        if source.is_floating_point:
            # Ties of the second rounding; and only what an integer type can be said to wrap.
            x = torch.cat([x[x == x], torch.tensor([1 + 2**-8 + 2**-40], dtype=FP64).to(source)])
            x = x if to in (*FLOATS, BOOL) else x[x.abs() < 20_000]
        rig.check(partial(x.to(rig.device).to, to), include=["copy_"])


@pytest.mark.parametrize("name", ["add", "lt", "where"])
def test_promotion_of_tensors(one_rig, name):
    mask = one_rig.random(3, 16, dtype=BOOL)
    call = partial(torch.where, mask) if name == "where" else getattr(torch, name)
    pairs = itertools.product(STANDARD_DTYPES, STANDARD_DTYPES, [(16,), ()])
    for first, second, shape in random.Random(name).sample(list(pairs), 20 if CARD else 40):
        a = (one_rig.random(3, 16) * 9).abs().to(first)
        b = (one_rig.random(*shape) * 9).abs().to(second)
        check(one_rig, name, call, a, b)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "ge", "remainder"])
def test_promotion_of_numbers(one_rig, name):
    dtypes = (FP16, BF16, FP64, torch.uint8, INT64)
    for dtype, number in some(one_rig, itertools.product(dtypes, [3, 0.1]), 8, name):
        x = one_rig.random(40).mul(30).abs().add(1).to(dtype)
        check(one_rig, name, getattr(torch, name), x, number)
    check(one_rig, "sub", torch.rsub, x, 5)


def test_a_number_keeps_its_precision(one_rig):
    small = torch.full((16,), 1e-3, dtype=FP16, device=one_rig.device)
    assert check(one_rig, "mul", torch.mul, small, 65536.0).isfinite().all()
    doubles, longs = one_rig.random(16, dtype=FP64), one_rig.random(16, dtype=INT64) // 4
    one_rig.check(lambda: doubles * (1 + 2**-40), include=["mul"])
    one_rig.check(lambda: longs + (2**40 + 1), include=["add"])
    tenths = torch.full((16,), 0.1, dtype=BF16, device=one_rig.device)
    assert one_rig.check(lambda: tenths == 0.1, include=["eq"]).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_fill_has_the_bits_of_native(rig, dtype):
    x, mask = rig.random(4, 16, dtype=dtype), rig.random(4, 16, dtype=BOOL)
    for value in (0.0, -0.0, nan, -inf, 0.1, torch.finfo(dtype).min, 1e-7, 3, True):
        rig.check(partial(x.masked_fill, mask, value), include=["masked_fill"])


@pytest.mark.skipif(CARD is not None, reason="only the CPU takes two numbers")
def test_numbers_alone_go_native(one_rig):
    with one_rig.use():
        assert torch.add(2, 3, out=one_rig.random()).item() == 5


def test_where_devices_differ_the_result_is_that_of_this_one(one_rig):
    x, scale = one_rig.random(16, dtype=FP16) / 1000, one_rig.random().fill_(1e5)
    for call in (lambda: x.clamp(min=nan), lambda: x * scale, lambda: x * 1e6 / scale):
        with one_rig.use():
            result = call()
        torch.testing.assert_close(result, call(), equal_nan=True)


def test_a_number_as_the_base_of_a_power(one_rig):
    x = one_rig.random(16)
    expected = 2.0**x
    with one_rig.use(), opreg.record():
        torch.testing.assert_close(2.0**x, expected)


def test_the_default_dtype_is_followed(one_rig):
    x = one_rig.indices(9, 16, dtype=INT32)
    with one_rig.use(include=["mul", "exp"]), opreg.record() as log:
        before = [x * 0.5, x.exp()]
        torch.set_default_dtype(FP64)
        try:
            after = [x * 0.5, x.exp()]
        finally:
            torch.set_default_dtype(FP32)
    assert_kernels_ran(log)
    assert [each.dtype for each in before + after] == [FP32, FP32, FP64, FP64]
    assert_identical(after[0], x.double() * 0.5)


BAD_CALLS = {
    "shapes": lambda x, n, b: x + x[:3],
    "in place, broadcast": lambda x, n, b: x.add_(x.expand(2, 8).clone()),
    "in place, cast": lambda x, n, b: n.mul_(0.5),
    "in place, expanded": lambda x, n, b: x.expand(2, 8).mul_(2),
    "partial overlap": lambda x, n, b: x[1:].add_(x[:-1]),
    "out of a lower kind": lambda x, n, b: torch.add(x, x, out=n),
    "out of another dtype": lambda x, n, b: torch.neg(x, out=x.double()),
    "float alpha": lambda x, n, b: torch.add(n, n, alpha=0.5),
    "bool alpha": lambda x, n, b: torch.add(x, x, alpha=True),
    "sub of bools": lambda x, n, b: x - b,
    "neg of bools": lambda x, n, b: -b,
    "bitwise floats": lambda x, n, b: x & x,
    "rounding mode": lambda x, n, b: torch.div(x, x, rounding_mode="up"),
    "negative power": lambda x, n, b: n**-1,
    "integer addcdiv": lambda x, n, b: torch.addcdiv(x, n, n),
    "no bound": lambda x, n, b: torch.clamp(x),
    "fill overflows": lambda x, n, b: n.fill_(2**40),
    "masked fill overflows": lambda x, n, b: x.masked_fill(b, 1e300),
    "float mask": lambda x, n, b: x.masked_fill(x, 1),
    "value with a dim": lambda x, n, b: x.masked_fill(b, x),
    "approximation": lambda x, n, b: F.gelu(x, approximate="fast"),
    "integer silu": lambda x, n, b: F.silu(n),
    "copy of more": lambda x, n, b: x.copy_(x.expand(2, 8).clone()),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_errors_are_native(one_rig, call):
    tensors = [one_rig.random(8, dtype=dtype) for dtype in (FP32, INT32, BOOL)]
    one_rig.check_error(partial(call, *tensors))


@pytest.mark.skipif(CARD is not None, reason="only the CPU raises")
def test_integer_division_by_zero_raises(one_rig):
    one_rig.check_error(lambda: torch.arange(8) // torch.arange(8))
