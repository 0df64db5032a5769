from collections import UserDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._subclasses import FakeTensorMode

import opcost
from opcost import Cost, OpcostError
from opcost.counting.pricing import price
from tests.counting.helpers import count, leaf, meta

R = torch.randn
aten = torch.ops.aten


@torch.library.custom_op("counter_tests::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float = 2.0, *, times: int = 3) -> torch.Tensor:
    return x * factor * times


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        q = self.linear(x)
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1).sigmoid()


ATTENDS_MACS = 16 * 16 + 1024


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (R(3, 4), None),
        ((R(3, 4),), {}),
        ({"input": R(3, 4)}, None),
        (UserDict(input=R(3, 4)), None),
        ((), {"input": R(3, 4)}),
    ],
)
def test_ways_to_give_inputs(args, kwargs):
    assert opcost.count(nn.Linear(4, 8), args, kwargs).macs == 96


def test_a_list_or_a_mapping_in_a_tuple_is_one_argument():
    assert opcost.count(sum, [R(3), R(3)]).flops == 6
    assert opcost.count(lambda batch: batch["x"] + 1, ({"x": R(3)},)).flops == 3


def test_the_report_records_its_setup():
    model, x = nn.Linear(4, 8).double().eval(), R(3, 4).double()
    with opcost.Counter(model) as counter:
        model(x)
    for setup in (count(model, x).setup, counter.report.setup):
        assert (setup.model, setup.mode, setup.inputs) == ("Linear", "eval", ("3x4:float64",))
        assert (setup.dtype, setup.device, setup.versions["torch"]) == ("float64", "cpu", torch.__version__)


@pytest.mark.parametrize(
    ("wrap", "backward", "macs"),
    [
        (lambda small, big: {"loss": small, "logits": big}, True, 4),
        (lambda small, big: SimpleNamespace(loss=small, logits=big), True, 4),
        (lambda small, big: {"loss": None, "all": [small, (big, big.argmax(), "text")]}, True, 36),
        (lambda small, big: SimpleNamespace(small=small, big=big), True, 36),
        (lambda small, big: (small, big), lambda out: out[1].sum(), 32),
    ],
)
def test_where_backward_starts(wrap, backward, macs):
    with torch.no_grad():
        report = count(lambda x: wrap(x @ R(4, 1), x @ R(4, 8)), leaf(1, 4), backward=backward)
    assert report.backward.macs == macs


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: opcost.count("resnet50"), "module or a function"),
        (lambda: opcost.count(nn.ReLU, R(2)), "instance"),
        (lambda: opcost.count(torch.add, R(2), R(2)), "one tuple"),
        (lambda: opcost.count(torch.exp, R(2), backward=True), "requires_grad"),
        (lambda: opcost.count(torch.exp, leaf(2), backward="yes"), "True, False"),
        (lambda: opcost.count(torch.exp, leaf(2), backward=lambda out: 1.0), "return the loss"),
        (lambda: opcost.count(torch.exp, R(2), convention="fast"), "unknown convention"),
        (lambda: opcost.count(torch.exp, R(2), rules={torch.exp: Cost}), "torch.ops.aten"),
        (lambda: opcost.count(torch.exp, R(2), rules={"expp": Cost}), "did you mean"),
        (lambda: opcost.count(torch.exp, R(2), rules={aten.exp: 3}), "must be a function"),
        (lambda: opcost.count(torch.exp, R(2), rules={aten.exp: lambda: 3}), "must return"),
        (lambda: opcost.count(torch.exp, R(2), rules={aten.exp: lambda a, b: Cost()}), "rule for aten.exp"),
        (lambda: opcost.count(nn.Linear(4, 8), (3, 4)), r"not their shape.*randn\(3, 4\)"),
        (lambda: opcost.count(nn.Linear(4, 8), [3, 4]), "not their shape"),
        (lambda: opcost.count(nn.Linear(4, 8, device="meta"), R(3, 4)), r"on meta.*to\('meta'\)"),
        (lambda: opcost.Counter().report, "hasn't counted"),
        (lambda: opcost.Counter(torch.exp), "takes a module"),
    ],
)
def test_bad_input_gets_a_clear_error(call, words):
    with pytest.raises(OpcostError, match=words):
        call()


def test_an_unknown_operator_is_listed_with_a_warning_or_raises():
    with pytest.warns(UserWarning, match=r"counter_tests.scale \(2 calls\)") as caught:
        report = opcost.count(lambda x: scale(scale(x)) + 1, R(5))
    assert (report.uncounted, report.flops, caught[0].filename) == ({"counter_tests.scale": 2}, 5, __file__)
    with pytest.raises(OpcostError, match=r"counter_tests\.scale"):
        opcost.count(scale, R(5), strict=True)
    with pytest.raises(OpcostError, match=r"counter_tests\.scale"), opcost.Counter(strict=True):
        scale(R(5))


