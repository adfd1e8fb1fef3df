"""Load and launch every op as on an Ascend card. Run by the Python that has `triton-ascend`.

From opreg's probe to the Python side of Huawei's launcher, all is real. What needs CANN is stood in
for: torch_npu, the step from Linalg to a binary, and the C++ that loads and launches one. That is
generated, though, and the stand-in parses a launch's arguments by its format.

The arguments are the folders that hold torch and opreg. What arrived leaves as JSON on stdout.
"""

import ctypes
import json
import os
import re
import site
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

# Before the other folders are in reach, which could hide a missing dependency.
from triton.backends import backends
from triton.backends.ascend import driver

STREAM = 0x57AEA
TOOLS = {
    "bisheng": "echo hiipu64",
    "bishengir-compile": 'for last; do :; done; [ "$1" = --help ] || cp "$1" "$last"_reloc.o',
    "abort": "ulimit -c 0; kill -ABRT $$",
}
C_TYPES = {"i": ctypes.c_int32, "L": ctypes.c_int64, "K": ctypes.c_uint64, "O": ctypes.py_object}
C_TYPES["f"] = ctypes.c_float

card = SimpleNamespace(launched=[], loaded=[], raises_flag=False, has_headers=True, crashes=[])


def launch(format, *args):
    parsed = [C_TYPES[code]() for code in format]
    pointers = map(ctypes.byref, parsed)
    ctypes.pythonapi.PyArg_ParseTuple(ctypes.py_object(args), format.encode(), *pointers)
    values = [each.value for each in parsed]
    for code, value in zip(format[9:], values[9:]):
        if code == "O":
            value.size()  # as the launcher does under the profiler
    if card.raises_flag:
        ctypes.c_int32.from_address(values[-1]).value = 1
    card.launched.append({"grid": values[:3], "stream": values[3], "arguments": values[9:]})


def stand_in_for_cann(folder):
    for name, text in TOOLS.items():
        Path(folder, name).write_text(f"#!/bin/sh\n{text}\n")
        Path(folder, name).chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/cache"

    def load_kernel_binary(name, binary, *_):
        card.loaded.append({"name": name, "asserts": b"assert" in binary})
        return 1, len(card.loaded), 0, 0

    def build_launcher(header, source, debug):
        if not card.has_headers:
            raise RuntimeError("acl/acl.h: No such file or directory")
        assert not debug, "the launcher would dump its source"
        format = re.search(r'PyArg_ParseTuple\(\s*args, "(\w+)"', source)[1]
        module = Path(folder, f"launcher_{format}.py")
        module.write_text(f"import __main__\nlaunch = lambda *a: __main__.launch({format!r}, *a)")
        return module

    # Triton loads the driver's file a second time, as a module of its own.
    for names in (vars(driver), backends["ascend"].driver.__init__.__globals__):
        names["make_npu_launcher_stub"] = build_launcher
        names["NPUUtils"].__init__ = lambda self: None
        names["NPUUtils"].npu_utils_mod = SimpleNamespace(
            get_arch=lambda: "Ascend910B4",
            get_aicore_num=lambda: 20,
            load_kernel_binary=load_kernel_binary,
        )
    sys.modules["torch_npu._C"] = SimpleNamespace(_npu_getCurrentRawStream=lambda _: STREAM)


def crash_on_request():
    """The step to Linalg runs each of `card.crashes` in place of its real program."""
    names = backends["ascend"].compiler.__init__.__globals__
    real = names["_get_triton_adapter_opt_path"]()
    names["_get_triton_adapter_opt_path"] = lambda: card.crashes.pop() if card.crashes else real


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main():
    import stand_in
    import torch
    from every_op import arguments_of, every_plan, made_up_addresses, run_launch, unplanned

    from opreg.core.faults import can_fault
    from opreg.runtime.detect import detect
    from opreg.runtime.profile import profile_for

    stand_in.install("npu", interpreted=False)
    profile, npu = profile_for(detect(), False, True, None), torch.device("npu", 0)
    device, addresses = profile.device(npu), made_up_addresses()
    plans, _ = every_plan(profile, npu)

    def run(launch):
        run_launch(device, launch, addresses)

    # The first kernel meets these.
    crash_on_request()
    card.crashes = ["abort", "abort"]

    # An op's first plan, and any other that has a kernel not yet seen.
    seen, rows = set(), []
    for (op, _), plan in plans.items():
        if not seen.issuperset(parts := {op, *[each.kernel.fn for each in plan.launches]}):
            seen |= parts
            for each in plan.launches:
                row = {"op": op, "error": error_of(lambda: run(each))}  # noqa: B023
                row |= {"programs": each.programs, "expected": arguments_of(each, addresses)}
                rows.append(row | {"checks": can_fault(each), "arrived": card.launched[-1:]})

    (gather,) = plans["gather", "rows"].launches
    card.raises_flag = True
    fault = error_of(lambda: run(gather))
    card.raises_flag, card.has_headers = False, False
    unbuilt = error_of(lambda: device.load(gather))
    found = {"launches": rows, "loaded": card.loaded, "fault": fault, "unbuilt": unbuilt}
    return found | {"unplanned": sorted(unplanned(profile, plans)), "crashes_left": card.crashes}


if __name__ == "__main__":
    for each in sys.argv[1:]:
        site.addsitedir(each)
    with tempfile.TemporaryDirectory() as folder:
        stand_in_for_cann(folder)
        print(json.dumps(main()))
