"""Every registered op has the right tangent, called by its name or from an exported program."""

from functools import cache

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import hessian, jacfwd, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import opreg
from opreg import fused
from opreg.operators.moe.sort import sort_slots
from opreg.runtime.direct import library
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import all_workloads

F64 = torch.float64
STEP = 1e-6
CHOICES = "moe_sort", "sample"  # which have no derivative


def random(*shape):
    return torch.randn(shape, dtype=F64)


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


@cache
def sampled():
    """Of each custom op that takes floats, its least sample in fp64."""
    found = {}
    for workloads in all_workloads().values():
        for case in (*workloads.small, *[sample(0) for sample in workloads.samples]):
            if portable_ops()[case.op].reference and case.op not in {*found, *unusual(), *CHOICES}:
                found[case.op] = tree_map(
                    lambda x: x.double() if is_float(x) else x, case.arguments("cpu")
                )
    return {name: args for name, args in found.items() if any(map(is_float, args))}


def arguments():
    return sampled() | unusual()


@cache
def unusual():
    """Options and values that no sample has, and the ops that have no planner."""
    torch.manual_seed(0)
    x, y, weight, scale = random(3, 8), random(3, 8), random(8), random(3)
    ids, target = torch.tensor([[0, 2], [1, -1], [2, 1]]), torch.tensor([1, -100, 4])
    sources, slots, _ = sort_slots(ids, 3)
    maps, shares, rows = (slots, sources), random(3, 2), random(6, 8)
    q, k = random(1, 2, 3, 8), random(1, 1, 3, 8)
    turning = (random(1, 3, 4), random(1, 3, 4), weight, random(8))
    experts = (x, ids, shares, random(3, 8, 8), random(3, 8, 4), "silu")
    head = (x, random(5, 8), random(5), F64, target)
    loss, choice = (*head, None, None, -100, 3.0, 0.1), (*head, -100, 0.5, 3.0, 0.7)
    return {
        "add_rms_norm": (x, y, weight, 1e-6, 1.0, None),
        "cross_entropy": (x, target, -100, "mean", 3.0),
        "cross_entropy_backward": (x, target, random(2, 3), scale, -100, 3.0),
        "fused_rms_norm_backward": (y, x, weight, random(3, 8), 1e-6, 0.0, True, None),
        "geglu": (x, y, "tanh"),
        "geglu_backward": (random(3, 8), x, y, "none", True),
        "grouped_mm": (rows, random(2, 8, 4), torch.tensor([2, 6], dtype=torch.int32)),
        "linear_cross_entropy": (*loss, "mean", [True] * 3),
        "linear_cross_entropy_backward": (*loss, scale, [True] * 3),
        "merge_rows": (x, torch.tensor([2, 0, 2]), 4, 3),
        "moe_decode": experts,
        "moe_experts": experts,
        "moe_glu_backward": (random(6, 4), rows, *maps, shares, "gelu"),
        "moe_permute": (x, *maps),
        "moe_route": (x, 2, True, None),
        "moe_route_backward": (shares, x, ids % 3, False),
        "moe_sum": (random(3, 2, 8), ids),
        "moe_sum_into": (random(3, 2, 8), y),
        "moe_unpermute": (rows, *maps, shares),
        "moe_unpermute_backward": (x, rows, *maps, shares),
        "rescale": (x, random(), F64),
        "rotary": (q, k, *turning, 1e-6, False),
        "rotary_backward": (q.cos(), k.cos(), *turning, q, k, 1e-6, True, True),
        "swiglu": (x, None),
        "swiglu_backward": (random(3, 4), x, None, True),
        "take_rows": (x, torch.tensor([2, 7, 0])),
        "token_logprobs": (*choice, False),
        "token_logprobs_backward": (*choice, random(5, 3), random(4, 3), [True] * 3),
    }


def of_floats(name):
    """The op as a function from its floating-point arguments to such results, and the former."""
    args = arguments()[name]

    def function(*floats):
        given = iter(floats)
        filled = [next(given).clone() if is_float(arg) else arg for arg in args]
        results = getattr(torch.ops.opreg, name)(*filled)
        if name == "cross_entropy":  # its statistics count only as their sum
            return results[0], results[1].sum(0)
        return tuple(filter(is_float, tree_leaves(filled[1] if results is None else results)))

    return function, tuple(filter(is_float, args))


