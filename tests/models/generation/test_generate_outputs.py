"""With a captured step, `generate` returns what it returns on the stock model."""

import copy
import threading

import pytest
import torch
import transformers
from every_family import CAUSAL, WITH_IMAGES, build
from generating import (
    DEVICE,
    assert_alike,
    assert_caches_alike,
    assert_captured,
    assert_ordinary,
    cache_of,
    compare,
    generated,
    pair,
    prompts,
    scope,
    steps_in,
)
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList
from transformers.integrations import flash_attention

import opreg
from opreg.models.generation import captured, sizes
from opreg.models.generation.inputs import CACHE

SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.02}


@pytest.fixture(scope="module")
def llamas():
    return pair()


@pytest.fixture
def cramped(monkeypatch):
    """Buffers that fill after a few tokens."""
    for name, value in {"LEAST": 2, "GRAIN": 2, "AHEAD": 2, "SMALL": 0}.items():
        monkeypatch.setattr(sizes, name, value)


@pytest.fixture
def masked(monkeypatch):
    """For each graph that is captured, whether transformers makes masks in it."""
    found, capture = [], captured.CapturedStep.capture

    def noting(step, *args):
        capture(step, *args)
        found.append(step.shape.is_masked)

    monkeypatch.setattr(captured.CapturedStep, "capture", noting)
    return found


def new_tokens(model, **options):
    return generated(model, **options)[0].sequences[:, 8:].tolist()


class Streamer:
    def __init__(self, events):
        self.events = events

    def put(self, ids):
        self.events.append((ids.device.type, ids.tolist()))

    def end(self):
        self.events.append("end")


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen3_moe", "gemma2", "gemma3_text", "deepseek_v3"]
)
def test_families(family, masked):
    attention = "eager" if family == "gemma2" else None
    assert compare(*pair(family, attention=attention)) == {"captured": 1, "replayed": 4}
    assert masked == [False]


@pytest.mark.parametrize(
    ("family", "needs_masks"), [("gpt_oss", False), ("gpt2", False), ("llama4_text", True)]
)
def test_families_through_their_own_layers(family, needs_masks, masked):
    stock = build(family, CAUSAL[family]).to(DEVICE).eval()
    opreg.accelerate(model := copy.deepcopy(stock))
    assert_captured(compare(stock, model, eos_token_id=None))
    assert masked == [needs_masks]


@pytest.mark.parametrize(("family", "more"), [("mistral", []), ("qwen3_moe", ["routed_experts"])])
def test_on_the_kernels_of_decoding(family, more):
    ops = {"thin_linear", "attention_step", "sample", *more}
    stock, model = pair(family, change=torch.nn.Module.half, num_hidden_layers=1)
    expected = generated(stock, **SAMPLED, max_new_tokens=3)[0]
    with scope(include=ops), opreg.record() as log:
        found = generated(model, **SAMPLED, max_new_tokens=3)[0]
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=0.02)
    assert_captured(steps_in(log))
    assert {row.op for row in log.rows if row.path == "triton"} >= ops


def test_in_the_invariant_mode_a_step_has_the_bits_of_a_forward_pass(cramped):
    model = pair("mistral", change=torch.nn.Module.bfloat16, num_hidden_layers=1)[1]
    inputs = prompts(2, 7, (1,))
    with scope(invariant=True), opreg.record() as log, torch.no_grad():
        found = generated(model, **inputs, max_new_tokens=3)[0]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
        expected = model(found.sequences[:, :-1], attention_mask=mask).logits[:, 6:]
    assert_captured(steps_in(log))
    assert torch.equal(torch.stack(found.logits, 1), expected.float())


def test_a_model_that_has_chosen_flash_attention(monkeypatch, masked):
    def flash(q, k, v, mask, softmax_scale, **_):
        """For the prefill, which has no padding here."""
        heads = (each.transpose(1, 2) for each in (q, k, v))
        options = {"is_causal": True, "scale": softmax_scale, "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(*heads, **options).transpose(1, 2)

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", flash)
    stock, model = pair()
    model.config._attn_implementation = "flash_attention_2"
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)
    assert_captured(compare(stock, model, **prompts(padding=())))
    assert masked == [False]


def test_a_model_with_linear_attention(cramped):
    stock = build("qwen3_next", CAUSAL["qwen3_next"]).to(DEVICE).eval()
    opreg.accelerate(model := copy.deepcopy(stock))
    ends = [row[3] for row in new_tokens(stock, eos_token_id=None)]
    for is_returned in (True, False):  # a pass ahead would spoil the states
        steps = compare(stock, model, eos_token_id=ends, return_dict_in_generate=is_returned)
        assert_captured(steps)


