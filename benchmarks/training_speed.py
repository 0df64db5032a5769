"""Time a training step under torch.compile, with opcost's back end and with Inductor. Use an idle machine."""

from functools import partial

import torch
import torchvision
import transformers
from torch.nn import functional as F

from benchmarks import models, runner
from benchmarks.workers import race, started
from opcost.loaders.demo import TinyTransformer

BACKENDS = {"eager": None, "opcost": "opcost", "Inductor": "inductor"}
LOSSES = 5  # the first steps, whose losses are compared


def _demo():
    tokens = torch.randint(96, (32, 64))
    return TinyTransformer(), tokens, tokens


def _gpt2():
    model, (tokens,) = models.gpt2()
    return model, tokens, tokens


def _bert():
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**models.MINILM))
    return models.FirstResult(model, "input_ids"), models.texts(8, 128)[0], torch.arange(8) % 2


def _vision(name, side):
    model, (images,) = models.on_images(torchvision.models.get_model(name), 8, side)
    return model, images, torch.arange(8)


TRAINED = {
    "The demo model 32x64": _demo,
    "GPT-2 1x128": _gpt2,
    "MiniLM-L6 8x128": _bert,
    "ResNet-18 8x3x64x64": partial(_vision, "resnet18", 64),
    "EfficientNet-B0 8x3x224x224": partial(_vision, "efficientnet_b0", 224),
}


def training_step(name, backend):
    torch.manual_seed(0)
    model, x, target = TRAINED[name]()
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 1e-3), []
    run = torch.compile(model, backend=backend) if backend else model

    def step():
        loss = F.cross_entropy(run(x).flatten(0, -2), target.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    def first_steps():
        """The first call gives a loss curve, and each later one is a step."""
        if not losses:
            torch.manual_seed(1)
            losses.extend(step() for _ in range(LOSSES))
            return losses
        return step()

    return lambda: first_steps


def measure(name, rounds):
    with started({label: (training_step, (name, backend)) for label, backend in BACKENDS.items()}) as workers:
        figures = runner.summarise(race({label: worker.ask for label, worker in workers.items()}, rounds))
    for label, worker in workers.items():
        losses = zip(worker.result, workers["eager"].result, strict=True)
        figures[label]["drift"] = max(abs(loss / expected - 1) for loss, expected in losses)
    return figures


def tables(results):
    rows = []
    for name, figures in results.items():
        eager = figures["eager"]["seconds"]
        speedups = [runner.ratio(eager / figures[label]["seconds"]) for label in ("opcost", "Inductor")]
        rows.append([name, runner.milliseconds(eager), *speedups, f"{figures['opcost']['drift']:.1g}"])
    return [runner.table(["Model", "Eager", "opcost", "Inductor", "opcost's drift"], rows)]


if __name__ == "__main__":
    runner.run("training_speed", __doc__, TRAINED, measure, tables)
