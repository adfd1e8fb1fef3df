"""What `opreg.accelerate` did."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Summary:
    """The dicts are keyed by the names of `named_modules()`, where the model itself is `""`."""

    swapped: dict[str, str]  # and what is fused there
    left: dict[str, str]  # and why
    note: str = ""  # about the whole model
    padding: str = ""  # what becomes of it

    def __repr__(self) -> str:
        title = f"opreg swapped {len(self.swapped)} modules and left {len(self.left)} alone"
        swapped, left = _grouped(self.swapped), _grouped(self.left)
        width = max((len(name) for name, _ in swapped + left), default=0)
        lines = [title]
        for heading, rows in (("swapped:", swapped), ("left alone:", left)):
            if rows:
                lines += [heading, *(f"  {name:{width}}  {text}" for name, text in rows)]
        lines += [f"padding: {self.padding}"] if self.padding else []
        return "\n".join([*lines, self.note] if self.note else lines)


def _grouped(texts: dict[str, str]) -> list[tuple[str, str]]:
    """One row for the modules whose names differ only in their indices."""
    patterns = {name: re.sub(r"\b\d+\b", "*", name) for name in texts}
    counts = Counter((patterns[name], text) for name, text in texts.items())
    rows: dict[tuple[str, str], None] = {}
    for name, text in texts.items():
        count = counts[patterns[name], text]
        rows[f"{count} × {patterns[name]}" if count > 1 else name or "the model", text] = None
    return list(rows)
