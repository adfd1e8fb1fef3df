"""PyTorch's cross entropy, with the arguments of opreg's."""

import torch
from torch.nn import functional


def stock(logits, target, softcap=None, **options):
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    rows = logits.reshape(target.numel(), logits.shape[-1])
    loss = functional.cross_entropy(rows, target.flatten().long(), **options)
    return loss.view(target.shape) if loss.dim() else loss
