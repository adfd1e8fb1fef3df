"""The benchmark of whole models, run small in this process. No time is judged here."""

import json
from dataclasses import replace
from math import inf

import pytest
import torch
from in_process import team_in_process

from opreg.tools.bench import decoding, finetuning, model_report, model_run, trainers
from opreg.tools.bench.budget import Budget, OutOfTime
from opreg.tools.bench.model_report import Row
from opreg.tools.bench.model_run import LATE, measure_models, turns_lacking
from opreg.tools.bench.worker import Lost

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:opreg found no accelerator")

CPU = torch.device("cpu")
SMALL = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "head_dim": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 16, "vocab_size": 1024}


def small(job, **changes):
    return replace(job, architecture=job.architecture.cut_to(1).changed(**SMALL), **changes)


def measured(team, job, peers):
    turns = turns_lacking([job], peers, {})
    results = {side: result for _, side, result in measure_models(team, turns, Budget(inf))}
    assert json.loads(json.dumps(results)) == results
    return Row(job, results)


def test_batches_have_new_lengths_a_third_of_padding_and_prompts_without_labels():
    model = small(finetuning.JOBS[0]).build(CPU)
    every = [batch for turn in range(4) for batch in finetuning.batches(model, turn)]
    assert len({batch["input_ids"].shape[1] for batch in every}) == len(every)
    for batch in every:
        mask, is_labelled = batch["attention_mask"].bool(), batch["labels"] != -100
        assert mask.float().mean() == pytest.approx(2 / 3, abs=0.01)
        assert mask[:, -1].any()
        assert not (is_labelled & ~mask).any()
        assert is_labelled.sum() / mask.sum() == pytest.approx(2 / 3, abs=0.01)


def test_a_rival_whose_gradient_is_wrong_is_shown_so(monkeypatch):
    def wrong(model):
        model.lm_head.register_full_backward_hook(lambda module, grads, _: (grads[0] * 1.3,))

    pytest.importorskip("peft")
    monkeypatch.setattr(finetuning, "apply_liger", wrong)
    job = small(finetuning.JOBS[1], lengths=(30, 25), is_headline=False)
    row = measured(team_in_process(monkeypatch), job, ["liger"])
    assert [row.trouble(side) for side in ("eager", "opreg", "liger")] == ["", "", "wrong"]
    assert row.gradient_error("liger") == pytest.approx(0.3, abs=0.02)
    assert len(row.results["opreg"]["seconds"]) == finetuning.TURNS


@pytest.mark.parametrize("is_sampled", [False, True])
def test_decoding_checks_tokens_and_counts_the_bytes_that_a_step_reads(monkeypatch, is_sampled):
    monkeypatch.setattr(decoding, "LONG", decoding.SHORT + 1)
    sides = ("eager", "opreg", "first call", "generate_batch")
    job = small(decoding.JOBS[2], context=20, is_sampled=is_sampled, sides=sides)
    row = measured(team_in_process(monkeypatch), job, ["generate_batch"])
    assert [row.trouble(side) for side in sides] == [""] * 4
    attention, router, norms, experts = 16 * 48, 16 * 16, 16 * 2 + 4 * 2, 8 * 3 * 16 * 8
    head, cache = 1024 * 16, 20 * 2 * 8
    assert row.get("eager", "bytes") == 2 * (attention + router + norms + experts + head + cache)


def test_decoding_with_lora_counts_its_fp32_adapters(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(decoding, "LONG", decoding.SHORT + 1)
    job = next(each for each in decoding.JOBS if each.architecture.lora_rank)
    row = measured(team_in_process(monkeypatch), small(job, context=20, sides=job.sides[:2]), [])
    assert row.trouble("eager") == row.trouble("opreg") == ""
    weights, adapters = 16 * (48 + 48 + 2 + 1024), 16 * (7 * 16 + 48 + 48)
    assert row.get("eager", "bytes") == 2 * (weights + 20 * 2 * 8) + 4 * adapters


def test_other_tokens_than_the_models_fall_short():
    model = small(decoding.JOBS[0]).architecture.build(CPU, torch.float32)
    text = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, min_new_tokens=6)[0]
    assert decoding.shortfall(model, text, 6) == 0
    text[-1] += 1
    assert decoding.shortfall(model, text, 6) > model_report.MAX_SHORTFALL


