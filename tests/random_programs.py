"""Seeded programs that share and overwrite memory at random, and all that a caller can observe of one.

    python -m tests.random_programs FIRST LAST [FRONT_END ...]

The script runs the seeds from FIRST up to LAST, and prints each program on which we differ from eager torch.
"""

import random
import re
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opcost
from opcost.runtime.tensors import on_gradient
from tests.acceleration.conftest import fake_machine

# Every tensor has the shape (n, 4, 4, 4). {0} and {1} are floats, {m} is a mask, and {i} holds integers.
# These lines round alike in any implementation, so programs made of them may test their own values.
EXACT = [
    *["{0}.clone()", "{0}.clone()", "{0}.contiguous()", "-{0}", "{0}.abs()", "{0}.relu()", "{0}.sign()"],
    *["{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * 0.5", "{0} + 0.25", "({0} - 0.5) / 0.25", "{0}.floor()"],
    *[
        "{0} * w[0, 0, 0]",
        "{0} + w[:1]",
        "{0} + torch.zeros_like({1})",
        "{0}.clamp(-1, 2)",
        "{0}.nan_to_num(0, 9)",
    ],
    *[
        "torch.where({m}, {0}, {1})",
        "{0}.masked_fill({m}, -3e4)",
        "{0} * {m}",
        "{0} + ({i} % 5).to({0}.dtype)",
    ],
    *["{0}.float().to({1}.dtype)", "{0}.half().to({1}.dtype)", "torch.maximum({0}, {1})", "{0}.tril()"],
    *["{0} - {1}.amax({dim}, keepdim=True)", "{0}.flip({dim})", "{0}.roll(1, {dim})", "{0}.roll(2, 3)"],
    *["torch.cat([{0}[:, :1], {1}[:, 1:]], 1)", "torch.cat([{0}[..., 2:], -{1}[..., :2]], -1)"],
    *["F.pad({0}, (1, -1))", "{0}.gather(3, {i} % 4)", "{0} + ({1}.round() - {1}).detach()"],
    *["{0} + ({1} * 2).detach_()", "{0}.contiguous(memory_format=torch.channels_last)"],
    *[
        "torch.stack([{0}[:, :2], {1}[:, 2:]], 2).flatten(1, 2)",
        "{0}.reshape(-1, 16).flip(1).reshape(-1, 4, 4, 4)",
    ],
]
SMOOTH = [
    *["{0}.tanh()", "{0}.sigmoid()", "({0} * 0.25).tanh().exp()", "{0}.softmax({dim})", "F.logsigmoid({0})"],
    *[
        "{0} - {1}.mean({dim}, keepdim=True)",
        "F.layer_norm({0}, (4,), eps=0.5)",
        "F.group_norm({0}, 2, eps=0.5)",
    ],
    *["{0}.cumsum({dim})", "F.avg_pool2d({0}, 3, 1, 1)", "F.dropout({0}, 0.5)", "{0} / ({1} * {1} + 1)"],
    *["F.mse_loss({0}, {1}, reduction='none')", "{0} + torch.rand_like({1})", "torch.lerp({0}, {1}, 0.25)"],
    *["{0} * {1}.var({dim}, keepdim=True, correction=0).tanh()", "{0}.log_softmax({dim})"],
]
KINKED = ("abs", "relu", "sign", "floor", "clamp", "max", "round", "half")
PRODUCTS = [
    *["({0} @ w[0, 0]).tanh()", "({0} @ {1}).tanh()", "F.linear({0}, w[1, 1], w[0, 0, 0])"],
    *["F.conv2d({0}, w[:, :, :3, :3], padding=1).tanh()", "F.scaled_dot_product_attention({0}, {1}, {1})"],
    *["F.channel_shuffle({0}, 2)", "F.interpolate({0}[..., :2, :2], scale_factor=2)", "{0}[:, [3, 1, 0, 0]]"],
    *["F.conv2d({0}, w[:, :, :1, :1])", "F.conv2d({0}, w[:, :1, :3, :3], padding=1, groups=4)"],
]
VIEWS = [
    *["{0}.transpose(1, 3)", "{0}.permute(0, 2, 3, 1)", "{0}.detach()", "{0}.data", "{0}[:]"],
    *["{0}.flatten(1).view_as({0})", "{0}[:, :1].expand_as({0})", "{0}.reshape(-1, 4, 4, 4)"],
]
WRITES = [
    *["{0}.mul_(0.5)", "{0}.add_({1} * 1)", "{0}.add_({1})", "{0}.mul_({1})", "{0}.relu_()", "{0}.zero_()"],
    *["{0}[:, 1].sub_(1)", "{0}[..., :2].copy_({1}[..., 2:] + 0)", "{0}.copy_({1})", "{0}[{m}] = 2"],
    *[
        "{0}.data.clamp_(-1, 1)",
        "{0}.data.mul_(2)",
        "{0}.detach().add_(1)",
        "w.data.mul_(0.5)",
        "{0}.fill_(3)",
        "{0}[0] = 5",
    ],
    *[
        "with torch.no_grad(): {0}.sub_({1} * 0.5)",
        "{0}.masked_fill_({m}, 1)",
        "{i}.add_(1)",
        "{0}[0] = {1}[0] * 2",
    ],
]
INDEX_WRITES = [
    *[
        "{0}[0] = torch.tensor(5.0)",
        "{0}[:, 0, 1] = 7",
        "{0}[:, [0, 1]] = 7",
        "{0}[{m}] = {1}[{m}] * 2",
        "{0}.data[:, 2] = -1",
    ],
    *["{0}.index_copy_(1, torch.tensor([2]), {1}[:, :1] + 1)", "{0}.scatter_(3, {i}[..., :1] % 4, 1.5)"],
]
MASKS = [
    "{0} > 0",
    "{0} != {1}",
    "{0} == -3e4",
    "{0}.isinf()",
    "{0}.isnan()",
    "~{m}",
    "{i} > 1",
    "{i} == {j}",
]
INTEGERS = ["{i} + {j}", "{i} - {i}[:1]", "{i} * 3", "{m}.long()", "{i} // 2", "{i} * {m}", "{i}.clone()"]
RAISING = ["{0}.gather(3, {i} - 1)", "{0} + {m}.relu()", "{0}.masked_fill({m}, -1e9)", "{0} + {i} // {j}"]
LAYOUTS = [(0, 1, 2, 3)] * 4 + [(0, 2, 3, 1), (0, 3, 2, 1), (1, 0, 2, 3)]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass
class Program:
    """A function's source, and how it is called."""

    seed: int
    source: str = field(repr=False)
    dtype: torch.dtype
    is_exact: bool
    trains: bool
    non_finite: bool
    large_integers: bool
    overlap: bool
    dynamic: bool

    def function(self):
        namespace = {"torch": torch, "F": F}
        exec(self.source, namespace)
        return namespace["function"]

    def truer_function(self):
        """Return the function with two things closer to their true values, as kernels have them.

        A mean or a norm's variance doesn't overflow, and a gradient isn't rounded where it passes a cast to
        16 bits.
        """
        source = re.sub(r"(\w+)\.half\(\)", r"Rounded.apply(\1)", self.source)
        source = re.sub(r"(F\.\w+_norm)\((\w+)(.*eps=0.5\))", r"\1(\2.double()\3.to(\2.dtype)", source)
        source = re.sub(r"(\w+)(\.mean\([^()]*\))", r"\1.double()\2.to(\1.dtype)", source)
        namespace = {"torch": torch, "F": F, "Rounded": _Rounded}
        exec(source, namespace)
        return namespace["function"]

    def arguments(self, batch):
        """Return the leaves and the arguments made from them. Each call with one batch gives equal ones."""
        rng, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed + batch)
        leaves, floats = [], []
        for size in (batch, batch, 4):
            values = torch.randn(size, 4, 4, 4, generator=generator)
            values = (values * 4).round() / 4 if self.is_exact else values
            if self.non_finite and len(floats) < 2:
                special = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, 4e4, 4e4])
                values.view(-1)[torch.randperm(values.numel(), generator=generator)[:6]] = special
            leaf = torch.empty_permuted(values.shape, rng.choice(LAYOUTS), dtype=self.dtype).copy_(values)
            leaves.append(leaf.requires_grad_(self.trains and rng.random() < 0.75))
            floats.append(leaf.clone() if len(floats) < 2 else leaf)
        if self.overlap:
            floats[1] = floats[0].transpose(2, 3)
        mask = torch.rand(batch, 4, 4, 4, generator=generator) < 0.4
        integers = torch.randint(4, (batch, 4, 4, 4), generator=generator) + 2**60 * self.large_integers
        return leaves, [*floats, mask, integers]


