"""For `opreg check`: which of the ops that PyTorch tests by OpInfo are right on a bare chip."""

from __future__ import annotations

import random
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, TextIO

import torch
from torch import Tensor
from tqdm import tqdm

from opreg.core.tensors import map_tensors, tensors_in, twin
from opreg.core.torch_private import opinfos, ops_called_by
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning

SAMPLES = 12  # at most, of an op's: some have thousands
DTYPES = (torch.float32, torch.int64, torch.bool, torch.complex64)  # the first that an op takes


def matching(text: str) -> list[Any]:
    """Those that `--match` selects."""
    try:
        return [info for info in opinfos() if text in f"OpInfo {info.full_name}"]
    except ModuleNotFoundError as error:
        raise ValueError(
            f"PyTorch's OpInfo tests need a package: pip install {error.name}"
        ) from None


def count(infos: Sequence[Any], device: str, report: TextIO) -> str:
    """List in the report the ops that are not right, and return the summary."""
    report.write("\nPyTorch's OpInfo ops that do not give the CPU's results:\n\n")
    report.write("| op | why |\n|---|---|\n")
    others = []
    for info in tqdm(infos, desc="OpInfo", leave=False, disable=None):
        try:
            fault = fault_of(info, device)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if fault:
            others.append(info.full_name)
            line = " ".join(fault.replace("|", "/").replace("`", "'").split())[:400]
            print(f"| {info.full_name} | `{line}` |", file=report)
    summary = (
        f"{len(infos) - len(others)} of {len(infos)} OpInfo ops are right on {device}, "
        f"on up to {SAMPLES} samples each."
    )
    print(f"\n{summary}", file=report)
    return summary + (f" The rest: {', '.join(others)}." if others else "")


def fault_of(info: Any, device: str) -> str | None:
    """Why the op does not give the CPU's results on the device, for which opreg is enabled."""
    dtype = next(filter(info.supported_dtypes("cpu").__contains__, DTYPES), None)
    if dtype is None:
        return "the CPU has no kernel to compare with"
    if "empty" in info.name:
        return "its results cannot be compared"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        samples = list(info.sample_inputs_func(info, "cpu", dtype, False))
        for sample in random.Random(0).sample(samples, min(SAMPLES, len(samples))):
            kwargs = sample.kwargs | ({"device": "cpu"} if info.is_factory_function else {})
            if fault := _fault_in(info.op, (sample.input, *sample.args), kwargs, device):
                return fault
    return None if samples else "it has no samples"


def _fault_in(op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: str) -> str | None:
    def call(where: str) -> Any:
        def place(value: Any) -> Any:
            is_device = isinstance(value, str | torch.device) and str(value) == "cpu"
            return where if is_device else map_tensors(partial(twin, device=where), value)

        return op(*map(place, args), **{name: place(each) for name, each in kwargs.items()})

    if any(each.layout != torch.strided for each in tensors_in([args, *kwargs.values()])):
        return "it takes sparse tensors"
    expected, result = call("cpu"), call(device)
    if not tensors_in(expected):
        return None if result == expected else f"{result} is not {expected}"
    if any(each.device.type != device for each in tensors_in(result)):
        return "a result is not on the device"
    found = map_tensors(Tensor.cpu, result)
    wrong = mismatch(found, expected, args, rerunning(op, args, kwargs), exact=False)
    if wrong and any(map(_draws, ops_called_by(partial(call, "cpu")))):
        return "it draws random numbers, which are not the CPU's"
    return wrong


def _draws(overload: Any) -> bool:
    """Attention has the tag for its dropout, which the CPU does in an op apart."""
    return torch.Tag.nondeterministic_seeded in overload.tags and "attention" not in str(overload)
