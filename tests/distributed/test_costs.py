"""The formulas of `docs/distributed.md`, read from the page, against what four ranks count."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from dense import MAX_TOKENS, Layer, Lookup
from ranks import on_ranks, place

from opreg.distributed import EngramBuffer, ExpertParallel, moe_combine

PAGE = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
# | what | `exact formula` | `static formula` | exact at 64 | at 256 | static at 64 | at 256 |
ROWS = {
    cells[0]: cells[1:]
    for line in PAGE.partition("## Bytes")[2].partition("\n## ")[0].splitlines()
    if len(cells := re.split(r" *\| *", line)[1:-1]) == 7 and cells[1].startswith("`")
}


def formula(name, static, **symbols):
    return eval(ROWS[name][static].strip("`").replace("·", "*"), {}, symbols)


def sent_by(function, *args):
    """The result, and the bytes that this rank gave to the collectives."""
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        result = function(*args)
    return result, sum(call.args[1].nbytes for call in exchange.call_args_list)


def held_by(*values):
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


def count_moe(static):
    layer = Layer(1, experts=8, top_k=3, hidden=16, tokens=[7, 2, 5, 6])
    ep, counted = ExpertParallel(8, max_tokens=MAX_TOKENS if static else None), {}
    x, ids, weights = layer.inputs()
    (rows, handle), counted["dispatch"] = sent_by(ep.dispatch, x, ids)
    y = rows.detach().requires_grad_()
    out, counted["combine"] = sent_by(ep.combine, y, handle, weights)
    counted["dispatch's rows"], counted["a handle"] = rows.nbytes, held_by(*vars(handle).values())
    known = {tensor.data_ptr() for tensor in (weights, *vars(handle).values()) if held_by(tensor)}
    saved = [tensor for tensor in out.grad_fn.saved_tensors if tensor.data_ptr() not in known]
    counted["saved by combine"] = held_by(*saved)
    _, counted["combine's backward"] = sent_by(out.backward, layer.grad)
    _, counted["dispatch's backward"] = sent_by(rows.backward, y.grad)
    if not static:
        contract = y, handle.assist_info, handle.recv_counts, weights
        _, counted["`moe_combine`"] = sent_by(moe_combine, *contract)
    live = {"S": int((ids >= 0).sum()), "R": len(layer.triples())}
    return counted, live | {"T": len(x), "K": 3, "L": 2, "B": 16 * 2, "P": MAX_TOKENS * 2}


def count_engram(static):
    case, counted = Lookup(1, total=20, tokens=[7, 2, 5, 6]), {}
    buffer = EngramBuffer(max_tokens=MAX_TOKENS, static=static)
    buffer.write(case.table[case.mine])
    (_, ctx), counted["fetch"] = sent_by(buffer.fetch_train, case.indices)
    results, counted["fetch_grad"] = sent_by(buffer.fetch_grad, case.grad, ctx)
    counted["a fetch's context"], counted["fetch_grad's results"] = held_by(*ctx), held_by(*results)
    live = {"S": int(case.inside(case.indices).sum()), "R": sum(map(len, case.asked()))}
    return counted, live | {"T": len(case.indices), "B": case.table[0].nbytes, "C": MAX_TOKENS}


@on_ranks(4)
def test_the_formulas_give_the_counted_bytes():
    for static in (False, True):
        checked = set()
        for counted, symbols in (count_moe(static), count_engram(static)):
            for name, count in counted.items():
                assert formula(name, static, W=place()[1], **symbols) == count, (name, count)
            checked |= counted.keys()
        assert checked == {name for name, cells in ROWS.items() if cells[static]}


def worked_out(name, static, ranks):
    if "fetch" in name:
        symbols = {"T": 12288, "C": 12288, "S": 12288, "R": 12288, "B": 256}
    else:
        local = 256 // ranks
        symbols = {"T": 128, "K": 8, "S": 1024, "R": 1024, "L": local, "B": 14336}
        symbols["P"] = 128 * min(8, local)
    return f"{formula(name, static, W=ranks, **symbols) / 1e6:.2f}" if ROWS[name][static] else ""


@pytest.mark.parametrize("name", ROWS)
def test_the_figures_for_64_and_256_ranks(name):
    assert ROWS[name][2:] == [worked_out(name, s, ranks) for s in (0, 1) for ranks in (64, 256)]
