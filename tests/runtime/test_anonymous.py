"""`opreg run --record` saves none of the program's numbers, and its calls keep their kernels."""

import pytest
import torch
import torch.nn.functional as F
from toy_ops import register

import opreg
from opreg import fused
from opreg.core.plan import Decline
from opreg.formats.workload import file
from opreg.runtime import recorder, report, scopes
from opreg.tools.rebuild.plans import plan_all


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "at_exit", lambda function: None)
    monkeypatch.setattr(recorder.Recorder, "_keep_saving", lambda self: None)

    def record(scope, program):
        path = tmp_path / "w.yaml"
        path.unlink(missing_ok=True)
        with scope, report.attached(recorder.Recorder(path)) as saved, opreg.record() as log:
            program()
            saved.save()
            return path.read_text(), log.calls, file.load(path).calls, scopes.active().profile

    return record


def program_on(rig, real, whole):
    x, ids, weight = rig.random(4, 16), rig.indices(3, 4), rig.random(16)
    counts, mask, half, wide = ids + 1, x > 0, x.bfloat16(), x.double()
    backward = torch.ops.aten.embedding_dense_backward

    def program():
        x / real, real - x, x * whole, counts // whole, counts == whole, wide + real, x**real
        x.clone().fill_(real), x.masked_fill(mask, -real), torch.where(mask, x, real)
        x.clamp(-real, real), counts.clamp(max=whole), x.add(x, alpha=real), half * (real * 1e39)
        x.addcmul(x, x, value=real), x.lerp(x, real), F.leaky_relu(x, real), x * complex(real, 1)
        x.scatter(0, ids[:, None], real), x.index_add(0, ids, x, alpha=whole)
        F.layer_norm(x, [16], eps=real), backward(x, ids, 9000, whole, False)
        fused.rms_norm(x, weight, real), fused.cross_entropy(x, ids, ignore_index=whole)
        x**2, x**-0.5, x**3.0, x.topk(3, dim=0), x.sum(1), x.t().cumsum(0), wide * 0.0
        mask.clone().fill_(whole > 5000)

    return program


def test_the_file_is_the_same_whatever_the_data(one_rig, recording):
    first, *_ = recording(one_rig.use(), program_on(one_rig, 7.3137, 7177))
    second, *_ = recording(one_rig.use(), program_on(one_rig, 4.1929, 4243))
    assert "3137" not in first
    assert "7177" not in first
    assert first == second


def test_recorded_calls_reach_the_kernels_that_the_real_ones_did(one_rig, recording):
    _, real, saved, profile = recording(one_rig.use(), program_on(one_rig, 7.3137, 7177))

    def kernels(calls):
        planned, unusable = plan_all(calls, profile, torch.empty(0, device=one_rig.device).device)
        assert not unusable
        return {
            (call.op, each.plan.result, each.plan.shape_class, launch.variant, launch.programs)
            for call, each in planned
            for launch in each.plan.launches
        }

    assert kernels(saved) == kernels(real)
    assert len(kernels(real)) > 25
    assert sum(call.count for call in saved) == sum(call.count for call in real)


def test_numbers_go_also_where_no_planner_sees_the_call(one_rig, recording):
    x, weight = one_rig.random(4, 16), one_rig.random(16)
    text, *_ = recording(one_rig.use(include=[]), lambda: fused.rms_norm(x, weight, 7.3137))
    assert "fused_rms_norm" in text
    assert "3137" not in text


def test_a_users_op_gives_away_neither_integers_nor_a_reason_that_quotes_them(one_rig, recording):
    def roll(target, input, shifts, dims=()):
        raise Decline(f"{shifts[0]} is too far for float32")

    register(roll)
    x = one_rig.random(8)
    text, _, calls, _ = recording(one_rig.use(include=["roll"]), lambda: x.roll(7177))
    assert "7177" not in text
    assert {call.reason for call in calls} == {"N is too far for float32"}
