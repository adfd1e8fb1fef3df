"""`fused.linear_cross_entropy` beside its peers: the forward and backward of a model's head.

python benchmarks/linear_loss.py --tokens 8192 --hidden 2048 --classes 128256
"""

import argparse
from functools import partial
from importlib.util import find_spec

import torch
from torch.nn import functional

from opreg.core.text import table
from opreg.fused import linear_cross_entropy
from opreg.runtime.detect import detect
from opreg.tools.bench.clock import Clock


def eager(hidden, weight, target):
    logits = functional.linear(hidden, weight)
    wide = torch.promote_types(logits.dtype, torch.float32)
    return functional.cross_entropy(logits.to(wide), target)


def liger(hidden, weight, target):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, weight, target)


PEERS = {
    "opreg": lambda: linear_cross_entropy,
    "eager": lambda: eager,
    "compile": lambda: torch.compile(eager),
    "liger": lambda: liger,
}


def gradients(function, hidden, weight, target):
    trained = [each for each in (hidden, weight) if each.requires_grad]
    return torch.autograd.grad(function(hidden, weight, target), trained)


def precise_gradients(hidden, weight, target, chunk=512):
    """In fp64, a chunk at a time."""
    hidden, weight = (x.detach().double().requires_grad_(x.requires_grad) for x in (hidden, weight))
    for rows, labels in zip(hidden.split(chunk), target.split(chunk)):
        (eager(rows, weight, labels) * len(labels) / len(target)).backward()
    return [each.grad for each in (hidden, weight) if each.requires_grad]


def measure(clock, step, right):
    memory = torch.get_device_module(clock.device)
    errors = [f"{(a - b).norm() / b.norm():.1e}" for a, b in zip(step(), right)]
    memory.reset_peak_memory_stats()
    before, microseconds = memory.memory_allocated(), clock.wall_time([step] * 5)
    peak = (memory.max_memory_allocated() - before) // 2**20
    return f"{microseconds / 1e3:.1f}", peak, ", ".join(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--classes", type=int, default=128256)
    parser.add_argument("--frozen", action="store_true", help="the weight gets no gradient")
    installed = [peer for peer in PEERS if peer != "liger" or find_spec("liger_kernel")]
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=installed)
    options = parser.parse_args()
    if detect() is None:
        parser.error("there is no accelerator to measure; `opreg info` shows why")

    clock = Clock(torch.device(detect().device_type, 0))
    torch.manual_seed(0)
    with clock.device:
        hidden = torch.randn(options.tokens, options.hidden).bfloat16().requires_grad_()
        weight = (torch.randn(options.classes, options.hidden) * options.hidden**-0.5).bfloat16()
        target = torch.randint(options.classes, (options.tokens,))
    head = (hidden, weight.requires_grad_(not options.frozen), target)
    right = precise_gradients(*head)
    rows = [
        (peer, *measure(clock, partial(gradients, PEERS[peer](), *head), right))
        for peer in options.peers
    ]
    print(table(("peer", "ms", "peak MiB", "error of the gradients, against fp64"), rows))


if __name__ == "__main__":
    main()
