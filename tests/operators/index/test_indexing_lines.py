"""The kernels that hold lines in shared memory. Without a card, NumPy stands in for their PTX."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from index_checks import check_sum, check_update, distinct, terms
from rig import CARD
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.core.device import Device
from opreg.operators.index.samples import by_element, lookup, uniform, update
from opreg.operators.move.gather.samples import at_random
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for

pytestmark = pytest.mark.only("indexing")
BF16, FP32 = torch.bfloat16, torch.float32


def padded_lines(tensor, gap, offset):
    wider = tensor.new_zeros(len(tensor), offset + tensor.shape[1] + gap)
    return wider[:, offset : offset + tensor.shape[1]].copy_(tensor)


@settings(max_examples=5)
@example(size=8200, count=3, gaps=[0, 0, 0], dtype=BF16)  # two programs to a line
@example(size=1000, count=5, gaps=[1, 0, 1], dtype=FP32)  # four lines to a program, and one over
@given(
    size=st.sampled_from([32, 1000, 4096, 4099, 8200]),
    count=st.sampled_from([1, 3, 5]),
    gaps=st.lists(st.sampled_from([0, 0, 1, 8]), min_size=3, max_size=3),
    dtype=st.sampled_from([BF16, FP32]),
)
def test_lines_of_any_length_and_alignment(on_chip, size, count, gaps, dtype):
    rig, picks = on_chip, size // 3 + 1
    table = padded_lines(terms(rig, count + gaps[2] % 2, size, dtype=dtype), *gaps[:2])
    values = padded_lines(terms(rig, count, picks, dtype=dtype), gaps[2], 0)
    index, repeating = distinct(rig, size, count, picks), rig.indices(size // 9, count, picks) * 9
    rig.check(lambda: table.scatter(1, index, values), "put_lines")
    check_update(rig, table, lambda table: table.scatter_(1, index, values), "put_lines")
    for method in (torch.scatter_add, torch.Tensor.scatter_add_):
        check_sum(rig, lambda x, v: method(x, 1, repeating, v), table, values, "add_lines")  # noqa: B023
    shared, part = repeating[0], table[:count]
    check_sum(rig, lambda x, v: x.index_add(1, shared, v, alpha=-2), part, values, "add_lines")
    wrapped = (slice(None), index[0] - size)
    check_update(rig, part, lambda x: x.__setitem__(wrapped, values), "put_lines")
    negative = (shared - size).int()
    rig.check(lambda: table[:, negative], "take_lines")


@pytest.mark.parametrize(
    ("shape", "dtype"), [((33, 70), BF16), ((1000, 16), BF16), ((2, 130, 36), FP32)], ids=str
)
def test_lines_that_lie_side_by_side(on_chip, shape, dtype):
    rig, (*batch, size, count) = on_chip, shape
    table = terms(rig, *shape, dtype=dtype)
    values = terms(rig, *batch, size - 9, count, dtype=dtype)
    index = rig.random(*shape).argsort(-2)[..., : size - 9, :]
    rig.check(lambda: table.scatter(-2, index, values), "put_lines")
    for method in (torch.scatter_add, torch.Tensor.scatter_add_):
        check_sum(rig, lambda x, v: method(x, -2, index // 5, v), table, values, "add_lines")  # noqa: B023


def test_batches_of_lines_that_do_not_merge(on_chip):
    table, values = terms(on_chip, 2, 5, 1024)[:, :4], terms(on_chip, 2, 4, 300)
    index = on_chip.indices(1024, 2, 4, 300)
    check_sum(on_chip, lambda x, v: x.scatter_add_(2, index, v), table, values, "add_lines")


@pytest.mark.skipif(CARD is not None, reason="a failed assertion ends a card's context")
@pytest.mark.parametrize("bad", [-1, 32, 2**32])
def test_a_bad_index_raises(on_chip, bad):
    table, index = terms(on_chip, 2, 32), torch.tensor([0, 1, 2, bad])
    on_chip.check_error(lambda: table.index_select(1, index))
    on_chip.check_error(lambda: table.index_copy(1, index, table[:, :4]))
    on_chip.check_error(lambda: table.index_add(1, index, table[:, :4]))


@pytest.mark.skipif(CARD is not None, reason="a card compiles it above")
def test_the_ptx_assembles(monkeypatch):
    monkeypatch.setattr(Device, "runs_ptx", True)
    monkeypatch.setattr(Device, "onchip_bytes", 192 * 1024)
    profile = profile_for(known_backends()["nvidia"], True, True, None)
    for case, access in (
        (by_element("scatter_add_", (4096, 4096), 0, 4096), "red.shared.add.f32"),
        (by_element("scatter", (2**22, 1001), 1, 999, FP32), "st.shared.b32"),
        (lookup("index_select", (64, 128), 64, dim=1), "cp.async.cg"),
        (at_random((5003, 3001), 0), "cp.async.ca"),
        (update("index_add_", (50257, 64), 4096, uniform), "match.any"),
    ):
        op = profile.ops[case.op]
        plan = case.plan(op, profile.target(op, torch.device("cpu")), case.arguments("meta"))
        compiled = compile_launch(plan.launches[0], GPUTarget("cuda", 90, 32))
        assert access in compiled.asm["ptx"]
        # Any more would leave the L1 cache its smallest size, which slows every load.
        assert 0 < compiled.metadata.shared <= 195 * 1024
