"""`opreg info`."""

from __future__ import annotations

import os
import platform
import shlex
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from textwrap import wrap

import torch

import opreg
from opreg.core.text import table
from opreg.formats.config.files import Match
from opreg.formats.config.writer import NOTES
from opreg.runtime import environment, gate, registry
from opreg.runtime.detect import detect, real_or_simulated, survey
from opreg.runtime.profile import profile_for
from opreg.runtime.scopes import describe_ops

APPLIES = {
    Match.NONE: "no, it is for {}",
    Match.ANY_CARD: "yes, to any card",
    Match.ARCHITECTURE: "yes, by architecture",
    Match.SIBLING: "by architecture: its settings, where a kernel wins clearly",
    Match.CARD: "yes, by name",
}


def versions() -> str:
    triton = import_module("triton").__version__ if registry.has_triton() else "not installed"
    return (
        f"opreg {opreg.__version__}, torch {torch.__version__}, Triton {triton}, "
        f"Python {platform.python_version()}"
    )


def _gate() -> str:
    library = gate.build.library_path()
    if gate.build.is_whole(library):
        return f"built, at {library}"
    return "not built; the first scope that patches anything builds it, with $CXX or c++"


def _environment() -> str:
    known = (*environment.VARIABLES.values(), environment.DISABLE)
    settings = [
        f"{name}={shlex.quote(value)}{'' if name in known else ' (not an option of opreg)'}"
        for name, value in sorted(os.environ.items())
        if name.upper().startswith("OPREG_") and value.strip()
    ]
    is_off = "; opreg is switched off" if environment.is_off() else ""
    return (", ".join(settings) or "no OPREG_ variable is set") + is_off


def info(backend: str | None, configs: Path | None) -> int:
    """Show the vendor and the evidence for it, versions, the environment, ops and configs."""
    detected = detect()
    print(versions())
    print(f"Vendor: {detected.name if detected else 'none found'}")
    print(f"C++ gate: {_gate()}")
    print(f"Environment: {_environment()}\n")
    rows = [(name, "yes" if e.available else "no", e.detail) for name, e in survey().items()]
    print(table(("back end", "available", "evidence"), rows))

    option = environment.options().get
    chosen, simulate = real_or_simulated(backend or option("backend"))
    profile = profile_for(chosen, simulate, False, configs or option("configs"))
    device = torch.device(profile.device_type, 0)
    card, architecture = profile.card_of(device), profile.device(device).architecture
    print(f"\nOps of back end {chosen.name}, on {', '.join(filter(None, (card, architecture)))}:\n")
    ops = [
        row
        for name, op in sorted(describe_ops(chosen).items())
        for row in zip_longest(
            [name],
            [op.backend],
            wrap(", ".join(op.overloads) or "nothing", 42),
            wrap(", ".join(op.aliases), 22),
            fillvalue="",
        )
    ]
    print(table(("op", "kernels from", "patches", "also named"), ops))

    print("\nConfig files; a later one wins:\n")
    files = [
        (
            file.path,
            APPLIES[file.match(card, architecture)].format(file.audience),
            ", ".join(f"{k} {v}" for k, v in file.measured.items() if k != NOTES) or "not measured",
        )
        for file in profile.files()
    ]
    print(table(("file", "applies", "measured with"), files))
    return 0
