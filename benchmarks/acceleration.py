"""Measure the graph in training, on new shapes, in generation and on two threads. Use an idle machine.

python benchmarks/acceleration.py                    # every part
python benchmarks/acceleration.py training shapes
"""

import argparse
import copy
import os
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import model_peers
import models
import torch
import torchvision
import transformers
from torch.nn import functional as F
from workers import Worker, race

import opcost
from opcost.graph.observed import Watcher
from opcost.loaders.demo import TinyTransformer
from opcost.measure.timers import HostTimer, compare, take_turns

PRODUCTS = {"mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu"}
THREADS, LOSSES = 2, 5


def twin_of(model):
    """A copy on the same weights, so that neither pushes the other's out of the cache."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def medians(*calls, seconds=3.0, rounds=5):
    return [timing.median for timing in compare(calls, HostTimer(), budget=seconds, min_rounds=rounds)]


def eager_share_outside_products(run):
    with torch.profiler.profile() as profile, torch.profiler.record_function("pass"):
        run()
    totals = {row.key.removeprefix("aten::"): row.cpu_time_total for row in profile.key_averages()}
    return 1 - sum(totals.get(name, 0.0) for name in PRODUCTS) / totals["pass"]


class StepTotals(Watcher):
    """Adds up the time of the graph's steps, apart for those that are products with their epilogues."""

    def __init__(self):
        self.products = self.others = 0.0

    @contextmanager
    def around(self, step):
        start = time.perf_counter()
        yield
        if getattr(step, "kind", "") in ("product", "convolution", "attention"):
            self.products += time.perf_counter() - start
        else:
            self.others += time.perf_counter() - start


def our_seconds_outside_products(run, seconds):
    """A plain run's time outside products, found by difference, as watching adds Python between steps."""
    found = []
    for _ in range(5):
        totals = StepTotals()
        with totals.watching():
            run()
        found.append(totals)
    products, others = (statistics.median(getattr(s, part) for s in found) for part in ("products", "others"))
    return max(seconds - products, others)


def report_outside(name, eager_run, our_run):
    before, after = medians(eager_run, our_run)
    outside = before * statistics.median(eager_share_outside_products(eager_run) for _ in range(3))
    left = our_seconds_outside_products(our_run, after)
    print(
        f"{name:22}{before / after:5.2f}x eager; outside products {1e3 * outside:.3g} ms, "
        f"now {1e3 * left:.3g} ms: {1 - left / outside:.0%} gone",
        flush=True,
    )


@torch.no_grad()
def outside():
    """How much of the time outside products, convolutions and attention (and their epilogues) is gone."""
    for name in models.chosen(())[:7]:
        plain, args = models.build(name)
        opcost.accelerate(model := twin_of(plain), args)
        report_outside(name, partial(plain, *args), partial(model, *args))


def first_call():
    """The first call under torch.compile, beside Dynamo's capture alone. model_speed.py has Inductor's."""
    for name in models.chosen(())[:7]:
        seconds = []
        for backend in ("eager", "opcost"):
            with tempfile.TemporaryDirectory() as folder:
                worker = Worker(partial(model_peers.compiled, backend=backend), (name, folder), THREADS)
                worker.close()
            seconds.append(worker.first_seconds)
        print(f"{name:22}Dynamo alone {seconds[0]:.1f} s, with opcost {seconds[1]:.1f} s", flush=True)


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
    "demo 32x64": _demo,
    "GPT-2 1x128": _gpt2,
    "MiniLM-L6 8x128": _bert,
    "ResNet-18 8x3x64x64": partial(_vision, "resnet18", 64),
    "EfficientNet-B0, batch 8": partial(_vision, "efficientnet_b0", 224),
}


def training_step(name, backend, folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    torch.manual_seed(0)
    model, x, target = TRAINED[name]()
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 1e-3), []
    run = torch.compile(model, backend=backend) if backend else model

    def step():
        loss = F.cross_entropy(run(x).flatten(0, -2), target.flatten())
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss.item()

    def first_steps():
        """The first call gives a loss curve, and each later one is a step."""
        if not losses:
            torch.manual_seed(1)
            losses.extend(step() for _ in range(LOSSES))
            return losses
        return step()

    return lambda: first_steps


