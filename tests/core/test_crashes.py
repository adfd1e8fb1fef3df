"""Which failures of a vendor's compiler get another attempt."""

import subprocess

import pytest

from opreg.core.crashes import ATTEMPTS, despite_crashes


def compiler_that_runs(scripts):
    def build():
        try:
            return subprocess.check_output(f"ulimit -c 0; {scripts.pop(0)}", shell=True, text=True)
        except subprocess.CalledProcessError as error:
            raise RuntimeError(f"ended with {error.returncode}") from error

    return build


@pytest.mark.parametrize("signal", ["ABRT", "SEGV"])
def test_a_crash_gets_another_attempt(signal):
    scripts = [f"kill -{signal} $$"] * (ATTEMPTS - 1) + ["echo binary"]
    assert despite_crashes(compiler_that_runs(scripts)) == "binary\n"


def test_a_crash_at_every_attempt_is_raised():
    scripts = ["kill -ABRT $$"] * ATTEMPTS + ["echo binary"]
    with pytest.raises(RuntimeError, match="ended with -6"):
        despite_crashes(compiler_that_runs(scripts))


@pytest.mark.parametrize(("script", "status"), [("exit 1", 1), ("kill -KILL $$", -9)])
def test_a_refusal_or_a_kill_is_raised_at_once(script, status):
    with pytest.raises(RuntimeError, match=f"ended with {status}"):
        despite_crashes(compiler_that_runs([script, "echo binary"]))
