"""`opreg run`, and the environment variables."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from rig import CARD

import opreg
from opreg.formats.workload import file
from opreg.runtime import scopes
from opreg.runtime.direct import dispatch
from opreg.tools.cli import main

FLAGS = ["--force"] if CARD else ["--simulate"]
DEVICE = CARD.device if CARD else "cpu"


class Replaced(BaseException):
    pass


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dispatch, "_default", None)  # or later tests would run interpreted
    dispatch._default_scope.cache_clear()
    yield
    dispatch._default_scope.cache_clear()


@pytest.fixture
def prepare(monkeypatch):
    """What `opreg run` would become: its command, with `os.environ` as it would leave it."""

    def replace(path, command):
        raise Replaced(command)

    monkeypatch.setattr(os, "execv", replace)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def command_of(*words, python=("-m", "opreg")):
        monkeypatch.setattr(sys, "argv", ["opreg", "run", *words])
        monkeypatch.setattr(sys, "orig_argv", ["python", *python, "run", *words])
        with pytest.raises(Replaced) as replaced:
            main(["run", *words])
        return replaced.value.args[0]

    return command_of


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source).replace("DEVICE", repr(DEVICE)))


def execute(*command, **options):
    options |= {"capture_output": True, "text": True, "timeout": 300, "env": os.environ}
    return subprocess.run(command, **options)


def counts(path):
    return {(call.op, call.path): call.count for call in file.load(Path(path)).calls}


def test_a_program_is_patched_verified_and_recorded_with_its_children():
    write(
        "job/train.py",
        """
        import multiprocessing, os, sys
        import opreg, torch

        def work():
            torch.ones(5, device=DEVICE).neg()

        if __name__ == "__main__":
            import broken_ops
            assert not torch.cuda.is_initialized()
            os.chdir("job")
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=work)
                child.start()
                child.join()
                torch.ones(3).abs()
            opreg.enable(include=["neg", "careless_add"])
            work()
            x = torch.arange(31337, 31345, device=DEVICE).float()
            print((x[:4] + x[::2]).tolist())
            raise KeyError("mine")
        """,
    )
    os.environ["PYTHONPATH"] = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    os.environ["TMPDIR"] = os.getcwd()
    options = [*FLAGS, "--include", "neg", "--verify", "--record", "w.yaml"]
    done = execute(sys.executable, "-m", "opreg", "run", *options, "job/train.py")
    assert (done.returncode, done.stdout) == (1, "[62674.0, 62677.0, 62680.0, 62683.0]\n")
    assert done.stderr.partition("Traceback")[2].partition("KeyError: 'mine'")[0].count("File") == 1
    assert done.stderr.count("verified 1 calls of 1 ops: none differed") == 2
    assert "verified 2 calls of 2 ops: 1 differed" in done.stderr
    assert "line 20: print((x[:4] + x[::2]).tolist())" in done.stderr
    assert counts("w.yaml") == {("neg", "triton"): 3, ("careless_add", "triton"): 1}
    assert "3133" not in Path("w.yaml").read_text()


@pytest.mark.parametrize("program", [["job/show.py"], ["-m", "job.show"]], ids=" ".join)
def test_a_program_sees_what_it_would_under_plain_python(prepare, program):
    write(
        "job/show.py",
        """
        import atexit, json, signal, sys
        atexit.register(print, "bye", file=sys.stderr)
        handlers = [str(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM)]
        seen = [sys.argv, sys.path, __name__, __file__, input(), handlers, "torch" in sys.modules]
        print(json.dumps([*seen, getattr(sys, "customised", None)]))
        sys.exit(7)
        """,
    )
    write("site/sitecustomize.py", "import sys; sys.customised = True")
    os.environ["PYTHONPATH"] = os.path.abspath("site")
    words = [*program, "--s", "--force", "-m", "--", "a b", "", "-h", "--record"]
    plain = execute(sys.executable, *words, input="typed")
    patched = execute(*prepare(*FLAGS, *words), input="typed")
    assert json.loads(plain.stdout)[-1] is True
    assert (patched.returncode, patched.stdout, patched.stderr) == (7, plain.stdout, "bye\n")


def test_a_terminated_job_saves_and_dies_of_the_signal(prepare):
    write(
        "job.py",
        """
        import os, signal, time, torch
        torch.ones(5, device=DEVICE).neg()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        assert signal.signal(signal.SIGHUP, lambda *_: None) is signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGHUP)  # which a handler of the program's takes
        from opreg.runtime.ending import uninterrupted
        with uninterrupted():  # as in the middle of a save
            os.kill(os.getpid(), signal.SIGTERM)
            torch.ones(5, device=DEVICE).neg()
        time.sleep(60)
        """,
    )
    os.environ |= {"RANK": "1", "WORLD_SIZE": "2"}
    for earlier in ("w.yaml", "w.rank1.yaml", "w.rank2.yaml"):
        write(earlier, "{version: 1, calls: [{op: abs, args: []}]}")
    command = prepare(*FLAGS, "--include=neg", "--verify", "--record=w.yaml", "job.py")
    done = execute("env", "--default-signal=HUP", *command)  # under nohup it would be ignored
    assert "rank 1): verified 2 calls" in done.stderr
    assert done.returncode == -signal.SIGTERM, done.stderr
    assert counts("w.rank1.yaml") == counts("w.yaml") == {("neg", "triton"): 2}
    kept = sorted(path.name for path in Path().glob("*.orig") if counts(path))
    assert kept == ["w.rank1.yaml.1.orig", "w.rank2.yaml.1.orig", "w.yaml.1.orig"]


def test_a_job_that_dies_early_costs_no_earlier_workload(prepare):
    earlier = "{version: 1, calls: [{op: abs, args: []}]}"
    for name in ("w.yaml", "w.yaml.1.orig"):
        write(name, earlier)
    write("job.py", "import torch, absent")
    command = prepare(*FLAGS, "--include=div", "--record=w.yaml", "job.py")
    assert "No module named 'absent'" in execute(*command).stderr
    assert Path("w.yaml").read_text() == earlier

    write(
        "job.py", "import torch; x = torch.ones(5, device=DEVICE) * 31337; x / x[0].item(); 1 / 0"
    )
    assert "w.yaml.2.orig" in execute(*command).stderr
    assert counts("w.yaml") == {("div", "triton"): 1}
    assert "3133" not in Path("w.yaml").read_text()
    assert [path.read_text() for path in Path().glob("*.orig")] == [earlier] * 2


@pytest.mark.gpu
def test_under_torchrun():
    write("job.py", "import torch; torch.ones(5, device=DEVICE).neg()")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = execute(*torchrun, "-m", "opreg", "run", *FLAGS, "--record", "w.yaml", "job.py")
    assert done.returncode == 0, done.stderr
    assert counts("w.yaml")["neg", "triton"] == 2


def test_flags_become_variables_and_pythons_own_are_kept(prepare, config_file):
    write("job.py", "")
    os.environ |= {"OPREG_CONFIGS": config_file({}).name, "OPREG_EXCLUDE": "mul"}
    options = ["--exclude", "cat,gather", "--exclude", "silu", "--strict"]
    command = prepare(*FLAGS, *options, "job.py", python=("-X", "dev", "-um", "opreg"))
    assert command == [sys.executable, "-X", "dev", "-u", "job.py"]
    assert os.environ["OPREG_CONFIGS"] == os.path.abspath("tuned.yaml")
    opreg.enable()
    found = scopes.active().options
    assert (found["exclude"], found["verify"]) == (("cat", "gather", "silu"), "strict")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a script"),
        (["--record", "w.yaml", "jbo.py"], "no script 'jbo.py'"),
        (["--record", "w.yaml", "-m", "jbo"], "no module named 'jbo'"),
        (["--record", "w.yaml", "--exclude", "sliu", "job.py"], "did you mean 'silu'"),
        (["--record", "job.py", "job.py"], "job.py is no workload"),
        (["--record", "absent/w.yaml", "job.py"], "there is no folder"),
        (["--include", "", "job.py"], "--include names no op"),
        (["python", "job.py"], "Write `opreg run script.py`"),
    ],
)
@pytest.mark.usefixtures("prepare")
def test_a_mistake_is_named_and_costs_no_file(words, message, capsys):
    kept = {"job.py": "print(1)", "w.yaml": "{version: 1, calls: [{op: neg, args: []}]}"}
    for name, text in kept.items():
        write(name, text)
    assert main(["run", *FLAGS, *words]) == 1
    assert message in capsys.readouterr().err
    assert {name: Path(name).read_text() for name in kept} == kept


def patched():
    return {name for name, op in opreg.ops().items() if op.patched}


def test_variables_give_the_options_that_code_leaves_out():
    os.environ |= {"OPREG_SIMULATE": " Yes", "OPREG_BACKEND": "Ascend", "OPREG_FORCE": ""}
    os.environ |= {"OPREG_INCLUDE": "cat, gather silu,", "OPREG_EXCLUDE": "SILU"}
    with opreg.use():
        assert (scopes.active().profile.backend.name, patched()) == ("ascend", {"cat", "gather"})
    with opreg.use(exclude=["cat"]):
        assert patched() == {"gather", "silu"}
    os.environ["OPREG_FORCE"] = "ture"
    with pytest.raises(ValueError, match=r"OPREG_FORCE: .* did you mean 'true'"):
        opreg.enable()


def test_direct_calls_follow_the_variables_with_no_scope(monkeypatch):
    monkeypatch.setattr(dispatch, "choose_backend", lambda *_: scopes.known_backends()["portable"])
    os.environ["OPREG_EXCLUDE"] = "moe_sum"
    assert {"cat", "moe_sum"} & dispatch._default_scope().selected == {"cat"}
    dispatch._default_scope.cache_clear()
    os.environ["OPREG_DISABLE"] = "1"
    assert dispatch._default_scope() is None


def test_one_variable_switches_everything_off(one_rig, prepare, capsys):
    os.environ |= {"OPREG_DISABLE": "1", "OPREG_FORCE": "nonsense"}
    x = one_rig.random(2, 3, 8)
    with one_rig.use(), opreg.record() as log:
        assert patched() == set()
        torch.testing.assert_close(opreg.moe_sum(x), x.sum(1))
    assert [(row.path, row.reason) for row in log.rows] == [("native", "OPREG_DISABLE is set")]
    write("job.py", "")
    before = dict(os.environ)
    assert prepare("--record", "w.yaml", "job.py") == [sys.executable, "job.py"]
    assert os.environ == before
    assert "OPREG_DISABLE is set" in capsys.readouterr().err


def test_info_shows_the_gate_and_the_variables(one_rig, capsys):
    with one_rig.use():
        os.environ |= {"OPREG_EXCLUDE": "cat, silu", "OPREG_EXLUDE": "cat"}
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert "C++ gate: built, at /" in shown
    assert "OPREG_EXCLUDE='cat, silu', OPREG_EXLUDE=cat (not an option of opreg)" in shown
