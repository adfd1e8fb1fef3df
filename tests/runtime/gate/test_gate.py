"""What the gate lets through to Python, and what it remembers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from gate_entries import entries
from rig import assert_identical, python
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from toy_ops import ADD, add, aminmax, planned, register, spy

import opreg
from opreg.core.geometry import dense_like
from opreg.core.op import Bound
from opreg.core.plan import Decline, Plan, TensorSpec, destination
from opreg.runtime import patch, registry, scopes

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _forget():
    planned.clear()


@pytest.fixture
def use(one_rig):
    """A scope with only the ops that the test has registered."""
    return lambda **options: one_rig.use(
        include=[name for name, _ in registry.registered_ops], **options
    )


def test_every_form_of_a_call_runs_the_kernel(one_rig, use):
    register(add, ADD), register(aminmax)
    x, y = (one_rig.indices(99, 200).float() for _ in range(2))
    for call in [
        lambda: torch.add(x, y, alpha=3),
        lambda: x + 2.5,
        lambda: x + True,
        lambda: torch.add(x, y, out=torch.empty_like(x)),
        lambda: torch.add(x, y, out=x.new_empty(0)),
        lambda: x.clone().add_(y),
        lambda: (twice := x.clone()).add_(twice),
        lambda: torch.stack(x.aminmax()),
    ]:
        expected = call()
        with use():
            with opreg.record() as log:
                assert_identical(call(), expected)
            for _ in range(2):
                assert_identical(call(), expected)
        assert [row.path for row in log.rows] == ["triton"]


def test_a_write_returns_its_tensor_and_counts_one_version(one_rig, use):
    register(add, ADD)
    x = one_rig.random(8)
    with use():
        for _ in range(2):
            first, out = torch.zeros_like(x), torch.zeros_like(x)
            assert first.add_(x) is first
            assert torch.add(x, x, out=out) is out
            assert (first._version, out._version) == (1, 1)
    assert planned


def test_a_copy_on_write_tensor_is_written_alone(one_rig, use):
    register(add, ADD)
    source = torch.ones(8, device=one_rig.device)
    with use():
        for _ in range(2):
            copy = source._lazy_clone()
            assert copy.add_(copy).tolist() == [2] * 8
    assert source.tolist() == [1] * 8


def test_overlap_is_judged_on_each_call(one_rig, use):
    register(add, ADD)
    pool = torch.ones(64, device=one_rig.device)
    with use():
        for _ in range(2):
            pool[:16].add_(pool[32:48])
            with pytest.raises(RuntimeError, match="single memory location"):
                pool[:16].add_(pool[4:20])
        with opreg.record() as log:
            pool[:16].add_(pool[32:48])
    assert (log.rows[0].path, pool[:16].tolist()) == ("triton", [4] * 16)


def test_an_empty_input_is_never_resized_to_hold_the_result(one_rig, use):
    def broadcasts(target, x, y, *, alpha, out=None, inplace=False):
        return Plan(destination(dense_like(x, (3, 0)), x if inplace else out))

    register(broadcasts, ADD)
    empty, column = one_rig.random(0), one_rig.random(3, 1)
    for call in (lambda: empty.add_(column), lambda: torch.add(empty, column, out=empty)):
        with use(), pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
            call()


def test_compiled_and_fake_programs_beside_every_patch(one_rig):
    def program(x):
        return (x.t().contiguous() * torch.tensor(2.0).exp().item()).softmax(0).sum(1)

    x, graphs = one_rig.random(4, 8), []
    torch.compiler.reset()
    with one_rig.use():
        with FakeTensorMode() as mode:
            assert program(mode.from_tensor(x)).shape == (8,)
        skipped = torch.compiler.disable(program, recursive=False)
        result = torch.compile(lambda x: skipped(x), backend=lambda g, _: graphs.append(g) or g)(x)
    torch.testing.assert_close(result, program(x))
    assert graphs == [], "Dynamo has traced opreg"


def test_planners_get_every_argument_as_a_python_value(one_rig, use):
    overloads = ["index.Tensor", "sum.dim_IntList", "gelu_backward.grad_input", "_to_copy"]
    register(spy, [*overloads, "mul.Tensor", "native_layer_norm"])
    x, index = one_rig.random(4, 4), one_rig.indices(4, 2)
    out = torch.empty_like(x)

    def seen(call):
        planned.clear()
        with use():
            call()
        return torch.utils._pytree.tree_map_only(
            TensorSpec, lambda _: "T", planned[0], is_leaf=lambda v: isinstance(v, TensorSpec)
        )

    assert seen(lambda: x[:, index]) == (("T", [None, "T"]), {})
    assert seen(lambda: x.sum(1, dtype=torch.half)) == (("T", [1], False), {"dtype": torch.half})
    backward = seen(lambda: aten.gelu_backward(x, x, grad_input=out))
    assert backward == (("T", "T"), {"approximate": "none", "out": "T"})
    assert seen(lambda: torch.layer_norm(x, [4])) == (("T", [4], None, None, 1e-5), {})
    options = {"device": x.device, "layout": x.layout, "memory_format": torch.contiguous_format}
    assert seen(lambda: aten._to_copy(x, **options))[1].items() >= options.items()
    numbers = [seen(lambda n=n: x * n)[0][1] for n in (1, 1.0, True, 0.0, -0.0, 2**62)]
    assert list(map(repr, numbers)) == ["1", "1.0", "True", "0.0", "-0.0", str(2**62)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.half, torch.bfloat16, torch.bool])
def test_numbers_reach_native_as_numbers(one_rig, use, dtype):
    register(spy, ["mul.Tensor", "add.Tensor", "remainder.Tensor", "copy_", "_to_copy"])
    vector = one_rig.random(9, dtype=dtype)
    for x in (vector, vector[0]):
        for call in [lambda x: x * 2.1, lambda x: 3 + x, lambda x: x.int() * 1j, lambda x: x % 7]:
            expected = call(x)
            with use():
                result = call(x)
            assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize("overload", ["mul.Tensor", "atan2"], ids=["unboxed", "boxed"])
def test_small_calls_stay_out_of_python_at_any_shape(one_rig, use, config_file, overload):
    register(spy, overload, matches="bits")  # or a card would compile ahead for calls near the size
    function = getattr(aten, overload.partition(".")[0])
    pool = one_rig.random(2**14)
    with use(force=False, configs=config_file({"spy": {"any": {"native_below": 2**14}}})):
        function(pool[:1], pool[:1])  # reads the configs
        assert entries(lambda: [function(pool[:n], pool[:n]) for n in range(200)]) == 0
        assert entries(lambda: function(pool, pool[0])) == 1
        assert entries(lambda: function(pool[:99, None], pool[:99])) == 1, "the result is large"
        with opreg.record() as log:
            function(pool[:5], pool[:5])
    assert (log.rows[0].path, "faster at this size" in log.rows[0].reason) == ("native", True)
    with use(force=True):
        assert entries(lambda: function(pool[:1], pool[:1])) == 1


def test_a_small_result_may_come_of_a_large_input_and_a_large_one_of_small_inputs(one_rig, use):
    overloads = ["sum.dim_IntList", "index_select"]
    register(spy, overloads, native_below=2**14, bound=Bound.LOOK_UP, matches="bits")
    table, ids = one_rig.random(4, 64), one_rig.indices(4, 100)
    large = one_rig.random(2**13)
    with use(force=False):
        table.sum(0), table.index_select(0, ids[:1])
        assert entries(lambda: (table.sum(1), table.index_select(0, ids[:2]))) == 0
        assert entries(lambda: (large.sum(0), table.index_select(0, ids))) == 2


def test_a_few_slices_of_a_large_table_are_small(one_rig, use):
    register(
        spy,
        ["index.Tensor", "index_select", "index_select.out"],
        native_below=2**14,
        bound=Bound.SELECT,
    )
    table, ids = one_rig.random(2**12, 8), one_rig.indices(8, 2)
    calls = [
        lambda dim: table.index_select(dim, ids),
        lambda dim: torch.index_select(table, dim - 2, ids, out=table.new_empty(0)),
        lambda dim: table[(slice(None),) * dim + (ids,)],
    ]
    with use(force=False):
        for call in calls:
            call(0)
        ids = ids.repeat(2)
        assert [entries(partial(call, 0)) for call in calls] == [0, 0, 0]
        assert [entries(partial(call, 1)) for call in calls] == [1, 1, 1]


def test_a_few_values_written_into_a_large_table_are_small(one_rig, use):
    register(spy, ["index_copy_", "index_copy"], native_below=2**14, bound=Bound.UPDATE)
    table, ids = one_rig.random(2**12, 8), torch.arange(2**9, device=one_rig.device)

    def plans(write, rows):
        return entries(lambda: write(0, ids[:rows], table.new_ones(rows, 8)))

    with use(force=False):
        plans(table.index_copy_, 1), plans(table.index_copy, 1)
        assert [plans(table.index_copy_, rows) for rows in (2, 2**9)] == [0, 1]
        assert plans(table.index_copy, 2) == 1


def test_a_decline_is_remembered_for_exactly_its_metadata(one_rig, use):
    register(spy, "add.Tensor")
    pool = one_rig.random(40)
    x = pool[:16].view(4, 4)
    others = [x, x.t(), x[:1], pool[1:17].view(4, 4), x.int(), 1, 1.0, float("nan")]

    def calls():
        return [torch.add(x, other, alpha=alpha) for other in others for alpha in (1, 2)]

    with use():
        assert [entries(calls), entries(calls)] == [16, 0]
    with use():
        assert entries(calls) == 0, "the same options"
        with opreg.record() as log:
            calls()
    assert sum(row.count for row in log.rows if row.reason == "only looking") == 16
    with use(force=False):
        assert entries(calls) == 16


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_ieee_arithmetic_gives_natives_bits(card, dtype):
    x, y = (torch.randn(512, 384, device=card.device).to(dtype) for _ in range(2))
    calls = [torch.add, torch.sub, torch.mul, lambda a, b: torch.add(a, b, alpha=0.3)]
    for other in (y, y[0], y.t().contiguous().t(), y.float(), 0.7):
        for call in calls:
            expected = call(x, other)
            with card.use(include=["pointwise"]), opreg.record() as log:
                assert_identical(call(x, other), expected)
            assert {row.path for row in log.rows} == {"triton"}


def test_calls_in_which_native_is_at_its_best_are_planned_once(one_rig, config_file):
    classes = {name: {"native_below": 1} for name in registry.portable_ops()["div"].classes}
    configs = config_file({"div": classes | {"dense": {"native_below": 2**40}}})
    x = one_rig.random(99, 8)
    with one_rig.use(include=["div"], force=False, configs=configs):
        assert entries(lambda: [x[:size] / x[:size] for size in range(2, 99)]) == 1
        assert entries(lambda: [x[:size] / (size + 0.5) for size in range(2, 99)]) == 1
        for other in (x[:1], x.half(), x.t().contiguous().t()):
            assert entries(lambda other=other: x / other) == 1


def test_an_empty_out_is_left_alone_until_the_kernel_runs(one_rig, use):
    register(add, ADD, native_below=36)
    pool, out = one_rig.random(40), one_rig.random(0)
    with use(force=False):
        assert [entries(lambda: torch.add(pool[:8], 1, out=pool.new_empty(0))) for _ in "ab"] == [
            1,
            0,
        ]
        with pytest.raises(RuntimeError, match="must match"):
            torch.add(pool, pool[:3], out=out)
        expected = pool[20:] + 1
        for _ in range(2):
            assert_identical(torch.add(pool[20:], 1, out=pool[:0]), expected)
    assert out.shape == (0,)


def test_a_decline_does_not_outlive_the_state_that_it_was_for(one_rig, use):
    def picky(target, x, y, *, alpha, strict):
        if strict:
            raise Decline("not deterministic")
        return add(target, x, y, alpha=alpha)

    state = torch.are_deterministic_algorithms_enabled
    register(picky, "add.Tensor", ambient=lambda: {"strict": state()})
    x = one_rig.random(8)
    with use():
        torch.use_deterministic_algorithms(True)
        try:
            x + x
        finally:
            torch.use_deterministic_algorithms(False)
        assert not planned
        x + x
    assert planned


def test_what_the_gate_remembers_is_bounded(one_rig, use):
    register(spy, "add.Tensor")
    x = one_rig.random(1)
    with use():
        for number in range(5000):
            x + number
        routes = patch.gate_router(scopes.active().profile.deciders["spy"], "add.Tensor").routes
    assert 0 < len(routes) < 4200


def test_unusual_tensors_never_reach_a_planner(one_rig, use):
    register(spy, "copy_")
    z = one_rig.random(4, dtype=torch.complex64)
    zeros = torch._efficientzerotensor(4, device=z.device)
    for source in (z.conj(), z.conj().imag, zeros):
        expected = torch.empty(4, dtype=source.dtype, device=z.device).copy_(source)
        with use():
            result = torch.empty_like(expected).copy_(source)
            with opreg.record() as log:
                torch.empty_like(expected).copy_(source)
        assert_identical(result, expected)
        assert "lazily" in log.rows[0].reason
    assert not planned


def test_what_opreg_calls_itself_goes_native_and_unseen(one_rig, use):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    def nosy(target, *args, **kwargs):
        assert (x + x).grad_fn is None
        return add(target, *args, **kwargs)

    register(nosy, "add.Tensor")
    x = one_rig.random(8).requires_grad_()
    with use(), opreg.record() as log, Watch():
        result = x + 1
    assert (seen, [row.count for row in log.rows]) == ([aten.add.Tensor], [1])
    assert result.grad_fn is not None


def test_an_exception_keeps_its_type_also_through_autograd(one_rig, use):
    def broken(target, x, y):
        raise KeyError("a planner's own mistake")

    register(broken, "mul.Tensor"), register(add, ADD)
    x = one_rig.random(8).requires_grad_()
    loss = (x * x).sum()
    with use():
        for call in (lambda: x * x, loss.backward):
            with pytest.raises(KeyError, match="own mistake"):
                call()
        with opreg.record() as log:
            x + x
    assert [row.path for row in log.rows] == ["triton"]


def test_a_result_may_be_undefined_but_not_missing(one_rig, use):
    def one_of_two(target, x, **keywords):
        plan = aminmax(target, x, **keywords)
        launches = plan.launches[:1]
        return plan._replace(launches=launches, extras=(None, plan.extras[1]), returned=1)

    register(one_of_two, "aminmax")
    x = one_rig.random(8)
    with use():
        for _ in range(2):
            assert aten.aminmax(x)[1] is None
    register(lambda target, x, **_: add(target, x, 1), "aminmax")
    with use(), pytest.raises(TypeError, match="must give 2 results"):
        x.aminmax()


def test_threads_each_get_their_own_results(one_rig, use):
    register(add, ADD)
    vectors = [one_rig.indices(99, 5 + n % 3).float() for n in range(24)]
    with use(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: x + x, vectors))
    assert planned
    assert [each.tolist() for each in results] == [(2 * x).tolist() for x in vectors]


def test_leaving_restores_every_dispatch_table(one_rig):
    overloads = [each for op in opreg.ops().values() for each in op.overloads]
    before = list(map(torch._C._dispatch_dump_table, overloads))
    with one_rig.use():
        assert "registered by opreg" in torch._C._dispatch_dump_table("aten::cat")
    assert list(map(torch._C._dispatch_dump_table, overloads)) == before


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_was_there_before_stays_beneath(one_rig, use):
    register(spy, "maximum")
    x, library = one_rig.random(4), torch.library.Library("aten", "IMPL")
    library.impl("maximum", lambda a, b: a.new_full((1,), 7), one_rig.device.upper())
    with use():
        assert torch.maximum(x, x).tolist() == [7]
    library._destroy()
    with use():
        assert_identical(torch.maximum(x, x), x)


def test_scopes_forks_and_the_exit_beside_busy_threads(one_rig):
    result = python(f"""
        import os, sys, threading, torch, opreg
        from opreg import plugin

        @plugin.op("spy", overloads=["mul.Tensor", "atan2"], native_below=256)
        def spy(target, x, y):
            raise plugin.Decline("only looking")

        x, done, wrong = torch.ones(64, device="{one_rig.device}"), threading.Event(), []
        host = torch.ones(64)

        def call():
            try:
                while not done.is_set():
                    for part in (x, x[:2]):
                        assert torch.atan2(part, part * 2).shape == part.shape
            except Exception as error:
                wrong.append(error)

        sys.setswitchinterval(1e-5)
        threads = [threading.Thread(target=call) for _ in range(3)]
        for thread in threads:
            thread.start()
        options = dict(include=["spy"], simulate={one_rig.simulate})
        for number in range(2000):
            with opreg.use(**options, force=number % 3 == 0):
                pass
        opreg.enable(**options)
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(int((host * 2)[0]))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        done.set()
        for thread in threads:
            thread.join()
        assert not wrong, wrong

        class Last:
            def __del__(self, x=x, write=os.write):
                write(1, b"%d" % (x * 3).sum().item())

        sys.last = Last()  # dies after the interpreter has begun to shut down
    """)
    assert (result.returncode, result.stdout) == (0, "192"), result.stderr


@pytest.mark.gpu
def test_copies_between_devices_stay_out_of_python(card):
    register(spy, "copy_")
    x, host = card.random(64), torch.randn(64)
    with card.use(include=["spy"]):
        assert entries(lambda: (x.copy_(host), x.cpu())) == 0
    assert torch.equal(x.cpu(), host)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.float, torch.int32])
def test_a_number_that_pytorch_puts_on_the_device(card, dtype):
    x = card.indices(9, 64).to(dtype)
    expected = 2**x, 2.5**x
    with card.use():
        results = 2**x, 2.5**x
        with opreg.record() as log:
            2**x
    for pair in zip(results, expected):
        assert_identical(*pair)
    assert ("pow", "native") in [(row.op, row.path) for row in log.rows]


@pytest.mark.parametrize("backend", ["nvidia", "amd"])
def test_the_shipped_configs_keep_a_growing_cache_out_of_python(backend):
    cache, token = torch.ones(1, 8, 500, 64), torch.ones(1, 8, 1, 64)
    with opreg.use(backend=backend, simulate=True, force=False, include=["cat"]):
        torch.cat([token, token], 2)  # reads the configs
        assert entries(lambda: [torch.cat([cache[:, :, :n], token], 2) for n in range(9)]) == 0
        for piece in (token[0, 0], token[0, :3, 0, :7], token[0, 0].half()):
            lists = [[piece] * count + [piece.float()] for count in range(490, 500)]
            assert entries(lambda lists=lists: [*map(torch.vstack, lists)]) == 0
