"""The benchmark: tensors of 256 MB, against eager torch, torch.compile and a copy on the device."""

from functools import partial

import torch

from opcost.benchmark.cases import CASES
from opcost.benchmark.timing import KernelBenchmark, time_in_turns, timed
from opcost.measure.timers import TimingPair
from tools.gpu.kernels import as_tuple

BYTES, WIDTH, CHANNELS = 2**28, 4096, 256
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "sigmoid", "mish", "swiglu"]
ROW_KERNELS = ["users_norm", "layer_norm", "rms_norm", "softmax", "var_mean", "group_norm"]
WITH_BACKWARD = ["users_norm", "layer_norm", "softmax", "gelu"]
# A kernel under these is marked as slow. They are what a well-made one reaches on an H100.
SHARE_OF_COPY = dict.fromkeys(ACTIVATIONS, 0.9) | dict.fromkeys(ROW_KERNELS, 0.85)
USERS_NORM_OVER_EAGER = 3


def judge(cell, timings, moved, copied):
    """`moved` is the bytes of a forward call's operands and results, and `copied` those of the copy."""
    ours = timings["opcost"]
    found = {
        "microseconds": {name: timing.median * 1e6 for name, timing in timings.items()},
        "spreads": {name: timing.spread / timing.median for name, timing in timings.items()},
        "share_of_copy": None if cell.backward else moved / ours.median / (copied / timings["copy"].median),
        "over_eager": timings["eager"].median / ours.median,
        "over_compile": timings["compile"].median / ours.median if "compile" in timings else None,
    }
    behind = {
        "copy": not cell.backward and found["share_of_copy"] < SHARE_OF_COPY[cell.name],
        "eager": cell.backward and cell.name == "users_norm" and found["over_eager"] < USERS_NORM_OVER_EAGER,
        "compile": "compile" in timings and TimingPair(ours, timings["compile"]).wins,
    }
    return found | {"behind": [peer for peer, flag in behind.items() if flag]}


def measure(cell, compiler):
    case, operands = CASES[cell.name], cell.operands()
    x = operands[0].detach()
    moved = sum(tensor.nbytes for tensor in (*operands, *as_tuple(case.ours(*operands))))
    contenders = {
        "opcost": cell.timed(case.ours, operands),
        "eager": cell.timed(case.torchs, operands),
        "copy": timed(partial(torch.empty_like(x).copy_, x), cell.device),
    }
    notes = {"shape": cell.shape}
    try:
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *args: case.torchs(*args), backend=compiler, dynamic=False, fullgraph=True
        )
        contender = cell.timed(compiled, operands)
        contender(1)
        contenders["compile"] = contender
    except Exception as error:  # the other figures are still worth having
        notes["compile_error"] = f"{type(error).__name__}: {error}"
    return notes | judge(cell, time_in_turns(contenders, rounds=15), moved, 2 * x.nbytes)


def checks(device, rehearsal):
    def cell(name, dtype, backward):
        rows = 2 * CHANNELS if rehearsal else BYTES // WIDTH // getattr(torch, dtype).itemsize
        leading = (rows // CHANNELS, CHANNELS) if "channels" in CASES[name].operands else (rows,)
        return KernelBenchmark(name, (*leading, 8 if rehearsal else WIDTH), dtype, backward, device)

    cells = [
        cell(name, dtype, backward)
        for dtype in ("float32", "bfloat16")
        for backward, names in ((False, SHARE_OF_COPY), (True, WITH_BACKWARD))
        for name in names
        if not rehearsal or (name, dtype) == ("users_norm", "float32")
    ]
    compiler = "eager" if rehearsal else "inductor"
    return {f"{c.name} {c.dtype}" + " +backward" * c.backward: partial(measure, c, compiler) for c in cells}


def table(rows):
    def show(value, form):
        return f"{'-' if value is None else format(value, form):>11}"

    titles = ("us", "of copy", "x eager", "x compile")
    yield f"{'kernel':30}" + "".join(f"{title:>11}" for title in titles) + "  slow against"
    for name, row in rows.items():
        figures = show(row["microseconds"]["opcost"], ".0f") + show(row["share_of_copy"], ".0%")
        figures += show(row["over_eager"], ".2f") + show(row["over_compile"], ".2f")
        verdict = ", ".join(row["behind"]) or "-"
        yield f"{name:30}{figures}  {verdict}" + " (torch.compile failed)" * ("compile_error" in row)
