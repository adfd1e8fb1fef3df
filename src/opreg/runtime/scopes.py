"""`enable`, `disable` and `use`: a process-wide list of scopes, of which the newest decides."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Container, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, cast

from typing_extensions import Unpack

from opreg.core.backend import Backend
from opreg.core.locks import fork_safe_lock
from opreg.core.names import match_name
from opreg.core.op import Op
from opreg.runtime import environment, gate, invariance, patch, registry, report, sdpa
from opreg.runtime.checks.verifier import Verifier
from opreg.runtime.decide import Decider
from opreg.runtime.detect import choose_backend, known_backends, real_or_simulated
from opreg.runtime.invariance.fast_path import avoid_fast_path
from opreg.runtime.invariance.guard import Suspect
from opreg.runtime.profile import Profile, profile_for, user_files

Function = TypeVar("Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """The arguments of `enable` and `use`. One that is left out or `None` is inherited: from the
    live scope, or else from the environment.
    """

    backend: str | None
    include: Iterable[str] | None
    exclude: Iterable[str] | None
    force: bool | None
    simulate: bool | None
    autotune: bool | None
    verify: bool | Literal["strict"] | None
    configs: str | os.PathLike[str] | None
    accelerate: bool | Literal["drop_padding"] | None
    invariant: bool | None
    graphs: bool | None


@dataclass(eq=False)
class Scope:
    options: dict[str, Any]
    profile: Profile | None  # None without an accelerator
    selected: frozenset[str] = frozenset()
    verifier: Verifier | None = None


class OpInfo(NamedTuple):
    """A registered op."""

    name: str
    backend: str  # whose module implements it: a vendor's, the "portable" one, or a "user"'s
    overloads: tuple[str, ...]  # of aten; none for an op that is only called directly
    aliases: tuple[str, ...]
    patched: bool
    needs_gate: bool = False  # and so stays unpatched where the C++ gate cannot be built

    def __str__(self) -> str:
        return self.name


_lock = fork_safe_lock()
_scopes: tuple[Scope, ...] = ()
_enabled: Scope | None = None
_modules_seen = 0
on_accelerate: list[Callable[[bool], None]] = []  # told whether any scope has that option
on_invariant: list[Callable[[bool], None]] = [avoid_fast_path]


def enable(**options: Unpack[Options]) -> None:
    """Route PyTorch's operators to opreg until `disable()`. A second call replaces the first.

    Keyword args:
        backend: a back end's name. By default it is detected.
        include: the ops to route. By default, all.
        exclude: ops to leave alone.
        force: use Triton for every supported call, even where native is faster.
        simulate: run on CPU tensors under Triton's interpreter. Implies `force`.
        autotune: tune each shape class that has no measured config, at its first use.
        verify: run native beside each kernel, give the program native's result, and warn of each
            op that differs. With "strict", raise instead.
        configs: a YAML file, or a folder of them, laid over the shipped configs.
        accelerate: call `opreg.accelerate` on each model that `from_pretrained` loads. With
            "drop_padding", give it that option.
        invariant: give a token the same bits in any batch, in generation and in training.
        graphs: with False, an accelerated model's `generate` takes the ordinary loop.
    """
    global _enabled
    with _lock:
        _enabled = _enter(_named(options), replacing=_enabled)


def disable() -> None:
    """Undo `enable()`. A `use()` block that is still open keeps its own patches."""
    global _enabled
    with _lock:
        _leave(_enabled)
        _enabled = None


class use:
    """Route operators, in every thread, while a block or a decorated function runs.

    Takes the arguments of `enable`, and inherits those that it does not name from the scope that
    is live on entry.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._options = _named(options)
        self._entered: list[Scope] = []

    def __enter__(self) -> None:
        with _lock:
            self._entered.append(_enter(self._options))

    def __exit__(self, *_: object) -> None:
        with _lock:
            _leave(self._entered.pop())

    def __call__(self, function: Function) -> Function:
        """Decorate. The body of a generator or coroutine runs after the call, so is covered too."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with use(**self._options):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            with use(**self._options):
                return (yield from function(*args, **kwargs))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with use(**self._options):
                return await function(*args, **kwargs)

        async def stream(*args: Any, **kwargs: Any) -> Any:
            with use(**self._options):
                async with aclosing(function(*args, **kwargs)) as items:
                    async for item in items:
                        yield item

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        elif inspect.isasyncgenfunction(function):
            wrapper = stream
        return cast(Function, functools.wraps(function)(wrapper))


def ops() -> dict[str, OpInfo]:
    """What is registered for the live scope's back end, or else the detected one, by name."""
    scope = active()
    profile = scope.profile if scope else None
    if scope is None or profile is None:
        return describe_ops(real_or_simulated(None)[0])
    deciders = _slots(profile, scope.selected).values()
    patched = {decider.op.name for decider in deciders if decider.op.overloads}
    return describe_ops(profile.backend, patched)


