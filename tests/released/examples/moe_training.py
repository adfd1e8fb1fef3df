"""Train an MoE layer whose experts are spread over the ranks, beside a copy in one process.

    torchrun --standalone --nproc-per-node 4 examples/moe_training.py
    python examples/moe_training.py

It uses a card for each rank if there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from opreg.distributed import ExpertParallel

EXPERTS, TOP_K, HIDDEN, TOKENS, STEPS, RATE = 24, 2, 32, 250, 8, 5.0


class Layer(nn.Module):
    """Every rank has the router, and only its own experts."""

    def __init__(self, router, experts):
        super().__init__()
        self.router, self.experts = nn.Parameter(router.clone()), nn.Parameter(experts.clone())

    def route(self, x):
        scores, ids = (x @ self.router).topk(TOP_K)
        return scores.softmax(1), ids

    def across_ranks(self, x, ep):
        weights, ids = self.route(x)
        rows, handle = ep.dispatch(x, ids)
        runs = rows.split(handle.tokens_per_expert.tolist())
        outputs = torch.cat([(run @ expert).tanh() for run, expert in zip(runs, self.experts)])
        return ep.combine(outputs, handle, weights)

    def in_one_process(self, x):
        weights, ids = self.route(x)
        outputs = torch.einsum("th,tkhg->tkg", x, self.experts[ids]).tanh()
        return (outputs * weights[..., None]).sum(1)

    @torch.no_grad()
    def step(self):
        for parameter in self.parameters():
            parameter -= RATE * parameter.grad
        self.zero_grad()


def main():
    device = torch.device("cpu")
    if torch.accelerator.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
        device = torch.accelerator.current_accelerator()
    if "RANK" in os.environ:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    ep = ExpertParallel(EXPERTS)

    torch.manual_seed(0)
    router = (torch.randn(HIDDEN, EXPERTS) / HIDDEN**0.5).to(device)
    experts = (torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5).to(device)
    x = torch.randn(TOKENS, HIDDEN).to(device)
    target = x.roll(1, 1).tanh()
    whole, mine = Layer(router, experts), Layer(router, experts.chunk(ep.world_size)[ep.rank])
    my_x, my_target = (tensor.tensor_split(ep.world_size)[ep.rank] for tensor in (x, target))

    for step in range(STEPS):
        loss = (mine.across_ranks(my_x, ep) - my_target).square().sum() / target.numel()
        loss.backward()
        loss = loss.detach()
        if dist.is_initialized():
            # The experts' gradients already hold every rank's tokens.
            dist.all_reduce(mine.router.grad)
            dist.all_reduce(loss)
        mine.step()

        expected = (whole.in_one_process(x) - target).square().mean()
        expected.backward()
        whole.step()
        if ep.rank == 0:
            print(f"step {step}: loss {loss:.6f}, in one process {expected:.6f}")
        assert torch.isclose(loss, expected, rtol=1e-4)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
