"""Padded batches, and ways to see what a model did with them."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
from tiny_models import pair, tokens

from opreg.models import attending
from opreg.models.decoder import Decoder
from opreg.models.swap import swap_of
from opreg.operators.attention import direct
from opreg.operators.attention.reference import Arguments

_ROWS = {
    "right": "11111000 11111111 11110000",
    "left": "00011111 11111111 00001111",
    "both": "00111110 11111110 01100000",
    "holes": "11001111 11111111 11100100",
    "empty row": "11111000 00000000 11111111",
    "none": "11111111 11111111 11111111",
}
MASKS = {
    name: torch.tensor([[int(bit) for bit in row] for row in rows.split()])
    for name, rows in _ROWS.items()
}


def batch(name, skips_firsts=False):
    """Unless it `skips_firsts`, a token that follows padding has a label."""
    ids, mask = tokens(3), MASKS[name].clone()
    labels = ids.masked_fill(mask == 0, -100)
    if skips_firsts:
        labels[mask.roll(1, 1) == 0] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@cache
def both(family="llama"):
    """A stock model and an accelerated one, for the tests that change neither."""
    return pair(family)


@contextmanager
def rows_in(model):
    """Lists the tokens in each call of its last decoder layer. A hook would keep them all."""
    layer = [each for each in model.modules() if isinstance(swap_of(type(each)), Decoder)][-1]
    swap, seen = swap_of(type(layer)), []

    def forward(module, x, *args, **kwargs):
        if module is layer:
            seen.append(x.shape[0] * x.shape[1])
        return type(swap).forward(swap, module, x, *args, **kwargs)

    with mock.patch.object(swap, "forward", forward):
        yield seen


@contextmanager
def with_spans(has_kernels=True):
    """As if the CPU had attention kernels, which are slow to simulate. Lists each call's form."""
    ran, attention = [], direct.attention

    def note(*args):
        given = Arguments(*args)
        forms = {"cu_seqlens": given.cu_queries, "key_starts": given.key_starts, "mask": given.mask}
        ran.append(next((name for name in forms if forms[name] is not None), "whole"))
        return attention(*args)

    device = None if has_kernels is False else "cpu"
    with (
        mock.patch.object(attending, "device_with_kernel", return_value=device),
        mock.patch.object(direct, "attention", note),
    ):
        yield ran
