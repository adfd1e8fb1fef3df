"""The cat kernels.

Programs divide the result, not the inputs, so stores fill whole sectors however narrow or odd the
inputs are. Each input has a record: its address, where it starts along the joined dim, its kind
(an index into `DTYPES`) and its strides in bytes. A few records travel as arguments, which need no
upload and can be captured in a graph; more come in a table. Either way they lie column by column.
"""

from __future__ import annotations

from opreg.blocks.lanes import convert, dot, elements, locate, units, unravel
from opreg.core.language import jit, tl

START = tl.constexpr(0)
KIND = tl.constexpr(1)
STRIDES = tl.constexpr(2)

_GENERAL = tl.constexpr(0)
_ONE_INPUT = tl.constexpr(1)
_FULL = tl.constexpr(2)


@jit
def _select(slots: tl.tuple, input: tl.tensor) -> tl.tensor:
    value = slots[0]
    for slot in tl.static_range(1, len(slots)):
        value = tl.where(input == slot, slots[slot], value)
    return value


@jit
def _address(records: tl.tuple, input: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    if TABLE:
        address = tl.load(records[0] + input, eviction_policy="evict_last")
        return address.to(tl.pointer_type(tl.int8))
    else:
        return _select(records[0], input)


@jit
def _field(
    records: tl.tuple, input: tl.tensor, FIELD: tl.constexpr, TABLE: tl.constexpr
) -> tl.tensor:
    sources, count, columns = records
    if TABLE:
        column = (sources + count).to(tl.pointer_type(count.dtype)) + FIELD * count
        return tl.load(column + input, eviction_policy="evict_last")
    else:
        return _select(columns[FIELD], input)


@jit
def _owner(records: tl.tuple, place: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The input that holds one `place` along the joined dim."""
    input = place * 0
    if TABLE:
        # Each step waits for a load, so it cuts the range in 32 and not in two.
        count = records[1]
        left = count
        while left > 1:
            left = (left + 31) >> 5
            probes = input + left * tl.arange(0, 32)
            starts = _field(records, tl.minimum(probes, count - 1), START, TABLE)
            input += left * (tl.sum(((probes < count) & (starts <= place)).to(tl.int32)) - 1)
    else:
        starts = records[2][START]
        for slot in tl.static_range(1, len(starts)):
            input += (starts[slot] <= place).to(input.dtype)
    return input


@jit
def _bisect(records: tl.tuple, places: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """The input from `first` to `last` that holds each lane's place. Only for a table."""
    input = first + places * 0
    left = last - first + 1
    while left > 1:
        half = left >> 1
        input = tl.where(_field(records, input + half, START, True) <= places, input + half, input)
        left -= half
    return input


@jit
def _source(
    records: tl.tuple,
    input: tl.tensor,
    coordinates: tl.tuple,
    AXIS: tl.constexpr,
    TABLE: tl.constexpr,
) -> tl.tensor:
    """The address in `input` of the result's element at `coordinates`."""
    start = _field(records, input, START, TABLE)
    offset = (coordinates[AXIS] - start) * _field(records, input, STRIDES + AXIS, TABLE)
    for d in tl.static_range(len(coordinates)):
        if d != AXIS:
            offset += coordinates[d] * _field(records, input, STRIDES + d, TABLE)
    return _address(records, input, TABLE) + offset


@jit
def _between(records: tl.tuple, low: tl.tensor, high: tl.tensor, TABLE: tl.constexpr) -> tl.tuple:
    """The inputs that hold places `low` and `high`. Usually one input holds both."""
    first = _owner(records, low, TABLE)
    if TABLE:
        last = tl.minimum(first + 1, records[1] - 1)
        if _field(records, last, START, TABLE) <= high:
            last = _owner(records, high, TABLE)
        else:
            last = first
    else:
        last = _owner(records, high, TABLE)
    return first, last


@jit
def _owners(
    records: tl.tuple, low: tl.tuple, high: tl.tuple, AXIS: tl.constexpr, TABLE: tl.constexpr
) -> tl.tuple:
    """The first and last input that a block from coordinates `low` to `high` may touch."""
    last = records[1] - 1
    first = last * 0
    within_a_row = first == 0
    for d in tl.static_range(AXIS + 1, len(low)):
        within_a_row &= low[d] == high[d]
    if within_a_row:
        first, last = _between(records, low[AXIS], high[AXIS], TABLE)
    return first, last


@jit
def _trace(
    records: tl.tuple,
    coordinates: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    INPUTS: tl.constexpr,
    AXIS: tl.constexpr,
    TABLE: tl.constexpr,
) -> tl.tuple:
    """Each lane's source address and kind, among `INPUTS` inputs from `first`; 0 is any number."""
    owner = _bisect(records, coordinates[AXIS], first, last) if INPUTS == 0 else first
    if not TABLE and INPUTS > 1:
        owner = tl.full((), 0, tl.int32)  # trying every slot lets the compiler resolve each
    source = _source(records, owner, coordinates, AXIS, TABLE)
    kind = _field(records, owner, KIND, TABLE)
    for later in tl.static_range(1, INPUTS):
        input = tl.minimum(owner + later, last) if TABLE else owner + later
        is_past = _field(records, input, START, TABLE) <= coordinates[AXIS]
        source = tl.where(is_past, _source(records, input, coordinates, AXIS, TABLE), source)
        kind = tl.where(is_past, _field(records, input, KIND, TABLE), kind)
    return source, kind


@jit
def cat_flat(
    sources: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    columns: tl.tuple,
    total: tl.tensor,
    shape: tl.tuple,
    out_strides: tl.tuple,
    AXIS: tl.constexpr,
    DTYPES: tl.constexpr,
    TABLE: tl.constexpr,
    INPUTS: tl.constexpr,  # the most that a block can touch; 0 if there is no small bound
    BLOCK: tl.constexpr,
    VEC: tl.constexpr,
    DENSE: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    """Any layout: each lane copies one unit of the result."""
    records = (sources, count, columns)
    start = tl.program_id(0).to(total.dtype) * BLOCK
    low, high = unravel(start, shape), unravel(tl.minimum(start + BLOCK, total) - 1, shape)
    first, last = _owners(records, low, high, AXIS, TABLE)
    # Each case gets its own copy of the code: a block within one input needs no choice in each
    # lane, and single elements make vector stores only where there is no mask.
    is_full = start + BLOCK <= total
    case = tl.where(is_full & (first == last), _ONE_INPUT, _GENERAL)
    if VEC == 1:
        case = tl.where(is_full & (first != last), _FULL, case)
    for CASE in tl.static_range(3 if VEC == 1 else 2):
        if case == CASE:
            position = units(start, BLOCK, VEC)
            mask = (position < total) | (CASE != _GENERAL)
            coordinates = unravel(position, shape)
            source, kind = _trace(
                records, coordinates, first, last, 1 if CASE == _ONE_INPUT else INPUTS, AXIS, TABLE
            )
            for k in tl.static_range(len(DTYPES)):
                is_kind = (kind == k) | (len(DTYPES) == 1)
                typed = elements(source.to(tl.pointer_type(DTYPES[k])), 0, VEC)
                loaded = tl.load(typed, mask & is_kind, eviction_policy=EVICT)
                converted = convert(loaded, out)
                if k == 0:
                    value = converted
                else:
                    value = tl.where(is_kind, converted, value)
            tl.store(locate(out, position, coordinates, out_strides, VEC, DENSE), value, mask)


@jit
def _within(cell: tl.tensor, low: tl.tensor, high: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`low <= cell < high`, telling the compiler that both bounds are multiples of `ALIGN`."""
    return (cell >= low // ALIGN * ALIGN) & (cell < high // ALIGN * ALIGN)


@jit
def _aligned(corner: tl.tensor, offset: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    BYTES: tl.constexpr = ALIGN * corner.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(corner + offset, [BYTES, BYTES])


@jit
def cat_tiles(
    sources: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    columns: tl.tuple,
    grid: tl.tuple,
    sizes: tl.tuple,
    out_strides: tl.tuple,
    AXIS: tl.constexpr,
    DTYPES: tl.constexpr,
    TABLE: tl.constexpr,
    TRANSPOSED: tl.constexpr,  # for each kind: whether it is adjacent in memory down the rows
    ROW: tl.constexpr,  # the dim that is the tile's rows; its columns are dim 0
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOAD_ALIGN: tl.constexpr,
    STORE_ALIGN: tl.constexpr,
) -> None:
    """Transposed inputs: read a tile down its rows, and write it along them."""
    records = (sources, count, columns)
    place = unravel(tl.program_id(0).to(count.dtype), grid)
    corner: tl.tuple = ()
    for d in tl.static_range(len(place)):
        corner = corner + (place[d] * (COLUMNS if d == 0 else ROWS if d == ROW else 1),)
    EXTENT: tl.constexpr = COLUMNS if AXIS == 0 else ROWS if AXIS == ROW else 1
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    zero = count * 0
    out += dot(corner, out_strides)

    end = tl.minimum(corner[AXIS] + EXTENT, sizes[AXIS])
    first, last = _between(records, corner[AXIS], end - 1, TABLE)
    for input in range(first, last + 1):
        following = _field(records, tl.minimum(input + 1, count - 1), START, TABLE)
        low = _field(records, input, START, TABLE) - corner[AXIS]
        high = tl.where(input + 1 < count, following, end) - corner[AXIS]
        top, bottom = (low, high) if AXIS == ROW else (zero, sizes[ROW] - corner[ROW])
        left, right = (low, high) if AXIS == 0 else (zero, sizes[0] - corner[0])
        source = _source(records, input, corner, AXIS, TABLE)
        kind = _field(records, input, KIND, TABLE)
        for k in tl.static_range(len(DTYPES)):
            if (kind == k) | (len(DTYPES) == 1):
                typed = source.to(tl.pointer_type(DTYPES[k]))
                itemsize = DTYPES[k].primitive_bitwidth // 8
                across = _field(records, input, STRIDES, TABLE) // itemsize
                mask = _within(column, left, right, 1)
                if TRANSPOSED[k]:
                    mask &= _within(row, top, bottom, LOAD_ALIGN)
                    value = tl.load(_aligned(typed, column * across + row, LOAD_ALIGN), mask)
                else:
                    down = _field(records, input, STRIDES + ROW, TABLE) // itemsize
                    mask &= _within(row, top, bottom, 1)
                    value = tl.load(typed + (column * across + row * down), mask)
                mask = _within(row, top, bottom, 1) & _within(column, left, right, STORE_ALIGN)
                result = _aligned(out, row * out_strides[ROW] + column, STORE_ALIGN)
                tl.store(result, convert(value, out), mask)
