"""`opreg info`."""

from __future__ import annotations

import platform
from importlib import import_module
from pathlib import Path

import torch

import opreg
from opreg.core.text import table
from opreg.runtime import registry
from opreg.runtime.detect import detect, real_or_simulated, survey
from opreg.runtime.profile import profile_for
from opreg.runtime.scopes import describe_ops


def versions() -> str:
    triton = import_module("triton").__version__ if registry.has_triton() else "not installed"
    return (
        f"opreg {opreg.__version__}, torch {torch.__version__}, Triton {triton}, "
        f"Python {platform.python_version()}"
    )


def info(backend: str | None, configs: Path | None) -> int:
    """Show the vendor and the evidence for it, versions, ops and config files."""
    detected = detect()
    print(versions())
    print(f"Vendor: {detected.name if detected else 'none found'}\n")
    rows = [(name, "yes" if e.available else "no", e.detail) for name, e in survey().items()]
    print(table(("back end", "available", "evidence"), rows))

    chosen, simulate = real_or_simulated(backend)
    profile = profile_for(chosen, simulate, False, configs)
    card = profile.device(torch.device(profile.device_type, 0)).name
    print(f"\nOps of back end {chosen.name}, on {card}{' (simulated)' * profile.simulate}:\n")
    ops = [
        (op.name, op.backend, ", ".join(op.overloads) or "nothing", ", ".join(op.aliases))
        for op in describe_ops(chosen).values()
    ]
    print(table(("op", "kernels from", "patches", "also named"), ops))

    print("\nConfig files; a later one wins:\n")
    files = [
        (
            file.path,
            "yes" if file.serves(card) else f"no, for {' or '.join(file.devices)}",
            ", ".join(f"{key} {value}" for key, value in file.measured.items()) or "not measured",
        )
        for file in dict.fromkeys(f for op in profile.ops.values() for f in profile.files(op))
    ]
    print(table(("file", "applies", "measured with"), files))
    return 0
