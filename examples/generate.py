"""Tokens a second from an unchanged `generate`, without and with opreg. It downloads nothing."""

from timeit import repeat

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import opreg

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
n = 1 if device == "cpu" else 16  # a billion random weights, or a toy: a CPU gains nothing
config = LlamaConfig(num_hidden_layers=n, hidden_size=128 * n, intermediate_size=512 * n)
with torch.device(device):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, 64))


def generate():
    return model.generate(prompt, max_new_tokens=128, eos_token_id=None).tolist()


print(f"stock: {128 / min(repeat(generate, number=1, repeat=2)):.0f} tokens a second")
opreg.enable()
opreg.accelerate(model)
print(f"opreg: {128 / min(repeat(generate, number=1, repeat=2)):.0f} tokens a second")