def random_program(seed, fusible):
    """Make a program. A `fusible` one has only the operations that `opcost.fuse` takes."""
    rng = random.Random(seed)
    is_exact, trains = rng.random() < 0.5, rng.random() < 0.5
    dtype = rng.choice([torch.float32] * 4 + [torch.float64, torch.float16, torch.bfloat16])
    computing, writes = EXACT, WRITES + ([] if fusible else INDEX_WRITES)
    if not is_exact:  # Rounding may put a value on either side of a kink.
        computing, writes = ([x for x in xs if not any(k in x for k in KINKED)] for xs in (EXACT, writes))
        computing = [line.replace("-3e4", "-3") for line in rng.sample(computing, 12)]
        computing += SMOOTH + ([] if fusible else PRODUCTS)
    masks = MASKS if is_exact else [line for line in MASKS if "{0}" not in line]
    families = [computing] * 8 + [VIEWS] * 2 + [writes] * rng.randrange(6) + [masks, INTEGERS]
    families += [RAISING] * (rng.random() < 0.15)
    names, lines = {"t": ["a", "b"], "m": ["m"], "i": ["i"]}, []
    for number in range(rng.randint(3, 12)):
        family = rng.choice(families)
        fields = {"m": rng.choice(names["m"]), "i": rng.choice(names["i"]), "j": rng.choice(names["i"])}
        code = rng.choice(family).format(*rng.choices(names["t"][-4:], k=2), dim=rng.randrange(4), **fields)
        if family is not writes:
            kind = "m" if family is masks else "i" if family is INTEGERS else "t"
            names[kind].append(f"{kind}{number}")
            code = f"{kind}{number} = {code}"
        lines.append(code)
    results = [
        names["t"][-1],
        *rng.choices([*names["t"], *names["m"][1:], *names["i"][1:]], k=rng.randrange(3)),
    ]
    source = "\n    ".join(["def function(a, b, w, m, i):", *lines, f"return {', '.join(results)},"])
    flags = [rng.random() < chance for chance in (0.25, 0.2, 0.08, 0.25)]
    flags[0] &= "attention" not in source  # torch's own kernel turns a row of NaN into zeros at some sizes.
    return Program(seed, source, dtype, is_exact, trains, *flags)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.half().to(x.dtype, copy=True)

    @staticmethod
    def backward(context, gradient):
        return gradient


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _attempt(step):
    """Return what a step gives, or the type of its error."""
    try:
        return step()
    except opcost.FuseError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        if type(error).__name__ == "BackendCompilerFailed":
            raise
        return RuntimeError if isinstance(error, RuntimeError) else type(error)


