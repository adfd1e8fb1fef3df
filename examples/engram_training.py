"""Train a table of hashed n-grams that is sharded over the ranks, beside a copy in one process.

    torchrun --standalone --nproc-per-node 4 examples/engram_training.py
    python examples/engram_training.py

It uses a card for each rank if there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if DDP imports it, it keeps the group alive and the exit can abort
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from opreg.distributed import EngramEmbedding

ROWS, VOCABULARY, TOKENS, STEPS, RATE = 1009, 16, 500, 8, 1.0


def ngram_rows(text):
    """The rows of the bigram and of the trigram before each token: [tokens, 2]."""
    bigrams = text.roll(1) + VOCABULARY * text.roll(2)
    trigrams = bigrams + VOCABULARY**2 * (1 + text.roll(3))
    return torch.stack((bigrams, trigrams), 1) * 2654435761 % ROWS


class Model(nn.Module):
    """Every rank has the head. A table needs no more to be safe under DDP and in checkpoints."""

    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(VOCABULARY, VOCABULARY)

    def forward(self, rows):
        return self.head(self.table(rows).sum(1))


def train(model, rows, text, ranks=1):
    """One step on a share of the text. The mean of the ranks' losses is that of all."""
    loss = cross_entropy(model(rows), text, reduction="sum") * ranks / TOKENS
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(parameter.grad, alpha=-RATE)  # the table's is sparse
    model.zero_grad()
    return loss.detach()


def main():
    device = torch.device("cpu")
    if torch.accelerator.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
        device = torch.accelerator.current_accelerator()
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group(dist.get_default_backend_for_device(device))
        rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    text = (torch.randint(3, (TOKENS,)).cumsum(0) % VOCABULARY).to(device)
    rows = ngram_rows(text)
    whole = Model(nn.Embedding(ROWS, VOCABULARY)).to(device)
    sharded = Model(EngramEmbedding(ROWS, VOCABULARY, max_tokens=rows.numel())).to(device)
    sharded.load_state_dict(whole.state_dict())  # each rank keeps its own rows
    if dist.is_initialized():
        sharded = DistributedDataParallel(sharded)
    my_rows, my_text = (tensor.tensor_split(ranks)[rank] for tensor in (rows, text))

    for step in range(STEPS):
        loss = train(sharded, my_rows, my_text, ranks) / ranks
        if dist.is_initialized():
            dist.all_reduce(loss)  # only to show it
        expected = train(whole, rows, text)
        if rank == 0:
            print(f"step {step}: loss {loss:.6f}, in one process {expected:.6f}")
        assert torch.isclose(loss, expected, rtol=1e-4)
    if dist.is_initialized():
        del sharded  # if DDP is the last to hold the group, ending gloo's threads can deadlock
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