def describe_ops(backend: Backend, patched: Container[str] = ()) -> dict[str, OpInfo]:
    def origin(op: Op) -> str:
        if op.default is not None:
            return "user"
        shared = registry.portable_ops().get(op.name) or registry.bare_ops().get(op.name)
        return "portable" if op is shared else backend.name

    return {
        name: OpInfo(
            name,
            origin(op),
            tuple(f"aten::{overload}" for overload in op.overloads),
            tuple(op.aliases),
            patched=name in patched,
            needs_gate=op.needs_gate,
        )
        for name, op in registry.ops_of(backend).items()
    }


def register(op: Op, backend: str | None) -> None:
    """Add a user's op to the registry, and to the scopes that are live."""
    with _lock:
        before = registry.registered_ops
        others = {key: each for key, each in before.items() if key != (op.name, backend)}
        registry.registered_ops = others | {(op.name, backend): op}
        try:
            resolved = [_resolve(scope.options) for scope in _scopes]
        except BaseException:
            registry.registered_ops = before
            raise
        for scope, fresh in zip(_scopes, resolved):
            scope.profile, scope.selected = fresh.profile, fresh.selected
        _make_live(_scopes)


def guard_new_ops() -> None:
    """Under `invariant`, watch the ops of libraries that have been imported since the last look."""
    if len(sys.modules) != _modules_seen:
        with _lock:
            _make_live(_scopes)


def active() -> Scope | None:
    scopes = _scopes
    return scopes[-1] if scopes else None


def _named(options: Options) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in options.items():
        if name not in Options.__annotations__:
            try:
                nearest = match_name(name, Options.__annotations__, "option")
            except ValueError as error:
                raise TypeError(str(error)) from None
            raise TypeError(f"unknown option {name!r}; did you mean {nearest!r}?")
        if value is None:
            continue
        if name in ("include", "exclude"):
            value = (value,) if isinstance(value, str) else tuple(cast(Iterable[str], value))
        elif name == "configs":
            value = Path(cast(str, value)).expanduser().absolute()
        elif name == "verify" and value not in (False, True, "strict"):
            raise ValueError(f'verify must be True, False or "strict", not {value!r}')
        elif name == "accelerate" and value not in (False, True, "drop_padding"):
            raise ValueError(f'accelerate must be True, False or "drop_padding", not {value!r}')
        named[name] = value
    return named


def _enter(named: dict[str, Any], replacing: Scope | None = None) -> Scope:
    others = tuple(scope for scope in _scopes if scope is not replacing)
    inherited = dict(others[-1].options) if others else _from_environment()
    if named.get("simulate"):
        inherited.pop("force", None)
    # Everything that can be wrong with the options is found before anything is patched.
    scope = _resolve(inherited | named)
    before = _scopes
    try:
        _make_live((*others, scope))
    except BaseException:
        _make_live(before)
        raise
    return scope


def _from_environment() -> dict[str, Any]:
    return {} if environment.is_off() else environment.options()


def _leave(leaving: Scope | None) -> None:
    _make_live(tuple(scope for scope in _scopes if scope is not leaving))


