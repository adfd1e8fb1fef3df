"""What a captured `generate` takes, keeps and gives back, and what it does when a capture fails."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from generating import (
    DEVICE,
    assert_captured,
    assert_ordinary,
    compare,
    generated,
    pair,
    prompts,
    scope,
    steps_in,
)
from tiny_models import step

import opreg
from opreg.core import graphs
from opreg.models.generation import buffers, captured, kept, sizes

CAPTURER = graphs.SimulatedCapturer if DEVICE == "cpu" else graphs.DeviceCapturer


@pytest.fixture(autouse=True)
def _nothing_kept():
    kept.release()


@pytest.fixture
def llamas():
    return pair(num_hidden_layers=1)


def kept_steps():
    return [each for seat in kept.idle for each in seat.steps.values()]


def test_few_shapes_serve_every_batch_and_length():
    assert len({sizes.rounded(batch) for batch in range(1, 257)}) == 28
    assert all(batch <= sizes.rounded(batch) <= 1.25 * batch for batch in range(1, 999))
    for slot_bytes, most in ((2**10, 10), (2**15, 24), (2**24, 40)):
        lengths = range(1, 2**17, 61)
        capacities = [sizes.capacity_for(each, 10**9, slot_bytes) for each in lengths]
        assert len({*capacities}) <= most
        for length, capacity in zip(lengths, capacities):
            small = capacity * slot_bytes <= sizes.SMALL
            assert length < capacity
            assert small or capacity <= 1.5 * length + 192


def test_one_graph_serves_other_prompts_and_settings(llamas):
    assert compare(*llamas, **prompts(9, 5), max_new_tokens=2)["captured"] == 1
    others = prompts(10, 30, ()) | {"do_sample": True, "temperature": 2.0}
    assert compare(*llamas, **others, max_new_tokens=3) == {"replayed": 2}


def test_memory_follows_the_tokens_and_not_the_limit(llamas):
    last = generated(llamas[0], max_new_tokens=3)[0].sequences[:, -1].tolist()
    assert_captured(compare(*llamas, eos_token_id=last, max_new_tokens=10**9))
    assert [each.shape.capacity for each in kept_steps()] == [2048]


def test_what_is_kept_is_bounded(llamas, monkeypatch):
    monkeypatch.setattr(kept, "MOST_STEPS", 2)
    for batch in (1, 2, 3):
        compare(*llamas, **prompts(batch), max_new_tokens=2)
    assert [each.shape.rows for each in kept_steps()] == [2, 3]
    (seat,) = kept.idle
    seat.budget = seat.bytes - 1
    compare(*llamas, max_new_tokens=2)
    assert [each.shape.rows for each in kept_steps()] == [2]
    seat.budget = 1
    assert_captured(compare(*llamas, max_new_tokens=2))
    assert not kept_steps()


def test_calls_on_many_streams_do_not_keep_a_seat_each(llamas, monkeypatch):
    monkeypatch.setattr(kept, "MOST_SEATS", 2)
    for _ in range(3):
        compare(*llamas, max_new_tokens=2)
        kept.idle[-1].stream = "another"
    assert len(kept.idle) == 2


def update_another(_):
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()


@pytest.mark.parametrize("use", [step, lambda model: model.train(), opreg.restore, update_another])
def test_training_takes_the_memory_back(llamas, use):
    compare(*llamas, max_new_tokens=2)
    graph = weakref.ref(*kept_steps())
    use(pair(num_hidden_layers=1)[1] if use is step else llamas[1])  # any accelerated model
    assert graph() is None


def test_a_model_and_its_graphs_are_collected():
    model = pair(num_hidden_layers=1)[1]
    with scope():
        generated(model, max_new_tokens=2)
    gone = weakref.ref(model), weakref.ref(model.lm_head.weight), weakref.ref(*kept_steps())
    del model
    gc.collect()
    assert [each() for each in gone] == [None] * 3


def test_numbers_that_an_earlier_call_left_do_no_harm(llamas):
    gap = prompts() | {"max_new_tokens": 2}
    gap["attention_mask"][1, 4] = 0
    compare(*llamas, **gap)
    kept_steps()[0]._cache.layers[0].values.fill_(torch.nan)
    assert compare(*llamas, **gap) == {"replayed": 1}


def test_a_failed_capture_loses_nothing_and_is_not_tried_for_ever(llamas, monkeypatch):
    tries, capture = [], CAPTURER.capture

    def failing(self, function, draws):
        def spoilt():
            tries.append(function())
            tries[-1].sum().item()  # which a card refuses
            raise RuntimeError("not in a capture")

        return capture(self, spoilt, draws)

    with monkeypatch.context() as patch:
        patch.setattr(CAPTURER, "capture", failing)
        reasons = [compare(*llamas, do_sample=True, max_new_tokens=3) for _ in range(4)]
    assert len(tries) == 3
    assert_ordinary(reasons[0], "the capture failed")
    assert_ordinary(reasons[3], "again and again")
    assert_captured(compare(*pair(num_hidden_layers=1), do_sample=True))


def test_running_out_of_memory_as_the_buffers_grow_loses_nothing(monkeypatch):
    loads, load = [], buffers.StepLayer.load

    def failing(*args):
        loads.append(1)
        if len(loads) == 4:
            raise torch.OutOfMemoryError
        load(*args)

    monkeypatch.setattr(sizes, "capacity_for", lambda length, *_: length + 2)
    monkeypatch.setattr(buffers.StepLayer, "load", failing)
    steps = compare(*pair("qwen2"), do_sample=True, max_new_tokens=6)
    assert steps["replayed"] == 2
    assert steps["there is no memory for the buffers of a graph"] == 3


@pytest.mark.skipif(DEVICE != "cpu", reason="it needs a back end that nobody has run")
@pytest.mark.parametrize("fault", ["does nothing", "has frozen its token"])
def test_an_unproven_back_ends_graph_is_checked(llamas, monkeypatch, fault):
    def faulty(self, function, draws):
        frozen = function().clone()
        result = frozen.clone()
        return graphs.Graph(lambda: fault == "does nothing" or result.copy_(frozen), result)

    monkeypatch.setattr(CAPTURER, "capture", faulty)
    assert_ordinary(compare(*llamas, max_new_tokens=3), "gave other logits")


@pytest.mark.gpu
def test_the_host_waits_for_nothing_once_a_graph_is_kept(llamas, monkeypatch):
    model, replay = llamas[1], captured.CapturedStep.replay

    def strictly(*args):
        torch.cuda.set_sync_debug_mode("error")
        return replay(*args)

    options = {"do_sample": True, "top_p": 0.9, "eos_token_id": 95, "max_new_tokens": 20}
    with scope(), opreg.record() as log:
        generated(model, **options)
        monkeypatch.setattr(captured.CapturedStep, "replay", strictly)
        try:
            model.generate(**prompts(), **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_captured(steps_in(log))


@pytest.mark.gpu
def test_another_thread_may_draw_during_a_capture(llamas, monkeypatch):
    forward, drawn = captured.CapturedStep._forward, []

    def beside_a_draw(step, model):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor() as pool:
                drawn.append(pool.submit(torch.rand, 4, device=DEVICE).result())
        return forward(step, model)

    monkeypatch.setattr(captured.CapturedStep, "_forward", beside_a_draw)
    with scope(), opreg.record() as log:
        generated(llamas[1], max_new_tokens=2)
    assert_captured(steps_in(log))
    torch.manual_seed(1)
    assert torch.equal(*drawn, torch.rand(4, device=DEVICE))


@pytest.mark.gpu
def test_a_draw_just_before_a_capture_begins_does_not_repeat():
    drawn, x = [], torch.ones(1, device=DEVICE)

    class LateGraph(torch.cuda.CUDAGraph):
        def capture_begin(self, **options):
            drawn.append(torch.rand(4, device=DEVICE))
            super().capture_begin(**options)

    graphs.DeviceCapturer(x.device, LateGraph).capture(x.neg, draws=False)
    drawn.append(torch.rand(4, device=DEVICE))
    torch.manual_seed(0)
    assert all(torch.equal(each, torch.rand(4, device=DEVICE)) for each in drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_another_thread_may_synchronize_during_a_capture(llamas, monkeypatch, module):
    forward, waits = captured.CapturedStep._forward, []

    def beside_a_wait(step, model):
        if torch.cuda.is_current_stream_capturing():
            waits.append(pool.submit(module.synchronize))
            assert not wait(waits, 0.1).done
        return forward(step, model)

    monkeypatch.setattr(captured.CapturedStep, "_forward", beside_a_wait)
    with ThreadPoolExecutor() as pool:
        assert_captured(compare(*llamas, max_new_tokens=2))
    assert [each.exception() for each in waits] == [None]


@pytest.mark.gpu
def test_nothing_but_captures_runs_on_their_stream(llamas, monkeypatch):
    forward, usual, runs = captured.CapturedStep._forward, torch.cuda.current_stream(), set()

    def noting(step, model):
        runs.add((torch.cuda.is_current_stream_capturing(), torch.cuda.current_stream() == usual))
        return forward(step, model)

    monkeypatch.setattr(captured.CapturedStep, "_forward", noting)
    compare(*llamas, max_new_tokens=2)
    assert runs == {(False, True), (True, False)}


@pytest.mark.gpu
def test_a_graph_outlives_another_and_the_workspace_of_cublas():
    """The long sum is split, and so goes through that workspace."""
    capturer = graphs.DeviceCapturer(torch.empty(0, device=DEVICE).device, torch.cuda.CUDAGraph)
    x = torch.ones(16, 2**16, device=DEVICE, dtype=torch.bfloat16)
    expected = x @ x.T
    first, second = (capturer.capture(lambda: x @ x.T, False) for _ in range(2))
    del first
    torch.cuda.empty_cache()
    second.replay()
    assert torch.equal(second.result, expected)


@pytest.mark.gpu
def test_the_card_gets_its_memory_back(llamas):
    def reserved_after(rounds):
        for _ in range(rounds):
            generated(llamas[1].eval(), max_new_tokens=2)
            llamas[1].train()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    with scope():
        assert reserved_after(1) >= reserved_after(40)
