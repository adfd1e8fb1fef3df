"""A Llama training step on a GPU that is treated as a chip with no kernels, beside eager.

python benchmarks/bare_gpu.py --batch 4 --length 1024

It fails if the step's profile holds a kernel that is not opreg's.
"""

import argparse
import sys
import time
from collections import Counter
from dataclasses import replace
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import LlamaConfig, LlamaForCausalLM

import opreg
from opreg.core.text import table
from opreg.core.torch_private import aten_overloads, has_own_kernel
from opreg.runtime.detect import detect, known_backends

# What a bare chip has: an allocator, views and copies. `copy_` is not any one device's.
KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "_local_scalar_dense"),
    *("as_strided", "view", "_reshape_alias", "unfold"),
}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def make_bare(backend):
    """There is no way back: PyTorch's kernels stay out of use until the process ends."""
    native = [each for each in aten_overloads() if has_own_kernel(each, backend.dispatch_key)]
    set_aside = {each for each in native if each.partition(".")[0] not in KEPT}
    known_backends()[backend.name] = replace(backend, bare=True, set_aside=set_aside)
    opreg.enable(backend=backend.name)


def train(model, start, batches):
    """The losses, the median time of a step in ms, and the last step's kernels with theirs."""
    model.load_state_dict(start)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(ids):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses, times, kernels = [], [], Counter()
    for ids in batches[:-1]:
        began = time.perf_counter()
        losses.append(step(ids))
        times.append(time.perf_counter() - began)
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        losses.append(step(batches[-1]))
    for event in profiled.key_averages():
        if event.device_time_total:
            kernels[event.key] += event.device_time_total / 1000
    return losses, 1000 * median(times[2:]), kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    if (backend := detect()) is None or backend.device_type != "cuda":
        sys.exit("this benchmark needs a GPU")

    torch.manual_seed(0)
    config = LlamaConfig(**LLAMA_1B, num_hidden_layers=options.layers)
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).bfloat16()
        batches = torch.randint(config.vocab_size, (options.batch, options.length)).expand(
            8, -1, -1
        )
    start = {name: each.clone() for name, each in model.state_dict().items()}

    runs = {"eager": train(model, start, batches)}
    make_bare(backend)
    runs["opreg alone"] = train(model, start, batches)

    print(f"{torch.cuda.get_device_name()}: {options.layers} layers of Llama 1B in bf16, ", end="")
    print(f"{options.batch} x {options.length} tokens")
    rows = [
        (name, f"{ms:.1f}", f"{kernels.total():.1f}", " ".join(f"{loss:.3f}" for loss in losses))
        for name, (losses, ms, kernels) in runs.items()
    ]
    print(table(("", "ms a step", "of them on the card", "losses"), rows), end="\n\n")
    kernels = runs["opreg alone"][2]
    print(table(("kernel", "ms"), [(name[:80], f"{ms:.2f}") for name, ms in kernels.most_common()]))
    if foreign := [name for name in kernels if not name.startswith(("opreg_", "Memcpy"))]:
        sys.exit(f"not opreg's: {foreign}")
    print("\nEvery kernel is opreg's.")


if __name__ == "__main__":
    main()
