"""Train a table of hashed n-grams that is sharded over the ranks, beside a copy in one process.

    torchrun --standalone --nproc-per-node 4 examples/engram_training.py
    python examples/engram_training.py

It uses a card for each rank if there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from opreg.distributed import EngramEmbedding

ROWS, VOCABULARY, TOKENS, STEPS, RATE = 1009, 16, 500, 8, 50.0


def ngram_rows(text):
    """The rows of the bigram and of the trigram before each token: [tokens, 2]."""
    bigrams = text.roll(1) + VOCABULARY * text.roll(2)
    trigrams = bigrams + VOCABULARY**2 * (1 + text.roll(3))
    return torch.stack((bigrams, trigrams), 1) * 2654435761 % ROWS


def train(table, rows, text):
    """One step on part of the text, with each row a vote for the next token. Returns the loss."""
    loss = cross_entropy(table(rows).sum(1), text, reduction="sum") / TOKENS
    loss.backward()
    with torch.no_grad():
        table.weight.add_(table.weight.grad, alpha=-RATE)  # sparse: only the rows that were read
    table.zero_grad()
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
    whole = torch.nn.Embedding(ROWS, VOCABULARY).to(device)
    sharded = EngramEmbedding(ROWS, VOCABULARY, max_tokens=rows.numel(), device=device)
    sharded.load_state_dict(whole.state_dict())  # each rank keeps its own rows
    my_rows, my_text = (tensor.tensor_split(ranks)[rank] for tensor in (rows, text))

    for step in range(STEPS):
        loss = train(sharded, my_rows, my_text)
        if dist.is_initialized():
            dist.all_reduce(loss)  # only to show it: a shard's gradient is already complete
        expected = train(whole, rows, text)
        if rank == 0:
            print(f"step {step}: loss {loss:.6f}, in one process {expected:.6f}")
        assert torch.isclose(loss, expected, rtol=1e-4)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
