"""Version 1 had no `use`. It said "native" with a huge threshold, or with `measure_first`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

NEVER = 2**40  # a threshold from here up stood for every size


def upgraded(fields: Mapping[str, Any], is_measured: bool, was_measured: bool) -> dict[str, Any]:
    """A class's fields as version 2 has them, given whether this file or a lower one timed it."""
    fields = dict(fields)
    waits = fields.pop("measure_first", None)
    if fields.get("native_below", 0) >= NEVER:
        del fields["native_below"]
        fields["use"] = "native"
    elif waits and not (is_measured or was_measured):
        fields["use"] = "native"
    elif "native_below" in fields or ((is_measured or waits is False) and not was_measured):
        fields["use"] = "kernel"
    return fields
