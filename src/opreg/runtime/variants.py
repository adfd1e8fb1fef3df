"""The state of each compiled form of a kernel: missing, compiling, unchecked, ready or failed.

This is the only part of routing that depends on time.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from opreg.core.device import TRITON_LOCK, CompileError, Device, Launcher
from opreg.core.kernel_names import kernel_name
from opreg.core.memory import is_out_of_memory
from opreg.core.plan import Launch
from opreg.core.progress import progress
from opreg.runtime import background


class Variants:
    """Of one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.loaded: dict[Hashable, Launcher | str] = {}  # or why that failed
        self.compiling: dict[Hashable, Future[None]] = {}
        self.checked: dict[Hashable, bool] = {}  # whether the first-use check was passed
        if device.compile_target is not None:
            background.warm_up()

    def start(self, launches: Iterable[Launch], at_once: bool = False) -> list[Future[None]]:
        """Compile in the background those that are missing. Returns what is not done yet."""
        target, futures = self._device.compile_target, []
        for launch in launches if target is not None else ():
            if (variant := launch.variant) not in self.loaded:
                if variant not in self.compiling:
                    self.compiling[variant] = background.start(target, launch, at_once)
                futures.append(self.compiling[variant])
        return [future for future in futures if not future.done()]

    def launchers(self, launches: Sequence[Launch]) -> list[Launcher]:
        """Waits for them. A failure is remembered too, so it costs one compile."""
        if missing := [each for each in launches if each.variant not in self.loaded]:
            with progress(f"compiling {kernel_name(missing[-1])}"):
                self.start(missing[1:], at_once=True)
                for launch in missing:
                    self._load(launch)
        launchers = []
        for launch in launches:
            if isinstance(found := self.loaded[launch.variant], str):
                raise CompileError(found)
            launchers.append(found)
        return launchers

    def compile_all(self, launches: Iterable[Launch]) -> None:
        """Takes launches only as workers come free, so the caller can show progress, or stop."""
        running: set[Future[None]] = set()
        for launch in launches:
            running.update(self.start([launch], at_once=True))
            if len(running) > background.workers():
                _, running = wait(running, return_when=FIRST_COMPLETED)
        wait(running)

    def _load(self, launch: Launch) -> None:
        variant = launch.variant
        if variant in self.compiling and background.is_serving():  # else it is sooner done here
            self.compiling[variant].result()
        with TRITON_LOCK, self._device.guard():
            if variant not in self.loaded:
                self.loaded[variant] = self._launcher_or_cause(launch)

    def _launcher_or_cause(self, launch: Launch, may_retry: bool = True) -> Launcher | str:
        """A lack of memory is raised, as a later call must not take another route for it."""
        try:
            return self._device.load(launch)
        except Exception as error:
            if not is_out_of_memory(error):
                cause = f"{type(error).__name__}: {error}"
                return f"{launch.kernel.fn.__name__} failed to compile: {cause}"
            if not may_retry:
                raise
        self._device.free_cached_memory()
        return self._launcher_or_cause(launch, may_retry=False)


_of_device: dict[Device, Variants] = {}


def variants_of(device: Device) -> Variants:
    return _of_device.get(device) or _of_device.setdefault(device, Variants(device))


def wait_for_kernels() -> None:
    """Wait for the kernels that are compiling in the background, as before timing a program."""
    with progress("compiling kernels"):
        wait([each for it in [*_of_device.values()] for each in [*it.compiling.values()]])
