"""A back end with its ops, configs and plans. Scopes with equal options share one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

import torch

from opreg.core.backend import Backend
from opreg.core.device import Device
from opreg.core.folders import make_triton_cache_writable
from opreg.core.op import Op, Target
from opreg.core.plan import Decline
from opreg.core.triton_cache import pass_over_damaged_files
from opreg.formats.config.document import ConfigError
from opreg.formats.config.files import ConfigFile, load_file, yaml_files
from opreg.formats.config.layers import closest_last, entries_for, fitted, shipped_folder
from opreg.runtime import autotune as autotuning
from opreg.runtime.decide import Decider
from opreg.runtime.detect import known_backends
from opreg.runtime.invariance import rules
from opreg.runtime.invariance.rules import Watch
from opreg.runtime.registry import (
    bare_ops,
    is_bare,
    ops_of,
    portable_ops,
    select,
    shipped_ops,
    users_ops,
)


class Profile:
    def __init__(
        self,
        backend: Backend,
        simulate: bool,
        force: bool,
        autotune: bool,
        user_files: tuple[ConfigFile, ...],
        _users_ops: tuple[Op, ...],  # only so that a new one makes a new profile
        invariant: bool = False,
    ) -> None:
        self.backend = backend
        self.simulate = simulate
        self.invariant = invariant
        self.device_type = "cpu" if simulate else backend.device_type
        self.dispatch_key = "CPU" if simulate else backend.dispatch_key
        self.is_unproven = not (simulate or backend.proven)
        self.is_bare = not simulate and is_bare(backend)
        self.ops = ops_of(backend) | (shipped_ops(backend) if invariant else {})
        if simulate:
            _open(backend, None)  # a Triton that cannot simulate fails now, not in the first call
        self.user_files = user_files
        self._autotuned: list[ConfigFile] = []
        self._for_workloads: list[ConfigFile] | None = None
        self._warned_of_card = False
        self.planned_for: torch.device | None = None  # the device of the latest target
        self.card = ""  # its name, once a call has been planned for it

        keep_tuned = None
        if autotune:
            folder = autotuning.folder(simulate)
            self._autotuned = _load_cached(folder, backend)
            keep_tuned = partial(autotuning.keep, folder, backend.name)
        self.deciders: dict[str, Decider] = {}
        for name, op in self.ops.items():
            target, others = partial(self.target, op), self.deciders.__getitem__
            watch = rules.watch_of(op, backend.proven, self.is_bare) if invariant else Watch.NOTHING
            self.deciders[name] = Decider(
                op,
                backend,
                force or self._must_run(op),
                target,
                simulate,
                keep_tuned,
                others,
                watch,
            )

    def select(
        self, include: Iterable[str] | None, exclude: Iterable[str] | None
    ) -> frozenset[str]:
        """Under `invariant`, only ops that cannot change a token's bits are open to choice."""
        asked = select(self.ops, include, exclude)
        if not self.invariant:
            return asked
        return frozenset(
            name
            for name, op in self.ops.items()
            if self._must_run(op) or (name in asked and op.default is None and not self._rounds(op))
        )

    def _rounds(self, op: Op) -> bool:
        """Otherwise than a native kernel that `invariant` could use alone."""
        return rules.has_steady_native(op) and not rules.takes_any_route(op, self.backend.proven)

    def _must_run(self, op: Op) -> bool:
        if not self.invariant or op.default is not None:
            return False
        # The CPU's kernels are not steady: they round the last few elements another way.
        lacks_native = self.is_bare or (self.simulate and op.matches == "rounding")
        return op.invariant or (lacks_native and self._rounds(op))

    def files(self, op: Op | None = None, device: torch.device | None = None) -> list[ConfigFile]:
        """Lowest layer first. Shipped files are read when first needed, not by `enable()`."""
        device = device or torch.device(self.device_type, 0)
        opened, card = self.device(device), self.card_of(device)
        layers: list[Sequence[ConfigFile]] = []
        is_fixed = self.invariant and op is not None and op.invariant
        if op is None or op.default is None:
            # The defaults of a portable op mean nothing to a planner with other settings.
            shared = op and (portable_ops().get(op.name) or bare_ops().get(op.name))
            if op is None or (shared is not None and shared.settings is op.settings):
                layers.append(_default_files())
                if opened.limits.has_few_cores:
                    layers.append(_few_core_files(opened.limits.buffer_bytes))
            layers.append(_vendor_files(self.backend))
            if not is_fixed:
                layers += [self._autotuned, self.tuned_for_workloads]
        if not is_fixed:
            layers.append(self.user_files)
        return [file for each in layers for file in closest_last(each, card, opened.architecture)]

    @property
    def tuned_for_workloads(self) -> list[ConfigFile]:
        if self._for_workloads is None:  # `cached_property` has a lock, which a fork may find held
            folder = autotuning.workload_folder(self.simulate)
            self._for_workloads = _load_cached(folder, self.backend)
        return self._for_workloads

    def card_of(self, device: torch.device) -> str:
        """Its name in config files. One that is for a simulated card never serves the real one."""
        return self.device(device).name + " (simulated)" * self.simulate

    def device(self, device: torch.device) -> Device:
        return _open(self.backend, None if self.simulate else device)

    def target(self, op: Op, device: torch.device) -> Target:
        if device.type != self.device_type:
            raise Decline(f"no kernel for {device.type} tensors")
        if not self.simulate and (reason := _why_closed(self.backend, device)):
            raise Decline(reason)
        self.planned_for = device
        card = self.card = self.card_of(device)
        opened = self.device(device)
        served = [file.match(card, opened.architecture) for file in self.user_files]
        if served and not any(served) and not self._warned_of_card:
            self._warned_of_card = True
            named = ", ".join(f"{f.path} is for {f.audience}" for f in self.user_files)
            warnings.warn(f"opreg: no config given applies to {card}: {named}", stacklevel=2)
        entries = entries_for(op, self.files(op, device), card, opened.architecture)
        return Target(opened, entries, self.invariant and op.invariant)


