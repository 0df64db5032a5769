"""Count the hits and misses of mixed traffic after one example, through the libraries that people serve with.

The weights are trained ones from the Hugging Face hub, except YOLO's, which are random. Each answer is
compared with the original model's.
"""

from functools import partial

import numpy as np
import torch
import transformers

import opcost
from benchmarks import runner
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


SERVICES = {
    "sentence-transformers' `encode`, MiniLM": encode,
    "A cross-encoder's `predict`, MiniLM": rerank,
    "A transformers pipeline, DistilBERT": pipeline,
    "Chat, SmolLM2-135M": chat,
    "`generate`, T5-small": t5,
    "`generate`, Whisper-tiny": whisper,
    "ultralytics' `predict`, YOLO11n": yolo,
}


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


@torch.no_grad()
def measure(name, rounds):
    example, traffic = SERVICES[name]()
    result = opcost.accelerate(example)
    if not result.swaps:
        raise RuntimeError(str(result))
    ours = answers(traffic)
    result.undo()
    agreeing = sum(map(agree, ours, answers(traffic)))
    return {
        "requests": len(traffic),
        "agreeing": agreeing,
        "hits": result.hits,
        "misses": dict(result.misses),
    }


def tables(results):
    rows = []
    for name, figures in results.items():
        counts = figures["requests"], figures["agreeing"], figures["hits"], sum(figures["misses"].values())
        rows.append([name, *map(str, counts)])
    return [runner.table(["Service", "Requests", "Same answers", "Hits", "Misses"], rows)]


if __name__ == "__main__":
    runner.run("traffic", __doc__, SERVICES, measure, tables, peers=["transformers"])
