"""A new op is its file and its default config. Nothing else is edited."""

import re
import shutil
from pathlib import Path

from rig import python

import opreg
from opreg.formats.config.layers import shipped_folder

TESTS = Path(__file__).parent
CONFIG = """
version: 2
ops:
  scale_rows:
    any: {config: {num_warps: 4}, candidates: [{num_warps: 8}]}
"""
CONTRACTS = [
    "runtime/test_traces.py::test_a_trace_equals_its_planner",
    "runtime/test_tangents.py::test_tangents_are_the_differences",
    "runtime/test_tangents.py::test_gradients_agree_with_tangents",
    "runtime/checks/test_checks.py::test_a_planted_fault_is_caught_in_every_family",
    "tools/test_cli.py::test_the_benchmarked_function_is_ours",
]
SCRIPT = f"""
import pytest
from opreg.tools.bench.saved import case_names
from opreg.tools.cli import main

assert main(["ops"]) == 0
assert main(["check", "--backend", "portable", "--match", "scale_rows"]) == 0
assert main(["tune", "--simulate", "--backend", "portable", "--ops", "scale_rows"]) == 0
print(*case_names().values(), sep="\\n")
contracts = {[str(TESTS / each) for each in CONTRACTS]}
assert pytest.main(["-v", "-k", "scale_rows", *contracts]) == 0
"""


def test_the_tools_and_the_tests_of_all_ops_find_it(tmp_path):
    package = shutil.copytree(Path(opreg.__file__).parent, tmp_path / "opreg")
    configs = shutil.copytree(shipped_folder(), package / "configs", dirs_exist_ok=True)
    shutil.copy(TESTS / "support" / "one_file_op.py", package / "operators" / "table")
    (configs / "default" / "scale_rows.yaml").write_text(CONFIG)

    done = python(SCRIPT, cwd=tmp_path, environment={"PYTEST_ADDOPTS": ""})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    assert re.search(r"`scale_rows` +\|.*\| strided tensors", done.stdout)
    assert (
        "| scale_rows | rows 32, width 4096 | passed |" in (tmp_path / "opreg-check.md").read_text()
    )
    assert "scale_rows:" in (tmp_path / "opreg-tuned.yaml").read_text()
    assert "device: scale_rows rows 8192, width 4096" in done.stdout
    passed = set(re.findall(r"::(\w+)\[.*scale_rows.*\] PASSED", done.stdout))
    assert passed == {each.partition("::")[2] for each in CONTRACTS}
