"""Every op through triton-ascend, by the path that a card takes. `ascend_card.py` does the work."""

import json
import os
import subprocess
from ctypes import c_float
from pathlib import Path

import pytest
import torch
from ascend_offline import PYTHON
from every_op import NEVER_ON_FEW_CORES

import opreg

pytestmark = pytest.mark.skipif(not PYTHON, reason="OPREG_ASCEND_PYTHON is not set")


def test_every_op_loads_and_launches(tmp_path):
    folders = [Path(package.__file__).parents[1] for package in (opreg, torch)]
    command = [PYTHON, Path(__file__).parents[1] / "support" / "ascend_card.py", *folders]
    environment = os.environ | {"TRITON_HOME": str(tmp_path), "PYTHONPATH": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    *noise, answer = done.stdout.splitlines()
    card = json.loads(answer)
    assert set(card["unplanned"]) == NEVER_ON_FEW_CORES
    errors = [f"{row['op']}: {row['error']}" for row in card["launches"] if row["error"]]
    assert not errors, "\n".join(errors)
    assert not card["crashes_left"]
    for row in card["launches"]:
        (arrived,) = row["arrived"]
        assert (arrived["grid"], arrived["stream"]) == ([row["programs"], 1, 1], 0x57AEA)
        if row["checks"]:
            assert arrived["arguments"].pop(), "the flag's address"
        sent = [c_float(each).value if type(each) is float else each for each in row["expected"]]
        assert arrived["arguments"] == sent, row["op"]

    checking = {row["op"] for row in card["launches"] if row["checks"]}
    assert checking >= {"gather", "index", "index_add", "scatter", "cross_entropy"}
    assert all(each["name"].startswith("opreg_") and not each["asserts"] for each in card["loaded"])
    assert card["fault"].startswith("IndexFault: index out of bounds")
    assert "acl/acl.h" in card["unbuilt"]
    assert not noise
    assert not list(tmp_path.rglob("dump"))
