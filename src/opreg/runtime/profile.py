"""A back end with its ops, configs and plans. Scopes with equal options share one."""

from __future__ import annotations

import warnings
from functools import cache, lru_cache, partial
from pathlib import Path

import torch

from opreg.core.backend import Backend
from opreg.core.device import Device
from opreg.core.op import Op, Target
from opreg.core.plan import Decline
from opreg.runtime.detect import known_backends
from opreg.runtime.planner import Planner
from opreg.runtime.registry import ops_of, portable_ops
from opreg.settings.document import ConfigError
from opreg.settings.files import ConfigFile, load_file, yaml_files
from opreg.settings.layers import cards_last, entries_for, shipped_folder


class Profile:
    def __init__(
        self, backend: Backend, simulate: bool, force: bool, user_files: tuple[ConfigFile, ...]
    ) -> None:
        self.backend = backend
        self.simulate = simulate
        self.device_type = "cpu" if simulate else backend.device_type
        self.dispatch_key = "CPU" if simulate else backend.dispatch_key
        self.ops = ops_of(backend)
        self.user_files = user_files
        self.planners = {
            name: Planner(op, backend.name, force, partial(self.target, op))
            for name, op in self.ops.items()
        }
        self._warned_of_card = False

    def files(self, op: Op | None = None) -> list[ConfigFile]:
        """Lowest layer first. Shipped files are read when first needed, not by `enable()`."""
        # The defaults of a portable op mean nothing to a planner with other settings.
        shared = op and portable_ops().get(op.name)
        own_settings = op is not None and (shared is None or shared.settings is not op.settings)
        defaults = [] if own_settings else _default_files()
        return [*defaults, *_vendor_files(self.backend), *self.user_files]

    def device(self, device: torch.device) -> Device:
        return _open(self.backend, None if self.simulate else device)

    def target(self, op: Op, device: torch.device) -> Target:
        if device.type != self.device_type:
            raise Decline(f"no kernel for {device.type} tensors")
        opened = self.device(device)
        served = [file.serves(opened.name) for file in self.user_files]
        if served and not any(served) and not self._warned_of_card:
            self._warned_of_card = True
            named = ", ".join(f"{file.path} is for {file.device}" for file in self.user_files)
            warnings.warn(f"opreg: no config given applies to {opened.name}: {named}", stacklevel=2)
        return Target(opened, entries_for(op, self.files(op), opened.name))


def profile_for(backend: Backend, simulate: bool, force: bool, configs: Path | None) -> Profile:
    return _profile(backend, simulate, force, user_files(backend, configs))


_profile = lru_cache(maxsize=16)(Profile)


def user_files(backend: Backend, location: Path | None) -> tuple[ConfigFile, ...]:
    if location is None:
        return ()
    if not yaml_files(location):
        raise ConfigError(f"{location}: the folder holds no .yaml or .yml file")
    files = _load_all(location, backend.name, ops_of(backend))
    if not files:
        warnings.warn(f"opreg: {location} has no config for back end {backend.name}", stacklevel=2)
    return tuple(files)


def _load_all(location: Path, backend: str, ops: dict[str, Op]) -> list[ConfigFile]:
    names, declared = tuple(known_backends()), tuple(ops.values())
    return cards_last(load_file(path, backend, names, declared) for path in yaml_files(location))


@cache
def _default_files() -> list[ConfigFile]:
    return _load_all(shipped_folder() / "default", "portable", portable_ops())


@cache
def _vendor_files(backend: Backend) -> list[ConfigFile]:
    folder = shipped_folder() / backend.name
    return _load_all(folder, backend.name, ops_of(backend)) if folder.is_dir() else []


@cache
def _open(backend: Backend, device: torch.device | None) -> Device:
    return backend.simulate() if device is None else backend.open(device)
