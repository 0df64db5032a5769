"""What a fused function sees from call to call, what it compiles, and what it saves."""

import copy
import dataclasses
import gc
import inspect
import pickle
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close

import opcost
from opcost.backends.cpu import target
from tests.functional.calls import with_gradients
from tests.functional.contract import randn

X, W = randn(6, 40), randn(40, seed=1)


def norm(x, weight, eps=1e-5):
    """A norm."""
    var, mean = torch.var_mean(x, dim=-1, keepdim=True)
    return (x - mean) * torch.rsqrt(var + eps) * weight


fused_norm = opcost.fuse(norm)


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(W.clone()), 1e-5

    @opcost.fuse
    def forward(self, x):
        return norm(x, self.weight, self.eps) * (1 if self.training else 2)


def trainable(*tensors):
    return [t.clone().requires_grad_() for t in tensors]


def test_it_keeps_the_functions_name_and_signature():
    assert (fused_norm.__name__, fused_norm.__doc__) == ("norm", "A norm.")
    assert inspect.signature(fused_norm) == inspect.signature(norm)
    assert_close(fused_norm(eps=0.5, weight=W, x=X), norm(X, W, 0.5))


def test_new_numbers_and_sizes_compile_nothing(monkeypatch):
    with_gradients(fused_norm, trainable(X, W))
    monkeypatch.setattr(target, "load", lambda *_: pytest.fail("it compiled"))
    cases = [((9, 40), 0.1), ((6, 333), 2), ((3, 7, 40), 0.0), ((1, 40), 1e-3), ((2000, 3), np.float64(1))]
    for shape, eps in [*cases, ((2, 300_000), 1.0)]:
        operands = trainable(randn(*shape), randn(shape[-1], seed=1))
        found, expected = (
            with_gradients(lambda *t, f=f, eps=eps: f(*t, eps), operands) for f in (fused_norm, norm)
        )
        assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_it_follows_attributes_parameters_and_modes():
    module = Norm()
    assert_close(module(X), norm(X, W))
    module.eps = 3.0
    assert_close(module(X), norm(X, W, 3.0))
    module.weight.data = W * 2
    assert_close(module(X), norm(X, W * 2, 3.0))
    module.weight = torch.nn.Parameter(W[:1].clone())
    assert_close(module.eval()(X), norm(X, W[:1], 3.0) * 2)
    with torch.no_grad():
        assert not module(X).requires_grad
    assert module.requires_grad_(False)(X).grad_fn is None
    assert_close(module.double()(X.double()), norm(X.double(), W[:1].double(), 3.0) * 2)


def test_it_sees_attributes_that_were_put_on_an_argument():
    fused, tagged = opcost.fuse(lambda x: x * getattr(x, "scale", 1.0)), X.clone()
    tagged.scale = 3.0
    assert_close([fused(X), fused(tagged), fused(X)], [X, X * 3, X])


def test_numbers_that_compare_equal_are_told_apart():
    scale, whole = opcost.fuse(lambda x, k: x * k), torch.arange(3)
    assert [scale(whole, k).dtype for k in (1, 1.0, 1)] == [torch.int64, torch.float32, torch.int64]
    assert [scale(whole > 0, k).dtype for k in (1, True)] == [torch.int64, torch.bool]
    assert [scale(torch.ones(1), k).signbit().item() for k in (0.0, -0.0)] == [False, True]


def test_one_tensor_given_twice_and_then_two():
    fused = opcost.fuse(lambda a, b: a - 2 * b)
    x, y = trainable(X, X + 1)
    for a, b in [(x, x), (x, y), (y, y), (y, x), (x, x)]:
        assert_close(with_gradients(fused, [a, b]), with_gradients(fused.__wrapped__, [a, b]))


def test_arguments_and_results_of_any_structure():
    pair = namedtuple("pair", "first second")

    def function(tensors, named, flag):
        total = sum(tensors) * named["scale"]
        return {"pair": pair(total, [tensors[0], None]), "flag": flag, "stats": total.max(1)}

    arguments = [X, W], {"scale": W}, 7
    fused = opcost.fuse(function)
    for _ in range(2):
        result = fused(*arguments)
        assert_close(result, function(*arguments))
        assert result["pair"].second[0] is X


def test_a_dataclass_of_tensors():
    @dataclasses.dataclass(slots=True)
    class Out:
        value: torch.Tensor

    assert torch.equal(opcost.fuse(lambda x: Out(x * 2))(X).value, X * 2)


def test_no_grad_inside_the_function_stops_the_gradient():
    def function(x):
        with torch.no_grad():
            scale = x.abs().amax(1, keepdim=True)
        return x / scale

    assert_close(*(with_gradients(f, trainable(X)) for f in (opcost.fuse(function), function)))


