import inspect
import re
from collections import Counter, OrderedDict

import fvcore.nn
import pytest
import torch
from fvcore.nn import jit_handles
from torch import nn

from opcost.compat import fvcore as ours
from tests.compat.models import CONVOLUTIONAL_MACS, Function, convolutional, footprint, parameters_of

IMAGE = torch.ones(1, 3, 8, 8)


class Mixed(nn.Module):
    """Each kind of product that fvcore knows, a shared module and one that isn't called."""

    def __init__(self):
        super().__init__()
        self.net = convolutional()
        self.up = nn.ConvTranspose2d(3, 2, 2, stride=2)
        self.heads = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 600)])
        self.again = self.heads[0]

    def forward(self, x):
        y = self.again(self.heads[0](self.net(x)))
        rows = x[0]
        products = rows @ rows, torch.bmm(rows, rows), torch.einsum("nct,ncp->ntp", rows, rows)
        return y + 1, y.softmax(-1), self.up(x).add_(1), *products, rows[0].mm(rows[1])


def wrapped():
    return nn.Sequential(OrderedDict(only=nn.Sequential(OrderedDict(child=Mixed()))))


def both(model, inputs, figure="Flop"):
    return [getattr(package, f"{figure}CountAnalysis")(model, inputs) for package in (ours, fvcore.nn)]


def cells(table):
    """A table's text, whose padding depends on the version of the package that fvcore draws it with."""
    return [[cell.strip(" -:") for cell in line.split("|")] for line in table.splitlines()]


def test_signatures_are_fvcores():
    for name in ours.__all__:
        assert parameters_of(getattr(ours, name)) == parameters_of(getattr(fvcore.nn, name))
    for name, method in inspect.getmembers(fvcore.nn.FlopCountAnalysis, inspect.isfunction):
        if not name.startswith("_"):
            assert parameters_of(getattr(ours.FlopCountAnalysis, name)) == parameters_of(method)


@pytest.mark.parametrize("build", [Mixed, lambda: nn.DataParallel(Mixed()), convolutional])
@pytest.mark.parametrize("question", ["total", "by_operator", "by_module", "by_module_and_operator"])
def test_answers_are_fvcores_for_products(build, question):
    mine, theirs = (getattr(analysis, question)() for analysis in both(build(), IMAGE))
    assert mine == theirs
    assert isinstance(mine, int if question == "total" else type(theirs))


def test_modules_are_found_by_any_name():
    mine, theirs = both(Mixed(), (IMAGE,))
    assert mine.total("net") == CONVOLUTIONAL_MACS
    assert mine.total("again") == theirs.total("again") == 72
    assert mine.canonical_module_name("again") == "heads.0"
    assert mine.uncalled_modules() == theirs.uncalled_modules() == {"heads.1"}
    with pytest.raises(KeyError, match="nowhere"):
        mine.total("nowhere")
    assert mine.copy(new_inputs=torch.ones(2, 3, 8, 8)).total("net") == 2 * CONVOLUTIONAL_MACS
    assert ours.flop_count(Mixed(), (IMAGE,))[0] == fvcore.nn.flop_count(Mixed(), (IMAGE,))[0]


@pytest.mark.parametrize("build", [Mixed, wrapped, nn.ReLU])
@pytest.mark.parametrize("options", [{}, {"max_depth": 1}, {"max_depth": 9, "show_param_shapes": False}])
def test_tables_are_fvcores(build, options):
    model = build()
    mine, theirs = both(model, IMAGE)
    for my_extra, their_extra in ((None, None), both(model, IMAGE, "Activation")):
        assert cells(ours.flop_count_table(mine, **options, activations=my_extra)) == cells(
            fvcore.nn.flop_count_table(theirs, **options, activations=their_extra)
        )