def training():
    """A step of forward, backward and SGD, in train mode."""
    for name in TRAINED:
        with tempfile.TemporaryDirectory() as folder:
            workers = {
                b: Worker(training_step, (name, b, folder), THREADS) for b in ("", "opcost", "inductor")
            }
            eager, ours, inductor = (
                t.median for t in race({b: w.ask for b, w in workers.items()}, 9).values()
            )
            for worker in workers.values():
                worker.close()
        drift = max(abs(a / b - 1) for a, b in zip(workers["opcost"].result, workers[""].result, strict=True))
        print(
            f"{name:26}eager {1e3 * eager:.0f} ms; opcost {eager / ours:.2f}x, "
            f"Inductor {eager / inductor:.2f}x; {LOSSES} losses within {drift:.0e} of eager's; "
            f"first steps {workers['opcost'].first_seconds:.0f} s "
            f"and {workers['inductor'].first_seconds:.0f} s",
            flush=True,
        )


@torch.no_grad()
def shapes():
    """MiniLM on 200 shapes that never repeat, and on each of them for a second time."""
    plain, _ = models.build("MiniLM-L6 8x128")
    opcost_result = opcost.accelerate(model := twin_of(plain), example := models.texts(4, 48))
    sizes = random.Random(0).sample(
        [(batch, length) for batch in range(2, 7) for length in range(8, 88)], 200
    )

    def seconds(call, args):
        start = time.perf_counter()
        call(*args)
        return time.perf_counter() - start

    totals = [0.0] * 3
    for size in sizes:
        args = models.texts(*size)
        totals = [
            total + seconds(call, args) for total, call in zip(totals, (plain, model, model), strict=True)
        ]
    before, after = medians(partial(plain, *example), partial(model, *example))
    print(
        f"new shapes {totals[0] / totals[1]:.2f}x eager, the one shape 4x48 {before / after:.2f}x; "
        f"a new shape's first call takes "
        f"{1e3 * (totals[1] - totals[2]) / len(sizes):.2f} ms more than its second; "
        f"misses {opcost_result.misses}"
    )


@torch.no_grad()
def generation():
    """SmolLM2-135M: 32 tokens after a prompt of 16, and a prompt of 128."""
    prompt, long_prompt = torch.randint(1000, (1, 16)), torch.randint(1000, (1, 128))
    options = {"do_sample": False, "max_new_tokens": 32}
    wide = models.smollm2(torch.float32)
    for plain in (wide, models.smollm2(torch.bfloat16)):
        model, start = twin_of(plain), time.perf_counter()
        result = opcost.accelerate(model.generate, prompt, options | {"max_new_tokens": 3})
        spent, runs = (
            time.perf_counter() - start,
            [partial(m.generate, prompt, **options) for m in (plain, model)],
        )
        same = torch.equal(runs[0](), runs[1]())
        weights = torch.ones(sum(p.nbytes for p in plain.parameters()) // 4)
        firsts = [partial(m.generate, prompt, do_sample=False, max_new_tokens=1) for m in (plain, model)]
        *whole, read = medians(*runs, *firsts, weights.sum, rounds=3)
        before, after = ((total - first) / 31 for total, first in zip(whole[:2], whole[2:], strict=True))
        prompts = [partial(m.generate, long_prompt, do_sample=False, max_new_tokens=1) for m in (wide, model)]
        eager_prompt, our_prompt = medians(*prompts)
        print(
            f"{plain.dtype}: accelerate took {spent:.0f} s; same tokens: {same}; misses {result.misses}\n"
            f"  generate {whole[0] / whole[1]:.2f}x eager; "
            f"a token {1e3 * before:.1f} ms, now {1e3 * after:.1f} ms "
            f"({before / after:.2f}x), which is {after / read:.2f} reads of the weights\n"
            f"  prompt of 128: {1e3 * our_prompt:.0f} ms, {eager_prompt / our_prompt:.2f}x eager in float32"
        )
        if plain is wide:
            report_outside("  generate", *(partial(run, max_new_tokens=8) for run in runs))


@torch.no_grad()
def threads():
    """Two threads against one, with frozen weights."""
    for name in ("BERT-base 1x128", "ResNet-50"):
        model, args = models.build(name)
        result = opcost.accelerate(model, args, freeze=True)

        def turn(count, model=model, args=args):
            torch.set_num_threads(count)
            return medians(partial(model, *args), seconds=0, rounds=1)[0]

        one, two = map(
            statistics.median, take_turns([partial(turn, 1), partial(turn, 2)], lambda t: len(t[0]) >= 9)
        )
        print(f"{name:22}{one / two:.2f}x; misses {result.misses}", flush=True)
    torch.set_num_threads(THREADS)


PARTS = {part.__name__: part for part in (outside, first_call, training, shapes, generation, threads)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    wanted = parser.parse_args().parts or list(PARTS)
    if unknown := set(wanted) - PARTS.keys():
        parser.error(f"no part named {', '.join(sorted(unknown))}")
    torch.set_num_threads(THREADS)
    for word in wanted:
        print(f"\n{PARTS[word].__doc__}")
        PARTS[word]()
