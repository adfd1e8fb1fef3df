"""The benchmark of whole models, run small in this process. No time is judged here."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from opreg.tools.bench import model_rivals, model_run, models
from opreg.tools.bench.model_report import models_table, verdict

pytest.importorskip("transformers")

SMALL = models.ARCHITECTURES["Llama-3.2-1B"].changed(
    num_hidden_layers=2, hidden_size=32, intermediate_size=16, vocab_size=50, head_dim=4
)


@pytest.mark.filterwarnings("ignore:opreg found no accelerator")
def test_a_rival_that_is_wrong_or_fails_is_shown_so(monkeypatch, request):
    def wrong(model, dynamic):
        model.lm_head.register_forward_hook(lambda module, args, logits: -logits)

    def broken(model):
        raise ImportError("no Liger here")

    # A stage takes its process for its own.
    cuda = torch.backends.cuda
    request.addfinalizer(partial(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled()))
    thread = ThreadPoolExecutor(1)
    monkeypatch.setattr(thread, "shutdown", lambda wait: None)
    monkeypatch.setattr(model_run, "new_process", lambda: thread)
    monkeypatch.setattr(model_run, "OUR_PATIENCE", 0)
    monkeypatch.setattr(model_rivals, "compile_layers", wrong)
    monkeypatch.setattr(model_rivals, "apply_liger", broken)
    monkeypatch.setenv("TRITON_CACHE_DIR", "")
    for name in ("empty_cache", "reset_peak_memory_stats", "memory_stats"):
        stats = partial(dict, {"requested_bytes.all.peak": 2**20})
        monkeypatch.setattr(torch.cpu, name, stats, raising=False)
    jobs = [job._replace(length=4, rounds=1) for job in models.JOBS[:3]]
    rows = list(model_run.measure_models(torch.device("cpu"), {"small": SMALL}, 0, jobs))
    assert json.loads(json.dumps(rows)) == rows
    assert [*rows[0]["seconds"]] == ["eager", "enable", "accelerate", "compile"]
    assert [*rows[2]["seconds"]] == ["eager", "enable"]
    assert rows[1]["differences"]["accelerate"] < 0.1 < rows[1]["differences"]["compile"]
    text = models_table(rows)
    assert "wrong by 2.0e+00" in text
    assert "not judged against liger or compile" in text
    assert text.endswith("liger failed on small: ImportError: no Liger here")


def test_a_model_with_a_job_missing_is_still_to_be_measured():
    first, second = model_run.models_lacking([])
    rows = [{"model": first}] * len(models.JOBS) + [{"model": second}]
    assert [*model_run.models_lacking(rows)] == [second]


@torch.no_grad()
def test_compiled_layers_share_their_graph_and_keep_their_caches(monkeypatch):
    graphs = []
    backend = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", backend)
    model = models.build(SMALL, "cpu", torch.float32)
    tokens = models.prompt(model, 1, 5)
    expected = model(tokens, use_cache=True)
    model_rivals.compile_layers(model, dynamic=False)
    found = model(tokens, use_cache=True)
    assert found.logits.equal(expected.logits)
    assert found.past_key_values.layers[1].keys.equal(expected.past_key_values.layers[1].keys)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("side", "changes", "expected"),
    [
        ("enable", {}, "met"),
        ("enable", {"compile_seconds": 21}, "MISSED compile time"),
        ("enable", {"speedups": 1.11, "peak_bytes": 101}, "MISSED 1.12 × eager, peak memory"),
        ("enable", {"differences": float("nan")}, "MISSED agreement"),
        ("accelerate", {}, "met"),
        ("accelerate", {"speedups": 1.34}, "MISSED 1.35 × eager"),
        ("accelerate", {"seconds": 7}, "MISSED ahead of liger"),
        ("accelerate", {"peak_bytes": 56}, "MISSED liger's memory"),
        ("accelerate", {"peak_bytes": 61}, "MISSED 0.6 × eager's memory, liger's memory"),
    ],
)
def test_verdicts(side, changes, expected):
    row = {"kind": "training_step", "serving": False, "errors": {}}
    row["goals"] = {"enable": 1.12, "accelerate": 1.35}
    for key, values in {
        "seconds": (10, 8, 5, 7, 8),
        "speedups": (1, 1.25, 2, 1.4, 1.25),
        "peak_bytes": (100, 100, 55, 55, 90),
        "differences": (0, 0.01, 0.01, 0.01, 0.01),
        "compile_seconds": (0, 19, 19, 0, 0),
    }.items():
        row[key] = dict(zip(models.SIDES, values))
    for key, value in changes.items():
        row[key][side] = value
    assert verdict(row, side) == expected
