"""A task takes a piece of one row. The kernels keep to the forks' subset of Triton.

A row's *statistics* are its greatest logit, and the log of its sum of exponentials below that one.
They stay apart, as their sum would lose the digits of the second where logits are large.

With an odd vocabulary the rows are *skewed*: each starts elsewhere in a 16-byte vector. A row is
then a *body* of whole vectors, and the few elements at its *ends*, which its first task takes.
"""

from __future__ import annotations

from opreg.blocks.division import divide
from opreg.blocks.libdevice import libdevice
from opreg.core.faults import asserting, require
from opreg.core.language import jit, tl
from opreg.core.tasks import as_float

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # stands for the greatest of none: -inf - -inf is NaN
LOG2_E = tl.constexpr(1.4426950408889634)


# fmt: off
@jit
def split(
    n: tl.tensor, size: tl.tensor, multiplier: tl.tensor, code: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    quotient = divide(n, size, multiplier, code, False, False)
    return quotient, tl.cast(n, tl.int32) - quotient * size.to(tl.int32)


@jit
def body_of(
    offset: tl.tensor, classes: tl.tensor, VEC: tl.constexpr, SKEWED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first column and the length, for a row `offset` elements past a vector's boundary."""
    head = 0
    if SKEWED:
        head = tl.minimum(-offset & (VEC - 1), classes).to(tl.int32)
    return head, (classes.to(tl.int32) - head) // VEC * VEC


@jit
def ends_of(
    head: tl.tensor, body: tl.tensor, classes: tl.tensor, VEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns outside the body, and which of them are in the row."""
    lane = tl.arange(0, 2 * VEC)
    column = tl.where(lane < head, lane, lane + body)
    return column, column < classes.to(tl.int32)


@jit
def vectors(first: tl.tensor, column: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    pointers = first + column
    if VEC > 1:
        pointers = tl.multiple_of(pointers, 16)
    return pointers


@jit
def read_logits(
    pointers: tl.tensor, mask: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    values = tl.load(pointers, mask, -INF, eviction_policy=EVICT).to(tl.float32)
    if CAPPED:
        values = tl.where(mask, cap * libdevice.tanh(values * (1 / cap)), -INF)
    return values


@jit
def _include(peak: tl.tensor, total: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, tl.max(values, 0))
    added = tl.sum(tl.exp2((values - higher) * LOG2_E), 0)
    return higher, total * tl.exp2((peak - higher) * LOG2_E) + added


@asserting
@jit
def cross_entropy_kernel(
    logits: tl.tensor, target: tl.tensor, picks: tl.tensor, summaries: tl.tensor,
    tasks: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    pieces: tl.tensor, pieces_multiplier: tl.tensor, pieces_code: tl.tensor,
    inner: tl.tensor, inner_multiplier: tl.tensor, inner_code: tl.tensor,
    logits_inner: tl.tensor, logits_outer: tl.tensor,
    target_inner: tl.tensor, target_outer: tl.tensor,
    skew: tl.tensor, ignore_index: tl.tensor, cap_bits: tl.tensor, steps: tl.tensor,
    CAPPED: tl.constexpr, SKEWED: tl.constexpr, VEC: tl.constexpr, BLOCK: tl.constexpr,
    EVICT: tl.constexpr,
    faults: tl.tensor,
) -> None:
    """Summarise `steps` blocks of a row. Its first task also picks the target's logit."""
    cap = as_float(cap_bits)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, piece = split(task, pieces, pieces_multiplier, pieces_code)
        j, i = split(row, inner, inner_multiplier, inner_code)
        offset = i * logits_inner + j * logits_outer
        label = tl.load(target + (i * target_inner + j * target_outer)).to(tl.int64)
        head, body = body_of(skew + offset, classes, VEC, SKEWED)
        peak, total = tl.full([], LOWEST, tl.float32), tl.full([], 0, tl.float32)
        first = piece * steps.to(tl.int32)
        for step in range(first, tl.minimum(first + steps.to(tl.int32), tl.cdiv(body, BLOCK))):
            column = step * BLOCK + tl.arange(0, BLOCK)
            pointers = vectors(logits + (offset + head), column, VEC)
            values = read_logits(pointers, column < body, cap, CAPPED, EVICT)
            peak, total = _include(peak, total, values)
        if piece == 0:
            is_class = (label >= 0) & (label < classes)
            picked = read_logits(logits + (offset + label), is_class, cap, CAPPED, EVICT)
            tl.store(picks + row, picked)
            tl.store(picks + rows + row, tl.where(label == ignore_index, 0.0, 1.0))
            if SKEWED:
                end, inside = ends_of(head, body, classes, VEC)
                ends = read_logits(logits + offset + end, inside, cap, CAPPED, EVICT)
                peak, total = _include(peak, total, ends)
            is_sound = is_class | (label == ignore_index)
            require(is_sound, faults, "cross_entropy: a target is out of bounds")
        tl.store(summaries + (2 * piece * rows + row), peak)
        tl.store(summaries + ((2 * piece + 1) * rows + row), total)


@jit
def cross_entropy_finish_kernel(
    picks: tl.tensor, summaries: tl.tensor,
    loss: tl.tensor, statistics: tl.tensor, count: tl.tensor,
    rows: tl.tensor, pieces: tl.tensor, averages: tl.tensor,
    REDUCES: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """One program joins the pieces of every row, so that it can add the losses in a fixed order."""
    losses, counts = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, rows.to(tl.int32), ROWS):
        row = first + tl.arange(0, ROWS)
        inside = row < rows.to(tl.int32)
        picked = tl.load(picks + row, inside, 0.0)
        counted = tl.load(picks + rows + row, inside, 0.0)
        peak = tl.load(summaries + row, inside, 0.0)
        total = tl.load(summaries + rows + row, inside, 0.0)
        for piece in range(1, pieces.to(tl.int32)):
            its_peak = tl.load(summaries + 2 * piece * rows + row, inside, 0.0)
            its_total = tl.load(summaries + (2 * piece + 1) * rows + row, inside, 0.0)
            higher = tl.maximum(peak, its_peak)
            total = total * tl.exp(peak - higher) + its_total * tl.exp(its_peak - higher)
            peak = higher
        log_total = tl.log(total)
        tl.store(statistics + row, peak, inside)
        tl.store(statistics + rows + row, log_total, inside)
        each = tl.where(counted > 0, peak - picked + log_total, 0.0)
        counts += counted
        if REDUCES:
            losses += each
        else:
            tl.store(loss + row, each, inside)
    how_many = tl.sum(counts, 0)
    tl.store(count, how_many)
    if REDUCES:
        tl.store(loss, tl.sum(losses, 0) / tl.where(averages != 0, how_many, 1.0))


@jit
def _gradient(
    values: tl.tensor, is_target: tl.tensor, peak: tl.tensor, log_total: tl.tensor,
    scale: tl.tensor, ignored: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr,
) -> tl.tensor:
    values = values.to(tl.float32)
    if CAPPED:
        squashed = libdevice.tanh(values * (1 / cap))
        values = cap * squashed
        scale = scale * (1 - squashed * squashed)
    probability = tl.exp2((values - peak - log_total) * LOG2_E)
    return tl.where(ignored, 0.0, tl.where(is_target, probability - 1, probability) * scale)


@jit
def cross_entropy_backward_kernel(
    logits: tl.tensor, target: tl.tensor, statistics: tl.tensor, scales: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    pieces: tl.tensor, pieces_multiplier: tl.tensor, pieces_code: tl.tensor,
    inner: tl.tensor, inner_multiplier: tl.tensor, inner_code: tl.tensor,
    logits_inner: tl.tensor, logits_outer: tl.tensor,
    target_inner: tl.tensor, target_outer: tl.tensor,
    scales_inner: tl.tensor, scales_outer: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    skew: tl.tensor, ignore_index: tl.tensor, cap_bits: tl.tensor,
    CAPPED: tl.constexpr, SKEWED: tl.constexpr, VEC: tl.constexpr, BLOCK: tl.constexpr,
    EVICT: tl.constexpr,
    READ_VEC: tl.constexpr,  # 1 if the logits' rows are skewed otherwise than the result's
) -> None:
    """A task is one block. They run backwards, as the last rows may still be in the cache."""
    cap = as_float(cap_bits)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, piece = split(tasks - 1 - task, pieces, pieces_multiplier, pieces_code)
        j, i = split(row, inner, inner_multiplier, inner_code)
        source = logits + (i * logits_inner + j * logits_outer)
        offset = i * out_inner + j * out_outer
        head, body = body_of(skew + offset, classes, VEC, SKEWED)
        column = piece * BLOCK + tl.arange(0, BLOCK)
        pointers = vectors(source + head, column, READ_VEC)
        values = tl.load(pointers, column < body, 0.0, eviction_policy=EVICT)
        label = tl.load(target + (i * target_inner + j * target_outer)).to(tl.int64)
        scale = tl.load(scales + (i * scales_inner + j * scales_outer))
        peak, log_total = tl.load(statistics + row), tl.load(statistics + rows + row)
        ignored, wanted = label == ignore_index, label.to(tl.int32)
        is_target = column == wanted - head
        grad = _gradient(values, is_target, peak, log_total, scale, ignored, cap, CAPPED)
        pointers = vectors(out + (offset + head), column, VEC)
        tl.store(pointers, grad.to(out.dtype.element_ty), column < body)
        if SKEWED:
            if piece == 0:
                end, inside = ends_of(head, body, classes, VEC)
                ends = tl.load(source + end, inside, 0.0)
                few = _gradient(ends, end == wanted, peak, log_total, scale, ignored, cap, CAPPED)
                tl.store(out + offset + end, few.to(out.dtype.element_ty), inside)
# fmt: on
