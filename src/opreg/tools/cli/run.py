"""`opreg run`: become the program's own Python, which enables opreg when it imports torch."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import warnings
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NoReturn

import opreg
from opreg.formats.workload.calls import Workload
from opreg.formats.workload.earlier import stamp_of
from opreg.formats.workload.file import load, need_replaceable, rank_path, save
from opreg.runtime import environment, program

HOOK = Path(__file__).with_name("hook")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "opreg run [options] (script.py | -m module) [arguments]"
    parser.allow_abbrev = False  # or a flag of the program's could be found ambiguous
    add = parser.add_argument
    add("--record", type=Path, metavar="FILE", help="save the workload, for tune, warmup or report")
    flag: dict[str, Any] = {"action": "store_const", "const": "1"}
    add("--verify", **flag, help="run native beside each kernel, and report what differs")
    add("--strict", action="store_true", help="verify, and raise at the first call that differs")
    for name, default in (("include", "all"), ("exclude", "none")):
        add(f"--{name}", action="append", metavar="OP,OP", help=f"ops or families ({default})")
    add("--backend", help="a back end's name (default: detect it)")
    add("--configs", type=Path, help="a YAML file or folder to lay over the shipped configs")
    add("--force", **flag, help="use Triton even where native is faster")
    add("--simulate", **flag, help="run kernels on CPU tensors, under Triton's interpreter")
    add("--autotune", **flag, help="tune each unmeasured shape class at its first use")
    add("--accelerate", **flag, help="fuse the layers of each model that transformers loads")
    add("--invariant", **flag, help="give a token the same bits in any batch")
    dropping: dict[str, Any] = {**flag, "const": "drop_padding", "dest": "accelerate"}
    add("--drop-padding", **dropping, help="accelerate, and give zeros at the padding of any call")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("words", nargs=argparse.REMAINDER, metavar="program", help="and all of its arguments")


def run(
    words: list[str], is_module: bool, record: Path | None, strict: bool, **options: Any
) -> NoReturn:
    """Run a Python program patched, and record or verify its calls."""
    command = _command(words[1:] if words[:1] == ["--"] else words, is_module)
    if options.get("include") and not "".join(options["include"]).strip(", "):
        raise ValueError("--include names no op; leave it out to patch them all")
    if environment.is_off():
        print(f"opreg: {environment.DISABLE} is set, so the program runs as it is", file=sys.stderr)
    else:
        os.environ.update(variables(options | ({"verify": "strict"} if strict else {})))
        # A mistake shows here, not inside the program's `import torch`, and the gate is built once.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with opreg.use():
                pass
        if record is not None:
            os.environ.update(_begin_record(record))
        os.environ[program.PROCESS] = str(os.getpid())
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, (str(HOOK), os.environ.get("PYTHONPATH")))
        )
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # this Python ignores them
        signal.signal(number, signal.SIG_DFL)
    os.execv(sys.executable, command)


def merge(files: list[Path], output: Path) -> int:
    """Merge workload files, such as those of several ranks, into one."""
    workload = load(*files)
    need_replaceable(output)
    save(workload, output)
    print(f"{sum(call.count for call in workload.calls):,} calls are in {output}.")
    return 0


def variables(options: dict[str, Any]) -> dict[str, str]:
    """The program and its children may change folder, so a path is made absolute."""
    configs = options.get("configs") or environment.options().get("configs")
    options = options | {"configs": configs and configs.expanduser().absolute()}
    return {
        environment.VARIABLES[name]: ",".join(value) if type(value) is list else str(value)
        for name, value in options.items()
        if value is not None
    }


def _command(words: list[str], is_module: bool) -> list[str]:
    if not words:
        raise ValueError("run needs a script, or -m and a module")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("run cannot patch a Python that is started with -E, -I or -S")
    if is_module:
        package = words[0].partition(".")[0]
        if not (PathFinder.find_spec(package, [os.getcwd()]) or (package and find_spec(package))):
            raise ValueError(f"there is no module named {package!r}")
    elif words[0] != "-" and not os.path.exists(words[0]):
        hint = ""
        if words[0].startswith(("python", "torchrun")):
            hint = ". Write `opreg run script.py`, or `torchrun -m opreg run script.py`"
        raise ValueError(f"there is no script {words[0]!r}{hint}")
    # Python's own flags, such as the -u that torchrun adds.
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith(("m", "c")):
        flags[-1] = flags[-1][:-1]
    return [sys.executable, *(each for each in flags if each != "-"), *["-m"] * is_module, *words]


def _begin_record(path: Path) -> dict[str, str]:
    """The variables that tell the program where to record, and which files are an earlier job's."""
    path = path.expanduser().absolute()
    ranks = int(os.environ.get("WORLD_SIZE") or 1) if os.environ.get("RANK") else 1
    others: list[Path] = []
    if ranks > 1:
        # What an earlier job recorded under these names would pass for this one's.
        others = [path, *takewhile(Path.exists, (rank_path(path, rank) for rank in count(ranks)))]
        path = rank_path(path, int(os.environ["RANK"]))
        print(f"opreg: this rank records to {path}", file=sys.stderr)
    for each in (*others, path):
        need_replaceable(each)
    if not (path.exists() and path.stat().st_size):
        save(Workload(), path)
    elif os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" and load(path).calls:
        print(f"opreg: {path} stays as it is until this job has calls to save", file=sys.stderr)
        others.append(path)
    earlier = {str(each): stamp for each in others if (stamp := stamp_of(each))}
    return {program.RECORD: str(path), program.EARLIER: json.dumps(earlier)}
