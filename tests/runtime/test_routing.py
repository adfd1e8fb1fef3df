"""A call's route, and so its bits, follow from its metadata alone."""

import random
from contextlib import suppress
from functools import partial

import pytest
import torch
from rig import bits, has_native
from sampled import meta, target_of

import opreg
from opreg.core import flags
from opreg.core.plan import Decline
from opreg.core.tensors import map_tensors, tensors_in
from opreg.runtime import profile, registry, scopes
from opreg.runtime.decide import Decider
from opreg.runtime.router import Router
from opreg.runtime.samples import all_workloads

functional = torch.nn.functional
# Classes differ, so that a call's neighbours in size fall on either side.
THRESHOLDS = (2**11, 2**13, 2**12, 2**14)


@pytest.fixture
def use(one_rig, config_file):
    """A scope that has seen no call, with small thresholds."""
    families = {op.config_name: op for op in registry.portable_ops().values() if op.overloads}
    configs = config_file(
        {
            name: {
                each: {"native_below": THRESHOLDS[n % 4], "measure_first": False}
                for n, each in enumerate(op.classes)
            }
            for name, op in families.items()
        }
    )

    def fresh():
        profile._profile.cache_clear()
        return one_rig.use(force=False, configs=configs)

    return fresh


def calls_on(rig):
    calls = []
    for rows in (1, 3, 4, 7, 8, 33):
        for width in (100, 513):
            x, row, ids = rig.random(rows, width), rig.random(width), rig.indices(rows, 2 * rows)
            calls += [
                partial(functional.layer_norm, x, (width,), row, row),
                partial(torch.softmax, x, 0),
                partial(torch.mean, x, -1),
                partial(torch.div, x, row),
                partial(functional.gelu, x.t()),
                partial(torch.index_select, x, 0, ids),
                partial(torch.cat, [x, x.half()]),
                partial(opreg.moe_sum, x.view(1, rows, width)),
            ]
    return calls


def outcome(call, recorded):
    if not recorded:
        return bits(call()).tolist(), None
    with opreg.record() as log:
        result = call()
    return bits(result).tolist(), [(row.op, row.path, row.reason, row.config) for row in log.rows]


def test_shuffling_or_recording_calls_changes_no_route_and_no_bit(one_rig, use):
    calls = calls_on(one_rig)
    with use():
        for call in calls:  # on a card, so that no kernel is still compiling below
            call()
        opreg.wait_for_kernels()
    runs = []
    for seed, recorded in enumerate((True, True, False)):
        order = random.Random(seed).sample(range(len(calls)), len(calls))
        with use():
            found = {number: outcome(calls[number], recorded) for number in order}
        runs.append([found[number] for number in range(len(calls))])
    assert runs[0] == runs[1]
    assert [each[0] for each in runs[0]] == [each[0] for each in runs[2]]
    paths = {(op, path) for _, rows in runs[0] for op, path, *_ in rows}
    ops = {"layer_norm", "softmax", "mean", "div", "gelu", "index_select", "cat"}
    assert paths >= {(op, path) for op in ops for path in ("triton", "native")}


def test_without_the_gate_the_routes_are_the_same(one_rig, use):
    x = one_rig.random(64, 100)
    with use():
        router = Router(scopes.active().profile.deciders["softmax"], torch._softmax)
        for rows in range(1, 64, 3):
            found = [
                outcome(partial(call, x[:rows], 1, False), True)
                for call in (torch._softmax, router.route)
            ]
            assert [(data, rows[0][1]) for data, rows in found[:1]] == [
                (data, rows[0][1]) for data, rows in found[1:]
            ]


PATCHED = [
    case
    for workloads in all_workloads().values()
    for sample in workloads.samples
    if registry.portable_ops()[(case := sample(2**16)).op].overloads and has_native(case.op)
]
PROMOTING = [
    ("div", (meta(999, dtype=torch.int8), meta(999, dtype=torch.int8))),
    ("add", (meta(99, 1), meta(99, dtype=torch.half))),
    ("add", (meta(999, dtype=torch.bool), 3)),
    ("cat", ([meta(999), meta(999, dtype=torch.half)],)),
    ("cat", ([meta(99, 99).t()] * 12,)),
    ("cat", ([meta(99)] * 2 + [meta(0)] * 12,)),
    ("cat", ([meta(99, 99)] * 12,)),
    ("cat", ([meta(99, 99)] * 12 + [meta(99, 200)[:, :99]],)),
]


@pytest.mark.parametrize("number", range(len(PATCHED) + len(PROMOTING)))
def test_the_quick_bound_never_calls_small_what_the_planner_would_take(
    one_rig, monkeypatch, number
):
    if number < len(PATCHED):
        case = PATCHED[number]
        op, function, args = case.op, case.function, case.arguments(one_rig.device)
    else:
        op, args = PROMOTING[number - len(PATCHED)]
        function = getattr(torch, op)
        args = map_tensors(lambda t: torch.empty_like(t, device=one_rig.device).fill_(1), args)
    sizes, choose = [], Decider.choose

    def noting(self, *call):
        sizes.append(choose(self, *call).planned.plan.size)
        return choose(self, *call)._replace(why_native="only looking")

    monkeypatch.setattr(Decider, "choose", noting)
    for floor in (lambda *_: 0, lambda *_: int(sizes[0])):
        monkeypatch.setattr(Decider, "floor", floor)
        profile._profile.cache_clear()
        with one_rig.use(include=[registry.OneOp(op)]), opreg.record() as log:
            assert tensors_in(function(*args))
        assert log.rows[0].reason == "only looking"
    profile._profile.cache_clear()


def test_an_op_whose_planner_reads_the_flags_says_so(monkeypatch):
    ops, readers, switches = registry.portable_ops(), set(), flags.sdpa_switches()
    for case in (sample(2**22) for each in all_workloads().values() for sample in each.samples):
        monkeypatch.setattr(flags, "sdpa_switches", lambda op=case.op: readers.add(op) or switches)
        with suppress(Decline):
            case.plan(ops[case.op], target_of("nvidia", ops[case.op]), case.arguments("meta"))
    monkeypatch.undo()
    assert "mm" in readers
    assert [name for name in readers if not ops[name].reads_flags] == []
