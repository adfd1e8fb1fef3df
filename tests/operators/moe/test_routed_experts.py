"""`routed_experts` against the router, the experts and the add that it stands for."""

import pytest
import torch

import opreg
from opreg import fused
from opreg.fused import expert_steps
from opreg.operators.moe.routed import routed_experts

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EXPERTS, HIDDEN, INNER = 7, 40, 24
each_case = pytest.mark.parametrize(
    ("tokens", "top_k", "normalize", "shares", "activation", "dtype"),
    [(1, 3, True, None, "silu", BF16), (2, 2, False, FP32, "gelu_tanh", FP16)],
)


def arguments(device, tokens, top_k, normalize, shares, activation, dtype):
    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    weights = random(EXPERTS, 2 * INNER, HIDDEN) / 6, random(EXPERTS, HIDDEN, INNER) / 5
    routing = random(tokens, EXPERTS), top_k, normalize, shares
    return (
        random(tokens, HIDDEN + 8)[:, :HIDDEN],
        *routing,
        *weights,
        activation,
        random(tokens, HIDDEN),
    )


@each_case
def test_it_gives_what_its_reference_gives(
    one_rig, tokens, top_k, normalize, shares, activation, dtype
):
    args = arguments(one_rig.device, tokens, top_k, normalize, shares, activation, dtype)
    for residual in (args[-1], None):
        with one_rig.use(include=["routed_experts"]), opreg.record() as log:
            found = routed_experts(*args[:-1], residual)
        assert [row.path for row in log.rows] == ["triton"]
        error, expected = 2 * torch.finfo(dtype).eps, routed_experts.reference(*args[:-1], residual)
        torch.testing.assert_close(found, expected, rtol=error, atol=error)


@each_case
def test_invariant_tokens_have_the_bits_of_the_grouped_experts(
    one_rig, tokens, top_k, normalize, shares, activation, dtype
):
    args = arguments(one_rig.device, tokens, top_k, normalize, shares, activation, dtype)
    x, logits, *_, gate_up, down, _, residual = args
    with one_rig.use(include=["routed_experts"], invariant=True), opreg.record() as log:
        weights, ids = fused.moe_route(logits, top_k, normalize=normalize, dtype=shares)
        grouped = expert_steps.forward(x, ids, weights, gate_up, down, activation)[0]
        assert routed_experts(*args).equal(residual + grouped)
    assert {"grouped_glu", "routed_experts"} <= {row.op for row in log.rows if row.path == "triton"}


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (1, lambda logits: logits[:, 1:], "logits must have shape"),
        (2, lambda _: EXPERTS + 1, "top_k must be from 1"),
        (5, lambda gate_up: gate_up.float(), "gate_up must be torch.bfloat16"),
        (7, lambda _: "relu", "no activation 'relu'"),
        (8, lambda residual: residual[:, 8:], "residual must have shape"),
    ],
)
def test_bad_arguments_are_named(one_rig, place, change, message):
    args = [*arguments(one_rig.device, 1, 2, True, None, "silu", BF16)]
    args[place] = change(args[place])
    with one_rig.use(), pytest.raises((TypeError, ValueError), match=message):
        routed_experts(*args)
