"""The examples, and the benchmark that needs several cards to measure anything."""

import io
import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from ranks import LOOPBACK, on_ranks, place

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("example", ["moe_training.py", "engram_training.py"])
def test_an_example_follows_the_one_process_loss(example):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, ROOT / "examples" / example],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"loss (\S+), in one process (\S+)", done.stdout)
    losses, expected = ([float(loss) for loss in column] for column in zip(*steps))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < 0.9 * losses[0]


@on_ranks(1, 2)
def test_the_benchmark_agrees_with_its_baselines():
    main = runpy.run_path(ROOT / "benchmarks" / "across_cards.py")["main"]
    sizes = "--tokens 9 --hidden 8 --experts 16 --indices 20 --rows 7 --width 4"
    with redirect_stdout(io.StringIO()) as output:
        main([*sizes.split(), "--repeats=1", "--cpu"])
    assert ("fetch_grad, static" in output.getvalue()) == (place()[0] == 0)
