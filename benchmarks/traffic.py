"""Count the hits and misses of mixed traffic after one example, through the libraries that people serve with.

    python benchmarks/traffic.py [SERVICE ...] [--on-miss capture]
    python benchmarks/traffic.py --singles    # on an idle machine

The weights are trained ones from the Hugging Face hub, except YOLO's, which are random. Each answer is
compared with the original model's.
"""

import argparse
from functools import partial

import numpy as np
import torch
import transformers

import opcost
from opcost.measure.timers import HostTimer, compare
from opcost.trials.values import parts_of

TEXTS = [" ".join(["The quick brown fox jumps."] * (1 + number % 5)) for number in range(40)]
BATCHES = [TEXTS[:1], TEXTS[:2], TEXTS[3:4], TEXTS[:33], TEXTS[::5], ["Hi"], [""]]
DECODINGS = [{}, {"do_sample": True}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}]
SHORT = {"min_new_tokens": 4, "max_new_tokens": 4}


def encode():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return partial(model.encode, TEXTS[:32]), [partial(model.encode, texts) for texts in (*BATCHES, "One")]


def rerank():
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    calls = [partial(model.predict, [("Which animal?", text) for text in texts]) for texts in BATCHES]
    return calls[1], calls


def pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = transformers.pipeline("text-classification", name, device="cpu")
    return partial(classify, TEXTS[0]), [partial(classify, texts, batch_size=8) for texts in BATCHES]


def generations(model, inputs):
    """Return each way of decoding on each of the inputs."""
    return [partial(model.generate, **each, **SHORT, **how) for each in inputs for how in DECODINGS]


def chat():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenize = partial(
        tokenizer.apply_chat_template, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    inputs = [tokenize([[{"role": "user", "content": text}] for text in texts]) for texts in BATCHES[:3]]

    def two_turns():
        first = model.generate(**inputs[0], **SHORT, return_dict_in_generate=True)
        tokens = torch.cat([first.sequences, inputs[2]["input_ids"]], dim=1)
        return model.generate(
            tokens, attention_mask=torch.ones_like(tokens), past_key_values=first.past_key_values, **SHORT
        )

    calls = generations(model, inputs)
    return calls[0], [*calls, two_turns]


def t5():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    calls = generations(model, [tokenizer(texts, padding=True, return_tensors="pt") for texts in BATCHES[:3]])
    return calls[len(DECODINGS) - 1], calls


def whisper():
    extract = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    tones = [np.sin(np.arange(16000 * seconds) * 0.1 * seconds) for seconds in (1, 3)]
    inputs = [extract(sounds, sampling_rate=16000, return_tensors="pt") for sounds in (tones[:1], tones)]
    hows = {"num_beams": 3}, {}, {"temperature": 0.7}
    calls = [
        partial(model.generate, **each, **SHORT, **how, language="en") for each in inputs for how in hows
    ]
    return calls[0], calls


def yolo():
    from ultralytics import YOLO

    model, generator = YOLO("yolo11n.yaml"), np.random.default_rng(0)
    shapes = [(1, 480, 640), (1, 480, 640), (1, 640, 480), (2, 320, 320), (1, 480, 640)]
    batches = [list(generator.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in shapes]

    def predict(images):
        return [found.boxes.data for found in model.predict(images, verbose=False)]

    calls = [partial(predict, images) for images in batches]
    return calls[0], calls


SERVICES = {service.__name__: service for service in (encode, rerank, pipeline, chat, t5, whisper, yolo)}


def answers(traffic):
    """Return each call's arrays and numbers, with the same seed for sampling."""
    found = []
    for call in traffic:
        torch.manual_seed(0)
        parts = (part for _, part in parts_of(call(), ""))
        found.append([np.asarray(p) for p in parts if isinstance(p, torch.Tensor | np.ndarray | float)])
    return found


def agree(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in pairs)


def time_singles():
    """Time one sentence on the graph that a batch's example gave, and on one that was captured for it."""
    (batch, (single, *_)), (_, (own, *_)), (_, (eager, *_)) = (encode() for _ in range(3))
    results = [opcost.accelerate(example, freeze=True, on_miss="raise") for example in (batch, own)]
    timings = compare([single, own, eager], HostTimer(), budget=10, max_rounds=1000)
    if not all(result.hits for result in results):
        print("A graph wasn't kept, so its row is eager's.")
    for label, timing in zip(("After a batch example", "After its own", "Eager"), timings, strict=True):
        print(f"{label}: {timing.median * 1e3:.2f} ms")


def parse_options(doc, names, switch, meaning):
    """Parse a serving benchmark's command line: which of the names to run, --on-miss and one switch."""
    parser = argparse.ArgumentParser(description=doc.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--on-miss", default="warn", choices=("warn", "capture"))
    parser.add_argument(switch, action="store_true", help=meaning)
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(names)}")
    options.names = options.names or list(names)
    return options


@torch.no_grad()
def main():
    options = parse_options(__doc__, SERVICES, "--singles", "time single sentences instead")
    if options.singles:
        time_singles()
        return
    for name in options.names:
        example, traffic = SERVICES[name]()
        result = opcost.accelerate(example, on_miss=options.on_miss)
        if not result.swaps:
            print(f"{name}: {result}", flush=True)
            continue
        ours = answers(traffic)
        result.undo()
        agreeing = sum(map(agree, ours, answers(traffic)))
        counts = f"{result.hits} hits, {sum(result.misses.values())} misses"
        print(f"{name}: {len(traffic)} requests, {agreeing} as the original's, {counts}", flush=True)
        for reason, count in result.misses.items():
            print(f"  {count}: {reason}", flush=True)


if __name__ == "__main__":
    main()
