"""TRL's trainers on a tiny model, with a tokenizer and texts that need no download."""

import random

import accelerate
import peft
import trl
from datasets import Dataset
from rig import CARD
from tiny_models import VOCABULARY
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
WORDS = [f"w{number}" for number in range(VOCABULARY - len(SPECIAL))]
COLUMNS = {"SFT": ["prompt", "completion"], "DPO": ["prompt", "chosen", "rejected"]}
COLUMNS["GRPO"] = ["prompt"]
OPTIONS = {
    "GRPO": {"num_generations": 2, "max_completion_length": 4, "temperature": 0.7, "beta": 0.1}
}


def tokenizer():
    numbers = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(numbers, SPECIAL["unk_token"]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL)


def texts(method):
    draw = random.Random(0)

    def row(length):
        """No two prompts are equally long, so every batch has padding."""
        lengths = {name: draw.randint(1, 2) for name in COLUMNS[method]} | {"prompt": length}
        return {name: " ".join(draw.choices(WORDS, k=n)) + " " for name, n in lengths.items()}

    return Dataset.from_list([row(length) for length in range(1, 9)])


def reward(completion_ids, **_):
    return [sum(each) % 7 for each in completion_ids]


def trainer(method, model, folder, lora=False, **options):
    """It takes two steps of SGD, in fp32. `model` may be a folder, which the trainer then loads."""
    accelerate.state.AcceleratorState._reset_state(True)
    arguments = {
        "per_device_train_batch_size": 4,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "bf16": False,
        "use_cpu": not CARD,
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
    }
    config = getattr(trl, f"{method}Config")(
        folder, **arguments | OPTIONS.get(method, {}) | options
    )
    given = {"reward_funcs": reward} if method == "GRPO" else {}
    if lora:
        given["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear")
    return getattr(trl, f"{method}Trainer")(
        model, args=config, train_dataset=texts(method), processing_class=tokenizer(), **given
    )


def trained(trainer):
    """What it logs of each step, but for times, and then the weights that it trains."""
    try:
        trainer.train()
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    steps = [each for each in trainer.state.log_history if "loss" in each]
    logs = [{name: it for name, it in each.items() if "time" not in name} for each in steps]
    return logs, [each.detach() for each in trainer.model.parameters() if each.requires_grad]
