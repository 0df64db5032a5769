"""Speed and accuracy in 8 and 4 bits: encoders against ONNX Runtime, and decoders against llama.cpp.

The weights are trained ones, but for the slow case, a decoder of 1 B.
Errors are measured on other text than the example.
"""

import copy
import os
import tempfile
from functools import cache, partial
from pydoc_data.topics import topics

import torch
import transformers

import opcost
from benchmarks import llama_cpp_peer, runner
from benchmarks.workers import race, started

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
ENCODERS = {
    "MiniLM-L6 1x16": (MINILM, 1, 16),
    "MiniLM-L6 8x128": (MINILM, 8, 128),
    "BERT-base 1x128": (BERT, 1, 128),
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, SHORT, LONG, TOKENS = 128, 16, 2048, 32
TRAINED, RANDOM = "SmolLM2-135M", "Llama 1B"
TASKS = {"prompt": PROMPT, "generating": TOKENS, "after 2,048": TOKENS}  # and the tokens of each
OUR_DECODERS = {
    "opcost bfloat16": (torch.bfloat16, {"freeze": True}),
    "opcost int8": (torch.bfloat16, {"quantize": "int8"}),
    "opcost int4": (torch.bfloat16, {"quantize": "int4"}),
    "opcost int8, float32 model": (torch.float32, {"quantize": "int8"}),
    "opcost int4, float32 model": (torch.float32, {"quantize": "int4"}),
}


@cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def tokens_of(name, topic, batch, length):
    """Prose from Python's reference manual, as token ids."""
    ids = tokenizer_of(name)(" ".join(topics[topic].split()), verbose=False).input_ids
    return torch.tensor(ids[: batch * length]).view(batch, length)


class HiddenStates(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)

    def forward(self, ids):
        return self.model(ids).last_hidden_state


def our_encoder(case, options):
    name, *sizes = ENCODERS[case]
    model = HiddenStates(name).eval()
    if options is not None:
        opcost.accelerate(model, tokens_of(name, "types", *sizes), on_miss="capture", **options)
    return lambda: partial(torch.inference_mode()(model), tokens_of(name, "execmodel", *sizes))


def onnx_encoder(case, folder):
    """ONNX Runtime's dynamic int8, by channel. Without VNNI it has the reduced range that it then needs."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic

    from opcost.backends.cpu.target import host

    onnxruntime.disable_telemetry_events()
    name, *sizes = ENCODERS[case]
    ids, paths = tokens_of(name, "execmodel", *sizes), [f"{folder}/{step}.onnx" for step in range(3)]
    torch.onnx.export(
        HiddenStates(name).eval(), (ids,), paths[0], opset_version=20, external_data=False, verbose=False
    )
    quant_pre_process(paths[0], paths[1], skip_symbolic_shape=True)
    is_reduced = host().x86 and not host().has("avx512vnni")
    quantize_dynamic(*paths[1:], op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=is_reduced)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(paths[2], options, ["CPUExecutionProvider"])
    return lambda: lambda: session.run(None, {"ids": ids.numpy()})[0]


def measure_encoder(case, rounds):
    with tempfile.TemporaryDirectory() as folder:
        setups = {
            "eager": (our_encoder, (case, None)),
            "opcost frozen": (our_encoder, (case, {"freeze": True})),
            "opcost int8": (our_encoder, (case, {"quantize": "int8"})),
            "ONNX Runtime int8": (onnx_encoder, (case, folder)),
        }
        with started(setups) as workers:
            figures = runner.summarise(race({name: worker.ask for name, worker in workers.items()}, rounds))
    exact = torch.from_numpy(workers["eager"].result)
    for name, worker in workers.items():
        figures[name]["error"] = float((torch.from_numpy(worker.result) - exact).norm() / exact.norm())
    return figures


def decoder(name, dtype):
    if name == TRAINED:
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype).eval()
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 49152}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes, **heads)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def text(length):
    return tokens_of(SMOLLM, "specialnames", 1, length)


def write_files(name, folder):
    """Write llama.cpp's files. Give their bits for a weight, and the float32 logits of a trained model."""
    model = decoder(name, torch.float32 if name == TRAINED else torch.float16)
    bits = llama_cpp_peer.write(model, folder)
    return bits, all_logits(model) if name == TRAINED else None


@torch.no_grad()
def all_logits(model):
    return model(tokens_of(SMOLLM, "execmodel", 1, 512), use_cache=False).logits[0].float().numpy()


def our_decoder(name, contender, tasks):
    dtype, options = OUR_DECODERS[contender]
    model, example = decoder(name, dtype), tokens_of(SMOLLM, "types", 1, 64)
    if name != TRAINED and "quantize" in options:  # The error of random weights says nothing.
        options = options | {"tolerance": 10}

    def generate(ids, count, **given):
        settings = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **given)

    def after(length):
        """Return a call that generates from a full cache, whose tensors it leaves as they are."""
        ids = text(length + 1)
        cache = generate(ids[:, :-1], 1, return_dict_in_generate=True).past_key_values

        def call():
            own = copy.copy(cache)
            own.layers = [copy.copy(layer) for layer in cache.layers]
            generate(ids, TOKENS, past_key_values=own)

        return call

    result = opcost.accelerate(
        generate, (example, 32 if name == TRAINED else 3), on_miss="capture", **options
    )
    if not result.swaps:
        raise RuntimeError(str(result))
    found = result.quantization
    bits = 8 * found.bytes_after * dtype.itemsize / found.bytes_before if found else 16
    calls = {"accuracy": lambda: (bits, all_logits(model) if name == TRAINED else None)}
    calls |= {"prompt": partial(generate, text(PROMPT), 1), "generating": after(SHORT)}
    if "after 2,048" in tasks:
        calls["after 2,048"] = after(LONG)
    return lambda: calls