@pytest.mark.parametrize("job", trainers.JOBS, ids=lambda job: job.method)
def test_trainers_run_both_ways(job):
    pytest.importorskip("trl")
    job = small(job, longest=30, steps=3, new_tokens=min(job.new_tokens, 3))
    row = Row(job, dict(job.measure(CPU, ["eager", "opreg"])))
    assert row.trouble("eager") == row.trouble("opreg") == ""
    assert len(row.results["opreg"]["seconds"]) == 2
    assert (row.gradient_error("opreg") < 0.1) == (job.method != "GRPO")


def test_late_and_failed_sides_are_shown_so_and_only_the_late_are_resumed(monkeypatch):
    def perform(step, device, *args):
        *rehearsal, turn = args
        if rehearsal and turn.sides == ("compile",):
            raise OutOfTime
        if rehearsal:
            yield None
        else:
            yield turn.sides[0], {"seconds": 1}
            if len(turn.sides) > 1:
                raise Lost("its process crashed")

    job, peers = decoding.JOBS[0], ["compile", "generate_batch"]
    row = measured(team_in_process(monkeypatch, perform), job, peers)
    troubles = ["", "failed", "failed", "out of time", "", ""]
    assert [row.trouble(side) for side in job.sides] == troubles
    assert [t.sides for t in turns_lacking([job], peers, {str(job): row.results})] == [("compile",)]


def test_every_job_has_its_own_name_and_the_headlines_go_first():
    assert len(set(map(str, model_run.JOBS))) == len(model_run.JOBS)
    turns = turns_lacking(model_run.JOBS, ["liger", "compile"], {})
    assert [turn.job.is_headline for turn in turns] == [True] * 15 + [False] * (len(turns) - 15)


def trained(seconds, peak=10, loss=5):
    return {"seconds": [seconds] * 3, "peak_bytes": peak, "loss": loss, "gradient": [1, 2]}


RESULTS = {
    finetuning.JOBS[0]: {
        **{"eager": trained(10), "opreg": trained(5), "liger": trained(9)},
        "invariant": trained(5.5),
    },
    decoding.JOBS[0]: {
        **{"eager": {"seconds": 9, "bytes": 1e6}, "opreg": {"seconds": 1.19}},
        **{"compile": {"seconds": 2}, "invariant": {"seconds": 1.3}, "first call": {"seconds": 1}},
    },
    decoding.JOBS[6]: {"opreg": {"seconds": 1.3}, "compile": {"seconds": 2}},
}
TRAINING, GREEDY, SAMPLED = RESULTS


@pytest.mark.parametrize(
    ("job", "side", "result", "verdicts"),
    [
        (TRAINING, "opreg", trained(5), ["met", "met"]),
        (TRAINING, "opreg", trained(5.1, 11), ["MISSED 2.0 × eager, Liger's memory", "met"]),
        (
            TRAINING,
            "opreg",
            trained(5, loss=5.1),
            ["MISSED a right result", "met; not judged: 1.15 × default"],
        ),
        (TRAINING, "liger", LATE, ["met; not judged: Liger's memory", "met"]),
        (TRAINING, "invariant", trained(6), ["met", "MISSED 1.15 × default"]),
        (GREEDY, "opreg", {"seconds": 1.6}, ["MISSED 1.2 × floor, 1.3 × compiled", "met"]),
        (GREEDY, "first call", {"seconds": 1.1}, ["MISSED first call within 1 s", "met"]),
        (GREEDY, "invariant", {"seconds": 1, "shortfall": 1}, ["met", "MISSED a right result"]),
        (SAMPLED, "opreg", {"seconds": 1.3}, ["met"]),
        (SAMPLED, "opreg", {"seconds": 1.32}, ["MISSED 1.1 × greedy"]),
    ],
)
def test_verdicts(job, side, result, verdicts):
    results = {
        str(each): its | ({side: result} if each == job else {}) for each, its in RESULTS.items()
    }
    lines = "\n".join(model_report.report(results, rate=1)).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert [row[-1] for row in rows if row[:1] == [str(job)]] == verdicts