@pytest.mark.parametrize(
    "target",
    [scale, torch.ops.counter_tests.scale, torch.ops.counter_tests.scale.default, "counter_tests::scale"],
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, *, out: Cost(macs=1, ops=6, special={"exp": out.numel()}),
        lambda x, factor, *, times, out: Cost(macs=1, ops=int(factor) * times, special={"exp": 5}),
        lambda *args, **kwargs: Cost(
            macs=1, ops=len(args) * kwargs["times"], special={"exp": len(kwargs["out"])}
        ),
    ],
)
def test_a_rule_prices_a_custom_operator(target, function):
    assert opcost.rule(target)(function) is function
    report = count(scale, R(5))
    assert (report.macs, report.flops, report.bytes) == (1, 13, 40)


def test_rules_override_ours_and_those_for_one_call_override_all():
    assert count(torch.sigmoid, R(5), rules={aten.sigmoid: lambda: Cost(ops=1, bytes=0)}).cost == Cost(
        ops=1, bytes=0
    )
    assert count(torch.sigmoid, R(5)).flops == 15
    opcost.rule(aten.sigmoid.default)(lambda x: Cost(ops=19 * x.numel()))
    assert count(torch.sigmoid, R(5)).flops == 95
    assert count(torch.Tensor.sigmoid_, R(5), rules={aten.sigmoid: lambda: Cost(ops=7)}).flops == 7
    assert count(torch.sigmoid, R(5), rules={"sigmoid": lambda: Cost(ops=7)}).flops == 7


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("op", "macs"), [(aten.linear, 1 + 1024), (aten.scaled_dot_product_attention, 256 + 1)]
)
def test_a_rule_for_an_operator_that_torch_takes_apart(op, macs, mode):
    model = Attends()
    with mode():
        assert count(model, R(1, 2, 8, 4), rules={op: lambda *, out: Cost(macs=1)}).macs == macs
    assert count(model, R(1, 2, 8, 4)).macs == ATTENDS_MACS


def test_one_call_can_be_priced_alone_even_if_composite():
    x, weight = meta(5, 4), meta(8, 4)
    assert price(aten.mm.default, (x, weight.t()), {}, meta(5, 8)) == Cost(macs=160, bytes=368)
    assert price(aten.softmax.int, (x, 1), {}, x) == Cost(ops=70, special={"exp": 20}, bytes=160)
    assert price(torch.ops.counter_tests.scale.default, (x,), {}, x) is None


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_counters_nest(device):
    model, x = Attends().to(device), R(1, 2, 8, 4, device=device)
    alone = count(model, x, backward=True)
    with opcost.Counter(model) as outer:
        inner = [count(model, x, backward=True) for _ in range(2)]
        so_far = outer.report
        with torch.inference_mode(), opcost.Counter() as last:
            model(x)
    assert inner[1].entries == alone.entries
    assert so_far.cost == alone.cost * 2
    assert outer.report.macs == 2 * alone.macs + last.report.macs
    assert last.report.macs == ATTENDS_MACS


def test_a_counter_starts_afresh_and_survives_an_error():
    counter = opcost.Counter()
    for _ in range(2):
        with pytest.raises(OpcostError, match="already counting"), counter:
            torch.ones(3) + 1
            counter.__enter__()
        assert counter.report.flops == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_model_counts_as_eager_and_still_compiles(warm):
    torch.compiler.reset()
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    model, x = Attends(), R(1, 2, 8, 4)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    if warm:
        compiled(x)
    report = count(compiled, x, backward=True)
    assert report.cost == count(model, x, backward=True).cost
    assert report.by_module()["_orig_mod.linear"].forward.macs == 256
    compiled(x)
    assert len(runs) == 1 + warm


@pytest.mark.filterwarnings("ignore")
def test_exported_traced_and_scripted_models():
    model, x = Attends(), R(1, 2, 8, 4)
    program = torch.export.export(model, (x,))
    expected = count(model, x, backward=True)
    for form in (program, program.module(), torch.export.unflatten(program), torch.jit.script(model)):
        report = count(form, x, backward=True)
        assert (report.macs, report.flops, report.params) == (expected.macs, expected.flops, 20)
    assert count(program.run_decompositions(), x).macs == ATTENDS_MACS


