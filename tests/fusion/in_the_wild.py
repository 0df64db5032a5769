"""Activations and norms in the forms that papers' code and model libraries give them.

Each takes x of shape (4, 8, 6, 16), then a vector for the last dimension (w), one for the channels
(c) and a single number (a), as far as it names them.
"""

import math

import torch
from torch.nn import functional as F

FUNCTIONS = {}


def listed(function):
    FUNCTIONS[function.__name__] = function
    return function


@listed
def dynamic_tanh(x, w, a):
    return torch.tanh(a * x) * w + 0.1


@listed
def scale_norm(x, a):
    norm = torch.norm(x, dim=-1, keepdim=True) * x.shape[-1] ** -0.5
    return x / norm.clamp(min=1e-5) * a


@listed
def llama_rms_norm(x, w):
    dtype = x.dtype
    x = x.to(torch.promote_types(dtype, torch.float32))
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * x.to(dtype)


@listed
def gemma_rms_norm(x, w):
    wide = x if x.dtype == torch.float64 else x.float()
    normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normal * (1.0 + w.type_as(wide))).type_as(x)


@listed
def t5_norm(x, w):
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    if w.dtype in [torch.float16, torch.bfloat16]:
        x = x.to(w.dtype)
    return w * x


@listed
def partial_rms_norm(x, w):
    part, _ = torch.split(x, [16, 0], dim=-1)
    return w * x / (part.norm(2, dim=-1, keepdim=True) * part.size(-1) ** -0.5 + 1e-8)


@listed
def gated_rms_norm(x, w):
    h = x * F.silu(x * w)
    return F.rms_norm(h, h.shape[-1:], w, 1e-5)


@listed
def annotated_layer_norm(x, w):
    return w * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)


@listed
def layer_norm_2d(x, c):
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    return c[:, None, None] * ((x - u) / torch.sqrt(s + 1e-6)) + c[:, None, None]


@listed
def permuted_layer_norm(x, c):
    return F.layer_norm(x.permute(0, 2, 3, 1), (x.size(1),), c, None, 1e-6).permute(0, 3, 1, 2)


@listed
def modulated_layer_norm(x, w):
    return F.layer_norm(x, x.shape[-1:]) * (1 + w.unsqueeze(0)) + w.unsqueeze(0)


@listed
def ada_norm(x):
    y = (x - x.mean(-1, keepdim=True)) / (x.std(-1, unbiased=False, keepdim=True) + 1e-5)
    return 2 * (1 - 0.1 * y).detach() * y


