"""`opreg demo`."""

from __future__ import annotations

from pathlib import Path

import torch

import opreg
from opreg.tools.cli.card import card_or_simulation


def demo(backend: str | None, configs: Path | None) -> int:
    """Patch, run the ops, check them against native, and show which kernel ran."""
    chosen, simulate = card_or_simulation(backend)
    where = "the CPU, under Triton's interpreter" if simulate else "the accelerator"
    print(f"Back end {chosen.name}, on {where}.\n")

    torch.manual_seed(0)
    with torch.device("cpu" if simulate else chosen.device_type):
        logits, labels = torch.randn(64, 1000), torch.randint(1000, (64, 1))
        rows = [torch.randn(32, 256, dtype=torch.bfloat16), torch.randn(256, 48).t()]
        cache, token = torch.randn(2, 4, 31, 64), torch.randn(2, 4, 1, 64)
        experts = torch.randn(16, 2, 512, dtype=torch.bfloat16)
    calls = {
        "torch.gather": lambda: torch.gather(logits, 1, labels),
        "torch.vstack": lambda: torch.vstack(rows),
        "torch.cat": lambda: torch.cat([cache, token], dim=2),
    }
    native = {name: call() for name, call in calls.items()}
    native["opreg.moe_sum"] = experts.float().sum(1).bfloat16()
    calls["opreg.moe_sum"] = lambda: opreg.moe_sum(experts)

    scope = opreg.use(backend=chosen.name, simulate=simulate, force=True, configs=configs)
    with scope, opreg.record() as log:
        patched = {name: call() for name, call in calls.items()}
    print(log, end="\n\n")
    equal = {name: torch.equal(patched[name], native[name]) for name in calls}
    for name, same in equal.items():
        print(f"{name:14} {'equals native' if same else 'DIFFERS from native'}")
    return 0 if all(equal.values()) and all(row.path == "triton" for row in log.rows) else 1
