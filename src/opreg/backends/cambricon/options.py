"""Cambricon's settings, which all three ops share."""

from __future__ import annotations

from typing import Any

from opreg.core.op import FLAG, Target
from opreg.core.plan import Config

SETTINGS = {"BLOCK_SIZE": range(512, 32_001), "num_stages": (1, 2, 3), "enable_soft_i64": FLAG}


def options_of(config: Config) -> dict[str, Any]:
    # One warp is one core; four would be a cluster.
    return {"num_warps": 1, **{name: config[name] for name in ("num_stages", "enable_soft_i64")}}


def block_within_nram(target: Target, config: Config, lane_bytes: int) -> int:
    """The config's block, cut down where wide dtypes or pipelining would overflow NRAM."""
    room = target.device.limits.buffer_bytes // (lane_bytes * config["num_stages"])
    return min(config["BLOCK_SIZE"], room // 64 * 64)