@listed
def evo_norm_s0(x, c):
    n, channels, height, width = x.size()
    grouped = torch.reshape(x, (n, 4, channels // 4, height, width))
    var = torch.var(grouped, dim=(2, 3, 4), keepdim=True).expand_as(grouped)
    std = torch.reshape(torch.sqrt(var + 1e-5), (n, channels, height, width))
    return x * torch.sigmoid(c.view(1, -1, 1, 1) * x) / std


@listed
def flat_group_norm(x, c):
    rows = x.view(x.size(0), 2, -1)
    rows = (rows - rows.mean(-1, keepdim=True)) / (rows.var(-1, keepdim=True) + 1e-5).sqrt()
    return rows.view_as(x) * c.reshape(-1, 1, 1)


@listed
def filter_response_norm(x, c):
    nu = x.pow(2).mean(dim=[2, 3], keepdim=True)
    return torch.max(x * torch.rsqrt(nu + 1e-6), c.view(1, -1, 1, 1))


@listed
def power_norm(x, w):
    phi = (x * x).mean(dim=(0, 1, 2))
    return w * x / torch.sqrt(phi + 1e-5), phi.detach()


@listed
def adaptive_instance_norm(x, c):
    n, channels = x.shape[:2]
    std = (x.view(n, channels, -1).var(dim=2) + 1e-5).sqrt().view(n, channels, 1, 1)
    mean = x.view(n, channels, -1).mean(dim=2).view(n, channels, 1, 1)
    return (x - mean.expand(x.size())) / std.expand(x.size()) * c[None, :, None, None]


@listed
def pixel_norm(x):
    return x * (x.square().mean(dim=1, keepdim=True) + 1e-8).rsqrt()


@listed
def weight_standardisation(x):
    return F.batch_norm(x.reshape(1, len(x), -1), None, None, training=True, momentum=0.0).reshape_as(x)


@listed
def weight_norm(x, a):
    return x * (a / x.flatten(1).norm(dim=1))[:, None, None, None]


@listed
def unit_vectors(x, w):
    return F.normalize(x, dim=-1) * w * math.sqrt(x.shape[-1])


@listed
def cosine(x, w):
    return F.cosine_similarity(x, w, dim=-1)


@listed
def squash(x):
    squared = (x**2).sum(-1, keepdim=True)
    return squared / (1 + squared) * x / squared.sqrt()


@listed
def qk_norm(x, w):
    q = x.flatten(2).unflatten(-1, (-1, 16)).transpose(1, 2)
    return (q * q.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt() * w).transpose(1, 2).contiguous().flatten(2)


@listed
def qk_norm_of_a_joint_projection(x, w):
    q, k, _ = x.reshape(4, 8, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(0)
    return F.layer_norm(q, (16,), w), F.layer_norm(k, (16,), w)


@listed
def min_max_scaling(x):
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    return (x - low) / (high - low + 1e-8)


@listed
def log_sum_exp(x):
    peak = x.amax(-1, keepdim=True).detach()
    return (x - peak).exp().sum(-1).log() + peak.squeeze(-1)


@listed
def softmax_by_hand(x):
    e = torch.exp(x - x.max(dim=-1, keepdim=True).values)
    return e / e.sum(dim=-1, keepdim=True)


@listed
def capped_masked_softmax(x, w):
    scores = 30 * torch.tanh(x / 30)
    return scores.masked_fill(w < -0.5, float("-inf")).softmax(-1)


@listed
def entropy(x):
    return -(F.softmax(x, -1) * F.log_softmax(x, -1)).sum(-1)


@listed
def masked_mean(x, w):
    mask = (w > 0).to(x.dtype)
    return (x * mask).sum(-1) / mask.expand_as(x).sum(-1).clamp(min=1)


@listed
def generalised_mean(x, a):
    p = a.abs() + 2
    return x.clamp(min=1e-6).pow(p).mean((-2, -1)).pow(1 / p)


@listed
def star_relu(x, a):
    return a * F.relu(x) ** 2 - 0.4472


@listed
def snake(x, c):
    alpha = c.exp()[:, None, None]
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)


@listed
def growing_cosine(x):
    return x * torch.cos(x)


@listed
def gpt2_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@listed
def laplace(x):
    return 0.5 * (1.0 + torch.erf((x - 0.707107).div(0.282095 * math.sqrt(2.0))))


@listed
def acon(x, c, a):
    gap = (c.view(-1, 1, 1) - 0.25) * x
    return gap * torch.sigmoid(a * gap) + 0.25 * x


@listed
def expanded_integral_elu(x, a):
    eps = torch.tensor(-1e-6, dtype=x.dtype, device=x.device)
    return torch.where(x > 0, F.softplus(a) * x * x + 0.5 * x, (torch.expm1(torch.min(x, eps)) - x) * 0.8)


@listed
def rational(x, w):
    top = sum(k * x**power for power, k in enumerate(w[:4]))
    return top / (1 + torch.abs(w[4] * x + w[5] * x * x))


@listed
def symlog(x):
    return torch.sign(x) * torch.log(1 + torch.abs(x))


@listed
def smooth_maximum(x, w):
    return torch.logaddexp(x, w) + torch.logaddexp(x, x.new_zeros(()))


@listed
def straight_through_rounding(x):
    scale = 7 / x.abs().max(dim=-1, keepdim=True)[0].clamp(min=1e-5)
    return x + ((x * scale).round().clamp(-8, 7) / scale - x).detach()


@listed
def chunked_swiglu(x):
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


@listed
def biased_geglu(x, w):
    gate, value = torch.chunk(x + w, 2, -1)
    return F.gelu(gate) * value


@listed
def interleaved_clamped_glu(x, w):
    h = x * w
    gate, up = h[..., ::2].clamp(max=7.0), h[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * torch.sigmoid(gate * 1.702)


@listed
def torchs_glu(x):
    return F.glu(x, dim=1)


@listed
def residual_with_idle_dropout(x, w):
    return F.layer_norm(F.dropout(x * w, 0.1, training=False) + x, (16,))
