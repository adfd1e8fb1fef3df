"""`thin_linear` against the separate steps that it stands for."""

import pytest
import torch
from offline import plan_for, ptx_of
from sampled import distinct, meta, target_of
from torch.nn.functional import linear

import opreg
from opreg import fused
from opreg.core.describe import specs_of
from opreg.core.device import Device
from opreg.operators.matmul.thin_linear.op import thin_linear
from opreg.operators.matmul.thin_linear.reference import Layers
from opreg.runtime.direct.dispatch import has_kernel
from opreg.runtime.planned import plan_specs

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEPTH = 296


def layers(device, rows, widths, has, dtype=BF16, rank=6):
    """`has` names the options. With "autocast", all that may be is in fp32. "not_1" leaves the
    second weight without LoRA.
    """

    def random(*shape, dtype=FP32 if "autocast" in has else dtype):
        return (torch.randn(shape, device=device) * shape[-1] ** -(len(shape) / 2 - 0.5)).to(dtype)

    x = torch.full((rows + 1, DEPTH + 8), torch.nan, device=device)
    x[:rows, :DEPTH].normal_()
    x = x.to(FP32 if {"autocast", "norm"} <= {*has} else dtype)[:rows, :DEPTH]
    a = Layers.plain(x, [random(each, DEPTH) for each in widths], eps=1e-3, offset=0.5)
    a = a._replace(activation=next((each for each in ("silu", "gelu_tanh") if each in has), None))
    if "bias" in has:
        a = a._replace(biases=[random(each) for each in widths])
    if "lora" in has:
        adapted = [f"not_{place}" not in has for place in range(len(widths))]
        downs = [random(rank, DEPTH, dtype=FP32) if each else None for each in adapted]
        ups = [random(n, rank, dtype=FP32) if each else None for n, each in zip(widths, adapted)]
        a = a._replace(downs=downs, ups=ups, scale=0.7)
    if "norm" in has or "late_norm" in has:
        a = a._replace(norm=random(DEPTH if "norm" in has else widths[0]))
    return a._replace(
        norms_result="late_norm" in has,
        residual=random(rows, sum(a.widths)) * 4 if "residual" in has else None,
        autocast=dtype if "autocast" in has else None,
    )


def separately(a):
    def norm(x):
        return fused.rms_norm(x, a.norm, a.eps, offset=a.offset, dtype=a.dtype)

    x, outputs = norm(a.x) if a.norms_x else a.x, []
    for weight, bias, down, up in zip(a.weights, a.biases, a.downs, a.ups):
        y = linear(x, weight.to(a.dtype), None if bias is None else bias.to(a.dtype))
        if down is not None:
            y.addmm_(linear(x, down.to(a.dtype)), up.to(a.dtype).T, alpha=a.scale)
        outputs.append(y)
    gate = {"silu": fused.swiglu, "gelu_tanh": fused.geglu}.get(a.activation)
    y = gate(*outputs) if gate else torch.cat(outputs, 1)
    y = norm(y) if a.norms_result else y
    return y if a.residual is None else y + a.residual, x if a.norms_x else None


CASES = [
    (1, (40, 13, 13), "norm bias lora not_1", BF16),
    (5, (70, 130, 66), "lora not_0 residual", FP16),
    (1, (70, 70), "lora not_0 silu", BF16),
    (2, (70, 70), "lora not_1 silu residual", FP16),
    (3, (24, 9, 35), "norm bias", FP16),
    (1, (21, 21), "norm silu", FP16),
    (11, (21, 21), "norm bias lora gelu_tanh", BF16),
    (1, (19, 19), "norm bias lora silu autocast", BF16),
    (2, (37,), "residual bias autocast", BF16),
    (1, (40,), "late_norm residual", BF16),
    (20, (40,), "late_norm residual lora", BF16),
    (50, (24,), "residual", BF16),
]
each_case = pytest.mark.parametrize(("rows", "widths", "has", "dtype"), CASES, ids=str)


