"""The Python in the README and the docs runs as it stands. A page's blocks make one script."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The first needs its plug-in installed, and the second has fragments of a training loop.
NOT_SCRIPTS = {"new-chip.md", "training-ops.md"}
SCRIPTS = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if page.name not in NOT_SCRIPTS
    and (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}
PRINTED = {
    "README.md": r"(?s)stock: \d+ tokens a second.*opreg: \d+ tokens.*softmax .*triton",
    "getting-started.md": r"softmax .*triton",
    "adding-an-op.md": r"hardshrink .*triton",
    "generation.md": r"generate .*(replayed|no graphs for cpu)",
    "trl.md": r"(?s)first loss: 0\.693.*TRL's log-probabilities",
    "accelerate.md": r"swapped [1-9]\d* modules and left 0 alone",
}


@pytest.mark.filterwarnings("ignore:opreg found no accelerator", "ignore:torch.distributed is")
@pytest.mark.parametrize("page", SCRIPTS | PRINTED)
def test_a_page_runs(page, tmp_path, monkeypatch, capsys):
    script = tmp_path / "page.py"  # Triton reads a kernel's source from its file
    script.write_text(SCRIPTS[page], "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    if page in PRINTED:
        assert re.search(PRINTED[page], capsys.readouterr().out)
