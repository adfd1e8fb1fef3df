"""`opreg tune` and `opreg warmup`."""

from __future__ import annotations

from argparse import ArgumentParser
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from opreg.core.text import printable, table
from opreg.formats.workload.calls import RecordedCall, Workload
from opreg.formats.workload.file import load
from opreg.runtime import environment, registry
from opreg.runtime.autotune import card_name
from opreg.runtime.planned import Planned
from opreg.runtime.profile import Profile
from opreg.tools.bench.budget import Budget
from opreg.tools.bench.clock import Clock, InterpreterClock
from opreg.tools.cli.arguments import add_workloads, path, seconds
from opreg.tools.cli.card import NoAccelerator, open_card
from opreg.tools.rebuild.plans import plan_all
from opreg.tools.tune import tune as plain
from opreg.tools.tune.output import check_output, default_output, only_candidates, turn_at
from opreg.tools.tune.race import LADDER
from opreg.tools.tune.search import Search, samples_of
from opreg.tools.tune.warmup import warm_up
from opreg.tools.tune.workload import Progress, tune_workload

BUDGET = 300
PLAIN_OUTPUT = Path("opreg-tuned.yaml")
# The interpreter takes about a second for this much, of a call's tensors.
SIMULATED_BYTES = 2**20
SIMULATED_LADDER = (2**12, 2**14)


def add_tune_arguments(parser: ArgumentParser) -> None:
    add_workloads(parser, "--workload")
    parser.add_argument(
        "--budget", type=seconds, metavar="SECONDS", help=f"with --workload (default: {BUDGET})"
    )
    text = f"a file or folder (default: {PLAIN_OUTPUT}, or with --workload what enable() reads)"
    parser.add_argument("-o", "--output", help=text)
    text = "try the command on the CPU; what it writes never applies to a real card"
    parser.add_argument("--simulate", action="store_true", help=text)


def add_warmup_arguments(parser: ArgumentParser) -> None:
    add_workloads(parser)
    text = "also compile for calls that are too small to take a kernel, as larger ones would"
    parser.add_argument("--force", action="store_true", help=text)


def tune(
    workload: list[Path] | None,
    ops: list[str] | None,
    budget: float | None,
    output: str | None,
    backend: str | None,
    configs: Path | None,
    simulate: bool,
) -> int:
    """Measure the candidate configs and the crossover against native, and write a tuned file."""
    if budget is not None and not workload:
        raise ValueError("--budget needs --workload; --ops shortens a plain `opreg tune`")
    recorded = load(*workload) if workload else None
    try:
        profile, device = open_card(backend, configs, simulate)
    except NoAccelerator as error:
        raise NoAccelerator(f"{error}, and --simulate tries this command on the CPU") from None
    selected, card = registry.select(profile.ops, ops, None), profile.card_of(device)
    cached = default_output(profile, card)
    file = path(output) if output else cached if workload else PLAIN_OUTPUT
    if output and (output.endswith("/") or file.is_dir()):
        file /= f"{card_name(profile.backend.name, card)}.yaml"
        if file.parent.resolve() == cached.parent.resolve():
            file = cached
    ladder = SIMULATED_LADDER if simulate else LADDER
    with turn_at(profile, card, tqdm.write):
        clock = InterpreterClock() if simulate else Clock(device)
        if recorded is not None:
            profile = _with_output(profile, file, card)
            search = Search(profile, clock, tqdm.write)
            return _for_workload(search, recorded, selected, file, budget or BUDGET, ladder)
        size = ladder[-1] if simulate else plain.TUNING_SIZE
        plain.tune(profile, samples_of(profile, selected), clock, file, tqdm.write, size, ladder)
    print(_how_to_use(profile, file, card))
    return 0


def _with_output(profile: Profile, output: Path, card: str) -> Profile:
    """A new one, which reads what other processes have just tuned, and then the output."""
    given = profile.user_files
    if output.resolve() == default_output(profile, card).resolve():
        given = tuple(map(only_candidates, given))
    files = (*given, *check_output(profile, output, card, tqdm.write))
    return Profile(profile.backend, profile.simulate, False, False, files, ())


def _for_workload(
    search: Search,
    workload: Workload,
    ops: frozenset[str],
    output: Path,
    budget: float,
    ladder: tuple[int, ...],
) -> int:
    profile, device = search.profile, search.clock.device
    calls, unusable = plan_all(workload.calls, profile, device)
    calls = [(call, planned) for call, planned in calls if planned.op.name in ops]
    if profile.simulate:
        if large := sum(call.count for call, planned in calls if not _is_small(call, planned)):
            unusable[f"over {SIMULATED_BYTES:,} bytes, too large to simulate"] = large
        calls = [(call, planned) for call, planned in calls if _is_small(call, planned)]
    _say_skipped(unusable)
    if not calls:
        print("Nothing to tune: no call in the workload has a kernel here.")
        return 1 if unusable else 0
    progress = tune_workload(search, calls, output, Budget(budget), ladder)
    print(_progress_text(progress, profile.simulate))
    if output.exists():
        print(_how_to_use(profile, output, profile.card_of(device)))
    return 1 if progress.failed else 0


def _is_small(call: RecordedCall, planned: Planned) -> bool:
    specs = [planned.plan.result, *[each.spec(planned.plan.result.device) for each in call.tensors]]
    return sum(max(s.numel, s.span) * s.dtype.itemsize for s in specs) <= SIMULATED_BYTES


def _progress_text(progress: Progress, simulated: bool) -> str:
    rows = [
        (task, f"{outcome.before / 1e3:.2f}", f"{outcome.after / 1e3:.2f}", changes)
        for task, outcome, changes in progress.tuned
    ]
    unit = "simulated ms" if simulated else "device ms"
    lines = [table(("class", f"{unit} before", "after", "change"), rows), ""] if rows else []
    lines += [f"{task} is left as it was: {why}." for task, why in progress.failed]
    lines.append(f"Classes tuned: {len(rows)} now, {len(progress.earlier)} earlier.")
    if progress.waiting:
        lines.append(f"The budget did not reach {len(progress.waiting)}; run again to carry on.")
    return "\n".join(lines)


def _how_to_use(profile: Profile, output: Path, card: str) -> str:
    options = [f"backend={profile.backend.name!r}", "simulate=True"] * profile.simulate
    if output.resolve() != default_output(profile, card).resolve():
        options.append(f"configs={str(output)!r}")
    return f"The results are in {output}. opreg.enable({', '.join(options)}) uses them."


def warmup(files: list[Path], force: bool, backend: str | None, configs: Path | None) -> int:
    """Compile what a recorded workload needs, so that its first calls compile nothing."""
    workload = load(*files)
    profile, device = open_card(backend, configs)
    calls, unusable = plan_all(workload.calls, profile, device)
    _say_skipped(unusable)
    force = force or bool(environment.options().get("force"))
    kernels, failures = warm_up(profile.device(device), calls, force)
    if similar := sum(call.similar for call in workload.calls):
        print(f"{similar:,} calls were recorded as others of a similar size, and may need more.")
    for failure in failures:
        print(f"Failed: {failure}")
    print(f"{kernels} kernels are ready for {profile.card_of(device)}.")
    return 1 if failures else 0


def _say_skipped(unusable: Counter[str]) -> None:
    for why, count in unusable.most_common():
        print(f"Skipping {count:,} calls: {printable(why)}")