def test_a_model_with_an_image():
    stock = build("llava", WITH_IMAGES["llava"]).to(DEVICE).eval()
    vision, inputs = stock.config.vision_config, prompts(1, 600, ())
    patches = (vision.image_size // vision.patch_size) ** 2
    inputs["input_ids"][0, 2 : 2 + patches] = stock.config.image_token_id = 120
    inputs["pixel_values"] = torch.randn(1, 3, vision.image_size, vision.image_size, device=DEVICE)
    opreg.accelerate(model := copy.deepcopy(stock))
    assert_captured(compare(stock, model, **inputs, max_new_tokens=3))


@pytest.mark.parametrize(
    "options",
    [
        SAMPLED | {"repetition_penalty": 1.3},
        SAMPLED | {"num_return_sequences": 5, "return_dict_in_generate": False},  # 10 rows
        SAMPLED | {"typical_p": 0.8, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 1.5, "suppress_tokens": [5, 6]},
        prompts(9, 4, (1, 0, 3)),  # in a graph for ten
        prompts(1, 1, ()),
        {"prefill_chunk_size": 3},
        {"attention_mask": prompts()["attention_mask"].flip(1)},  # padded on the right
        {"max_new_tokens": None, "max_length": 11, "max_time": 1000.0},
        {"guidance_scale": 1.5},  # whose processor runs the model between replays
    ],
)
def test_options(llamas, options):
    assert_captured(compare(*llamas, **options))


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_rows_that_end_are_padded_and_the_pass_ahead_is_dropped(llamas, options):
    first, second = new_tokens(llamas[0], **options)
    ends = {"eos_token_id": [first[1], second[3]], "max_new_tokens": 20, **options}
    steps = compare(*llamas, **ends)
    assert 1 < steps["replayed"] <= 3
    assert compare(*llamas, **ends, min_new_tokens=4)["replayed"] > 3


def test_an_end_at_the_first_token_captures_nothing(llamas):
    assert not compare(*llamas, eos_token_id=[row[0] for row in new_tokens(llamas[0])])
    assert not compare(*llamas, max_new_tokens=1)


def test_users_processors_criteria_and_streamers_see_the_same_calls(llamas):
    logs = []

    def fresh():
        logs.append(events := [])

        def process(ids, scores):
            events.append((ids.tolist(), ids.is_contiguous(), scores.dtype))
            scores[:, 1::2] -= 1  # in place, which shows in the returned logits
            return scores

        def stops(ids, scores, **_):
            events.append((ids.tolist(), len(scores)))
            return torch.tensor([10, 12], device=DEVICE) == ids.shape[1]

        return {
            "logits_processor": LogitsProcessorList([process]),
            "stopping_criteria": StoppingCriteriaList([stops]),
            "streamer": Streamer(events),
        }

    for ends in (None, 95):  # only with an end token are rows padded
        steps = compare(*llamas, fresh, **SAMPLED, eos_token_id=ends, max_new_tokens=9)
        assert steps["replayed"] == 3
        assert logs[-1] == logs[-2]


def test_a_warper_that_changes_within_a_call(llamas):
    def fresh():
        warper = transformers.TemperatureLogitsWarper(1.0)

        def cools(*_, **__):
            warper.temperature /= 2
            return False

        return {"logits_processor": [warper], "stopping_criteria": [cools]}

    assert_captured(compare(*llamas, fresh, do_sample=True))


@pytest.mark.parametrize("limit", [11, 19])
def test_a_limit_that_changes_within_a_call(llamas, limit):
    def fresh():
        criterion = transformers.MaxLengthCriteria(14)

        def move(ids, scores):
            if ids.shape[1] == 10:
                criterion.max_length = limit
            return scores

        return {"stopping_criteria": [criterion], "logits_processor": [move]}

    assert_captured(compare(*llamas, fresh, eos_token_id=None))


@pytest.mark.parametrize("change", [torch.Tensor.double, lambda scores: scores.mean(0, True)])
def test_scores_of_another_dtype_or_shape(llamas, change):
    options = {"logits_processor": [lambda _, scores: change(scores)], "do_sample": True}
    assert_captured(compare(*llamas, eos_token_id=95, **options))


def test_an_older_transformers_takes_the_ordinary_loop(llamas, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.16.0")
    assert_ordinary(compare(*llamas), "needs transformers 5.17")


def test_a_users_cache_keeps_up_within_a_call(llamas):
    def fresh():
        cache = DynamicCache()
        return {CACHE: cache, "stopping_criteria": [lambda *_, **__: cache.get_seq_length() > 10]}

    assert compare(*llamas, fresh)["replayed"] == 3


def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = ["<pad>", *map(chr, range(32, 127))]
    inner = Tokenizer(models.WordLevel({text: i for i, text in enumerate(letters)}, "<pad>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")


def test_stop_strings(llamas):
    tokenizer = _tokenizer()
    strings = [tokenizer.decode(row[2:4]) for row in new_tokens(llamas[0], **SAMPLED)]
    steps = compare(*llamas, **SAMPLED, stop_strings=strings, tokenizer=tokenizer, max_new_tokens=9)
    assert 0 < steps["replayed"] <= 3


def test_under_a_pipeline(llamas):
    def texts(model):
        pipeline = transformers.pipeline(
            "text-generation", model, tokenizer=_tokenizer(), device=DEVICE
        )
        return pipeline(["one", "and two"], batch_size=2, max_new_tokens=4, do_sample=False)

    expected = texts(llamas[0])
    with scope(), opreg.record() as log:
        assert texts(llamas[1]) == expected
    assert_captured(steps_in(log))


def test_from_embeddings(llamas):
    embeddings = llamas[0].get_input_embeddings()(prompts()["input_ids"]).detach()
    assert_captured(compare(*llamas, input_ids=None, inputs_embeds=embeddings))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("padding", [0, 2], ids=["plain", "with a gap"])
def test_resuming_from_a_cache(family, padding, masked):
    def two_turns(model):
        first = generated(model, max_new_tokens=3)[0]
        turn = prompts(2, 4, (padding,), seed=1)
        mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 3), value=1)
        ids = torch.cat((first.sequences, turn["input_ids"]), 1)
        mask = torch.cat((mask, turn["attention_mask"]), 1)
        generated(model, **prompts(seed=2), max_new_tokens=3)  # which uses the same buffers
        return generated(model, input_ids=ids, attention_mask=mask, **{CACHE: cache_of(first)})[0]

    stock, model = pair(family)
    expected = two_turns(stock)
    with scope(), opreg.record() as log:
        assert_alike(two_turns(model), expected)
    assert_captured(steps_in(log))
    assert masked == ([False, True] if padding else [False])


def test_a_users_cache_is_whole_after_an_exception():
    class Failing(Streamer):
        def put(self, ids):
            super().put(ids)
            if len(self.events) == 4:
                raise KeyboardInterrupt

    caches = DynamicCache(), DynamicCache()  # with no config, they keep keys past the window
    for model, cache in zip(pair("mistral"), caches):
        with scope(), opreg.record() as log, pytest.raises(KeyboardInterrupt):
            generated(model, streamer=Failing([]), **{CACHE: cache})
    assert_captured(steps_in(log))
    assert_caches_alike(*caches)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_buffers_grow_and_windows_slide(family, cramped):
    steps = compare(*pair(family), **SAMPLED, max_new_tokens=11)
    assert steps["replayed"] == 10
    assert 2 < steps["captured"] < 6


def test_a_window_slides_within_one_graph(monkeypatch):
    monkeypatch.setattr(captured, "window_capacity", lambda window, slots: 7 if window else slots)
    assert compare(*pair("qwen2"), max_new_tokens=9) == {"captured": 1, "replayed": 8}


def test_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    models = pair(rope_parameters=rope, max_position_embeddings=10)
    # Across the length, then from past it, and then from before it again.
    for length, replayed in (8, 2), (11, 0), (10, 0), (5, 4):
        steps = compare(*models, **prompts(2, length))
        assert steps.pop("replayed", 0) == replayed
        assert sum(n for why, n in steps.items() if "reads the device" in why) == 4 - replayed


def test_long_rope():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 10}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
    models = pair(rope_parameters=rope, max_position_embeddings=40)
    assert compare(*models)["replayed"] >= 2  # newer releases need not read the device past it
    compare(*models, **prompts(2, 12))
    assert_captured(compare(*models, **prompts(2, 6)))


