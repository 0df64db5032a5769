"""The kernel contract as checks that take a device, so that every back end runs the same ones."""

import math
from functools import partial

import mpmath
import torch
from torch.nn import functional as F

from opcost import functional as ours
from tools import accuracy

CHECKS = {}
HALVES = (torch.bfloat16, torch.float16)


def check(function):
    CHECKS[function.__name__] = function
    return function


def for_each(cases):
    """Register a check once for each named case."""

    def register(function):
        for name, case in cases.items():
            CHECKS[f"{function.__name__}[{name}]"] = partial(function, case)

    return register


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def close(found, expected, relative=0.0, absolute=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(found.shape)
    torch.testing.assert_close(
        found.detach().cpu().double(), expected, rtol=relative, atol=absolute, equal_nan=True
    )


def within(found, true, bound):
    """Inside a bound for each element, plus one rounding if it has 16 bits."""
    found = found.detach().cpu()
    if found.dtype in HALVES:
        bound = bound + accuracy.ulp(true, found.dtype) / 2
    assert found.shape == true.shape
    excess = (found.double() - true).abs() - bound
    assert (excess <= 0).all(), f"beyond the bound by {excess.max():.3g}"


def on(device, function):
    """The function run on a device, for CPU tensors."""
    return lambda x: function(x.to(device)).cpu()


# Activations


def sample_inputs(dtype, count=6000):
    generator = torch.Generator().manual_seed(1)
    integers = torch.int32 if dtype == torch.float32 else torch.int16
    limit = 2 ** (8 * dtype.itemsize - 1)
    patterns = torch.randint(-limit, limit, (count,), generator=generator, dtype=integers).view(dtype)
    ordinary = (torch.rand(3, count // 3, generator=generator) * 2 - 1) * torch.tensor([[3], [15], [110]])
    x = torch.cat([patterns, ordinary.flatten().to(dtype), torch.tensor([0.0, -0.0], dtype=dtype)])
    return x[x.isfinite()]


def check_activation(activation, x, device):
    value, slope = accuracy.errors(on(device, activation.ours), x, activation.reference(torch, x.double()))
    assert value.max() <= activation.ulps, f"{value.max()} ULP at {x[value.argmax()]}"
    assert slope.max() <= accuracy.GRADIENT_BOUND, f"slope off by {slope.max()} at {x[slope.argmax()]}"


@for_each(accuracy.ACTIVATIONS)
def activation_in_float32(activation, device):
    check_activation(activation, sample_inputs(torch.float32), device)


@for_each({name: accuracy.ACTIVATIONS[name] for name in ("sigmoid", "silu", "gelu", "gelu_tanh")})
def activation_in_16_bits(activation, device):
    for dtype in HALVES:
        check_activation(activation, sample_inputs(dtype), device)


@for_each(accuracy.ACTIVATIONS)
def activation_in_float64(activation, device):
    x = torch.cat([randn(40, dtype=torch.float64) * scale for scale in (1e-9, 1, 4, 15, 300)])
    found = accuracy.value_and_slope(on(device, activation.ours), x)
    with mpmath.workdps(40):
        truth = [
            [float(part) for part in activation.reference(mpmath, mpmath.mpf(point))] for point in x.tolist()
        ]
    value, slope = torch.tensor(truth, dtype=torch.float64).T
    within(found[0], value, 1e-12 * value.abs() + 1e-300)
    within(found[1], slope, 1e-12 * slope.abs() + 1e-300 + 1e-14 * ((x > -2) & (x < 0)).double())


@for_each(accuracy.ACTIVATIONS)
def activation_at_its_limits(activation, device):
    for dtype in (torch.float32, torch.float64):
        x = torch.tensor([-math.inf, math.inf, math.nan], dtype=dtype)
        value, slope = accuracy.value_and_slope(on(device, activation.ours), x)
        close(value, [*activation.limits[::2], math.nan])
        close(slope, [*activation.limits[1::2], math.nan])


TANH_GELU = partial(ours.gelu, approximate="tanh")
# The function, its inputs, and the values and slopes from mpmath, where they are the point.
KNOWN_VALUES = {
    "gelu": (ours.gelu, [-2, -1, 0, 1, 2], [-0.04550026, -0.15865525, 0, 0.84134475, 1.95449974], None),
    "gelu_at_zero": (ours.gelu, [0], [0], [0.5]),
    "tanh_gelu_at_zero": (TANH_GELU, [0], [0], [0.5]),
    "gelu_tail": (ours.gelu, [-5.25, -7], [-3.992604e-7, -8.958688e-12], None),
    "tanh_gelu_tail": (TANH_GELU, [-5.25], [-3.958464e-8], [-2.891834e-7]),
    "tanh_gelu_far_out": (TANH_GELU, [1e20], [1e20], [1]),
    "tanh_gelu_in_float16": (lambda x: TANH_GELU(x.half()), [300], [300], [1]),
    "sigmoid_tail": (ours.sigmoid, [-20], [2.061154e-9], None),
    "sigmoid_slope_tail": (ours.sigmoid, [17], None, [4.139937e-8]),
    "gelu_chain": (
        lambda x: ours.gelu(x).exp().mean(),
        [-2, -1, 0, 1, 2],
        None,
        [-0.01628813, -0.01421846, 0.1, 0.50254658, 1.5324311],
    ),
    "var_far_from_zero": (ours.var, [4096.25, 4096.75], 0.125, [-0.5, 0.5]),
    "var_of_huge_copies": (ours.var, [3e38] * 64, 0, [0]),
    "layer_norm_of_copies": (lambda x: ours.layer_norm(x, (300,)), [7777.7] * 300, [0], None),
    "std_of_copies": (ours.std, [3] * 64, 0, [0]),
    "softplus_threshold": (
        partial(ours.softplus, beta=2, threshold=1),
        [0.75, 0],
        [0.75, math.log(2) / 2],
        [1, 0.5],
    ),
}


@for_each(KNOWN_VALUES)
def known_value(case, device):
    function, inputs, *expected = case
    found = accuracy.value_and_slope(on(device, function), torch.tensor(inputs, dtype=torch.float32))
    for part, right in zip(found, expected, strict=True):
        if right is not None:
            close(part, right, relative=1e-6)


@check
def gated_units_and_a_learnt_beta(device):
    both, beta, g = randn(5, 66) * 4, randn(33, seed=1), randn(5, 33, seed=2)
    pairs = [
        (lambda h, b: ours.swiglu(*h.chunk(2, -1)) * b, lambda h, b: F.silu(h[:, :33]) * h[:, 33:] * b),
        (lambda h, b: ours.geglu(*h.chunk(2, -1)) * b, lambda h, b: F.gelu(h[:, :33]) * h[:, 33:] * b),
        (lambda h, b: ours.swish(h[:, :33], b), lambda h, b: h[:, :33] * torch.sigmoid(b * h[:, :33])),
    ]
    for function, plain in pairs:
        for found, true in zip(
            with_gradients(function, [both, beta], g, device),
            with_gradients(plain, doubled(both, beta), g.double()),
            strict=True,
        ):
            close(found, true, relative=3e-6, absolute=2e-6)


# Statistics and norms


def doubled(*tensors):
    return [tensor.double() for tensor in tensors]


def with_gradients(function, tensors, g, device="cpu"):
    """The result, and then each tensor's gradient."""
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return [y.detach().cpu(), *(grad.cpu() for grad in torch.autograd.grad(y, leaves, g.to(device)))]


def centred(x, dims):
    """x - mean in float64, in two steps so that it is right for float64 inputs too."""
    x = x.double() - x.double().mean(dims, keepdim=True).detach()
    return x - x.mean(dims, keepdim=True)


REDUCTION_LAYOUTS = {
    "last": ((7, 131), (1,)),
    "short": ((37, 3), (1,)),
    "first": ((131, 37), (0,)),
    "middle": ((3, 45, 19), (1,)),
    "ends": ((5, 6, 41), (0, 2)),
    "all": ((13, 77), (0, 1)),
    "one_long_row": ((300_001,), (0,)),
    "two_long_columns": ((140_001, 2), (0,)),
}


@for_each(REDUCTION_LAYOUTS)
def variance_under_a_large_mean(layout, device):
    shape, dims = layout
    for dtype, relative in ((torch.float32, 2e-6), (torch.float64, 1e-12)):
        x = randn(*shape, dtype=dtype) + 1e6
        var, mean = ours.var_mean(x.to(device), dims)
        close(var, centred(x, dims).square().sum(dims) / (math.prod(shape[d] for d in dims) - 1), relative)
        close(mean, x.double().mean(dims), relative / 20)


@check
def variance_with_an_outlier_first(device):
    x = torch.full((400_000,), 0.1)
    x[0] = 1e7
    close(ours.var(x.to(device)), x.double().var(), relative=2e-7)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


# The norm with no affine step, its input's shape and layout, the view and dimensions that it
# reduces, and whether it takes the mean off.
NORMS = {
    "layer": (lambda x: ours.layer_norm(x, (5, 41)), (3, 5, 41), torch.clone, (3, -1), True),
    "rms": (lambda x: ours.rms_norm(x, (77,), eps=1e-5), (9, 77), torch.clone, (9, -1), False),
    "group": (lambda x: ours.group_norm(x, 3), (2, 12, 5, 7), torch.clone, (6, -1), True),
    "group_channels_last": (lambda x: ours.group_norm(x, 3), (2, 12, 5, 7), channels_last, (6, -1), True),
    "instance": (ours.instance_norm, (2, 3, 9, 7), torch.clone, (6, -1), True),
}


@for_each(NORMS)
def norm_and_its_gradient(case, device):
    function, shape, lay_out, rows, centre = case

    def plain(x):
        x = centred(x.reshape(rows), 1) if centre else x.reshape(rows)
        scale = (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()
        return (x * scale).reshape(shape), scale.detach()

    single, double = torch.float32, torch.float64
    for dtype, spread, offset in [
        *(
            (single, spread, offset)
            for spread, offset in [(1, 0), (1, 1e6), (2e29, 0), (1e23, 1e29), (1e-4, 0)]
        ),
        (double, 1, 1e6),
        (torch.bfloat16, 3, 10),
        (torch.float16, 300, 0),
    ]:
        x = lay_out((randn(*shape, dtype=double) * spread + offset).to(dtype))
        g = randn(*shape, seed=1, dtype=dtype)
        y, slope = with_gradients(function, [x], g, device)
        true, true_slope = with_gradients(lambda x: plain(x)[0], doubled(x), g.double())
        largest_term = (g.double().reshape(rows).abs() * plain(x.double())[1]).amax(1, keepdim=True)
        within(y, true, (1e-12 if dtype == double else 4e-6) * true.abs().clamp(min=1))
        within(
            slope.reshape(rows), true_slope.reshape(rows), (1e-12 if dtype == double else 1e-5) * largest_term
        )


@check
def norms_of_an_alternating_row(device):
    p = torch.tensor([-1.0, 1.0] * 512)
    image = channels_last((p + 1e4).view(1, 4, 16, 16))
    close(ours.group_norm(image.to(device), 1), 0.999995 * p.view(image.shape), relative=1e-6)
    for x in (p * 1e20, p.half() * 300):
        close(ours.layer_norm(x.to(device), (1024,)), p, relative=4e-6)
        close(ours.rms_norm(x.to(device), (1024,), eps=1e-5), p, relative=4e-6)


AFFINE = {
    "layer": (lambda f, x, w, b: f.layer_norm(x, (24,), w, b), (300, 7, 24), torch.clone),
    "rms": (lambda f, x, w, b: f.rms_norm(x, (24,), w, 1e-5) + b, (70, 24), torch.clone),
    "group": (lambda f, x, w, b: f.group_norm(x, 4, w, b), (5, 24, 6, 7), torch.clone),
    "group_channels_last": (lambda f, x, w, b: f.group_norm(x, 4, w, b), (5, 24, 6, 7), channels_last),
    "instance": (lambda f, x, w, b: f.instance_norm(x, weight=w, bias=b), (5, 24, 6, 7), channels_last),
}


@for_each(AFFINE)
def parameter_gradients(case, device):
    function, shape, lay_out = case
    tensors, g = [lay_out(randn(*shape)), randn(24, seed=1), randn(24, seed=2)], randn(*shape, seed=3)
    found = with_gradients(partial(function, ours), tensors, g, device)
    for part, true in zip(
        found, with_gradients(partial(function, F), doubled(*tensors), g.double()), strict=True
    ):
        close(part, true, absolute=2e-6 * true.abs().max().item())


@for_each({"layer": (ours.add_layer_norm, F.layer_norm), "rms": (ours.add_rms_norm, F.rms_norm)})
def norm_of_a_residual_sum(case, device):
    fused, norm = case
    tensors, g = [randn(6, 50), randn(6, 50, seed=1), randn(50, seed=2)], randn(2, 6, 50, seed=3)
    found = with_gradients(lambda x, r, w: torch.stack(fused(x, r, (50,), w, eps=1e-5)), tensors, g, device)
    plain = with_gradients(
        lambda x, r, w: torch.stack([norm(x + r, (50,), w, eps=1e-5), x + r]), doubled(*tensors), g.double()
    )
    for part, true in zip(found, plain, strict=True):
        close(part, true, absolute=3e-6)


@for_each({"last": ((9, 131), 1), "first": ((67, 37), 0), "middle": ((3, 10, 5), 1), "long": ((270_001,), 0)})
def softmax_and_its_gradient(layout, device):
    shape, dim = layout
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x, g = (randn(*shape) * 8 + 100).to(dtype), randn(*shape, seed=1, dtype=dtype)
        x.view(-1)[1] = -math.inf
        depth = (x.double().amax(dim, keepdim=True) - x.double()).clamp(max=1000)
        exact = dtype == torch.float64

        y, slope = with_gradients(partial(ours.softmax, dim=dim), [x], g, device)
        true, true_slope = with_gradients(partial(F.softmax, dim=dim), doubled(x), g.double())
        within(y, true, (1e-12 if exact else 2e-7 * (8 + depth)) * true + (0 if exact else 2e-38))
        within(slope, true_slope, (1e-12 if exact else 1e-5) * (true * g.abs()).amax(dim, keepdim=True))

        x.view(-1)[1] = 0
        y, slope = with_gradients(partial(ours.log_softmax, dim=dim), [x], g, device)
        true, true_slope = with_gradients(partial(F.log_softmax, dim=dim), doubled(x), g.double())
        terms = torch.maximum(g.double().abs(), true.exp() * g.double().sum(dim, keepdim=True).abs())
        within(y, true, (1e-12 if exact else 4e-6) * true.abs().clamp(min=1))
        within(slope, true_slope, (1e-12 if exact else 1e-5) * terms.amax(dim, keepdim=True))


@check
def nan_and_infinity_stay_in_their_row(device):
    x = randn(4, 37)
    x[0, 0], x[1, 36], x[2, 5] = math.inf, math.nan, -math.inf
    for function in (
        lambda f, x: f.softmax(x, 1),
        lambda f, x: f.layer_norm(x, (37,)),
        lambda f, x: f.rms_norm(x, (37,)),
    ):
        close(function(ours, x.to(device)), function(F, x.double()), absolute=1e-6)
    var, mean = ours.var_mean(x.to(device), 1)
    close(var, x.double().var(1), relative=1e-6)
    close(mean, x.double().mean(1), relative=1e-6)


# Memory

LAYOUT_PROBES = {"gelu": ours.gelu, "layer_norm": lambda x: ours.layer_norm(x, x.shape[-1:])}


@for_each(LAYOUT_PROBES)
def incoming_gradient_of_any_layout(function, device):
    x = randn(6, 37).to(device).requires_grad_()
    wide = randn(6, 74, seed=1).to(device)
    for g in (wide[:, ::2], wide[:1, :37].expand(6, 37), wide[:, :1].expand(6, 37), wide.view(74, 6)[:37].T):
        [found], [expected] = (torch.autograd.grad(function(x), x, copy) for copy in (g, g.contiguous()))
        close(found, expected.cpu(), absolute=1e-6)


@check
def inputs_and_incoming_gradients_stay_unchanged(device):
    x, g = randn(6, 37).to(device).requires_grad_(), randn(6, 37, seed=1).to(device)
    (x + ours.rms_norm(x, (37,))).backward(g)
    assert torch.equal(g.cpu(), randn(6, 37, seed=1))
    assert torch.equal(x.detach().cpu(), randn(6, 37))


@check
def empty_and_zero_dimensional_tensors(device):
    pairs = [(ours.gelu, F.gelu), (partial(ours.softmax, dim=-1), partial(F.softmax, dim=-1))]
    cases = [(x, *pair) for x in (torch.empty(0, 5), torch.tensor(0.7)) for pair in pairs]
    cases.append((torch.empty(0, 5), *(partial(f.layer_norm, normalized_shape=(5,)) for f in (ours, F))))
    cases.append((torch.tensor(0.7), *(partial(f.var, correction=0) for f in (ours, torch))))
    for x, function, plain in cases:
        g = torch.ones_like(x)
        for found, true in zip(
            with_gradients(function, [x], g, device), with_gradients(plain, [x], g), strict=True
        ):
            assert found.shape == true.shape
            close(found, true, relative=1e-6)
