"""The benchmark's processes: whatever a step does, the caller gets an answer and can go on."""

import os
import time
from contextlib import closing
from math import inf

import pytest
import torch

from opreg.tools.bench.budget import Budget, OutOfTime
from opreg.tools.bench.worker import Failed, Lost, Team, Worker, import_for_workers


def steps(device, ending):
    yield os.getpid()
    if ending == "raise":
        raise ValueError("no such thing\nand a second line")
    if ending == "crash":
        os._exit(1)
    if ending == "hang":
        time.sleep(1000)


def test_a_step_that_raises_crashes_or_hangs(tmp_path):
    import_for_workers([__name__])
    team, ids = Team(torch.device("cpu"), 1, 1, tmp_path / "log"), []

    def run(ending, limit=inf, budget=inf):
        for each in worker.stream(steps, ending, limit=limit, budget=Budget(budget)):
            ids.append(each)

    with closing(Worker(team)) as worker:
        with pytest.raises(Failed, match=r"^ValueError: no such thing$"):
            run("raise")
        assert "a second line" in team.log.read_text()
        with pytest.raises(Lost, match="crashed"):
            run("crash")
        assert ids == [ids[0]] * 2
        with pytest.raises(Lost, match="took more than"):
            run("hang", limit=0.3)
        with pytest.raises(OutOfTime):
            run("hang", budget=0.3)
        run("return")
    assert ids[-1] != ids[0]
    for each in ids:
        with pytest.raises(ProcessLookupError):
            os.kill(each, 0)
