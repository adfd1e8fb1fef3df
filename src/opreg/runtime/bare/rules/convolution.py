"""Convolutions in any number of dims, as a matmul of the weights with the input's windows.

A transposed convolution is the gradient of a plain one, so three functions serve both.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opreg.runtime.bare.rules.table import rule

Sizes = Sequence[int]

# Windows repeat each element many times, so a batch is unfolded in parts of about this size.
UNFOLDED_BYTES = 2**28


class Windows(NamedTuple):
    """How a kernel of `size` slides over an image, stopping at `places` along each dim."""

    size: Sizes
    places: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int

    def over(self, padded: Tensor) -> Tensor:
        """A view of shape [channels, *size, batch, *places]."""
        (batch, channels), (batch_step, channel_step, *steps) = padded.shape[:2], padded.stride()
        within = [step * gap for step, gap in zip(steps, self.dilation)]
        between = [step * gap for step, gap in zip(steps, self.stride)]
        shape = channels, *self.size, batch, *self.places
        return padded.as_strided(shape, (channel_step, *within, batch_step, *between))

    def unfold(self, image: Tensor) -> Tensor:
        """For each group, a matrix with a window in each column."""
        if any(self.padding):
            image = functional.pad(image, [each for each in self.padding[::-1] for _ in "ab"])
        return self.over(image).reshape(self.groups, -1, len(image) * prod(self.places))

    def fold(self, columns: Tensor, shape: Sizes) -> Tensor:
        """The image of that shape in which `unfold`'s columns are added up."""
        edges = list(zip(shape[2:], self.padding))
        padded = columns.new_zeros(
            *shape[:2],
            *[length + 2 * pad for length, pad in edges],
            dtype=torch.promote_types(columns.dtype, torch.float32),
        )
        windows = self.over(padded)
        columns = columns.view(windows.shape)
        # Offsets that are less than a stride apart never meet, so they are added in one step.
        runs = [-(-stride // gap) for stride, gap in zip(self.stride, self.dilation)]
        for starts in product(*[range(0, size, run) for size, run in zip(self.size, runs)]):
            part = slice(None), *[slice(start, start + run) for start, run in zip(starts, runs)]
            windows[part].add_(columns[part])
        inside: list[Any] = [..., *[slice(pad, pad + length) for length, pad in edges]]
        return padded[tuple(inside)]

    def by_group(self, features: Tensor) -> Tensor:
        """For each group, a matrix with a column for each window."""
        return features.transpose(0, 1).reshape(self.groups, features.shape[1] // self.groups, -1)

    def in_parts(self, image: Tensor, features: Tensor) -> zip[tuple[Tensor, Tensor]]:
        each = image.shape[1] * prod(self.size) * prod(self.places) * image.itemsize
        count = max(1, UNFOLDED_BYTES // each)
        return zip(image.split(count), features.split(count))

    def filters(self, weight: Tensor) -> Tensor:
        return weight.reshape(self.groups, len(weight) // self.groups, -1)


def _features(windows: Windows, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    features, filters = (
        image.new_empty(len(image), len(weight), *windows.places),
        windows.filters(weight),
    )
    for source, target in windows.in_parts(image, features):
        columns = windows.unfold(source)
        if bias is None:
            found = filters.bmm(columns)
        else:
            found = bias.reshape(windows.groups, -1, 1).baddbmm(filters, columns)
        target.transpose(0, 1).copy_(found.view(len(weight), len(source), *windows.places))
    return features


def _image(
    windows: Windows, features: Tensor, weight: Tensor, sizes: Sizes, bias: Tensor | None = None
) -> Tensor:
    image = features.new_empty(len(features), weight.shape[1] * windows.groups, *sizes)
    for target, source in windows.in_parts(image, features):
        found = windows.fold(windows.filters(weight).mT.bmm(windows.by_group(source)), target.shape)
        target.copy_(found if bias is None else found + bias.view(-1, *[1] * len(sizes)))
    return image


def _weight(windows: Windows, image: Tensor, features: Tensor, like: Tensor) -> Tensor:
    parts = windows.in_parts(image, features)
    total = torch.zeros_like(
        windows.filters(like), dtype=torch.promote_types(like.dtype, torch.float32)
    )
    for source, found in parts:
        total += windows.by_group(found).bmm(windows.unfold(source).mT)
    return total.reshape(like.shape).to(like.dtype)


@rule("convolution_overrideable")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    size, lengths = weight.shape[2:], input.shape[2:]
    spans = [gap * (each - 1) + 1 - 2 * pad for each, pad, gap in zip(size, padding, dilation)]
    if not transposed:
        places = [(n - span) // step + 1 for n, span, step in zip(lengths, spans, stride)]
        return _features(
            Windows(size, places, stride, padding, dilation, groups), input, weight, bias
        )
    if any(more >= max(both) for more, *both in zip(output_padding, stride, dilation)):
        raise RuntimeError("output padding must be smaller than either stride or dilation")
    dims = zip(lengths, stride, spans, output_padding)
    sizes = [(n - 1) * step + span + more for n, step, span, more in dims]
    return _image(
        Windows(size, lengths, stride, padding, dilation, groups), input, weight, sizes, bias
    )


@rule("convolution_backward_overrideable")
def convolution_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    image, features = (gradient, input) if transposed else (input, gradient)
    windows = Windows(weight.shape[2:], features.shape[2:], stride, padding, dilation, groups)
    of_input = None
    if wanted[0] and transposed:
        of_input = _features(windows, gradient, weight, None)
    elif wanted[0]:
        of_input = _image(windows, gradient, weight, input.shape[2:])
    of_weight = _weight(windows, image, features, weight) if wanted[1] else None
    return of_input, of_weight, gradient.sum([0, *range(2, input.dim())]) if wanted[2] else None
