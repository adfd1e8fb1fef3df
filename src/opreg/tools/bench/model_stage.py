"""The measurements of one model. They run in a worker's process, which holds one `Stage`."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opreg
from opreg.tools.bench import model_rivals as rivals
from opreg.tools.bench.models import (
    ACCELERATE,
    COMPILE,
    ENABLE,
    LIGER,
    NEW_TOKENS,
    Architecture,
    Job,
    build,
    generation,
    prompt,
    shortfall,
    training_step,
)

COMPARED_ROWS = 2048  # of an embedding's gradient, which is too large to pass around
# Enough for the kernels of the whole model, and small enough for all to share the card.
OUR_REHEARSAL = {"num_hidden_layers": 2, "vocab_size": 64000}
RIVALS_REHEARSAL = {"num_hidden_layers": 1, "vocab_size": 4096}


class Sample(NamedTuple):
    seconds: float
    peak_bytes: int


class Stage:
    """A model that is stock, or that the rival `owner` has patched."""

    def __init__(
        self, architecture: Architecture, device: torch.device, owner: str, jobs: list[Job]
    ) -> None:
        self.architecture, self.device, self.owner, self.jobs = architecture, device, owner, jobs
        self.model: Any = None

    @property
    def runtime(self) -> Any:
        return torch.get_device_module(self.device)

    def load(self, **changes: Any) -> None:
        self.model = build(self.architecture.changed(**changes), self.device)
        if self.owner == LIGER:
            rivals.apply_liger(self.model)
        elif self.owner == COMPILE:
            rivals.compile_layers(self.model, dynamic=self.jobs[0].serving)

    def rehearse(self) -> None:
        """Have a rival compile its kernels."""
        self.load(**RIVALS_REHEARSAL)
        with rivals.without_autotuning() if self.owner == LIGER else nullcontext():
            for job in self.jobs:
                # Dynamo would tie a first length to any size that equals it, such as a head's.
                self._call(job, longer=(NEW_TOKENS + 1) * job.serving)()
        self.release(unload=True)

    def compile_times(self, side: str, triton_cache: str) -> dict[Job, float]:
        os.environ["TRITON_CACHE_DIR"] = triton_cache
        self.load(**OUR_REHEARSAL)
        seconds = {job: self._first_stall(job, side) for job in self.jobs if side in job.sides}
        self.release(unload=True)
        return seconds

    def _first_stall(self, job: Job, side: str) -> float:
        """How much longer the first run takes. Eager goes before, and pays for its own start."""
        call = self._call(job)
        call()
        with self.scope(side):
            return max(0, self._measure(call).seconds - self._measure(call).seconds)

    def release(self, unload: bool = False) -> None:
        if unload:
            self.model = None
            gc.collect()
        self.runtime.empty_cache()

    @contextmanager
    def scope(self, side: str) -> Iterator[None]:
        with ExitStack() as stack:
            if side in (ENABLE, ACCELERATE):
                stack.enter_context(opreg.use())
            if side == ACCELERATE:
                opreg.accelerate(self.model)
                stack.callback(opreg.restore, self.model)
            yield

    def result(self, job: Job, side: str) -> Any:
        """What is compared, as an array."""
        call = self._call(job)
        with self.scope(side):
            if side in (ENABLE, ACCELERATE):  # some calls go native until their kernels are ready
                call()
                opreg.wait_for_kernels()
            result = call()
        if job.run is training_step:
            result = result[call.args[1].flatten()[:COMPARED_ROWS]]
        return (result if job.run is generation else result.float()).cpu().numpy()

    def shortfall(self, job: Job, generated: Any) -> float:
        model, tokens = self._call(job).args
        return shortfall(model, tokens, torch.as_tensor(generated, device=self.device))

    def warm_up(self, job: Job, longer: int) -> None:
        """Without opreg, so that no side pays what a new length costs PyTorch itself."""
        self._call(job, longer)(**({"count": 2} if job.run is generation else {}))

    def sample(self, job: Job, side: str, longer: int) -> Sample:
        call = self._call(job, longer)
        with self.scope(side):
            return self._measure(call)

    def _call(self, job: Job, longer: int = 0) -> partial[Tensor]:
        # cuDNN builds an attention kernel for each new length, which would drown everything else.
        torch.backends.cuda.enable_cudnn_sdp(not job.serving)
        return partial(job.run, self.model, prompt(self.model, job.batch, job.length + longer))

    def _measure(self, call: Callable[[], object]) -> Sample:
        self.runtime.synchronize()
        self.runtime.reset_peak_memory_stats()
        gc.disable()  # as `timeit` does: a full collection takes as long as a job
        started = time.perf_counter()
        call()
        self.runtime.synchronize()
        seconds = time.perf_counter() - started
        gc.enable()
        # As requested: which cached block serves a request varies from run to run.
        return Sample(seconds, self.runtime.memory_stats()["requested_bytes.all.peak"])
