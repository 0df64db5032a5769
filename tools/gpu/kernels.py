"""The kernels' results: the contract, the library at real sizes, and more than 2^31 elements."""

import itertools
from functools import partial

import torch

import opcost
from opcost.benchmark.cases import CASES
from tests.backends.cuda import checks as device_checks
from tests.backends.cuda.planning import Kernels
from tests.functional import contract
from tests.fusion import random_graphs
from tools.gpu.workers import Skipped

CHECKS = contract.CHECKS | device_checks.CHECKS
# Rows that share a tile, fill a program's registers, loop, and are shared between programs.
ROWS = [(2051, 100), (2051, 768), (515, 8192), (67, 32768), (520, 50257), (3, 1_000_003)]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def _named(name, device):
    CHECKS[name](device)


def contract_checks(device, rehearsal):
    names, seeds = (list(CHECKS)[::40], 1) if rehearsal else (CHECKS, 40)
    checks = {name: partial(_named, name, device) for name in names}
    return checks | {
        f"random_graph[{seed}]": partial(random_graphs.check, seed, device) for seed in range(seeds)
    }


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def with_gradients(function, operands, incoming):
    """The results, and then each operand's gradient."""
    leaves = [x.detach().requires_grad_() for x in operands]
    results = as_tuple(function(*leaves))
    return [*(y.detach() for y in results), *torch.autograd.grad(results, leaves, incoming)]


def assert_near(found, true, dtype):
    """Beside the largest true value. The contract has the fine bounds; this finds misplaced work."""
    assert found.shape == true.shape, f"shape {tuple(found.shape)}, not {tuple(true.shape)}"
    error = ((found.to(true.dtype) - true).abs().max() / true.abs().max()).item()
    assert error <= TOLERANCES[dtype], f"off by {error:.3g} of the largest value"


def library_kernel(name, shape, dtype, device):
    """Our kernel runs, agrees with torch in float64, and gives the same bits twice."""
    case = CASES[name]
    torch.manual_seed(1)  # not the operands' seed: a norm has no gradient along its own input
    operands = case.make(shape, dtype, torch.device(device))
    with Kernels() as kernels:
        case.ours(*operands)
    assert kernels.seen, "torch's operators ran in place of a kernel"
    incoming = [torch.randn_like(y) for y in as_tuple(case.torchs(*operands))]
    first, second = (with_gradients(case.ours, operands, incoming) for _ in range(2))
    truth = with_gradients(case.torchs, [x.double() for x in operands], [g.double() for g in incoming])
    for found, again, true in zip(first, second, truth, strict=True):
        assert_near(found, true, dtype)
        assert torch.equal(found, again), "two runs differ"


def library_checks(device, rehearsal):
    settings = [(name, (8, 64, 520), dtype) for name, dtype in zip(CASES, itertools.cycle(TOLERANCES))]
    settings += itertools.product(["layer_norm", "softmax"], ROWS, [torch.float32, torch.bfloat16])
    settings += [(name, ROWS[1], torch.float32) for name in ("var_mean_first", "softmax_first", "swish")]
    if rehearsal:
        settings = [("layer_norm", (5, 24), torch.float32), ("var_mean", (5, 24), torch.bfloat16)]
    return {
        f"{name}[{'x'.join(map(str, shape))}, {dtype}]": partial(library_kernel, name, shape, dtype, device)
        for name, shape, dtype in settings
    }


def huge_tensor(rows, width, device):
    """Elementwise, by row and over everything, against torch on a slice of the rows at a time."""
    dtype, step = torch.bfloat16, rows // 64 + 1
    if device != "cpu" and torch.cuda.mem_get_info(device)[0] < 12 * rows * width:
        raise Skipped(f"it needs {12 * rows * width / 1e9:.0f} GB of free memory")
    torch.manual_seed(0)
    x, g = (torch.randn(rows, width, dtype=dtype, device=device) for _ in range(2))
    weight = torch.randn(width, dtype=dtype, device=device)
    slices = [slice(start, start + step) for start in range(0, rows, step)]
    for name, parameters in (("silu", []), ("users_norm", [weight])):
        y, slope, *totals = with_gradients(CASES[name].ours, [x, *parameters], [g])
        sums = [0] * len(totals)
        for part in slices:
            operands = [tensor.float() for tensor in (x[part], *parameters)]
            true, true_slope, *terms = with_gradients(CASES[name].torchs, operands, [g[part].float()])
            assert_near(y[part], true, dtype)
            assert_near(slope[part], true_slope, dtype)
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        for found, true in zip(totals, sums, strict=True):
            assert_near(found, true, dtype)
        del y, slope
    # Statistics that miss the end are now far off. The norm comes first, as it rounds a mean of 8 coarsely.
    x[-step:] += 8
    mean, square = (sum(x[part].double().pow(n).sum() for part in slices) / x.numel() for n in (1, 2))
    for found, true in zip(opcost.functional.var_mean(x), (square - mean**2, mean), strict=True):
        assert_near(found, true, dtype)
    return {"elements": x.numel()}


def huge_checks(device, rehearsal):
    # No power of two, so that an offset which wraps round lands in another column.
    shape = (70, 24) if rehearsal else (2**31 // 4104 + 9000, 4104)
    return {"over 2^31 elements": partial(huge_tensor, *shape, device)}
