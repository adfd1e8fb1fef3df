"""Generate with a small pretrained model, as it is and under opreg. Needs `opreg[models]`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opreg

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
simulate = device == "cpu"  # the interpreter is slow, so it gets few tokens
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)


def generate() -> str:
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=2 if simulate else 20)
    return tokenizer.decode(tokens[0])


stock = generate()
opreg.enable(simulate=simulate)
print(opreg.accelerate(model))
with opreg.record() as log:
    ours = generate()

kernels = [row for row in log.rows if row.path == "triton"]
ops = ", ".join(sorted({row.op for row in kernels}))
print(f"{sum(row.count for row in kernels)} calls ran on opreg's kernels: {ops}")
print(f"stock: {stock!r}\nopreg: {ours!r}")
