"""The benchmark's workers, in this process."""

import torch

from opreg.tools.bench.budget import OutOfTime
from opreg.tools.bench.worker import Team, Worker


def team_in_process(monkeypatch, perform=lambda step, device, *args: step(device, *args)):
    def stream(worker, step, *args, limit, budget):
        if budget.left <= 0:
            raise OutOfTime
        yield from perform(step, worker.team.device, *args)

    monkeypatch.setattr(Worker, "stream", stream)
    monkeypatch.setattr(Team, "context", None)
    return Team(torch.device("cpu"), size=1, patience=1, log=None)