@pytest.mark.parametrize("build", [Mixed, wrapped, convolutional, nn.ReLU])
def test_the_printed_model_is_fvcores(build):
    model = build()
    mine, theirs = both(model, IMAGE)
    for my_extra, their_extra in ((None, None), both(model, IMAGE, "Activation")):
        texts = ours.flop_count_str(mine, my_extra), fvcore.nn.flop_count_str(theirs, their_extra)
        my_lines, their_lines = ([re.sub("^N/A .*", "N/A", line) for line in t.splitlines()] for t in texts)
        assert my_lines == their_lines


def test_activations_are_fvcores():
    mine, theirs = both(Mixed(), IMAGE, "Activation")
    assert mine.by_module_and_operator() == theirs.by_module_and_operator()
    assert mine.total("net") == 4 * 4 * 6 + 20 + 6
    assert ours.activation_count(Mixed(), (IMAGE,))[0] == fvcore.nn.activation_count(Mixed(), (IMAGE,))[0]


def ready_made(handles):
    products = {
        f"aten::{op}": getattr(handles, f"{op}_flop_jit") for op in ("linear", "matmul", "bmm", "addmm")
    }
    return products | {
        "aten::einsum": handles.einsum_flop_jit,
        "aten::_convolution": handles.conv_flop_jit,
        "aten::batch_norm": handles.batchnorm_flop_jit,
        "aten::layer_norm": handles.norm_flop_counter(2),
        "aten::softmax": handles.elementwise_flop_counter(2, 3),
    }


@pytest.mark.parametrize("training", [False, True])
def test_ready_made_handles_are_fvcores(training):
    biased = Function(lambda outputs: (*outputs, torch.addmm(torch.ones(8), outputs[-1], outputs[-1])))
    norms = nn.BatchNorm2d(3), nn.BatchNorm2d(3, affine=False), nn.LayerNorm(8)
    mine, theirs = both(nn.Sequential(*norms, Mixed(), biased).train(training), IMAGE)
    expected = theirs.clear_op_handles().set_op_handle(**ready_made(jit_handles)).by_operator()
    assert len(expected) == len(ready_made(jit_handles))
    for handles in (ours.jit_handles, jit_handles):
        assert mine.clear_op_handles().set_op_handle(**ready_made(handles)).by_operator() == expected


def test_parameter_counts_are_fvcores():
    model = Mixed()
    assert list(ours.parameter_count(model).items()) == list(fvcore.nn.parameter_count(model).items())
    assert ours.parameter_count(model)["nowhere"] == 0
    assert cells(ours.parameter_count_table(model)) == cells(fvcore.nn.parameter_count_table(model))
    assert "\n|   net.0 " in ours.parameter_count_table(model)


@pytest.mark.parametrize(
    "handles",
    [
        {"aten::add": jit_handles.elementwise_flop_counter(1, 0)},
        {"aten::add_": jit_handles.elementwise_flop_counter(0, 1.5), "aten::Int": None},
        {"aten::softmax": lambda inputs, outputs: Counter(exp=jit_handles.get_shape(outputs[0])[-1])},
        {"aten::linear": lambda inputs, outputs: 7},
        {"aten::_convolution": jit_handles.conv_flop_jit, "aten::matmul": jit_handles.matmul_flop_jit},
    ],
)
def test_handles_count_as_in_fvcore(handles):
    for analyses in both(Mixed(), IMAGE), [a.clear_op_handles() for a in both(Mixed(), IMAGE)]:
        mine, theirs = (analysis.set_op_handle(**handles).by_module_and_operator() for analysis in analyses)
        assert mine == theirs


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (nn.Linear(8, 4), "aten::addmm"),
        (nn.Upsample(scale_factor=2), "aten::upsample_nearest2d"),
        (nn.Upsample(scale_factor=2, mode="bilinear"), "aten::upsample_bilinear2d"),
    ],
)
def test_a_handle_does_not_count_an_operator_inside_another(model, name):
    mine, theirs = (a.set_op_handle(name, lambda *_: 1000).by_operator() for a in both(model, IMAGE))
    assert mine == theirs


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, steps):
        return x @ x


