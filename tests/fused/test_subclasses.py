"""The fused functions and `moe_sum` on `DTensor`s in any placement, and on other subclasses."""

from functools import partial

import pytest
import torch
from ranks import all_raise, on_ranks
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import opreg
from opreg import fused
from opreg.runtime.direct.shards import HAS_SECOND_DERIVATIVES

TARGET = torch.tensor([[1, -100, 4], [0, 2, 2], [-100, -100, -100]])
IDS = torch.tensor([[0, 2], [1, -1], [2, 3]])


def normed_rotary(q, k, cos, sin, q_weight, k_weight):
    return fused.rotary(q, k, cos, sin, q_weight=q_weight, k_weight=k_weight)


def calls(dtype=torch.float64):
    """Odd sizes make uneven shards, and a size of 1 leaves a rank with none."""
    torch.manual_seed(0)

    def r(*shape):
        return torch.randn(shape, dtype=dtype)

    x, head = r(3, 3, 8), (r(5, 8), TARGET, r(5))
    return [
        (fused.rms_norm, x, r(8)),
        (fused.add_rms_norm, x, r(3, 3, 8), r(8)),
        (fused.swiglu, r(3, 6)),
        (fused.geglu, r(1, 5), r(1, 5)),
        (fused.rotary, r(3, 4, 3, 8), r(3, 1, 3, 8), r(1, 3, 4), r(1, 3, 4)),
        (normed_rotary, r(2, 3, 3, 8), r(2, 2, 3, 8), r(2, 3, 8), r(2, 3, 8), r(8), r(8)),
        (partial(fused.moe_route, top_k=2), r(3, 5)),
        (fused.moe_experts, r(3, 8), IDS, r(3, 2), r(3, 8, 8), r(3, 8, 4)),
        (fused.moe_experts, r(1, 8), IDS[:1], r(1, 2), r(1, 8, 8), r(1, 8, 4)),
        (opreg.moe_sum, x),
        (lambda x, *routing: opreg.moe_sum(x, None, *routing), r(3, 2, 5), IDS, IDS[1]),
        (partial(fused.cross_entropy, softcap=2.0), x, TARGET),
        (partial(fused.cross_entropy, reduction="sum"), x[:1], TARGET[:1]),
        (partial(fused.cross_entropy, reduction="none"), x, TARGET),
        (fused.linear_cross_entropy, x, *head),
        (partial(fused.linear_cross_entropy, reduction="none"), x, *head[:2]),
        (weighted_loss, x, TARGET, torch.tensor([1, 3, 2, 1, 1, 4, 2, 1])),
        (partial(fused.token_logprobs, temperature=0.7), x, *head[:2]),
    ]


def weighted_loss(x, target, weights):
    return fused.cross_entropy(x, target, class_weight=weights.float(), z_loss=0.1)


def step(function, args, whole=lambda tensor: tensor):
    """The results, and the gradients of a sum that weighs each of their elements differently."""
    args = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    results = [whole(each) for each in tree_leaves(function(*args))]
    loss = sum(each.sin().sum() for each in results if each.is_floating_point())
    grads = torch.autograd.grad(loss, [arg for arg in args if arg.requires_grad])
    return [*results, *map(whole, grads)]


def placed(tensor, mesh, *placements):
    from torch.distributed.tensor import DTensor, Partial, distribute_tensor

    if placements == (Partial(),):
        share = (0.25, 0.75)[mesh.get_rank()] if tensor.is_floating_point() else mesh.get_rank()
        return DTensor.from_local(tensor * share, mesh, placements)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def full(tensor):
    return tensor.full_tensor()


def check_every_placement(mesh):
    from torch.distributed.tensor import Partial, Replicate, Shard

    for function, *args in calls():
        expected = step(function, args)
        # Each argument in each placement among replicas, then all of them alike, then all unlike.
        options = [[Partial(), *map(Shard, range(arg.dim()))] for arg in args]
        layouts = [
            [placement if m == n else Replicate() for m in range(len(args))]
            for n, own in enumerate(options)
            for placement in own
        ]
        layouts += [[Replicate()] * len(args)]
        layouts += [
            [own[(first + n * shift) % len(own)] for n, own in enumerate(options)]
            for first in range(3)
            for shift in range(2)
        ]
        for layout in layouts:
            found = step(function, [placed(a, mesh, p) for a, p in zip(args, layout)], full)
            assert_close(found, expected, msg=lambda m: f"{function} {layout}: {m}")  # noqa: B023


def check_kernels_run_on_shards(mesh):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.debug import CommDebugMode

    for function, first, *others in calls(torch.float32):
        expected = function(first, *others)
        args = [placed(first, mesh, Shard(0)), *(placed(t, mesh, Replicate()) for t in others)]
        names = ["fused_rms_norm", "add_rms_norm", "glu", "rotary", "moe_route", "moe_decode"]
        options = {"include": [*names, "moe_sum", "cross_entropy"], "force": True}
        if len(first) == 1:
            continue
        scope = opreg.use(backend="portable", simulate=True, **options)
        with scope, opreg.record() as log, CommDebugMode() as traffic:
            found = function(*args)
        assert any(row.path == "triton" for row in log.rows), function
        for each in tree_leaves(found):
            assert each.placements == (Shard(0) if each.dim() else Replicate(),)
        assert not any("gather" in str(op) for op in traffic.get_comm_counts())
        assert_close(tree_map_only(torch.Tensor, full, found), expected, rtol=1e-4, atol=1e-4)