def _forward(program, function, batch):
    torch.manual_seed(0)
    leaves, arguments = program.arguments(batch)
    with torch.set_grad_enabled(program.trains):
        return leaves, arguments, _attempt(lambda: function(*arguments))


def _seeds(results):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 3, y.shape, generator=generator).to(y.dtype) for y in results]


def observe(program, function, batch, unsaved):
    """Return, by name, all that a caller can see of a call and of its backward passes.

    `unsaved` holds the positions of the arguments and results that eager's backward doesn't read.
    """
    leaves, arguments, results = _forward(program, function, batch)
    seen = {"arguments": [x.detach().clone() for x in arguments]}
    if isinstance(results, type):
        return seen | {"error": results}
    tensors = [*arguments, *results]
    fresh = program.arguments(batch)[1]
    seen |= {
        "random state": torch.rand(()),
        "results": [y.detach().clone() for y in results],
        "versions": [x._version > y._version for x, y in zip(arguments, fresh, strict=True)],
        "strides": [[s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1] for y in results],
        "memory": [list(map(_memory, tensors)).index(_memory(x)) for x in tensors],
        "identity": [[x is y for x in tensors] for y in results],
        "requires_grad": [x.requires_grad for x in tensors],
    }
    roots = list({id(y): y for y in [*results, *arguments[:2]] if y.requires_grad}.values())
    leaves = [x for x in leaves if x.requires_grad]
    if not (roots and leaves):
        return seen
    for at in unsaved:  # As when NumPy refills a buffer.
        tensors[at].untyped_storage().fill_(1)
    hooked = {}
    for at, root in enumerate(roots):
        on_gradient(root, lambda g, at=at: hooked.update({at: g if g is None else g.detach().clone()}))

    def gradients(roots, **options):
        return torch.autograd.grad(roots, leaves, _seeds(roots), allow_unused=True, **options)

    def second_gradients():
        first = [g for g in gradients(roots, create_graph=True) if g is not None and g.requires_grad]
        found = gradients(first) if first else [None] * len(leaves)
        return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]

    seen["gradients"] = _attempt(lambda: gradients(roots, retain_graph=True))
    seen["hooks"] = [hooked.get(at) for at in range(len(roots))]
    if program.seed % 4 == 0 and not program.non_finite:
        seen["second gradients"] = _attempt(second_gradients)
    else:  # Each pass frees what it has used.
        seen |= {
            f"gradients of result {at}": _attempt(lambda y=y: gradients([y])) for at, y in enumerate(roots)
        }
    return seen


