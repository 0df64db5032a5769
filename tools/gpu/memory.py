"""`report.memory` against what torch's allocator hands out on the device."""

from functools import partial
from itertools import accumulate

import torch

import opcost
from tools.gpu import zoo

TOLERANCE = 0.1  # A count leaves out kernels' workspaces.


def peak_growth(run, device):
    """The most bytes that `run` holds at once, beyond those that were held when it began."""
    if device == "cpu":
        with torch.profiler.profile(profile_memory=True) as profile:
            run()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    run()
    return torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before


def _counted(name, trains, device, tiny):
    """A warm run's report, the run itself, and the bytes of each kind that rest between runs."""
    model, x = zoo.build(name, device, tiny)
    if x.dim() == 4:  # In the other layout, cuDNN's workspace holds transposed copies of whole images.
        model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))
    optimizer = torch.optim.AdamW(model.train(trains).parameters(), foreach=True)
    x = torch.cat([x] * 16) if tiny else x[: len(x) // 2].clone()

    def run():
        with torch.set_grad_enabled(trains):
            loss = model(x).square().mean()
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    run()
    with opcost.Counter(model) as counter:
        run()
    resting = {
        "weights": sum(t.nbytes for t in (*model.parameters(), *model.buffers())),
        "optimizer": sum(t.nbytes for entry in optimizer.state.values() for t in entry.values()),
        "input": x.nbytes,
    }
    return counter.report, run, resting


def peak(name, trains, device, tiny):
    report, run, resting = _counted(name, trains, device, tiny)
    real, memory = sum(resting.values()) + peak_growth(run, device), report.memory
    for kind in ("weights", "optimizer"):
        assert abs(memory[kind] - resting[kind]) <= 0.01 * resting[kind], f"{memory}, but {resting}"
    assert abs(memory.total - real) <= TOLERANCE * real, (
        f"{memory.total:,} bytes are counted, and {real:,} used"
    )
    return {"counted": dict(memory), "allocated": real, "ratio": memory.total / real}


def checks(device, rehearsal):
    # On a CPU the profiler's records hold oneDNN's copies of images, which no count sees.
    names = zoo.BUILT_IN[:1] if rehearsal else zoo.BUILT_IN
    return {
        name + ", training" * trains: partial(peak, name, trains, device, rehearsal)
        for name in names
        for trains in (False, True)
    }
