"""The logits of a training step with labels, which are computed when they are first read."""

import copy
import gc
import io
import weakref

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32, convert_to_fp32
from tiny_models import assert_close, gradients, is_unread, ops_in, pair, tokens
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from opreg import fused

TOLD = "fused_loss=False"


def small(family="llama", layers=1, **options):
    options |= {"layer_types": None} if family == "gemma2" else {}
    return pair(family, num_hidden_layers=layers, intermediate_size=80, **options)


def run(model, **options):
    return model(tokens(), labels=tokens(), use_cache=False, **options)


def z_loss(logits):
    return logits.float().logsumexp(-1).square().mean()


def trained(model, read, **options):
    output = run(model, **options)
    found = read(output)
    (output[0] + z_loss(found)).backward()
    return found.detach(), list(gradients(model).values())


class Halve(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x / 2)
    backward = staticmethod(lambda ctx, grad: grad / 2)


def first_under(mode):
    def read(output):
        with mode():
            output.logits[0].argmax()
        return output.logits

    return read


def written_through_a_view(output):
    output.logits[..., 3:] *= 2
    return output.logits


def cast_and_then_written(output):
    wide = output.logits.double()
    output.logits.mul_(2)
    return wide


READS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"][:, :-1].contiguous(),
    "index": lambda output: output[1].view(16, -1),
    "items": lambda output: dict(output.items())["logits"] / 2,
    "to_tuple": lambda output: torch.cat([output.to_tuple()[1]] * 2),
    "keyword": lambda output: torch.add(torch.ones(1), other=output.logits),
    "function": lambda output: Halve.apply(output.logits),
    "fused": lambda output: fused.swiglu(output.logits),
    "no_grad": first_under(torch.no_grad),
    "inference": first_under(torch.inference_mode),
    "autocast": first_under(lambda: torch.autocast("cpu")),
    "in place": lambda output: output.logits.div_(2),
    "view in place": written_through_a_view,
    "cast": cast_and_then_written,
}


@pytest.mark.parametrize("how", READS)
def test_a_read_gives_the_logits_with_their_gradient(how):
    stock, model = small()
    found, called = ops_in(lambda: trained(model, READS[how]))
    assert_close(found, trained(stock, READS[how]))
    assert "rescale" in called  # the loss is still the fused one


@pytest.mark.parametrize("kind", ["tuple", "capped", "tied", "bias", "frozen", "last"])
def test_other_heads_and_outputs(kind):
    models = small("gemma2", attention="eager") if kind == "capped" else small()
    if kind == "tied":
        models = small(tie_word_embeddings=True)
    for model in models:
        if kind == "bias":
            model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 96))
        model.lm_head.requires_grad_(kind != "frozen")
    options = {"return_dict": kind != "tuple"}
    if kind == "last":
        options |= {"logits_to_keep": 3, "shift_labels": tokens(length=3)}
    assert is_unread(run(models[1], **options)[1])
    assert_close(*(trained(model, lambda output: output[1], **options) for model in models))


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits.tolist(),
        lambda logits: logits.numpy(force=True),
        lambda logits: logits.detach().cpu().numpy(),
        lambda logits: logits.data,
        lambda logits: torch.tensor([]).set_(logits.untyped_storage()),
        lambda logits: logits.data_ptr() == logits.detach().data_ptr(),
        lambda logits: torch.as_tensor(logits, dtype=torch.double) + 0,
        lambda logits: copy.copy(logits),
        lambda logits: "tensor([[[" in repr(logits),
        list,
        saved_and_loaded,
    ],
)
def test_reads_after_the_backward_that_are_no_ops(read):
    outputs = [run(model) for model in small()]
    outputs[1].loss.backward()
    assert_close(*(read(output.logits) for output in outputs))


def test_the_logits_alone_have_first_and_second_derivatives():
    def curvature(model):
        weights = list(model.parameters())
        grads = torch.autograd.grad(z_loss(run(model).logits), weights, create_graph=True)
        return grads, torch.autograd.grad(sum(grad.square().mean() for grad in grads), weights)

    assert_close(*map(curvature, small("gemma2", attention="eager")))


def test_under_mixed_precision():
    found = []
    for model in small():
        with torch.autocast("cpu"):
            assert run(model).logits.dtype == torch.bfloat16
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
        found.append(trained(model, READS["attribute"]))
    assert is_unread(run(model).logits)
    assert found[1][0].dtype == torch.float32
    assert torch.equal(found[1][0], found[1][0].bfloat16().float())
    torch.testing.assert_close(*found, rtol=0.05, atol=0.05)


def test_a_step_that_only_passes_them_on_makes_no_logits():
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.shape[-1:] == (96,):
                made.append(result.numel())
            return result

    model = small()[1].bfloat16()
    with Watch():
        output = convert_to_fp32(run(model))
        logits = output.logits
        assert (logits.shape, logits.dtype, len(logits)) == ((2, 8, 96), torch.float32, 2)
        logits.register_hook(print)
        output.loss.backward()
        assert 2 * 8 * 96 not in made
        assert is_unread(logits)
        run(small()[0])
        assert 2 * 8 * 96 in made


