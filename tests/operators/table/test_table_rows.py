"""Looking rows up and merging them, against dense formulas."""

import pytest
import torch
from layouts import far_apart
from rig import assert_identical

from opreg.operators.table.merge_rows.ops import sum_by_id
from opreg.operators.table.take_rows import look_up


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("width", "shape_class"), [(128, "short_rows"), (4112, "long_rows"), (67, "unaligned")]
)
def test_take_gives_zeros_outside_the_table(rig, width, shape_class, dtype):
    table = rig.random(7, width + 16, dtype=dtype)[:, 16:]
    index = torch.cat([rig.indices(7, 18), torch.tensor([-1, 7, 2**32], device=rig.device)])
    expected = torch.cat([table[index[:18]], table.new_zeros(3, width)])
    assert_identical(rig.run(lambda: look_up(table, index), shape_class), expected)
    assert_identical(look_up(table.cpu(), index.cpu()), expected.cpu())


@pytest.mark.parametrize(("rows", "count"), [(0, 3), (3, 0)])
def test_take_of_nothing(rig, rows, count):
    table, index = rig.random(rows, 8), rig.indices(1, count)
    assert_identical(rig.run(lambda: look_up(table, index)), table.new_zeros(count, 8))


def check_merge(rig, rows, ids, bound, size, shape_class=None, **options):
    live = (ids >= 0) & (ids < bound)
    unique, inverse = ids[live].unique(return_inverse=True)
    sums = rows.new_zeros(size, rows.shape[1], dtype=torch.float64)
    sums.index_add_(0, inverse, rows[live].double())
    padded = torch.cat([unique, unique.new_full((size - len(unique),), -1)])
    expected = sums.to(rows.dtype).cpu(), padded.int().cpu(), torch.tensor([len(unique)]).int()
    ours = rig.run(lambda: sum_by_id(rows, ids, bound, size), shape_class, **options)
    for found in (ours, sum_by_id(rows.cpu(), ids.cpu(), bound, size)):
        torch.testing.assert_close([each.cpu() for each in found], expected, rtol=0, atol=0)
    return ours


def whole_numbers(rig, count, width, dtype=torch.bfloat16):
    """Their fp32 sums are exact in any order, and a 16-bit running sum's are not."""
    return (rig.indices(200, count, width) - 50).to(dtype)


@pytest.mark.parametrize(
    ("width", "shape_class"), [(128, "short_rows"), (2056, "long_rows"), (67, "unaligned")]
)
def test_merge_every_class(rig, width, shape_class):
    ids = (rig.indices(1000, 150) ** 2 // 80_000 - 1).int()
    rows = whole_numbers(rig, 150, width)
    rows[(ids < 0) | (ids >= 9)] = float("nan")
    check_merge(rig, rows, ids, 9, 12, shape_class)


@pytest.mark.parametrize("lengths", [[1100], [8, 56, 64, 1, 1000, 7], [63, 1, 65, 1023, 1, 1]])
def test_merge_splits_long_runs_twice(one_rig, config_file, lengths):
    configs = config_file({"merge_rows": {"short_rows": {"config": {"CHUNK": 8}}}})
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    ids = ids[torch.randperm(len(ids))].to(one_rig.device) * 1000
    rows = whole_numbers(one_rig, len(ids), 8, torch.float32)
    check_merge(one_rig, rows, ids, 10**6, len(ids) + 1000, configs=configs)


def test_merge_numbers_runs_across_blocks(one_rig):
    check_merge(one_rig, whole_numbers(one_rig, 3072, 8), one_rig.indices(5000, 3072), 5000, 3072)


@pytest.mark.parametrize(("count", "bound", "size"), [(0, 5, 3), (0, 5, 0), (4, 0, 0), (4, 1, 1)])
def test_merge_of_nothing(rig, count, bound, size):
    check_merge(rig, rig.random(count, 8), rig.indices(1, count) + 1, bound, size)


def test_a_bad_row_spoils_only_its_own_sum(rig):
    rows, ids = torch.ones(40, 8, device=rig.device), torch.arange(40, device=rig.device) % 3
    rows[4] = float("inf")
    sums = rig.run(lambda: sum_by_id(rows, ids, 3, 3))[0]
    assert sums[:, 0].tolist() == [14, float("inf"), 13]


def test_offsets_past_int32_on_a_small_view(rig):
    rows, ids = whole_numbers(rig, 3, 8), torch.tensor([2, 0, 2], device=rig.device)
    far = far_apart(rows, 0)
    assert_identical(rig.run(lambda: look_up(far, ids)), rows[ids])
    check_merge(rig, far, ids, 3, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [12_288, 100_003, 1_100_000])
def test_merge_at_size_repeats_its_bits(card, count):
    ids = (500_000 ** torch.rand(count, device=card.device)).int()
    check_merge(card, card.indices(9, count, 128).bfloat16(), ids, 400_000, count)
    rows = card.random(count, 128)
    first, second = (card.run(lambda: sum_by_id(rows, ids, 400_000, count)) for _ in range(2))
    assert_identical(first[0], second[0])


def test_are_well_formed_custom_ops(one_rig):
    rows, ids = one_rig.random(5, 8), one_rig.indices(6, 5)
    torch.library.opcheck(torch.ops.opreg.take_rows.default, (rows, ids))
    torch.library.opcheck(torch.ops.opreg.merge_rows.default, (rows, ids, 4, 5))


def test_a_size_that_could_overflow_is_refused(one_rig):
    rows, ids = one_rig.random(5, 8), one_rig.indices(6, 5)
    with one_rig.use(), pytest.raises(ValueError, match="5 ids below 6 do not fit a size of 4"):
        sum_by_id(rows, ids, 6, 4)
