"""PyTorch's cross entropy and log-probabilities, with the arguments of opreg's."""

import torch
from torch.nn import functional

# With a tensor of class weights, these are all the terms that a loss can have.
TERMS = {"label_smoothing": 0.2, "z_loss": 0.03}


def capped(logits, softcap):
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def stock(logits, target, softcap=None, class_weight=None, z_loss=0.0, **options):
    rows, labels = (
        capped(logits, softcap).reshape(target.numel(), logits.shape[-1]),
        target.flatten().long(),
    )
    weight = None if class_weight is None else class_weight.to(rows.dtype)
    loss = functional.cross_entropy(rows, labels, weight, **options)
    if z_loss:
        counts = labels != options.get("ignore_index", -100)
        squares = torch.where(counts, rows.logsumexp(-1).square(), 0)
        reduced = {"none": squares, "sum": squares.sum(), "mean": squares.sum() / counts.sum()}
        loss = loss + z_loss * reduced[options.get("reduction", "mean")]
    return loss.view(target.shape) if loss.dim() else loss


def stock_logprobs(hidden, weight, tokens, bias=None, temperature=1.0, softcap=None):
    logits = functional.linear(hidden, weight, bias)
    logits = capped(logits.to(torch.promote_types(logits.dtype, torch.float32)), softcap)
    choices = torch.distributions.Categorical(logits=logits / temperature)
    counts = tokens != -100
    return choices.log_prob(tokens.long() * counts) * counts, choices.entropy() * counts
