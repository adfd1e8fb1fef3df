"""Take a direct call to the planner of the live scope, or of the detected back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from opreg.core.describe import describe, specs_of
from opreg.core.flags import flags
from opreg.core.plan import Decline
from opreg.core.torch_private import can_bypass_dispatcher
from opreg.runtime import environment, gate, report, scopes
from opreg.runtime.decision import Decision
from opreg.runtime.detect import choose_backend
from opreg.runtime.profile import profile_for
from opreg.runtime.registry import has_triton, select
from opreg.runtime.router import Router
from opreg.runtime.variants import variants_of


def run(op: str, native: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call `op`'s kernel for the device of `first`, or else `native`. Autograd is not involved."""
    scope = scopes.active() or (None if first.is_cpu else _default_scope())
    profile = scope.profile if scope else None
    if scope is None or profile is None:
        reason = f"no kernel for {first.device.type} tensors"
        if not has_triton():
            reason = "Triton is not installed"
        elif report.logs and environment.is_off():
            reason = f"{environment.DISABLE} is set"
    elif op not in scope.selected:
        reason = "left out by include or exclude"
    elif profile.ops[op].default is not None:
        reason = "a user's op has taken the name"
    else:
        has_gate, result = gate.why_missing() is None, NotImplemented
        router = _router(profile.deciders[op], native)
        if has_gate:
            result = router.routes.serve(router, args, kwargs, False)
        if result is None:
            result = router.natively(*args, **kwargs)
        elif result is NotImplemented:
            result = router.route(*args, **kwargs)
        if "out" in kwargs:
            torch.autograd.graph.increment_version(result)
        return result
    if report.logs:
        report.note(op, profile.backend.name if profile else "", Decision(reason), args, kwargs)
    return native(*args, **kwargs)


def run_if_bare(op: str, native: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`run`, by the shortest way, if the call has no gradient and no mode or subclass sees it.
    Else `NotImplemented`.
    """
    scope = scopes.active() or _default
    if scope is None or gate.module is None or scope.profile is None or op not in scope.selected:
        return NotImplemented
    decider = scope.profile.deciders[op]
    if decider.op.default is not None:
        return NotImplemented
    router = _router(decider, native)
    result = router.routes.serve(router, args, _NO_KEYWORDS, True)
    return router.natively(*args) if result is None else result


_router = lru_cache(maxsize=256)(Router)
MOST_ANSWERS = 1024
_answers: dict[Hashable, bool] = {}  # of `has_kernel`
_NO_KEYWORDS: dict[str, Any] = {}
_default: scopes.Scope | None = None  # once a call on a card has needed it


@cache
def _default_scope() -> scopes.Scope | None:
    """What the environment selects. It patches nothing, and is never live."""
    global _default
    if environment.is_off() or not has_triton():
        return None
    option = environment.options().get
    if option("simulate") or (backend := choose_backend(option("backend"), False)) is None:
        return None
    force, autotune = option("force", False), option("autotune", False)
    profile = profile_for(backend, False, force, option("configs"), autotune)
    selected = select(profile.ops, option("include"), option("exclude"))
    _default = scopes.Scope(environment.options(), profile, selected)
    return _default


def deciding_scope() -> scopes.Scope | None:
    """The one that a direct call on a card would now follow."""
    return scopes.active() or _default_scope()


def device_with_kernel(op: str) -> str | None:
    """The type of device on which a direct call of `op` would now reach its planner."""
    scope = deciding_scope()
    return scope.profile.device_type if scope and scope.profile and op in scope.selected else None


def has_kernel(op: str, *args: Any) -> bool:
    """Whether a direct call would go to a kernel. For a caller that has a better way than the
    reference. This plans the first of any calls that are alike.
    """
    scope, device = scopes.active() or _default_scope(), args[0].device
    if scope is None or scope.profile is None or device_with_kernel(op) != device.type:
        return False
    decider = scope.profile.deciders[op]
    if (answer := _answers.get(key := (decider, describe(args, []), flags()))) is None:
        choice = decider.choose(decider.target(device), specs_of(args, []), {}, False)
        if len(_answers) >= MOST_ANSWERS:
            _answers.clear()
        answer = _answers[key] = choice.why_native is None
    return answer


def prepare_for(tensor: Tensor) -> None:
    """Begin, in the background, what the first kernel on the tensor's device would wait for."""
    scope = None if tensor.is_cpu or tensor.is_meta else deciding_scope()
    if scope and scope.profile and scope.profile.device_type == tensor.device.type:
        with suppress(Decline):
            variants_of(scope.profile.deciders["attention"].target(tensor.device).device)


def is_patched(op: str, first: Tensor) -> bool:
    """Whether PyTorch's own function already leads to the kernel."""
    scope = scopes.active()
    profile = scope and scope.profile
    return bool(
        scope and profile and op in scope.selected and first.device.type == profile.device_type
    )


def is_plain(inputs: Sequence[Any], out: Any) -> bool:
    """Whether a kernel may be called with no help from PyTorch, gradients of `inputs` aside."""
    if torch.compiler.is_compiling():
        return False
    if out is None:
        return can_bypass_dispatcher(inputs)
    tensors = (*inputs, out)
    return can_bypass_dispatcher(tensors) and not needs_grad(tensors) and not is_read_only(out)


def is_read_only(out: Tensor) -> bool:
    """PyTorch refuses to write to an inference tensor outside inference mode."""
    if torch.compiler.is_compiling():
        return False
    return out.is_inference() and not torch.is_inference_mode_enabled()


def needs_grad(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False
