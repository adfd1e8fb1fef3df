"""Rows are read as the cross-entropy's kernels read them.

In the forward a task takes a whole row, so its sums have one order however many rows there are.
"""

from __future__ import annotations

from opreg.blocks.libdevice import libdevice
from opreg.core.faults import asserting, require
from opreg.core.language import jit, tl
from opreg.core.tasks import as_float
from opreg.operators.loss.cross_entropy.kernels import (
    INF,
    LOG2_E,
    LOWEST,
    body_of,
    ends_of,
    read_logits,
    split,
    vectors,
)


# fmt: off
@jit
def _include(
    values: tl.tensor, column: tl.tensor, inside: tl.tensor, class_weight: tl.tensor,
    label: tl.tensor, origin: tl.tensor,
    peak: tl.tensor, total: tl.tensor, moment: tl.tensor,
    rival: tl.tensor, gap: tl.tensor, mass: tl.tensor, WEIGHTED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`total` sums `exp(value - peak)`, and `moment` that times `value - peak`. `rival` is the
    greatest value before the label's, and `gap` the weighted sum of `origin - value`.
    """
    higher = tl.maximum(peak, tl.max(values, 0))
    below, fall = values - higher, peak - higher
    shares, decay = tl.exp2(below * LOG2_E), tl.exp2(fall * LOG2_E)
    moment = moment * decay + total * (fall * decay)
    moment += tl.sum(tl.where(shares > 0, shares * below, 0.0), 0)
    total = total * decay + tl.sum(shares, 0)
    rival = tl.maximum(rival, tl.max(tl.where(column < label, values, -INF), 0))
    gaps = tl.where(inside, origin - values, 0.0)
    if WEIGHTED:
        weights = tl.load(class_weight + column, inside, 0.0)
        gaps *= weights
        mass += tl.sum(weights, 0)
    return higher, total, moment, rival, gap + tl.sum(gaps, 0), mass


@asserting
@jit
def score_logits_kernel(
    logits: tl.tensor, target: tl.tensor, class_weight: tl.tensor,
    scores: tl.tensor, statistics: tl.tensor,
    tasks: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    pieces: tl.tensor, pieces_multiplier: tl.tensor, pieces_code: tl.tensor,
    inner: tl.tensor, inner_multiplier: tl.tensor, inner_code: tl.tensor,
    logits_inner: tl.tensor, logits_outer: tl.tensor,
    target_inner: tl.tensor, target_outer: tl.tensor,
    skew: tl.tensor, ignore_index: tl.tensor, cap_bits: tl.tensor, temperature_bits: tl.tensor,
    WEIGHTED: tl.constexpr, CAPPED: tl.constexpr, SKEWED: tl.constexpr, VEC: tl.constexpr,
    BLOCK: tl.constexpr, EVICT: tl.constexpr,
    faults: tl.tensor,
) -> None:
    cap, sharpness = as_float(cap_bits), 1 / as_float(temperature_bits)
    for row in range(tl.program_id(0), tasks, tl.num_programs(0)):
        j, i = split(row, inner, inner_multiplier, inner_code)
        offset = i * logits_inner + j * logits_outer
        label = tl.load(target + (i * target_inner + j * target_outer)).to(tl.int64)
        counts, is_class = label != ignore_index, (label >= 0) & (label < classes)
        require(is_class | (label == ignore_index), faults, "a target is out of bounds")
        picked = read_logits(logits + (offset + label), is_class, cap, CAPPED, EVICT) * sharpness
        # Distances from one of the logits keep their digits where all are large.
        origin, wanted = tl.where(picked > LOWEST, picked, 0.0), label.to(tl.int32)
        head, body = body_of(skew + offset, classes, VEC, SKEWED)
        peak, rival = tl.full([], LOWEST, tl.float32), tl.full([], -INF, tl.float32)
        total, moment = tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
        gap, mass = tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
        for step in range(0, tl.where(counts, tl.cdiv(body, BLOCK), 0)):
            column = step * BLOCK + tl.arange(0, BLOCK)
            pointers = vectors(logits + (offset + head), column, VEC)
            values = read_logits(pointers, column < body, cap, CAPPED, EVICT) * sharpness
            peak, total, moment, rival, gap, mass = _include(
                values, column + head, column < body, class_weight, wanted, origin,
                peak, total, moment, rival, gap, mass, WEIGHTED,
            )
        if SKEWED:
            end, inside = ends_of(head, body, classes, VEC)
            ends = read_logits(logits + offset + end, inside, cap, CAPPED, EVICT) * sharpness
            peak, total, moment, rival, gap, mass = _include(
                ends, end, inside, class_weight, wanted, origin,
                peak, total, moment, rival, gap, mass, WEIGHTED,
            )
        if not WEIGHTED:
            mass = classes.to(tl.float32)
        log_total = tl.log(total)
        entropy = tl.where(counts, log_total - moment / total, 0.0)
        surprise = gap + mass * (peak - origin + log_total)
        is_best = counts & (picked >= peak) & (picked > rival)
        tl.store(scores + row, tl.where(counts, picked - peak - log_total, 0.0))
        tl.store(scores + rows + row, entropy)
        tl.store(scores + 2 * rows + row, tl.where(counts, peak + log_total, 0.0))
        tl.store(scores + 3 * rows + row, tl.where(counts, surprise, 0.0))
        tl.store(statistics + row, tl.where(counts, peak, 0.0))
        tl.store(statistics + rows + row, tl.where(counts, log_total, 0.0))
        tl.store(statistics + 2 * rows + row, entropy)
        tl.store(statistics + 3 * rows + row, tl.where(counts, mass, 0.0))
        tl.store(statistics + 4 * rows + row, tl.where(is_best, 1.0, 0.0))


@jit
def _gradient(
    values: tl.tensor, column: tl.tensor, inside: tl.tensor, class_weight: tl.tensor,
    label: tl.tensor, statistics: tl.tensor, grads: tl.tensor, rows: tl.tensor,
    cap: tl.tensor, sharpness: tl.tensor, WEIGHTED: tl.constexpr, CAPPED: tl.constexpr,
) -> tl.tensor:
    """`statistics` and `grads` point to the row's first."""
    peak, log_total = tl.load(statistics), tl.load(statistics + rows)
    entropy, mass = tl.load(statistics + 2 * rows), tl.load(statistics + 3 * rows)
    of_logprob, of_entropy = tl.load(grads), tl.load(grads + rows)
    of_partition, of_surprise = tl.load(grads + 2 * rows), tl.load(grads + 3 * rows)
    values, slope = values.to(tl.float32), sharpness
    if CAPPED:
        squashed = libdevice.tanh(values * (1 / cap))
        values = cap * squashed
        slope = sharpness * (1 - squashed * squashed)
    logprob = values * sharpness - peak - log_total
    probability = tl.exp2(logprob * LOG2_E)
    excess = tl.where(probability > 0, logprob + entropy, 0.0)
    grad = probability * (of_partition + of_surprise * mass - of_entropy * excess)
    grad -= of_logprob * tl.where(column == label, probability - 1, probability)
    if WEIGHTED:
        grad -= of_surprise * tl.load(class_weight + column, inside, 0.0)
    else:
        grad -= of_surprise
    return grad * slope


@jit
def score_logits_backward_kernel(
    logits: tl.tensor, target: tl.tensor, statistics: tl.tensor, grads: tl.tensor,
    class_weight: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    pieces: tl.tensor, pieces_multiplier: tl.tensor, pieces_code: tl.tensor,
    inner: tl.tensor, inner_multiplier: tl.tensor, inner_code: tl.tensor,
    logits_inner: tl.tensor, logits_outer: tl.tensor,
    target_inner: tl.tensor, target_outer: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    skew: tl.tensor, ignore_index: tl.tensor, cap_bits: tl.tensor, temperature_bits: tl.tensor,
    WEIGHTED: tl.constexpr, READ_VEC: tl.constexpr, CAPPED: tl.constexpr, SKEWED: tl.constexpr,
    VEC: tl.constexpr, BLOCK: tl.constexpr, EVICT: tl.constexpr,
) -> None:
    """A task is one block. They run backwards, as the last rows may still be in the cache."""
    cap, sharpness = as_float(cap_bits), 1 / as_float(temperature_bits)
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
        counts, wanted = label != ignore_index, label.to(tl.int32)
        grad = _gradient(
            values, column + head, column < body, class_weight, wanted,
            statistics + row, grads + row, rows, cap, sharpness, WEIGHTED, CAPPED,
        )
        pointers = vectors(out + (offset + head), column, VEC)
        tl.store(pointers, tl.where(counts, grad, 0.0).to(out.dtype.element_ty), column < body)
        if SKEWED:
            if piece == 0:
                end, inside = ends_of(head, body, classes, VEC)
                few = _gradient(
                    tl.load(source + end, inside, 0.0), end, inside, class_weight, wanted,
                    statistics + row, grads + row, rows, cap, sharpness, WEIGHTED, CAPPED,
                )
                few = tl.where(counts, few, 0.0)
                tl.store(out + offset + end, few.to(out.dtype.element_ty), inside)
# fmt: on
