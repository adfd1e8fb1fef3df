"""Does GRPO train on the probabilities that it sampled from? Needs `opreg[models]` and `trl`.

TRL's trainer runs unchanged, without `invariant=True` and then with it. Each rollout's own logits
give its tokens' log-probabilities, which are compared with those of the training step that follows.
The ratio that TRL logs cannot show this: it divides training's probabilities by themselves.
"""

import os
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import opreg

SIMULATE = not torch.accelerator.is_available()  # the interpreter is slow, so it gets a toy
LAYERS, HIDDEN, WORDS, TOKENS, STEPS = (1, 64, 40, 3, 1) if SIMULATE else (4, 2048, 9000, 32, 3)


def build() -> tuple[torch.nn.Module, PreTrainedTokenizerFast, Dataset]:
    """With random weights and words, so that nothing is downloaded."""
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    prompts = [" ".join(map(str, range(2 + n, 4 + 4 * n))) for n in range(8)]
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HIDDEN // 64,
    )
    model = AutoModelForCausalLM.from_config(config)
    return model, tokenizer, Dataset.from_dict({"prompt": prompts})


def watch(model: torch.nn.Module) -> list[float]:
    """The list gets training's log-probability minus the rollout's, for each token."""
    sampled, gaps, hooks, generate = {}, [], [], model.generate

    def rollout(**inputs):
        while hooks:  # a model that has hooks would not generate in a graph
            hooks.pop().remove()
        inputs["generation_config"].update(output_logits=True, return_dict_in_generate=True)
        output = generate(**inputs)
        logprobs, start = (
            torch.stack(output.logits, 1).log_softmax(-1),
            inputs["input_ids"].shape[1],
        )
        chosen = logprobs.gather(2, output.sequences[:, start:, None])[..., 0].tolist()
        for ids, mask, row in zip(output.sequences.tolist(), inputs["attention_mask"], chosen):
            first = start - int(mask.sum())
            sampled.update({tuple(ids[first : start + n + 1]): it for n, it in enumerate(row)})
        hooks.append(model.register_forward_hook(compare, with_kwargs=True))
        return output.sequences

    def compare(_, args, inputs, output):
        firsts, ids = inputs["attention_mask"].argmax(1).tolist(), inputs["input_ids"].tolist()
        for row, place in (inputs["labels"] != -100).nonzero().tolist():
            trained = output.log_probs[row, place - 1].item()
            gaps.append(trained - sampled[tuple(ids[row][firsts[row] : place + 1])])

    model.generate = rollout
    return gaps


def train(invariant: bool) -> None:
    model, tokenizer, prompts = build()
    scope = {"simulate": True, "include": []} if SIMULATE else {}
    with opreg.use(invariant=invariant, **scope), tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=4 if SIMULATE else 16,
            num_generations=2,
            max_completion_length=TOKENS,
            bf16=not SIMULATE,
            use_cpu=SIMULATE,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            reward_funcs=lambda completion_ids, **_: [sum(each) % 7 for each in completion_ids],
            args=arguments,
            train_dataset=prompts,
            processing_class=tokenizer,
        )
        opreg.accelerate(trainer)
        gaps = watch(trainer.model)
        trainer.train()
    differing, most = sum(gap != 0 for gap in gaps), max(map(abs, gaps))
    print(f"{invariant=}: {differing} of {len(gaps)} log-probabilities differ, by up to {most:.2g}")


if __name__ == "__main__":
    train(invariant=False)
    train(invariant=True)