def test_a_model_that_starts_its_cache_anew():
    stock = build("phi3", CAUSAL["phi3"]).to(DEVICE).eval()
    stock.config.original_max_position_embeddings = 12
    opreg.accelerate(model := copy.deepcopy(stock))
    assert_captured(compare(stock, model, eos_token_id=None, max_new_tokens=5))
    assert_ordinary(
        compare(stock, model, eos_token_id=None, max_new_tokens=6), "replaces its cache"
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2, "return_dict_in_generate": False}, "beams"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"use_cache": False, "return_dict_in_generate": False}, "no cache"),
    ],
)
def test_calls_that_take_the_ordinary_loop(options, reason):
    assert_ordinary(compare(*pair(num_hidden_layers=1), **options, max_new_tokens=2), reason)


def test_two_threads(llamas):
    stock, model = llamas
    both_decode, results = threading.Barrier(2, timeout=60), {}

    class Meeting(Streamer):
        def put(self, _):
            both_decode.wait()

    def work(seed):
        results[seed] = generated(model, **prompts(seed=seed), streamer=Meeting([]))[0]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(2)]
    with scope(), opreg.record() as log:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert steps_in(log)["replayed"] == 8
    for seed in range(2):
        assert_alike(results[seed], generated(stock, **prompts(seed=seed))[0])
