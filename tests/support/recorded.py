"""Workloads for the commands that read them, and a clock whose times are scripted."""

from types import SimpleNamespace

import torch

import opreg
from opreg.formats.workload.calls import RecordedCall, RecordedTensor, Workload, row_major
from opreg.formats.workload.file import save
from opreg.tools.tune.search import Problem


def tensor(*shape, dtype=torch.bfloat16, **layout):
    return RecordedTensor(shape, layout.pop("strides", row_major(shape)), dtype, **layout)


def moe_sum(tokens, count=1000, top_k=2, **fields):
    """Its plan's size is 64 bytes a token."""
    return RecordedCall("moe_sum", "", [tensor(tokens, top_k, 32)], count=count, **fields)


def saved(path, *calls):
    save(Workload(calls, "nvidia", "NVIDIA H100"), path)
    return path


def label_candidates(monkeypatch):
    """Tuning launches a candidate past the router, so `record()` has no row for it. Give it one."""
    runner = Problem.runner

    def labelled(problem, config, *device):
        run = runner(problem, config, *device)
        shapes = [spec.shape for spec in problem.planned.tensors]
        run.row = SimpleNamespace(path="triton", shapes=shapes, config=config)
        return run

    monkeypatch.setattr(Problem, "runner", labelled)


class ScriptedClock:
    """`script` gives a call's time from its row in `record()`, which is `None` if it has none."""

    device = torch.device("cpu")

    def __init__(self, script):
        self.script, self.measurements = script, 0

    def device_time(self, call, repeats):
        self.measurements += 1
        with opreg.record() as log:
            call()
        return self.script(log.rows[0] if log.rows else getattr(call, "row", None))

    def wall_time(self, calls):
        return 1

    def host_time(self, calls):
        for call in calls[:1]:
            call()
        return 3
