"""Kernel code that finds a program's block, and the keys that its queries see."""

from __future__ import annotations

from opreg.core.language import jit, tl

FAR = 2**29  # beyond any length, and the sum of three still fits in 32 bits
NOWHERE = tl.constexpr(FAR)  # the first key of an empty extent
SEARCHED = tl.constexpr(128)  # sequences at a time

# The planes of a survey, each with a word for every query.
FIRST, STOP, TOP, IS_GENERAL, SEEN_CHUNKS, SURVEY_PLANES = map(tl.constexpr, range(6))
CHUNKS = 30  # at most, so that a word has a bit for each and room for a carry


# fmt: off
@jit
def turns(tasks: tl.tensor, LOOPS: tl.constexpr) -> tl.tensor:
    """How many tasks the program has. Where it is always one, the loop compiles away."""
    count = 1
    if LOOPS:
        count = tl.cdiv(tasks - tl.program_id(0), tl.num_programs(0))
    return count


@jit
def place(task: tl.tensor, blocks: tl.tensor, heads: tl.tensor, gang: tl.tensor) -> tl.tensor:
    """The task's block and head. A gang of heads, which fits in the cache, runs block by block."""
    leader = task // (gang * blocks) * gang
    size = tl.minimum(gang, heads - leader)
    rest = task - leader * blocks
    return rest // size, leader + rest % size


@jit
def boundary(starts: tl.tensor, n: tl.tensor, sequences: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Where segment `n` begins. The first and last segments hold the tokens of no sequence."""
    given = tl.load(starts + (n - 1), (n > 0) & (n <= sequences + 1), 0)
    return tl.where(n > sequences + 1, total, tl.minimum(tl.maximum(given, 0), total).to(tl.int32))


@jit
def segment_of(
    block: tl.tensor, starts: tl.tensor, sequences: tl.tensor, total: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The block's segment, and its number there. Segment n's begin at `boundary // BLOCK + n`."""
    segment = 0
    if starts is not None:
        for searched in range(0, sequences + 1, SEARCHED):
            n = searched + 1 + tl.arange(0, SEARCHED)
            is_before = boundary(starts, n, sequences, total) // BLOCK + n <= block
            segment += tl.sum((is_before & (n <= sequences + 1)).to(tl.int32), 0)
        earlier = boundary(starts, segment, sequences, total) // BLOCK + segment
        block = tl.maximum(block - earlier, 0)
    return segment, block


@jit
def span_of(
    segment: tl.tensor, starts: tl.tensor, sequences: tl.tensor, total: tl.tensor
) -> tl.tensor:
    begin, end = 0, total
    if starts is not None:
        begin = boundary(starts, segment, sequences, total)
        end = tl.maximum(begin, boundary(starts, segment + 1, sequences, total))
    return begin, end


@jit
def real_keys(
    batch: tl.tensor, segment: tl.tensor, cu_keys: tl.tensor, key_starts: tl.tensor,
    key_lengths: tl.tensor, sequences: tl.tensor, keys: tl.tensor,
) -> tl.tensor:
    """Where the sequence's keys begin, which is negative if a cache has dropped some, and end."""
    origin, end = span_of(segment, cu_keys, sequences, keys)
    if cu_keys is not None:
        origin = tl.where((segment == 0) | (segment > sequences), end, origin)
    if key_starts is not None:
        origin = tl.minimum(tl.maximum(tl.load(key_starts + batch), -NOWHERE), keys).to(tl.int32)
    if key_lengths is not None:
        end = tl.minimum(tl.maximum(tl.load(key_lengths + batch), 0), keys).to(tl.int32)
    return origin, end


@jit
def band(
    position: tl.tensor, origin: tl.tensor, end: tl.tensor, before: tl.tensor, after: tl.tensor
) -> tl.tensor:
    first = tl.maximum(position - before, tl.maximum(origin, 0))
    return first, tl.minimum(position + after + 1, end)


@jit
def extents(
    token: tl.tensor, is_real: tl.tensor, offset: tl.tensor, origin: tl.tensor, end: tl.tensor,
    before: tl.tensor, after: tl.tensor, survey: tl.tensor, slab: tl.tensor, queries: tl.tensor,
    LOOPS: tl.constexpr,
) -> tl.tensor:
    """Each query's extent and its mask's largest entry, and whether any query is general."""
    if survey is None:
        first, stop = band(token + offset, origin, end, before, after)
        top, is_general = tl.zeros(token.shape, tl.float32), 0
    else:
        words = survey + (slab * SURVEY_PLANES * queries + token)
        first = tl.load(words + FIRST * queries, is_real, 0)
        stop = tl.load(words + STOP * queries, is_real, 0)
        top = tl.load(words + TOP * queries, is_real, 0).to(tl.float32, bitcast=True)
        is_general = tl.max(tl.load(words + IS_GENERAL * queries, is_real, 0), 0)
        if LOOPS:  # which leaves the kernel one loop: Huawei's compiler takes a minute over two
            is_general = 1
    sees = is_real & (first < stop)
    return tl.where(sees, first, NOWHERE), tl.where(sees, stop, 0), top, is_general


@jit
def outline(first: tl.tensor, stop: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    """The keys that some query of a block sees, and those that all do."""
    high = tl.max(stop, 0)
    low = tl.minimum(tl.min(first, 0), high)
    common_low = tl.max(tl.where(is_real, first, 0), 0)
    return low, high, common_low, tl.min(tl.where(is_real, stop, NOWHERE), 0)


@jit
def seen_chunks(
    token: tl.tensor, is_real: tl.tensor, is_general: tl.tensor, survey: tl.tensor,
    slab: tl.tensor, queries: tl.tensor, HOLES: tl.constexpr,
) -> tl.tensor:
    """A bit for each chunk that the block sees, and the number of runs that they form."""
    chunks, runs = -1, is_general
    if HOLES:
        if is_general:
            words = survey + ((slab * SURVEY_PLANES + SEEN_CHUNKS) * queries + token)
            n = tl.arange(0, 32)
            bits = tl.max(tl.load(words, is_real, 0)[:, None] >> n[None, :] & 1, 0)
            chunks = tl.sum(bits << n, 0)
            runs = tl.sum((chunks & ~(chunks << 1)) >> n & 1, 0)
    return chunks, runs


@jit
def _bit_number(power: tl.tensor) -> tl.tensor:
    return (power.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@jit
def next_run(
    chunks: tl.tensor, chunk: tl.tensor, start: tl.tensor, high: tl.tensor, HOLES: tl.constexpr
) -> tl.tensor:
    """The chunks that are left, and the keys from `start` to `high` that the first run holds."""
    if HOLES:
        lowest = chunks & -chunks
        carried = chunks + lowest
        start = tl.maximum(start, _bit_number(lowest) * chunk)
        high = tl.minimum(high, _bit_number(carried & -carried) * chunk)
        chunks &= carried
    return chunks, start, high
# fmt: on