def check_the_rest(mesh):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import implicit_replication

    x, weight = calls()[0][1:]
    expected = functional.rms_norm(x, (8,), weight, 1e-6)
    rows, copies = placed(x, mesh, Shard(1)), placed(weight, mesh, Replicate())
    with all_raise(ValueError, r"weight must have shape \[8\], not \[3, 3, 8\]"):
        fused.rms_norm(rows, rows)
    with all_raise(TypeError, "all DTensors, or none"):
        fused.rms_norm(rows, weight)
    with implicit_replication():
        assert_close(full(fused.rms_norm(rows, weight)), expected)
    with torch.inference_mode():
        args = placed(x, mesh, Shard(1)), placed(weight, mesh, Replicate())
        assert_close(full(fused.rms_norm(*args)), expected)
    output = placed(torch.zeros_like(x[:, 0]), mesh, Shard(1))
    assert opreg.moe_sum(placed(x, mesh, Shard(0)), output) is output
    assert_close(full(output), x.sum(1))

    def projected(matrix, *args):  # which hands the experts' sum a partial gradient
        return fused.moe_experts(*args) @ matrix

    args = [torch.randn(8, 4, dtype=x.dtype), *calls()[7][1:]]
    layout = Shard(1), Replicate(), Replicate(), Replicate(), Shard(0), Shard(0)
    spread = [placed(arg, mesh, placement) for arg, placement in zip(args, layout)]
    assert_close(step(projected, spread, full), step(projected, args))

    def penalty(x, weight):
        return torch.autograd.grad(fused.rms_norm(x, weight).sin().sum(), x, create_graph=True)

    if HAS_SECOND_DERIVATIVES:
        assert_close(step(penalty, (rows, copies), full), step(penalty, (x, weight)))
    else:
        with all_raise(RuntimeError, "needs torch 2.12 or later for create_graph"):
            step(penalty, (rows, copies), full)

    def both(x, weight, target):
        return fused.cross_entropy(fused.rms_norm(x, weight), target)

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    even, target = x[:2, :2].contiguous(), TARGET[:2, :2].contiguous()
    args = placed(even, mesh, Shard(1)), copies, placed(target, mesh, Replicate())
    assert_close(step(compiled, args, full), step(both, (even, weight, target)))

    for shape in ((2, 1), (1, 2)):
        grid = init_device_mesh("cpu", shape)
        for function, *args in calls():
            spread = [placed(arg, grid, Shard(0), Shard(min(1, arg.dim() - 1))) for arg in args]
            assert_close(step(function, spread, full), step(function, args))


@on_ranks(2)
def test_dtensors():
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    check_every_placement(mesh)
    check_kernels_run_on_shards(mesh)
    check_the_rest(mesh)


class Wrapped(torch.Tensor):
    """Like a quantized tensor, it knows only PyTorch's own ops."""

    @staticmethod
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype
        )
        made.inner = inner
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.namespace != "aten":
            raise NotImplementedError(op)
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


def test_a_subclass_that_knows_only_pytorchs_ops():
    for function, *args in calls():
        found = step(function, map(Wrapped, args))
        assert_close([each.inner for each in found], step(function, args))


def test_a_weight_that_defines_its_own_linear_layer():
    class Halved(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result.as_subclass(torch.Tensor) / 2 if function is functional.linear else result

    x, weight = torch.randn(3, 3, 8), torch.randn(5, 8)
    found = fused.linear_cross_entropy(x, weight.as_subclass(Halved), TARGET)
    assert_close(found, fused.linear_cross_entropy(x, weight / 2, TARGET))


def test_jagged_tensors():
    parts, weight = [torch.randn(2, 8), torch.randn(3, 8)], torch.randn(8)
    x = torch.nested.nested_tensor(parts, layout=torch.jagged)
    for function in (
        lambda x: fused.rms_norm(x, weight),
        fused.swiglu,
        lambda x: fused.geglu(x, x),
    ):
        assert_close(function(x).values(), function(torch.cat(parts)))


@pytest.mark.only("fused_rms_norm")
def test_a_subclass_that_only_labels_a_tensor_keeps_the_kernel(one_rig):
    class Labelled(torch.nn.Parameter):
        pass

    x, weight = one_rig.random(4, 32), one_rig.random(32)
    found = one_rig.run(lambda: fused.rms_norm(x, Labelled(weight)))
    assert_close(found, functional.rms_norm(x, (32,), weight, 1e-6))


def test_subclasses_that_hand_any_op_on_are_known_by_their_names():
    from torch._subclasses import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    from opreg.models.logits import Logits
    from opreg.runtime.direct.subclasses import _defines_ops

    assert not any(map(_defines_ops, (FakeTensor, FunctionalTensor, AsyncCollectiveTensor, Logits)))
    assert _defines_ops(Wrapped)