def differences(function, primals, tangents):
    ahead, behind = (
        function(*(x + step * dx for x, dx in zip(primals, tangents))) for step in (STEP, -STEP)
    )
    return tuple((a - b) / (2 * STEP) for a, b in zip(ahead, behind))


def by_jvp(function, primals, tangents):
    return jvp(function, primals, tangents)


def by_duals(function, primals, tangents):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, primals, tangents))
        pairs = [forward_ad.unpack_dual(each) for each in results]
    return [x for x, _ in pairs], [torch.zeros_like(x) if dx is None else dx for x, dx in pairs]


def test_every_local_op_is_walked():
    registered = {name.removeprefix("opreg::") for name in library.LIBRARY._op_defs}
    communicating = {name for name in registered if is_ordered(name)}
    assert registered - communicating - {*CHOICES, "without_plain_form"} == set(arguments())


def is_ordered(name):
    from torch._higher_order_ops.effects import has_effects

    op = getattr(torch.ops.opreg, name).default
    return has_effects(op, *[(), {}][: has_effects.__code__.co_argcount - 1])


@pytest.mark.parametrize("name", arguments())
@pytest.mark.parametrize("differentiate", [by_jvp, by_duals])
def test_tangents_are_the_differences(name, differentiate):
    function, primals = of_floats(name)
    tangents = tuple(map(torch.randn_like, primals))
    results, found = differentiate(function, primals, tangents)
    assert found[0].any()
    assert_close(results, function(*primals))
    assert_close(found, differences(function, primals, tangents), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", arguments())
def test_gradients_agree_with_tangents(name):
    function, primals = of_floats(name)
    tangents = tuple(map(torch.randn_like, primals))
    leaves = [each.clone().requires_grad_() for each in primals]
    result = function(*leaves)[0]
    upstream = torch.randn_like(result)
    grads = torch.autograd.grad(result, leaves, upstream, materialize_grads=True)
    expected = (jvp(function, primals, tangents)[1][0] * upstream).sum()
    assert_close(sum((grad * dx).sum() for grad, dx in zip(grads, tangents)), expected)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(8,), (3, 8, 8), (3, 8, 4), (5, 4)]
        self.weights = torch.nn.ParameterList(random(*shape) / 2 for shape in shapes)

    def forward(self, x):
        norm, gate_up, down, head = self.weights
        x = fused.add_rms_norm(fused.rms_norm(x, norm), x, norm)[0]
        shares, ids = fused.moe_route(x[:, :3], 2)
        y = fused.moe_experts(x, ids, shares, gate_up, down)
        x = fused.swiglu(opreg.moe_sum(torch.stack((x, y), 1)))
        target = torch.arange(2)
        return fused.linear_cross_entropy(x, head, target) + fused.cross_entropy(x, target)


@pytest.mark.parametrize("trains", [True, False])
def test_an_exported_program_transforms_as_its_source(trains):
    torch.manual_seed(0)
    block, x = Block().requires_grad_(trains), random(2, 8)
    program = torch.export.export(block, (x,))
    assert sum("opreg" in str(node.target) for node in program.graph.nodes) >= 8
    exported = program.module()
    for transform in (jacfwd, hessian):
        expected = transform(block)(x)
        assert expected.any()
        assert_close(transform(exported)(x), expected)
    batch = random(3, 2, 8)
    assert_close(vmap(exported)(batch), torch.stack([block(each) for each in batch]))


def test_an_op_without_a_plain_form_refuses_a_tangent():
    schema = "without_plain_form(Tensor[] xs) -> Tensor"
    op = library.register(schema, lambda xs: xs[0] * 2, lambda xs: torch.empty_like(xs[0]))
    x = random(3)
    for differentiate in (by_jvp, by_duals):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            differentiate(lambda x: (op([x]),), (x,), (x,))
        assert_close(differentiate(lambda y: (op([x]) * y,), (x,), (x,))[1][0], 2 * x * x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_that_begins_inside_compiled_code(backend, monkeypatch):
    monkeypatch.setattr(library, "_has_compiled_transforms", False)
    x, tangent, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)

    def residual(x):
        return torch.ops.opreg.fused_rms_norm(x, weight, 1e-6, 0.0, None) + x

    def differentiate(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(residual(forward_ad.make_dual(x, tangent))).tangent

    compiled = torch.compile(differentiate, backend=backend, fullgraph=True)
    with opreg.use(simulate=True, include=["fused_rms_norm"]):
        assert_close(compiled(x, tangent), jvp(residual, (x,), (tangent,))[1])
