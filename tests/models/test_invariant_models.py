"""Whole models under `invariant=True`. A card runs every subject, and the interpreter a few."""

import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import transformers
from rig import CARD
from tiny_models import build, tokens

import opreg
from opreg.tools.cli import main
from opreg.tools.invariance import models, ops
from opreg.tools.invariance.models import Runs, Subject

SCALE = models.ON_CARD if CARD else models.SIMULATED
WAYS = [*models.ways(SCALE)]
FEW = {
    Subject("qwen3_moe"): [way for way in WAYS if "on the" not in way and way != "trained"],
    Subject("llama", lora=True): ["generated, 2 at once", "trained with checkpoints"],
    Subject("qwen3_moe", torch.float32, accelerated=False): ["padded on the left", "in chunks"],
}
pytestmark = [] if CARD else pytest.mark.only()  # which spares the interpreter copies and adds


@pytest.mark.parametrize("subject", models.SUBJECTS if CARD else FEW, ids=str)
def test_a_token_has_the_same_logits_however_it_is_run(one_rig, subject):
    with one_rig.use(invariant=True, force=False), opreg.record() as log:
        runs = Runs(subject, one_rig.device, SCALE)
        found = {way: runs.difference(way) for way in (WAYS if CARD else FEW[subject])}
    assert found == dict.fromkeys(found)
    assert any(row.path == "graph" for row in log.rows) == subject.accelerated


def test_without_the_mode_the_check_names_the_first_step_that_differs(one_rig):
    with one_rig.use(force=False):
        runs = Runs(Subject("llama", torch.float32), one_rig.device, SCALE)
        found = runs.difference("padded on the left")
    assert "first in model.layers.0" in found


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_depends_on_the_length_is_refused(one_rig, kind, accelerated):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
        rope |= {"original_max_position_embeddings": 1024}
    model, ids = build(rope_parameters=rope).to(one_rig.device), tokens().to(one_rig.device)
    if accelerated:
        opreg.accelerate(model)
    with one_rig.use(invariant=True), pytest.raises(RuntimeError, match=f"RoPE of type '{kind}'"):
        model(ids)
    assert model(ids).logits.isfinite().all()


def test_a_sliding_window_counts_its_keys_from_the_first_token(one_rig):
    """Long enough for a second tile of keys. Padding between the tokens would shift them."""
    model = build("mistral", num_hidden_layers=1, num_attention_heads=2).to(one_rig.device)
    opreg.accelerate(model)
    ids = tokens(1, 72).to(one_rig.device)
    mask = (torch.arange(72, device=one_rig.device) < 70)[None].long()
    with one_rig.use(invariant=True), torch.no_grad():
        assert torch.equal(model(ids, mask).logits[:, :70], model(ids[:, :70]).logits)
        mask[0, 5] = 0
        with pytest.raises(RuntimeError, match="padding between a row's tokens"):
            model(ids, mask)


def test_a_model_whose_stack_stays_stock_derives_its_positions_too(one_rig):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 32}
    config = transformers.BertConfig(intermediate_size=32, is_decoder=True, **sizes)
    model = transformers.BertLMHeadModel(config).to(one_rig.device).eval()
    assert "bert" not in opreg.accelerate(model).swapped
    ids = torch.tensor([[0, 0, 5, 9, 7]], device=one_rig.device)
    with one_rig.use(invariant=True), torch.no_grad():
        assert torch.equal(model(ids, (ids > 0).long()).logits[:, 2:], model(ids[:, 2:]).logits)


def accelerated_roberta(device):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 32}
    config = transformers.RobertaConfig(intermediate_size=32, is_decoder=True, **sizes)
    model = transformers.RobertaForCausalLM(config).to(device).eval()
    opreg.accelerate(model)
    return model


def test_a_model_that_counts_past_its_padding_keeps_its_own_positions(one_rig):
    model = accelerated_roberta(one_rig.device)
    ids = torch.tensor([[1, 1, 5, 9, 7]], device=one_rig.device)
    with one_rig.use(invariant=True), torch.no_grad():
        assert torch.equal(model(ids, (ids > 1).long()).logits[:, 2:], model(ids[:, 2:]).logits)


def test_roberta_generates_the_bits_of_its_forward_if_given_the_same_positions(one_rig):
    model = accelerated_roberta(one_rig.device)
    ids = torch.tensor([[5, 9, 7]], device=one_rig.device)
    positions = torch.tensor([[2, 3, 4, 5]], device=one_rig.device)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "suppress_tokens": [1]}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    with one_rig.use(invariant=True), torch.no_grad():
        made = model.generate(ids, position_ids=positions[:, :3], **options)
        expected = model(made.sequences[:, :-1], position_ids=positions).logits[:, 2:]
    assert torch.equal(torch.stack(made.logits, 1), expected)


def test_results_that_are_all_nan_prove_nothing(one_rig):
    runs = Runs(Subject("llama", accelerated=False), one_rig.device, models.SIMULATED)
    runs.expected[0].fill_(torch.nan)
    assert "not finite" in runs.difference("packed")
    broken = ops.Property("sum", "", lambda new: (lambda x: x + torch.nan, [new.tokens(4)]))
    assert "prove nothing" in ops.difference(broken, torch.float32, one_rig.device, ops.SIMULATED)


def test_eager_attention_is_refused(one_rig):
    model = build(attention="eager").to(one_rig.device)
    with one_rig.use(invariant=True), pytest.raises(RuntimeError, match='implementation="sdpa"'):
        model(tokens(1, 2).to(one_rig.device))


def test_a_library_that_is_imported_later_is_watched_too(one_rig, monkeypatch):
    model = build().to(one_rig.device)
    with one_rig.use(invariant=True):
        monkeypatch.setitem(sys.modules, "later", ModuleType("later"))
        torch.library.define("later::twice", "(Tensor x) -> Tensor")
        torch.library.impl("later::twice", "default", lambda x: x + x)
        model.model.embed_tokens.register_forward_hook(lambda *it: torch.ops.later.twice(it[2]))
        with pytest.raises(RuntimeError, match="later::twice"):
            model(tokens().to(one_rig.device))


def test_a_compiled_model_runs_uncompiled(one_rig):
    graphs, model = [], build(num_hidden_layers=1).to(one_rig.device)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with one_rig.use(invariant=True), torch.no_grad():
        ids = tokens(1, 2).to(one_rig.device)
        assert torch.equal(compiled(ids).logits, model(ids).logits)
    assert not graphs


def test_the_command_reports_each_case(tmp_path, capsys):
    report = tmp_path / "report.md"
    assert main(["check", "--invariant", "--match", "mm a router, bf", "-o", str(report)]) == 0
    assert "1 passed, 0 skipped, 0 failed" in capsys.readouterr().out
    assert "| mm | a router, bfloat16 | passed |" in report.read_text()


def test_grpo_trains_on_the_probabilities_that_it_sampled_from(capsys):
    pytest.importorskip("trl")
    example = Path(__file__).parents[2] / "examples" / "grpo_invariant.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert "invariant=False: " in printed
    assert "invariant=False: 0 of" not in printed
    assert "invariant=True: 0 of" in printed
