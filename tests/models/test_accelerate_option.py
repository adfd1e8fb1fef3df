"""`accelerate` for models that other code loads."""

import subprocess
import sys

import pytest
from tiny_models import build
from transformers import AutoModelForCausalLM, PreTrainedModel

import opreg
from opreg.models.swap import swap_of

pytestmark = pytest.mark.filterwarnings("ignore:opreg found no accelerator")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    build().save_pretrained(folder)
    return folder


def is_fused(model):
    return swap_of(type(model)) is not None


def test_models_that_load_within_the_scope(saved, monkeypatch):
    load = AutoModelForCausalLM.from_pretrained
    with opreg.use(accelerate=True):
        assert is_fused(load(saved))
        assert is_fused(load(saved, output_loading_info=True)[0])
        with opreg.use(accelerate=False):
            assert not is_fused(load(saved))
    assert not is_fused(load(saved))
    monkeypatch.setenv("OPREG_ACCELERATE", "1")
    with opreg.use():
        assert is_fused(load(saved))


def test_opreg_run(saved, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "from transformers import LlamaForCausalLM as Stock\n"
        f"assert type(Stock.from_pretrained({str(saved)!r})).__bases__ == (Stock,)\n"
    )
    command = [sys.executable, "-m", "opreg", "run", "--accelerate", script]
    subprocess.run(command, check=True, timeout=120)


def test_transformers_is_as_it_was_after_disable():
    before = vars(PreTrainedModel)["from_pretrained"]
    assert before.__func__.__globals__["__name__"].startswith("transformers.")
    opreg.enable(accelerate=True)
    during = vars(PreTrainedModel)["from_pretrained"]
    opreg.disable()
    assert during is not before
    assert vars(PreTrainedModel)["from_pretrained"] is before