def their_decoder(name, path, bits, tasks):
    short, long = (llama_cpp_peer.Decoder(path, 49152, size) for size in (512, LONG + 256))
    ids, other = text(LONG + 1)[0].tolist(), tokens_of(SMOLLM, "execmodel", 1, 512)[0].tolist()
    logits = short.logits(other, 0, every=True).copy() if name == TRAINED else None
    if "after 2,048" in tasks:
        long.logits(ids[:LONG], 0)
    return lambda: {
        "accuracy": lambda: (bits, logits),
        "prompt": partial(short.logits, ids[:PROMPT], 0),
        "generating": partial(short.generate, ids[SHORT], SHORT, TOKENS),
        "after 2,048": partial(long.generate, ids[LONG], LONG, TOKENS),
    }


def accuracy(exact, logits):
    """The mean KL divergence, and the share of top choices that agree."""
    expected, found = (torch.from_numpy(each).double().log_softmax(-1) for each in (exact, logits))
    divergence = (expected.exp() * (expected - found)).sum(-1).mean()
    agreement = (expected.argmax(-1) == found.argmax(-1)).double().mean()
    return {"divergence": float(divergence), "agreement": float(agreement)}


def measure_decoder(name, rounds):
    tasks = list(TASKS) if name == TRAINED else ["prompt", "generating"]
    with tempfile.TemporaryDirectory() as folder:
        bits, exact = write_files(name, folder)
        setups = {
            f"llama.cpp {kind}": (their_decoder, (name, f"{folder}/{kind}.gguf", bits[kind], tasks))
            for kind in llama_cpp_peer.FORMATS
        }
        for label in OUR_DECODERS:
            if name == TRAINED or "float32" not in label:
                setups[label] = our_decoder, (name, label, tasks)
        with started(setups) as workers:
            turns = {(label, task): partial(workers[label].ask, task) for task in tasks for label in workers}
            times = runner.summarise(race(turns, rounds))
    figures = {}
    for label, worker in workers.items():
        own_bits, logits = worker.result
        figures[label] = {"bits": own_bits} | {task: times[label, task] for task in tasks}
        if name == TRAINED:
            figures[label] |= accuracy(exact, logits)
    return figures


def measure(case, rounds):
    return measure_encoder(case, rounds) if case in ENCODERS else measure_decoder(case, rounds)


def encoder_table(results):
    rows = []
    for case, figures in results.items():
        ours, theirs = figures["opcost int8"], figures["ONNX Runtime int8"]
        times = [runner.milliseconds(each["seconds"]) for each in figures.values()]
        speedup = runner.ratio(theirs["seconds"] / ours["seconds"])
        rows.append([case, *times, speedup, f"{ours['error']:.1%}", f"{theirs['error']:.1%}"])
    header = ["Model", "Eager", "opcost frozen", "opcost int8", "ONNX Runtime int8", "Speedup over it"]
    return runner.table([*header, "opcost's error", "ONNX Runtime's"], rows)


def decoder_table(name, contenders):
    header = [f"{name}, tokens a second", "Bits", "Prompt", "Generating"]
    if name == TRAINED:
        header += ["After 2,048", "KL divergence", "Same top choice"]
    rows = []
    for label, figures in sorted(contenders.items(), key=lambda item: -item[1]["bits"]):
        rates = [
            f"{tokens / figures[task]['seconds']:,.0f}" for task, tokens in TASKS.items() if task in figures
        ]
        cells = [label, f"{figures['bits']:.3g}", *rates]
        if name == TRAINED:
            cells += [f"{figures['divergence']:.2g}", f"{figures['agreement']:.1%}"]
        rows.append(cells)
    return runner.table(header, rows)


def tables(results):
    encoders = {case: figures for case, figures in results.items() if case in ENCODERS}
    decoders = [decoder_table(name, figures) for name, figures in results.items() if name not in ENCODERS]
    return [encoder_table(encoders), *decoders] if encoders else decoders


if __name__ == "__main__":
    peers = "transformers", "onnxruntime", "llama-cpp-python"
    runner.run("quantized", __doc__, [*ENCODERS, TRAINED], measure, tables, peers=peers, slow_cases=[RANDOM])
