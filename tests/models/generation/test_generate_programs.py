"""Whole programs whose `generate` is captured."""

import runpy
from pathlib import Path

import pytest
import torch
from generating import assert_captured, pair, scope, steps_in
from tiny_trainers import trained, trainer

import opreg
from opreg.models.generation import state


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_grpo_follows_the_stock_run(lora, tmp_path):
    stock, model = pair(num_hidden_layers=1)
    options = {"lora": lora, "beta": 0.0}
    torch.manual_seed(0)
    logs, weights = trained(trainer("GRPO", stock, tmp_path, **options))
    torch.manual_seed(0)
    with scope(), opreg.record() as log:
        its_logs, its_weights = trained(trainer("GRPO", model, tmp_path, **options))
    assert_captured(steps_in(log))
    assert len(state._states[model]) == 1  # so the second rollout is not rehearsed again
    assert [each["reward"] for each in its_logs] == [each["reward"] for each in logs]
    torch.testing.assert_close(its_weights, weights, rtol=1e-3, atol=1e-4)


def test_grpo_in_mixed_precision(tmp_path):
    with scope(), opreg.record() as log:
        model = pair(num_hidden_layers=1)[1]
        trained(trainer("GRPO", model, tmp_path, beta=0.0, bf16=True, max_steps=1))
    assert_captured(steps_in(log))


@pytest.mark.filterwarnings("ignore:opreg found no accelerator")
def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "generate.py"))
    assert capsys.readouterr().out.count("tokens a second") == 2