def test_control_flow_counts_the_branch_taken_and_keeps_its_gradients():
    big, small = nn.Linear(4, 4), nn.ReLU()

    def choose(x):
        return torch.cond(x.sum() > 0, big, small, (x,))

    assert count(choose, -torch.ones(3, 4)).macs == 0
    with opcost.Counter(strict=True) as counter:
        choose(torch.ones(3, 4)).sum().backward()
    assert counter.report.macs == 96
    assert torch.equal(big.weight.grad, torch.full((4, 4), 3.0))

    def cube(x):
        return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y @ x), (torch.tensor(0), x.clone()))

    assert count(cube, R(4, 4)).macs == 128


def test_function_transforms_and_autocast():
    model, x = Attends(), R(3, 1, 2, 8, 4)
    assert count(torch.vmap(model, randomness="different"), x).macs == 3 * ATTENDS_MACS
    assert count(torch.func.grad(lambda x: (x @ x).sum()), R(4, 4)).backward.macs == 128
    with torch.autocast("cpu"):
        report = count(model, x[0])
    assert report.macs == ATTENDS_MACS
    assert report.by_op()["aten.scaled_dot_product_attention"].bytes == 2 * 2 * 64


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        torch.nonzero,
        torch.unique,
        lambda x: x.repeat_interleave(x.long()),
    ],
)
def test_a_model_that_needs_values_is_told_what_to_do(function, fake):
    class Router(nn.Module):
        def forward(self, x):
            return function(x)

    x = FakeTensorMode().from_tensor(R(3)) if fake else meta(3)
    with pytest.raises(OpcostError, match=r"module '1' needs the values .* real weights"):
        count(nn.Sequential(nn.ReLU(), Router()), x)


def test_a_models_own_error_is_left_alone():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        count(nn.Linear(4, 8), R(3, 5))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "view", [lambda w: w.chunk(2)[0], lambda w: w.narrow(0, 0, 2), lambda w: w.tensor_split(2)[1]]
)
def test_views_of_a_weight_under_inference_mode(view, device):
    weight, x = R(4, 3, device=device), R(3, 5, device=device)
    with torch.inference_mode():
        assert count(lambda: view(weight) @ x).macs == 30


def test_counters_that_overlap_without_nesting():
    first, second, q = opcost.Counter(), opcost.Counter(), meta(1, 2, 8, 4)
    first.__enter__()
    second.__enter__()
    q + q
    first.__exit__(None, None, None)
    F.scaled_dot_product_attention(q, q, q)
    second.__exit__(None, None, None)
    assert list(first.report.by_op()) == ["aten.add"]
    assert list(second.report.by_op()) == ["aten.scaled_dot_product_attention", "aten.add"]
    assert torch.autograd.is_multithreading_enabled()


def test_a_function_has_the_parameters_that_it_uses():
    model, x = nn.Sequential(nn.Linear(4, 4)), R(3, 4)
    assert count(lambda x: model(model(x)), x).params == 20
    assert count(torch.exp, x).params == 0
    assert count(partial(model, x)).by_module()["0"].macs == 48


def test_a_convention_can_weigh_the_special_function_of_a_users_rule():
    rules = {scale: lambda x: Cost(special={"lookup": x.numel()})}
    assert count(scale, R(5), rules=rules, convention={"lookup": 3}).flops == 15
    with pytest.raises(OpcostError, match="did you mean 'lookup'"):
        count(scale, R(5), rules=rules, convention={"lokup": 3})


def test_an_exported_program_keeps_its_modules():
    model, x = nn.Sequential(Attends(), nn.GELU(), nn.Linear(4, 2)), R(1, 2, 8, 4)
    exported, eager = (count(m, x, backward=True) for m in (torch.export.export(model, (x,)), model))
    for name, row in eager.by_module().items():
        assert (exported.by_module()[name].flops, exported.by_module()[name].params) == (
            row.flops,
            row.params,
        )
    assert (exported.modules["2"].type, exported.setup.mode) == ("Linear", "")


def test_scan_and_map_count_each_step():
    def products(xs):
        return scan(lambda total, x: (total @ x, total + x), torch.eye(4), xs)

    xs = R(3, 4, 4)
    with opcost.Counter(strict=True) as counter:
        last, sums = products(xs)
        squares = map_rows(lambda x: x @ x, xs)
    assert counter.report.macs == 6 * 64
    torch.testing.assert_close(
        (last, sums[2], squares), (xs[0] @ xs[1] @ xs[2], xs[0] @ xs[1] + xs[2], xs @ xs)
    )


def test_forward_mode_derivatives():
    assert count(lambda x: torch.func.jvp(lambda x: x.sin() + torch.ones(5), (x,), (x,)), R(5)).flops == 20
