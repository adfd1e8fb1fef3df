"""PyTorch's OpInfos for each registered op, and how a call ends natively and patched."""

import re
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from layouts import whole_storage

from opreg.core.tensors import map_tensors, tensors_in, twin
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning
from opreg.runtime.registry import portable_ops

# `op_db` leaves out the ops on lists. PyTorch chooses among attention's, so it has its own test.
_APART = ("adam", "clipping", "sdpa", "sdpa_backward")
OPS = {name: op for name, op in portable_ops().items() if op.overloads and op.family not in _APART}
# On the CPU, PyTorch takes `rms_norm` and `dropout` apart before they reach a kernel.
ONLY_ON_A_CARD = {name for name in OPS if "rms_norm" in name} | {"native_dropout"}
ONLY_ON_A_CARD |= {name for name in portable_ops() if re.match("flash_|cudnn_|efficient_", name)}

# An op's OpInfos are found by its overloads and aliases. These reach some in further ways.
_ALSO = {
    "copy": ("clone", "contiguous", "to", "bfloat16", "half", "float", "long", "bool"),
    "div": ("true_divide",),
    "index": ("__getitem__",),
    "nll_loss_forward": ("nll_loss",),
    "pow": ("square", "__rpow__"),
    "random": ("randint", "randint_like"),
    "sort": ("msort",),
    "sub": ("rsub",),
    "threshold": ("relu",),
}


def stem(name):
    """`_softmax_backward_data` and `nn.functional.softmax` are both `softmax`."""
    name = name.removeprefix("nn.functional.").partition(".")[0]
    return re.sub(r"^_?(native_|fused_)?|(_dense)?_backward(_data)?$|(_impl)?_$", "", name)


def is_backward(name):
    """So only gradients reach it. Dropout's has samples of its own."""
    return "backward" in name and "dropout" not in name


@cache
def infos_of(name):
    from torch.testing._internal.common_methods_invocations import op_db

    stems = {stem(overload) for overload in OPS[name].overloads}
    also = {*OPS[name].aliases, *[other for each in stems for other in _ALSO.get(each, ())]}
    return [
        info
        for info in op_db
        if (stem(info.name) in stems or info.name.removeprefix("nn.functional.") in also)
        and not info.name.startswith("masked.")
    ]


def sample_inputs(info, device, dtype, requires_grad=False, reference=False):
    """OpInfo's own methods inspect the stack and seed every device, which is slow."""
    generate = (reference and info.reference_inputs_func) or info.sample_inputs_func
    torch.default_generator.manual_seed(0)
    return generate(info, device, dtype, requires_grad)


class Call(NamedTuple):
    label: str
    function: Callable
    args: tuple
    kwargs: dict

    @classmethod
    def of(cls, info, sample, function=None):
        return cls(info.full_name, function or info.op, (sample.input, *sample.args), sample.kwargs)

    @property
    def tensors(self):
        return tensors_in([self.args, list(self.kwargs.values())])

    def mapped(self, function):
        args, kwargs = map_tensors(function, self.args), map_tensors(function, self.kwargs)
        return self._replace(args=args, kwargs=kwargs)

    def copied(self):
        return self.mapped(lambda tensor: twin(tensor).requires_grad_(tensor.requires_grad))

    def outcome(self):
        """The result, or the exception."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self.function(*self.args, **self.kwargs)
        except Exception as error:
            return error

    def __str__(self):
        def brief(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}@{tensor.stride()}"

        shown = self.mapped(brief)
        return f"{self.label}{shown.args} {shown.kwargs or ''}"


def differentiated(call):
    """A call that gives the gradients of `call`'s inputs."""

    def gradients(*args, **kwargs):
        inputs = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
        outputs = [
            each for each in tensors_in(call.function(*args, **kwargs)) if each.requires_grad
        ]
        generator = torch.Generator().manual_seed(0)
        # Eighths, which every dtype holds exactly.
        weights = [torch.randint(-9, 9, each.shape, generator=generator) / 8 for each in outputs]
        weights = [weight.to(each) for weight, each in zip(weights, outputs)]
        found = torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
        return [each.to_dense() for each in found if each is not None]

    return call._replace(label=f"gradient of {call.label}", function=gradients)


def error_difference(ours: Any, native: Any):
    def said(outcome):
        failed = isinstance(outcome, Exception)
        return (type(outcome), str(outcome).partition("\n")[0]) if failed else "a result"

    return None if said(ours) == said(native) else f"{said(ours)}, but natively {said(native)}"


def difference(call, scope, exact, ambiguous=None, op=None):
    """How the call ends differently inside `scope`, if it does."""
    mine, theirs = call.copied(), call.copied()
    native = theirs.outcome()
    with scope:
        ours = mine.outcome()
    if isinstance(ours, Exception) or isinstance(native, Exception):
        return error_difference(ours, native)

    def rerun(change):
        def leaf(value):
            grad = isinstance(value, torch.Tensor) and value.requires_grad
            return change(value).requires_grad_() if grad else change(value)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return rerunning(call.function, call.args, call.kwargs)(leaf)

    found, expected = ([each.detach() for each in tensors_in(r)] for r in (ours, native))
    wrong = mismatch(found, expected, call.args, rerun, exact, ambiguous, op)
    if wrong and (exact or not _agree_in_fp64(found, expected)):
        return wrong
    for found, expected in zip(tensors_in(ours), tensors_in(native)):
        if _layout(found) != _layout(expected):
            return f"strides are {found.stride()}, not {expected.stride()}"
        if [found is t for t in mine.tensors] != [expected is t for t in theirs.tensors]:
            return "the result is another argument than natively"
    for after, expected in zip(mine.tensors, theirs.tensors):
        if after is ours:
            after.detach().zero_(), expected.detach().zero_()
        if not torch.equal(
            *(whole_storage(t.detach()).view(torch.uint8) for t in (after, expected))
        ):
            return "memory outside the result was written"
    return None


def _agree_in_fp64(ours, native):
    """Where terms cancel, only their rounding is left, and no wider dtype can settle that."""
    return len(ours) == len(native) and all(
        (a.dtype, b.dtype, a.shape) == (torch.float64, torch.float64, b.shape)
        and torch.allclose(a, b, 1e-12, 1e-13, equal_nan=True)
        for a, b in zip(ours, native)
    )


def _layout(tensor):
    """The strides that say where some element lies."""
    sizes = tensor.shape if tensor.numel() else ()
    return [stride for size, stride in zip(sizes, tensor.stride()) if size > 1]