def test_fused_functions_and_the_library_nest_into_one_kernel():
    outer = opcost.fuse(lambda x, w: opcost.functional.silu(fused_norm(x, w)) + 1)
    assert_close(outer(X, W), F.silu(norm(X, W)) + 1)
    assert {op: row.calls for op, row in opcost.count(outer, (X, W)).by_op().items()} == {"opcost.fused": 1}


def test_a_count_sees_a_call_that_has_run_before_and_only_its_bytes_differ():
    for _ in range(3):
        fused_norm(X, W)
    fused, plain = (opcost.count(f, (X, W)) for f in (fused_norm, norm))
    assert fused.flops == plain.flops
    assert fused.bytes == 4 * (2 * X.numel() + W.numel())


def saved_by(function, *operands):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*operands), saved


def test_backward_saves_only_operands_and_row_statistics():
    x, w = trainable(X, W)
    _, saved = saved_by(opcost.fuse(lambda x, w: F.gelu(norm(x * w, w))), x, w)
    statistics = [t for t in saved if t is not x and t is not w]
    assert {(t.shape, t.dtype) for t in statistics} == {((6,), torch.float64)}
    assert len(statistics) <= 2
    y, saved = saved_by(opcost.fuse(lambda x: (x * 3).softmax(1)), x)
    assert [t.data_ptr() for t in saved] == [y.data_ptr()]
    assert saved_by(opcost.fuse(lambda x, w: x * 2 + w), x, w)[1] == []


def test_an_input_that_is_overwritten_before_backward_raises():
    h = trainable(X)[0] * 1
    y = fused_norm(h, W)
    h += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_may_be_changed_in_place():
    found, expected = (
        with_gradients(lambda x, w, f=f: f(x, w).mul_(2), trainable(X, W)) for f in (fused_norm, norm)
    )
    assert_close(found, expected)


def test_it_holds_on_to_no_tensor():
    gc.disable()
    try:
        for _ in range(2):
            x, w = trainable(X[:5, :33], W[:33])
            y = fused_norm(x, w)
            y.sum().backward()
            references = list(map(weakref.ref, (x, w, y)))
            del x, w, y
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_second_derivatives():
    operands = trainable(X[:2, :5].double(), W[:5].double())
    assert torch.autograd.gradgradcheck(fused_norm, operands, fast_mode=True)


def test_vmap_and_func_grad():
    def per_sample(f):
        return torch.vmap(torch.func.grad(lambda w, x: f(x, w).sin().sum()), (None, 0))(W, X)

    assert_close(per_sample(fused_norm), per_sample(norm))


def test_it_is_plain_code_for_the_compiler_the_exporter_and_forward_mode():
    module = Norm()
    assert_close(torch.compile(module, fullgraph=True, backend="eager")(X), norm(X, W))
    assert "opcost" not in torch.export.export(module, (X,)).graph_module.code
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, X.cos())
        assert_close(*(forward_ad.unpack_dual(f(dual, W)).tangent for f in (fused_norm, norm)))


def test_symbolic_sizes_arent_frozen_into_numbers():
    graph = make_fx(opcost.fuse(lambda x: x / x.shape[0]), tracing_mode="symbolic")(X)
    assert_close(graph(X[:3]), X[:3] / 3)


def test_the_python_runs_once_with_symbolic_sizes():
    runs = []
    make_fx(opcost.fuse(lambda x: runs.append(1) or x * 2), tracing_mode="symbolic")(X)
    assert runs == [1]


def test_a_module_with_a_fused_method_pickles_and_copies():
    module = Norm()
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        twin.eps = 2.0
        assert_close(twin(X), norm(X, W, 2.0))


def test_empty_sparse_and_complex_tensors_get_torchs_result():
    double = opcost.fuse(lambda x: x * 2)
    for x in (X[:0], X.to_sparse(), X * 1j):
        assert_close(double(x), x * 2)


def test_threads_share_a_function():
    def work(number):
        operands = trainable(randn(2 + number % 3, 40, seed=number), W)
        assert_close(
            with_gradients(fused_norm, operands), with_gradients(norm, operands), rtol=1e-4, atol=1e-4
        )

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(100)))) == 100


def test_explain():
    assert "deviations(in0, over a1)" in fused_norm.explain(X, W)
    assert "x float>" in fused_norm.explain(X, W, emit="llvm")
    assert "ret" in fused_norm.explain(X, W, emit="asm")
    with pytest.raises(opcost.OpcostError, match="choose from graph"):
        fused_norm.explain(X, W, emit="c")