@each_case
def test_it_gives_what_its_reference_gives(one_rig, rows, widths, has, dtype):
    a = layers(one_rig.device, rows, widths, has.split(), dtype)
    with one_rig.use(include=["thin_linear"]), opreg.record() as log:
        found = thin_linear(*a)
    assert [row.path for row in log.rows] == ["triton"]
    error = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, thin_linear.reference(*a), rtol=error, atol=2 * error)


@each_case
def test_invariant_rows_have_the_bits_of_the_separate_ops(one_rig, rows, widths, has, dtype):
    a = layers(one_rig.device, rows, widths, has.split(), dtype)
    with one_rig.use(include=["thin_linear"], invariant=True), opreg.record() as log:
        found, expected = thin_linear(*a), separately(a)
    assert {row.path for row in log.rows} == {"triton"}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda a: {"x": a.x.float(), "weights": [each.float() for each in a.weights]},
        lambda a: {"x": a.x.T.contiguous().T},
        lambda a: {"weights": [each.T.contiguous().T for each in a.weights]},
        lambda a: {"biases": [a.weights[0][:, 0].clone(), None]},
        lambda a: {"x": a.x.repeat(100, 1)},
    ],
)
def test_the_reference_takes_what_the_kernel_cannot(one_rig, change):
    a = layers(one_rig.device, 2, (16, 16), [])
    odd = a._replace(**change(a))
    with one_rig.use(include=["thin_linear"]):
        assert has_kernel("thin_linear", *a)
        assert not has_kernel("thin_linear", *odd)
        assert thin_linear(*odd)[0].equal(separately(odd)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"weights": []}, "must be as long"),
        (lambda a: {"x": a.x[:, :8]}, "a weight must have shape"),
        (lambda a: {"activation": "silu"}, "two weights of one shape"),
        (lambda a: {"activation": "tanh"}, "no activation 'tanh'"),
        (lambda a: {"residual": a.x}, "residual must have shape"),
        (lambda a: {"norm": a.x[0, :8]}, "norm must have shape"),
        (lambda a: {"downs": a.weights}, "an up must be a tensor"),
    ],
)
def test_bad_arguments_are_named(one_rig, change, message):
    a = layers(one_rig.device, 2, (16, 8), [])
    with one_rig.use(), pytest.raises((TypeError, ValueError), match=message):
        thin_linear(*a._replace(**change(a)))


def test_a_weight_gets_its_gradient(one_rig):
    a = layers(one_rig.device, 2, (16,), [])
    weight = a.weights[0].requires_grad_()
    with one_rig.use(include=["thin_linear"]):
        thin_linear(*a)[0].sum().backward()
    assert weight.grad.equal(*torch.autograd.grad(linear(a.x, weight).sum(), weight))


@pytest.mark.parametrize(("rows", "has"), [(1, "autocast"), (40, "")])
def test_the_fullest_launches_fit_a_card(rows, has, monkeypatch):
    monkeypatch.setattr(Device, "looks_ahead", True)
    a = layers("meta", rows, (8192, 8192), f"norm bias lora silu residual {has}".split(), rank=128)
    op = thin_linear.op
    plan = plan_specs(op, target_of("nvidia", op), specs_of(a, []), {}, False).plan
    *_, product, lora = map(ptx_of, plan.launches)
    assert "cp.async" in product
    assert "griddepcontrol.wait" in lora


@pytest.mark.parametrize("has", ["", "autocast"])
def test_the_invariant_modes_own_tile_fits_a_card(has):
    a = layers("meta", 1, (64, 64), f"norm bias lora silu residual {has}".split(), rank=128)
    op = thin_linear.op
    target = target_of("nvidia", op)._replace(invariant=True)
    plan = plan_specs(op, target, specs_of(a, []), {}, False).plan
    assert plan.shape_class == "one_unsplit"
    assert all("mma" in ptx_of(each) for each in plan.launches)


def test_a_new_batch_or_width_compiles_nothing_within_its_class():
    plans = [
        plan_for("thin_linear", *Layers.plain(meta(rows, 2048), [meta(width, 2048)]))
        for rows in range(1, 65)
        for width in (2048, 2056, 3000)
    ]
    assert len(distinct(plans)) <= len({plan.shape_class for plan in plans})
