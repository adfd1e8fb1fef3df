"""Take a direct call to the planner of the live scope, or of the detected back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from opreg.core.plan import Decline
from opreg.core.torch_private import can_bypass_dispatcher
from opreg.runtime import environment, gate, report, scopes
from opreg.runtime.detect import choose_backend
from opreg.runtime.gate.replay import replay_of
from opreg.runtime.planner import Planner
from opreg.runtime.profile import profile_for
from opreg.runtime.registry import has_triton, select
from opreg.runtime.router import Router
from opreg.runtime.step import Step

_router = lru_cache(maxsize=256)(Router)


def run(op: str, native: Callable[..., Tensor], first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Call `op`'s kernel for the device of `first`, or else `native`. Autograd is not involved."""
    scope = scopes.active()
    deciding = scope or (None if first.is_cpu else _default_scope())
    profile = deciding.profile if deciding else None
    if deciding is None or profile is None:
        reason = f"no kernel for {first.device.type} tensors"
        if not has_triton():
            reason = "Triton is not installed"
        elif report.logs and environment.is_off():
            reason = f"{environment.DISABLE} is set"
    elif op not in deciding.selected:
        reason = "left out by include or exclude"
    elif profile.ops[op].default is not None:
        reason = "a user's op has taken the name"
    else:
        router = _router(profile.planners[op], native)
        result = router.route(*args, **kwargs)
        if scope and gate.module and not (kwargs or report.logs or router.planner.op.overloads):
            _remember(router, args)
        if "out" in kwargs:
            torch.autograd.graph.increment_version(result)
        return result
    if report.logs:
        report.note(op, profile.backend.name if profile else "", Step(None, reason), args, kwargs)
    return native(*args, **kwargs)


def replayed(op: str, args: tuple[Any, ...]) -> Any:
    """What `run` would give, if the gate can do this call by itself. Else `None`.

    That takes a live scope, and a call that has no gradient and that no mode or subclass sees.
    """
    scope = scopes.active()
    if scope is None or gate.module is None or scope.profile is None or op not in scope.selected:
        return None
    return _verdicts(scope.profile.planners[op]).replay(args)


def _remember(router: Router, args: tuple[Any, ...]) -> None:
    verdicts = _verdicts(router.planner)
    if verdicts.lacks(args):
        with suppress(Decline):
            step, addresses, _ = router.look_up(args, {})
            if step.holds:
                runner, replay = step.runner, None
                if runner is not None and runner.is_replayable:
                    replay = replay_of(runner, len(addresses), inplace=False)
                verdicts.remember(args, replay)


@lru_cache(maxsize=256)
def _verdicts(planner: Planner) -> Any:
    return gate.module.Verdicts()


@cache
def _default_scope() -> scopes.Scope | None:
    """What the environment selects. It patches nothing, and is never live."""
    if environment.is_off() or not has_triton():
        return None
    option = environment.options().get
    if option("simulate") or (backend := choose_backend(option("backend"), False)) is None:
        return None
    force, autotune = option("force", False), option("autotune", False)
    profile = profile_for(backend, False, force, option("configs"), autotune)
    return scopes.Scope({}, profile, select(profile.ops, option("include"), option("exclude")))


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