def _unsaved(program, batch):
    """Return the positions of the arguments and results whose memory eager autograd doesn't save."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        _, arguments, results = _forward(program, program.function(), batch)
    tensors = [] if isinstance(results, type) else [*arguments, *results]
    return [at for at, x in enumerate(tensors) if _memory(x) not in set(map(_memory, saved))]


def _assert_same(program, name, ours, eager):
    if isinstance(eager, list | tuple) and isinstance(ours, list | tuple):
        for at, pair in enumerate(zip(ours, eager, strict=True)):
            _assert_same(program, f"{name}[{at}]", *pair)
    elif isinstance(eager, torch.Tensor) and isinstance(ours, torch.Tensor):
        is_gradient = "gradients" in name or "hooks" in name
        tolerance = TOLERANCES.get(eager.dtype, 0)
        if program.is_exact and not is_gradient:
            tolerance = min(tolerance, 1e-6)  # A multiply and an add may round once.
        finite = eager.detach().double().nan_to_num(0, 0, 0)
        if is_gradient and program.non_finite:  # Whether 0 * inf turns up depends on the formula.
            ours = ours.where(eager.isfinite(), eager)
        scale = max(1, finite.abs().max().item())
        torch.testing.assert_close(
            ours, eager, rtol=tolerance, atol=tolerance * scale, equal_nan=True, msg=lambda m: f"{name}: {m}"
        )
    else:
        assert type(ours) is type(eager) and ours == eager, f"{name}: {ours!r:.80} for {eager!r:.80}"


def assert_like_eager(program, function, batch):
    unsaved = _unsaved(program, batch) if program.trains and program.seed % 2 else []
    eager, ours = (observe(program, side, batch, unsaved) for side in (program.function(), function))
    assert ours.get("error") == eager.get("error"), f"error: {ours.get('error')} for {eager.get('error')}"
    try:
        _assert_all_same(program, ours, eager)
    except AssertionError as difference:
        # Where eager's backward meets a tensor that was overwritten, ours may give the true gradient.
        for unpack in (_unless_overwritten, lambda saved: saved[0]):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: (x.detach().clone(), x.detach(), x._version), unpack
            ):
                true = observe(program, program.function(), batch, unsaved)
            with suppress(AssertionError):
                return _assert_all_same(program, ours, true)
        true = observe(program, program.truer_function(), batch, unsaved)
        try:
            _assert_same(program, "results", eager.get("results"), true.get("results"))
        except (
            AssertionError
        ):  # Eager has overflowed on inputs past 1e30, where gradients have no stated bound.
            true = {
                name: value for name, value in true.items() if not name.startswith(("gradients", "hooks"))
            }
        with suppress(AssertionError):
            return _assert_all_same(program, ours, true)
        raise difference


def _unless_overwritten(saved):
    """Return the saved tensor with any write through `.data`, or its first values if autograd saw a write."""
    copy, tensor, version = saved
    return tensor if tensor._version == version else copy


def _assert_all_same(program, ours, eager):
    for name, expected in eager.items():
        if name.startswith("gradients of") and isinstance(expected, type):
            break  # An earlier pass has freed a tensor, which ours may not need.
        _assert_same(program, name, ours[name], expected)
        if name == "gradients" and isinstance(expected, type):
            break  # Which hooks run before the error depends on the order of autograd's nodes.


class _Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


class _NotKept(Exception):
    """`accelerate` kept no graph, so a comparison would show nothing."""


def _accelerated(program):
    model = _Model(program.function())
    with pytest.MonkeyPatch.context() as patch:
        fake_machine(patch)
        if isinstance(_attempt(lambda: _plain_step(program, _example(program))), type):
            raise _NotKept
        backward = program.trains and (lambda ys: sum(y.sum() for y in ys if y.requires_grad))
        result = opcost.accelerate(model, _example(program), backward=backward)
    if not result.swaps:
        raise _NotKept(*(left.reason for left in result.left))
    return model


def _example(program):
    a, b, w, *rest = program.arguments(3)[1]
    return *(x.detach().requires_grad_(x.requires_grad).clone() for x in (a, b)), w, *rest


def _plain_step(program, arguments):
    with torch.set_grad_enabled(program.trains):
        results = program.function()(*arguments)
        if program.trains:
            sum((y.sum() for y in results if y.requires_grad), torch.zeros(())).backward()


FRONT_ENDS = {
    "fuse": lambda program: opcost.fuse(program.function()),
    "compile": lambda program: torch.compile(program.function(), backend="opcost", dynamic=program.dynamic),
    "accelerate": _accelerated,
}


def check(seed, front_end):
    """Compare one program with eager torch at several sizes. Return "agrees", or why it can't be judged."""
    program = random_program(seed, fusible=front_end == "fuse")
    batches = (3, 5, 1)[: 3 if program.dynamic or front_end == "accelerate" else 1]
    torch.compiler.reset()
    try:
        function = FRONT_ENDS[front_end](program)
        for batch in batches:
            assert_like_eager(program, function, batch)
    except opcost.FuseError:
        return "refused"
    except _NotKept:
        return "no graph was kept"
    except Exception as error:
        if front_end != "fuse" and not _dynamo_agrees(program, batches):
            return "Dynamo differs"
        raise AssertionError(f"{front_end}: {program}\n{program.source}\n{error}") from error
    return "agrees"


def _dynamo_agrees(program, batches):
    """Return whether Dynamo's own graphs, run by torch, are like eager code."""
    torch.compiler.reset()
    function = torch.compile(program.function(), backend="eager", dynamic=program.dynamic)
    try:
        for batch in batches:
            assert_like_eager(program, function, batch)
    except Exception:
        return False
    return True


def main(first, last, *front_ends):
    outcomes, start = Counter(), time.process_time()
    for seed in range(int(first), int(last)):
        for front_end in front_ends or FRONT_ENDS:
            try:
                outcomes[front_end, check(seed, front_end)] += 1
            except AssertionError as error:
                outcomes[front_end, "DIFFERS"] += 1
                print(error, "\n", flush=True)
    print(dict(outcomes), f"in {time.process_time() - start:.0f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(*sys.argv[1:])