def profile_for(
    backend: Backend,
    simulate: bool,
    force: bool,
    configs: Path | None,
    autotune: bool = False,
    invariant: bool = False,
) -> Profile:
    files, ops = user_files(backend, configs), users_ops(backend)
    return _profile(backend, simulate, force, autotune and not invariant, files, ops, invariant)


_profile = lru_cache(maxsize=16)(Profile)


def user_files(backend: Backend, location: Path | None) -> tuple[ConfigFile, ...]:
    if location is None:
        return ()
    if not yaml_files(location):
        raise ConfigError(f"{location}: the folder holds no .yaml or .yml file")
    ops = ops_of(backend)
    try:
        files = _load_all(location, backend.name, ops)
    except ConfigError as error:
        try:  # they may be for the shipped ops that a user's have replaced
            files = _load_all(location, backend.name, ops | shipped_ops(backend))
        except ConfigError:
            raise error from None
    if not files:
        warnings.warn(f"opreg: {location} has no config for back end {backend.name}", stacklevel=2)
    return tuple(files)


def _load_all(location: Path, backend: str, ops: dict[str, Op]) -> list[ConfigFile]:
    names, declared = tuple(known_backends()), tuple(ops.values())
    files = (load_file(path, backend, names, declared) for path in yaml_files(location))
    return [file for file in files if file is not None]


def _load_folder(folder: Path, backend: Backend) -> list[ConfigFile]:
    return _load_all(folder, backend.name, shipped_ops(backend)) if os.path.isdir(folder) else []


def _load_cached(folder: Path, backend: Backend) -> list[ConfigFile]:
    """Those that were measured on this torch and Triton. The rest stay, for other environments."""
    files: list[ConfigFile] = []
    try:
        paths = yaml_files(folder) if os.path.isdir(folder) else []
    except ConfigError as error:
        paths = []
        warnings.warn(f"opreg cannot read what it had tuned: {error}", stacklevel=2)
    for path in paths:
        try:
            files += _load_all(path, backend.name, shipped_ops(backend))
        except (ConfigError, OSError) as error:
            warnings.warn(f"opreg ignores what it had tuned; delete {error}", stacklevel=2)
    return [file for file in files if autotuning.is_current(file)]


@cache
def _default_files() -> list[ConfigFile]:
    return _load_all(shipped_folder() / "default", "portable", portable_ops())


@cache
def _few_core_files(buffer_bytes: int) -> list[ConfigFile]:
    files = _load_all(shipped_folder() / "few_cores", "portable", portable_ops())
    return [fitted(file, portable_ops(), buffer_bytes) for file in files]


@cache
def _vendor_files(backend: Backend) -> list[ConfigFile]:
    return _load_folder(backend.configs or shipped_folder() / backend.name, backend)


@cache
def _open(backend: Backend, device: torch.device | None) -> Device:
    if device is None:
        return backend.simulate()
    make_triton_cache_writable()
    pass_over_damaged_files()
    return backend.open(device)


@cache
def _why_closed(backend: Backend, device: torch.device) -> str | None:
    """The device is first opened inside a user's call, which PyTorch could still serve."""
    try:
        _open(backend, device)
    except Exception as error:
        reason = f"the {backend.name} back end cannot open {device}"
        message = (
            f"opreg leaves every call to PyTorch, as {reason}: {type(error).__name__}: {error}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return reason
    return None