def test_an_autograd_function_takes_a_handle():
    def handle(inputs, outputs):
        return 9 * inputs[0].type().sizes()[0] * len(inputs)

    model = nn.Sequential(Function(lambda x: Scan.apply(x, 3)))
    mine, theirs = (a.set_op_handle("prim::PythonOp.Scan", handle) for a in both(model, torch.ones(4, 4)))
    assert mine.by_module_and_operator() == theirs.by_module_and_operator()
    assert mine.total() == 36
    assert "apply" not in vars(Scan)


scan = Scan.apply


class Scanning(nn.Module):
    def forward(self, x):
        states = x + 1
        return scan(states, 3)


def test_a_handle_sees_a_function_that_was_saved_earlier_and_its_variables_names():
    def handle(inputs, outputs):
        assert inputs[0].debugName().startswith("states")
        return 7

    analyses = both(nn.Sequential(Scanning()), torch.ones(4, 4))
    assert [a.set_op_handle("prim::PythonOp.Scan", handle).total("0") for a in analyses] == [7, 7]


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() ** 2)


def test_a_function_whose_work_is_hidden_is_unsupported_until_it_has_a_handle():
    analysis = ours.FlopCountAnalysis(
        nn.Sequential(nn.Linear(4, 4), Function(ThroughNumpy.apply)), torch.ones(4)
    )
    assert analysis.unsupported_ops() == analysis.unsupported_ops("1") == {"prim::PythonOp.ThroughNumpy": 1}
    analysis.set_op_handle("prim::PythonOp.ThroughNumpy", ours.jit_handles.elementwise_flop_counter())
    assert (analysis.total(), analysis.unsupported_ops()) == (16 + 4, {})


@torch.library.custom_op("compat_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_unsupported_operators_are_listed_by_module_and_logged(caplog):
    analysis = ours.FlopCountAnalysis(nn.Sequential(nn.Linear(4, 4), Function(mystery)), torch.ones(4))
    assert analysis.total() == 16
    assert analysis.unsupported_ops() == analysis.unsupported_ops("1") == {"compat_test::mystery": 1}
    assert not analysis.unsupported_ops("0")
    assert "compat_test::mystery" in caplog.text
    assert not analysis.set_op_handle("compat_test::mystery", None).unsupported_ops()


def test_where_the_figures_differ():
    """As docs/other-counters.md and the API reference describe them."""
    attention = Function(nn.functional.scaled_dot_product_attention)
    assert [a.total() for a in both(attention, (torch.ones(1, 2, 8, 4),) * 3)] == [1024, 0]
    assert [a.total() for a in both(nn.LSTM(4, 8), torch.ones(3, 1, 4))] == [1152, 0]
    assert [a.total() for a in both(nn.LayerNorm(4), torch.ones(3, 4))] == [0, 60]
    ignoring = [a.set_op_handle("aten::linear", None) for a in both(nn.Linear(4, 8), torch.ones(4))]
    assert [a.total() for a in ignoring] == [0, 32]


def test_sparse_products_count_their_values():
    assert (
        ours.FlopCountAnalysis(Function(torch.matmul), (torch.eye(8).to_sparse(), torch.ones(8, 4))).total()
        == 32
    )


def test_a_scripted_model_has_a_total():
    assert ours.FlopCountAnalysis(torch.jit.script(convolutional()), IMAGE).total() == CONVOLUTIONAL_MACS


def test_nothing_is_left_on_the_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = footprint(model)
    assert ours.FlopCountAnalysis(model, torch.randn(2, 4)).total() == 32
    assert footprint(model) == before


def test_bad_arguments_raise_what_fvcore_raises():
    for analysis in both(nn.ReLU(), IMAGE):
        with pytest.raises(TypeError):
            analysis.set_op_handle("aten::add")
        for setting in (analysis.tracer_warnings, analysis.ancestor_mode):
            with pytest.raises(ValueError, match="loud"):
                setting("loud")
