"""Time one sentence through `encode` on the graphs that a batch's example gave, and on its own example's."""

import torch

import opcost
from benchmarks import runner, traffic
from opcost.measure.timers import HostTimer, compare

LABELS = "After a batch", "After one sentence", "Eager"


@torch.no_grad()
def measure(name, rounds):
    services = [traffic.encode() for _ in LABELS]
    singles = [requests[0] for _, requests in services]
    batch_example = services[0][0]
    for example in (batch_example, singles[1]):
        result = opcost.accelerate(example, freeze=True, on_miss="raise")
        if not result.swaps:
            raise RuntimeError(str(result))
    timings = compare(singles, HostTimer(), min_rounds=rounds, max_rounds=rounds)
    return runner.summarise(dict(zip(LABELS, timings, strict=True)))


def tables(results):
    rows = [
        [name, *(runner.milliseconds(figures[label]["seconds"]) for label in LABELS)]
        for name, figures in results.items()
    ]
    return [runner.table(["Model", *LABELS], rows)]


if __name__ == "__main__":
    runner.run("single_speed", __doc__, ["MiniLM"], measure, tables, peers=["transformers"], rounds=300)
