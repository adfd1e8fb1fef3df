"""Tokens a second from an unchanged `generate`, without and with opreg. It downloads nothing."""

import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import opreg

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
config = LlamaConfig(  # Llama-3.2-1B's shape. Any model from `from_pretrained` will do
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
if device.type == "cpu":  # nothing to gain there, so keep it short
    config = LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
with device:
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, 64))


def tokens_a_second(count=200):
    model.generate(prompt, max_new_tokens=count, eos_token_id=None)  # warm up
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=count, eos_token_id=None).tolist()
    return count / (time.perf_counter() - start)


print(f"stock: {tokens_a_second():.0f} tokens a second")
opreg.enable()
opreg.accelerate(model)
print(f"opreg: {tokens_a_second():.0f} tokens a second")
