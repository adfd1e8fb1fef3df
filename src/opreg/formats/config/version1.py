"""Version 1 had no `use`. It said "native" with a huge threshold, or with `measure_first`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

NEVER = 2**40  # a threshold from here up stood for every size
PLAIN_LISTS = {("cat", "many"), ("cat", "many_unaligned")}  # their sizes were 64 times as large


def upgraded(
    fields: Mapping[str, Any], of: tuple[str, str], is_measured: bool, was_measured: bool
) -> dict[str, Any]:
    """The fields `of` an op's class in version 2, given if this file or a lower one timed it."""
    fields = dict(fields)
    waits = fields.pop("measure_first", None)
    if fields.get("native_below", 0) >= NEVER:
        del fields["native_below"]
        fields["use"] = "native"
    elif waits and not (is_measured or was_measured):
        fields["use"] = "native"
    elif "native_below" in fields or ((is_measured or waits is False) and not was_measured):
        fields["use"] = "kernel"
        if of[1] == "dense":  # the shipped files had no upper limit on it
            fields.setdefault("native_above", None)
    if of in PLAIN_LISTS:
        fields |= {n: fields[n] // 64 for n in ("native_below", "native_above") if fields.get(n)}
    return fields