def test_an_output_frees_what_it_holds_without_the_garbage_collector():
    output = run(small()[1])
    source = weakref.ref(output.logits.source)
    gc.disable()
    try:
        loss = output.loss
        del output
        assert source() is None
        loss.backward()
    finally:
        gc.enable()


CHANGES = {
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "SGD": lambda model: torch.optim.SGD(model.parameters()).step(),
    "one element": lambda model: model.lm_head.weight.data[5, 7].add_(1e-6),
    "doubled": lambda model: model.lm_head.weight.data.mul_(2),
    "negated": lambda model: model.lm_head.weight.data.neg_(),
    "cast": lambda model: model.half(),
    "freed": lambda model: model.lm_head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_first_read_after_the_head_has_changed_is_refused(change):
    stock, model = small()
    early, late = run(model), run(model)
    kept = [run(model).logits.detach(), run(model).logits.clone(), early.logits]
    early.logits.argmax()
    late.loss.backward()
    CHANGES[change](model)
    assert_close(kept, [run(stock).logits] * 3)
    assert TOLD in repr(late)
    with pytest.raises(RuntimeError, match=TOLD):
        late.logits.argmax()


def test_a_reshape_in_place_is_refused():
    with pytest.raises(RuntimeError, match=TOLD):
        run(small()[1]).logits.transpose_(0, 1)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
@pytest.mark.parametrize("hooks", [True, False])
def test_the_losss_gradient_passes_through_logits_that_are_watched(family, hooks):
    def watched(model):
        output = run(model, num_items_in_batch=7)
        total, logits = 3 * output.loss, output.logits
        logits.register_hook(lambda grad: grad.clamp(min=0)) if hooks else logits.retain_grad()
        total.backward(retain_graph=True)
        total.backward()
        assert model is stock or logits.detour.ends is None
        return gradients(model) | ({} if hooks else {"logits": logits.grad})

    stock, model = small(family)
    assert_close(watched(model), watched(stock))


def test_autograd_finds_the_gradient_of_logits_that_retain_it():
    def gradient(model):
        output = run(model)
        output.logits.retain_grad()
        return torch.autograd.grad(output.loss, output.logits)

    stock, model = small()
    assert_close(gradient(model), gradient(stock))


def test_the_logits_of_a_compiled_model():
    stock, model = small()
    fast = compiled(model)
    for how in ("attribute", "key", "to_tuple", "no_grad", "inference", "view in place"):
        assert_close(trained(fast, READS[how]), trained(stock, READS[how]))
    assert_close(run(fast).logits, run(stock).logits)
    with pytest.raises(RuntimeError, match=TOLD):
        Halve.apply(run(fast).logits)
    assert_close(
        trained(fast, lambda output: Halve.apply(output.logits.contiguous())),
        trained(stock, READS["function"]),
    )
    output = run(fast)
    output.loss.backward()
    CHANGES["fused AdamW"](model)
    with pytest.raises(RuntimeError, match=TOLD):
        output.logits.sum()


@pytest.mark.parametrize("breaks", [False, True])
def test_a_read_in_compiled_code(breaks):
    ids = tokens()

    def step(model):
        output = convert_to_fp32(model(ids, labels=ids, use_cache=False))
        if breaks:
            torch._dynamo.graph_break()
        with torch.no_grad():
            best = output.logits.amax(-1)
        own = functional.cross_entropy(output.logits[:, 1:].mT, ids[:, 1:]) / output[1].shape[0]
        return output.loss + z_loss(output.logits) + own, best, output.logits

    stock, model = small(layers=0)  # which Dynamo would trace again at each break
    found, expected = compiled(step, fullgraph=not breaks)(model), step(stock)
    assert_close(found, expected)
    for loss, _, logits in (found, expected):
        (loss + logits.mean()).backward()
    assert_close(gradients(model), gradients(stock))


@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_mixed_precision_does_not_read(breaks):
    model = small(layers=0)[1]
    if breaks:
        model.model.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    logits = run(compiled(model, fullgraph=not breaks, backend="eager")).logits
    assert logits.dtype == torch.float32
    assert is_unread(logits)


@pytest.mark.parametrize("how", ["attribute", "index"])
def test_a_compiled_function_of_the_logits(how):
    stock, model = small()
    square = compiled(lambda logits: logits.float().square(), fullgraph=how != "attribute")
    found = trained(model, lambda output: square(READS[how](output)))
    assert_close(found, trained(stock, lambda output: READS[how](output).square()))


@pytest.mark.gpu
def test_unread_logits_take_no_memory_on_a_card(card):
    model = pair(vocab_size=2**16)[1].to(card.device)
    ids = tokens(8, 1024).to(card.device)
    memory = torch.get_device_module(card.device)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    output = model(ids, labels=ids)
    output.loss.backward()
    assert memory.max_memory_allocated() - before < output.logits.nbytes / 2
    with torch.no_grad():
        assert_close(output.logits[0], model(ids).logits[0])


def test_an_exported_step_has_its_logits():
    stock, model = small()
    inputs = {"input_ids": tokens(), "labels": tokens(), "use_cache": False}
    exported = torch.export.export(model, (), inputs).module()
    assert_close(exported(**inputs).logits, stock(**inputs).logits)