def _resolve(options: dict[str, Any]) -> Scope:
    if environment.is_off():
        return Scope(options, None)
    simulate = bool(options.get("simulate"))
    include, exclude, configs = map(options.get, ("include", "exclude", "configs"))
    backend = choose_backend(options.get("backend"), simulate)
    if invariant := bool(options.get("invariant")):
        _need_for_invariance(backend, options)
    if backend is None:
        if registry.has_triton() and (include or exclude or configs):
            # A mistake should show on the laptop, not first on the cluster.
            portable = known_backends()["portable"]
            registry.select(registry.ops_of(portable), include, exclude)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                user_files(portable, configs)
        _say_no_accelerator()
        return Scope(options, None)
    force, autotune = bool(options.get("force", simulate)), bool(options.get("autotune"))
    profile = profile_for(backend, simulate, force, configs, autotune, invariant)
    verifier = Verifier(options) if options.get("verify") else None
    scope = Scope(options, profile, profile.select(include, exclude), verifier)
    if profile.is_bare:
        from opreg.runtime.bare import fallback

        fallback.install(backend)
    elif profile.is_unproven and not autotune:
        if not any(file.measured for file in (*profile.user_files, *profile.tuned_for_workloads)):
            _say_unmeasured(backend.name)
    if any(profile.ops[name].needs_gate for name in scope.selected) and (
        reason := gate.why_missing()
    ):
        _say_no_gate(reason)
    return scope


def _need_for_invariance(backend: Backend | None, options: dict[str, Any]) -> None:
    if options.get("verify"):
        raise ValueError("invariant=True cannot go with verify, which gives native's results")
    if backend is None:
        raise RuntimeError(
            "invariant=True needs an accelerator, or simulate=True; `opreg info` shows why none "
            "was found"
        )
    if reason := gate.why_missing():
        raise RuntimeError(
            f"invariant=True needs opreg's C++ gate, which cannot be built: {reason}"
        )


@functools.cache
def _say_unmeasured(backend: str) -> None:
    warnings.warn(
        f"opreg's {backend} kernels have not been measured on hardware. Each is checked against "
        "PyTorch at its first use. Run `opreg tune` once, and pass its file as configs=.",
        stacklevel=5,
    )


@functools.cache
def _say_no_gate(reason: str) -> None:
    warnings.warn(
        "opreg leaves the high-frequency ops unpatched (`opreg.ops()` lists them), as it cannot "
        f"build its C++ gate: {reason}",
        stacklevel=5,
    )


@functools.cache
def _say_no_accelerator() -> None:
    warnings.warn(
        "opreg found no accelerator, so it patches nothing. `opreg info` shows why; "
        "simulate=True, or `opreg run --simulate`, runs its kernels on the CPU, slowly.",
        stacklevel=5,
    )


def _make_live(scopes: tuple[Scope, ...]) -> None:
    global _scopes, _modules_seen
    _scopes, _modules_seen = scopes, len(sys.modules)
    profile = scopes[-1].profile if scopes else None
    wanted: dict[patch.Slot, Decider | Suspect] = {}
    invariance.is_on = profile is not None and profile.invariant
    if profile is not None:
        if profile.invariant:
            wanted |= patch.guarded_slots(profile.dispatch_key, profile.backend.name)
        wanted |= _slots(profile, scopes[-1].selected)
    report.verifier = scopes[-1].verifier if scopes else None
    patch.reconcile(wanted)
    for tell in on_accelerate:
        tell(any(scope.options.get("accelerate") for scope in scopes))
    for tell in on_invariant:
        tell(invariance.is_on)


@functools.lru_cache(maxsize=64)
def _slots(profile: Profile, selected: frozenset[str]) -> dict[patch.Slot, Decider]:
    slots = {
        slot: profile.deciders[name]
        for name, op in profile.ops.items()
        if name in selected
        for slot in patch.slots_of(op, profile.dispatch_key)
    }
    if selected >= sdpa.OPS and (attention := profile.deciders["attention"]).force:
        whole = patch.sdpa_slots(profile.dispatch_key)
        slots |= dict.fromkeys(whole if profile.invariant else whole[:1], attention)
    return slots
