"""From FlagGems' lists of its function names to opreg's ops."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

import torch

from opreg.core.names import spelling_of
from opreg.formats.config.document import read_document
from opreg.formats.config.value import Value
from opreg.runtime import scopes
from opreg.runtime.registry import OneOp as OneOp
from opreg.runtime.registry import has_triton

Names = Iterable[str] | str | os.PathLike[str] | None

# FlagGems has a function for each form of an op: `add_`, `sum_dim_out`, `pow_tensor_scalar`.
_FORMS = re.compile(r"(_(out|scalar|tensor|dim|self|mode|stable))+$")
_ONE_NAME = re.compile(r"(aten::)?\w+(\.(?!ya?ml$|txt$|json$)\w+)?", re.IGNORECASE)  # and no file's

# Functions that PyTorch runs as the op on the right.
_SYNONYMS = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "hardtanh": "clamp",
    "hstack": "cat",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "relu6": "clamp",
    "rsub": "sub",
    "square": "pow",
    "stack": "cat",
    "subtract": "sub",
    "to_copy": "copy",
    "true_divide": "div",
    "xor": "bitwise_xor",
}


def all_but(unused: Names) -> list[str]:
    """A name that opreg lacks is an op that it leaves alone already."""
    ops = _registered()
    left_out, _ = _translate(_listed(unused, "exclude") or [], ops)
    return [OneOp(name) for name, op in ops.items() if name not in left_out or not op.overloads]


def only(include: Names) -> list[str]:
    """Ops that are called directly stay on: in FlagGems no list affects them."""
    ops, listed = _registered(), _listed(include, "include")
    if listed is None:
        return list(ops)
    wanted, lacking = _translate(listed, ops)
    if lacking:
        warnings.warn(f"opreg leaves these to PyTorch: {', '.join(lacking)}", stacklevel=3)
    elif not wanted:
        warnings.warn("opreg patches nothing, as the include list is empty", stacklevel=3)
    return [OneOp(name) for name, op in ops.items() if name in wanted or not op.overloads]


def ops_called(function: str) -> set[str]:
    """The ops with aten overloads that one of FlagGems' functions stands for."""
    stem, ops = _stem(function), _registered()
    meanings = _meanings({name: op for name, op in ops.items() if op.overloads})
    return meanings.get(stem) or meanings.get(_SYNONYMS.get(stem, ""), set())


def function_of(form: str) -> str:
    """PyTorch's name: `sum` for `sum_dim_out`, and `pow_` for `pow_tensor_scalar_`."""
    name = _FORMS.sub("", form.removesuffix("_"))
    return ("bitwise_xor" if name == "xor" else name) + "_" * form.endswith("_")


def _registered() -> dict[str, scopes.OpInfo]:
    return scopes.ops() if has_triton() else {}


def _listed(names: Names, key: str) -> list[str] | None:
    """`None` for the default."""
    if names is None or names == "default":
        return None
    if isinstance(names, str) and _ONE_NAME.fullmatch(names) and not os.path.isfile(names):
        return [names]
    if not isinstance(names, str | os.PathLike):
        return list(names)
    path = Path(names).expanduser()
    found = Value(read_document(path), path)
    if not isinstance(found.data, list):
        lists = {spelling_of(name): data for name, data in found.mapping().items()}
        if not lists.keys() & {"include", "exclude"}:
            found.fields(("include", "exclude"))  # names a misspelt key
        found = found.child(key, lists.get(key) or [])
    items = [item for item in found.items() if item.data is not None]
    for item in items:
        if not isinstance(item.data, str) or not _stem(item.data).isidentifier():
            item.expected("an op's name")
    return [item.data for item in items]


@lru_cache(maxsize=4096)
def _stem(name: str) -> str:
    function = spelling_of(name).removeprefix("aten::").partition(".")[0]
    return _FORMS.sub("", function.strip("_"))


def _meanings(ops: Mapping[str, scopes.OpInfo]) -> dict[str, set[str]]:
    """Several ops may share an alias, as those under `scaled_dot_product_attention` do."""
    meanings: dict[str, set[str]] = {}
    for op in ops.values():
        for name in (*op.overloads, *op.aliases, op.name):
            meanings.setdefault(_stem(name), set()).add(op.name)
    return meanings


def _translate(names: list[str], ops: Mapping[str, scopes.OpInfo]) -> tuple[set[str], list[str]]:
    """The ops that the names mean, and the names that mean none."""
    if not names:
        return set(), []
    meanings, found, lacking = _meanings(ops), set(), []
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"ops are given by name, not as {name!r}")
        stem = _stem(name)
        if meant := meanings.get(stem) or meanings.get(_SYNONYMS.get(stem, "")):
            found |= meant
            continue
        lacking.append(name)
        is_real = hasattr(torch.ops.aten, stem) or hasattr(torch.ops.aten, f"_{stem}")
        if not is_real and (near := get_close_matches(stem, meanings, n=1, cutoff=0.85)):
            warnings.warn(
                f"opreg: no op is called {name!r}; did you mean {near[0]!r}?", stacklevel=4
            )
    return found, lacking
