"""`opreg check`."""

from __future__ import annotations

import signal
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opreg
from opreg.core.tensors import map_tensors, twin
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import Change
from opreg.runtime.decide import DISABLED
from opreg.runtime.edges import Edge, Mover
from opreg.runtime.registry import is_bare, portable_ops
from opreg.runtime.samples import Case, all_workloads
from opreg.tools.bench.peers import entry_point
from opreg.tools.cli import opinfo
from opreg.tools.cli.card import card_or_simulation
from opreg.tools.cli.info import info
from opreg.tools.invariance.cases import cases as invariance_cases

SAMPLE_BYTES = 2**18  # several blocks for every kernel

# In a process of its own, since a failed assertion leaves a device unusable.
_BAD_INDEX = """
import sys, torch, opreg
backend, device = sys.argv[1:]
opreg.enable(backend=backend, simulate=device == "cpu", force=True, include=["gather"])
x, index = torch.ones(4, 64).to(device), torch.zeros(4, 64, dtype=torch.int64)
torch.gather(x, 1, index.to(device)).cpu()
print("ready", flush=True)
torch.gather(x, 1, (index + 64).to(device)).cpu()
"""


def check(
    backend: str | None, configs: Path | None, output: Path, match: str, invariant: bool
) -> int:
    """Run the conformance cases on this card, and write a report fit for a bug tracker."""
    chosen, simulate = card_or_simulation(backend)
    device = "cpu" if simulate else chosen.device_type
    scope = partial(opreg.use, backend=chosen.name, simulate=simulate, force=True, configs=configs)
    bare = not simulate and is_bare(chosen)
    native = "cpu" if bare else device  # where PyTorch has kernels
    cases = (
        invariance_cases(device, scope) if invariant else _cases(chosen.name, device, native, scope)
    )
    cases = {key: run for key, run in cases.items() if match in " ".join(key)}
    infos = opinfo.matching(match) if bare and not invariant else []
    if not cases and not infos:
        raise ValueError(f"no case has {match!r} in its name")

    tally: Counter[str] = Counter()
    # Line by line, so that the report shows which case a crash came in.
    with output.open("w", buffering=1, encoding="utf-8") as report:
        with redirect_stdout(report):
            print("# opreg check\n")
            info(chosen.name, configs)
        against = "each token in another batch" if invariant else "PyTorch"
        report.write(f"\nCases, against {against}:\n\n| op | case | result | detail |\n")
        report.write("|---|---|---|---|\n")
        for (op, name), run in cases.items():
            print(f"| {op} | {name} |", end="", file=report, flush=True)
            result, detail = _attempt(run)
            print(f" {result} | `{detail}` |", file=report)
            tally[result] += 1
            if result == "FAILED":
                print(f"{op} {name}: {detail}")
        others = f"{tally['skipped']} skipped" if invariant else f"{tally['native']} went native"
        summary = f"{tally['passed']} passed, {others}, {tally['FAILED']} failed"
        print(f"\n{summary}{', simulated' * simulate}.", file=report)
        if infos:
            with scope():
                print(opinfo.count(infos, device, report))
    print(f"{summary}{', simulated' * simulate}. The report is in {output}.")
    return 1 if tally["FAILED"] else 0


def _cases(
    backend: str, device: str, native: str, scope: Callable[..., opreg.use]
) -> dict[tuple[str, str], Callable[[], tuple[str, str]]]:
    cases = {(it.op, it.name): partial(_run, it, device, native, scope) for it in checks(native)}
    return {**cases, ("gather", "an index out of range"): partial(_bad_index, backend, device)}


def checks(device: str) -> Iterator[Edge]:
    """The samples, which reach every shape class, and then the edge cases."""
    for workloads in all_workloads().values():
        for case in (sample(SAMPLE_BYTES) for sample in workloads.samples):
            # On the device, as the dtypes of what a forward pass saves depend on it.
            arguments = cache(partial(case.arguments, device))
            yield Edge(case.op, case.name, partial(_sample, case, arguments))
    for workloads in all_workloads().values():
        yield from workloads.edges


def _sample(case: Case, arguments: Callable[[], Any], to: Mover) -> Any:
    return entry_point(case)(*map_tensors(to, arguments()))


def _attempt(run: Callable[[], tuple[str, str]]) -> tuple[str, str]:
    try:
        result, detail = run()
    except Exception as error:
        result, detail = "FAILED", f"{type(error).__name__}: {error}"
    # Kept on one line, inside its cell and its backquotes.
    return result, " ".join(detail.replace("|", "/").replace("`", "'").split())[:400]


def _run(case: Edge, device: str, native: str, scope: Callable[..., opreg.use]) -> tuple[str, str]:
    inputs: list[Tensor] = []

    def call(where: str, change: Change | None = None) -> Any:
        def move(tensor: Tensor) -> Tensor:
            inputs.extend([] if inputs else [tensor])
            return change(tensor.to(where)) if change else twin(tensor, where)

        torch.manual_seed(0)
        return case.call(move)

    op, references = portable_ops()[case.op], []
    # The CPU lacks some of the engines' ops and rounds others its own way, so they may also
    # follow PyTorch on the card.
    for where in dict.fromkeys(["cpu", native] if op.needs_gate else ["cpu"]):
        try:
            references.append((_on_host(call(where)), partial(call, where)))
        except RuntimeError:
            if where == native or not op.needs_gate:
                raise

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "opreg")  # the report says the same
        with scope(include=[case.op] if native == device else None), opreg.record() as log:
            result = call(device)
    if not (rows := [row for row in log.rows if row.op == case.op]):
        return "native", "the op is not patched"
    row = rows[-1]
    if row.reason == DISABLED:
        return "FAILED", row.reason
    result, source = _on_host(result), inputs[0].cpu()
    judge = op.ambiguous if op.matches == "distribution" else None
    for expected, rerun in references:
        if not (wrong := mismatch(result, expected, [source], rerun, op.exact, judge, op)):
            break
    else:
        return "FAILED", f"differs: {wrong}; {row.path} {row.shape_class} {row.config}"
    if row.path == "native":
        return "native", row.reason
    return "passed", row.shape_class or row.reason


def _on_host(result: Any) -> Any:
    return map_tensors(Tensor.cpu, result)


def _bad_index(backend: str, device: str) -> tuple[str, str]:
    command = [sys.executable, "-c", _BAD_INDEX, backend, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if "ready" not in done.stdout:
        return "FAILED", done.stderr[-400:]
    if done.returncode == -signal.SIGSEGV:
        return "FAILED", "the process crashed"
    return ("passed", "raised") if done.returncode else ("FAILED", "no error was raised")
