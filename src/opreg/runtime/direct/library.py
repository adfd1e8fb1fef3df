"""Define ops in `torch.ops.opreg`, and the functions that reach their kernels sooner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from opreg.core.torch_private import (
    autograd_kernel,
    ends_at_device,
    has_batched_gradient,
    hide_from_dynamo,
    is_compiler_looking,
    is_transforming,
)
from opreg.runtime.direct.dispatch import is_plain, needs_grad, run, run_if_bare
from opreg.runtime.direct.shards import on_shards
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass

# `torch.library.custom_op` would add 20 µs to each call.
LIBRARY: Any = torch.library.Library("opreg", "FRAGMENT")


# Keeps an op out of Inductor's CUDA graphs. torch 2.7 has no such tag.
OUTSIDE_GRAPHS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    tags: tuple[torch.Tag, ...] = (),
    plain: Callable[..., Any] | None = None,
) -> Any:
    """Define an op in `torch.ops.opreg`, with one kernel for every device, and return it.

    `plain` is the op in steps that PyTorch can differentiate. It gives tangents, `torch.func`, and
    the gradient if there is no `backward`. An op that lacks it refuses a tangent.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.opreg, name).default
    torch.library.register_fake(op, fake, lib=LIBRARY)
    # Made when first needed: `enable()` defines every op, and this is half of the cost.
    reverse = cache(partial(autograd_kernel, op, backward, setup_context))

    def differentiate(keys: Any, *args: Any) -> Any:
        tensors = _tensors_in(args)
        if _has_tangent(tensors):
            if plain is None:
                raise NotImplementedError(f"opreg::{name} has no forward-mode derivative")
            return plain(*args)
        if plain is not None:
            if not needs_grad(tensors):
                if ends_at_device(keys):  # which spares entering Python again
                    return kernel(*args)
            elif backward is None:
                return plain(*args)
        return reverse()(keys, *args)

    LIBRARY.impl(name, hide_from_dynamo(differentiate), "Autograd", with_keyset=True)
    if plain is not None:
        LIBRARY.impl(op, plain, "FuncTorchDynamicLayerFrontMode")  # ahead of every transform
    return op


_has_compiled_transforms = False


def _has_tangent(tensors: Sequence[Tensor]) -> bool:
    """A graph from Dynamo enters forward mode, which has one level, unseen by `is_transforming`.

    Looking takes microseconds, so it is done only once such a graph has been traced.
    """
    global _has_compiled_transforms
    if is_transforming():
        _has_compiled_transforms |= is_compiler_looking()
    elif not _has_compiled_transforms:
        return False
    floats = (each for each in tensors if each.is_floating_point())
    return any(unpack_dual(each, level=0).tangent is not None for each in floats)


def _tensors_in(args: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
        elif isinstance(arg, list):
            tensors += _tensors_in(arg)
    return tensors


def _tracked(name: str, compute: Callable[..., Any], setup_context: Any, backward: Any) -> Any:
    """An op's gradient without the dispatcher, which would enter Python twice more."""

    def forward(ctx: Any, *args: Any) -> Any:
        output = compute(*args)
        if setup_context is not None:
            setup_context(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": backward and staticmethod(backward)}
    return type(f"opreg_{name}", (torch.autograd.Function,), methods)


def define_composite(
    schema: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    plain: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """`register` an op that is made of others, and return a function that is quicker to call."""
    registered = register(schema, compute, fake, setup_context, backward, plain=plain)
    tracked = _tracked(schema.partition("(")[0], compute, setup_context, backward)

    def call(*args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if is_plain(tensors, None):
            if not needs_grad(tensors):
                return compute(*args)
            if backward is not None:
                return tracked.apply(*args)
        return registered(*args)

    return call


def define(
    schema: str,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    signature: str | Callable[..., str] = "",
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """The op's function, for positional arguments that begin with a tensor.

    `reference` is plain PyTorch, for calls that no kernel takes. It and `fake` check the arguments.
    `signature` is for `on_shards`, and may be a function of the arguments.
    """
    name = schema.partition("(")[0]

    def compute(*args: Any) -> Any:
        return run(name, reference, args[0], *args)

    registered = register(schema, compute, fake, setup_context, backward, tags, reference)
    tracked = _tracked(name, compute, setup_context, backward)

    def call(*args: Any) -> Any:
        if not is_compiling():
            if (result := run_if_bare(name, reference, args)) is not NotImplemented:
                return result
        if not isinstance(args[0], Tensor):
            return reference(*args)  # which says what is wrong
        tensors = _tensors_in(args)
        if is_plain(tensors, None):
            if not needs_grad(tensors):
                return run(name, reference, args[0], *args)
            if backward is not None:
                return tracked.apply(*args)
        if has_subclass(tensors):
            if not has_dtensor(tensors):
                return reference(*args)
            words = signature if isinstance(signature, str) else signature(*args)
            return on_shards(name, call, fake, words, args)
        if is_transforming() or has_batched_gradient(tensors):
            return reference(*args)
        return registered(*args)

    return call
