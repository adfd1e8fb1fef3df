"""What one thread does in opreg never hangs a fork, nor breaks another thread's first call."""

import os
import signal
import threading
import time

import pytest
import torch
from sampled import FAMILIES, sample_plans
from triton import JITFunction

import opreg
from opreg.core import interpreter
from opreg.core.device import TRITON_LOCK
from opreg.runtime import background, report, scopes
from opreg.runtime.checks.findings import tally

LOCKS = {
    "scopes": lambda: scopes._lock,
    "logs": lambda: report.lock,
    "compiles": lambda: background._lock,
    "triton": lambda: TRITON_LOCK,
    "tally": lambda: tally._lock,
}


@pytest.mark.filterwarnings("ignore:This process.*fork")
@pytest.mark.parametrize("lock", LOCKS.values(), ids=LOCKS)
def test_a_child_that_is_forked_while_a_lock_is_held_can_use_opreg(lock):
    held, x = threading.Event(), torch.ones(3, 7)
    with opreg.use(simulate=True):
        pass

    def hold():
        with lock():
            held.set()
            time.sleep(0.1)

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            with opreg.use(simulate=True, verify=True), opreg.record() as log:
                x.neg()
            os._exit(log.rows[0].path != "triton")
        finally:
            os._exit(2)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_finding_a_variant_reads_nothing_that_an_interpreted_launch_patches(monkeypatch):
    plans = [plan for family in FAMILIES for plan in sample_plans("portable", family).values()]
    with monkeypatch.context() as patch:
        patch.setattr(JITFunction, "cache_key", property(lambda _: pytest.fail("it was hashed")))
        assert len({launch.variant for plan in plans for launch in plan.launches}) > 50


def test_a_first_use_works_while_the_language_is_patched_for_another_launch(monkeypatch):
    from opreg.operators.pointwise import activations

    x = torch.randn(5, 3)
    monkeypatch.setattr(activations._mish, "hash", None)  # as in a new process
    scope = opreg.use(simulate=True, include=["mish"])
    with scope, opreg.record() as log, TRITON_LOCK, interpreter._interpreted_language():
        result = torch.nn.functional.mish(x)
    assert log.rows[0].path == "triton"
    torch.testing.assert_close(result, torch.nn.functional.mish(x))
