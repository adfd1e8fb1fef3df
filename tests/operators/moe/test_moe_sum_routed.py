"""`moe_sum` with `topk_ids` and `expert_map`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import far_apart, strided, twin, whole_storage
from rig import CARD

import opreg
from opreg.core.describe import specs_of
from opreg.plugin import Decline, override
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for

EXPERT_MAP = [0, -1, 1, -1]


def routed_call(rig, x, mapped, dtype=torch.int64):
    """Ids and a map, NaN in `x` where they say to skip it, and the sum of the rest."""
    ids = rig.indices(7, *x.shape[:2], dtype=dtype) - 1
    routed = ((ids == 0) | (ids == 2) if mapped else ids >= 0).unsqueeze(2)
    expert_map = torch.tensor(EXPERT_MAP, dtype=torch.int32, device=rig.device) if mapped else None
    expected = torch.where(routed, x, 0).double().sum(1).to(x.dtype)
    return torch.where(routed, x, float("nan")), ids, expert_map, expected


@settings(max_examples=40 if CARD else 10)
@given(data=st.data())
def test_any_layout(rig, data):
    shape = [data.draw(st.sampled_from(each)) for each in ([0, 1, 5], [1, 2, 9], [3, 64, 4104])]
    x = rig.random(*shape, dtype=data.draw(st.sampled_from([torch.bfloat16, torch.float32])))
    index_dtype = data.draw(st.sampled_from([torch.int32, torch.int64]))
    x, ids, expert_map, expected = routed_call(rig, x, data.draw(st.booleans()), index_dtype)
    x, ids = (data.draw(strided(each, may_expand=False)) for each in (x, ids))
    output = data.draw(strided(torch.ones_like(expected), may_expand=False))
    expected = twin(output).copy_(expected)
    assert rig.run(lambda: opreg.moe_sum(x, output, ids, expert_map)) is output
    torch.testing.assert_close(whole_storage(output), whole_storage(expected))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_past_int32_on_a_small_view(rig, dim):
    x, ids, _, expected = routed_call(rig, rig.random(3, 4, 8, dtype=torch.half), False)
    far = far_apart(x, dim)
    torch.testing.assert_close(rig.run(lambda: opreg.moe_sum(far, None, ids), "routed"), expected)


@pytest.mark.parametrize("mapped", [False, True])
def test_plain_pytorch_and_gradients(one_rig, mapped):
    x, ids, expert_map, expected = routed_call(one_rig, one_rig.random(9, 3, 8).double(), mapped)
    out = opreg.moe_sum(x.requires_grad_(), topk_ids=ids, expert_map=expert_map)
    torch.testing.assert_close(out, expected)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], (~x.isnan()).double())
    torch.library.opcheck(
        torch.ops.opreg.moe_sum.default, (x.nan_to_num().detach().requires_grad_(), ids, expert_map)
    )


def test_errors_name_the_argument(one_rig):
    x, ids = one_rig.random(3, 2, 4), one_rig.indices(4, 3, 2)
    for routing, error, message in [
        ((None, ids[0]), ValueError, "expert_map needs topk_ids"),
        ((ids.t(),), ValueError, r"topk_ids must have shape \[3, 2\], not \[2, 3\]"),
        ((ids.float(),), TypeError, "topk_ids must be torch.int32 or torch.int64"),
        ((ids, ids), ValueError, r"expert_map must have shape \[experts\]"),
        ((ids, [0, 1]), TypeError, "expert_map must be a tensor"),
        ((ids.to("meta"),), ValueError, "topk_ids is on meta"),
    ]:
        with one_rig.use(), pytest.raises(error, match=message):
            opreg.moe_sum(x, None, *routing)


def test_a_planner_that_knows_nothing_of_routing_still_works():
    profile = profile_for(known_backends()["portable"], True, True, None)
    shared = profile.ops["moe_sum"]

    @override(shared, classes=("top2", "top4", "top8", "any_k", "strided"))
    def older(target, input, *, out=None):
        return shared.plan(target, input, out=out)

    target = profile.target(older, torch.device("cpu"))
    x, ids = specs_of([torch.ones(3, 2, 8), torch.ones(3, 2).long()], [])
    assert older.plan(target, x).shape_class == "top2"
    with pytest.raises(Decline, match="does not take topk_ids"):
        older.plan(target, x, topk_ids=ids)
