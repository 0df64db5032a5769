"""Small configs in local folders, so nothing is downloaded."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import opcost

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 64, "num_key_value_heads": 1, "max_position_embeddings": 32}
IMAGE = {**SMALL, "image_size": 16, "patch_size": 8}
BOTH_HALVES = {"d_model": 16, "vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
}
CONFIGS = {
    "llama": TEXT,
    "mixtral": {**TEXT, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3": {**TEXT, "head_dim": 8},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 64},
    "bert": {**TEXT, "architectures": ["BertForMaskedLM"]},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 64, "n_positions": 32},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 64},
    "bart": BOTH_HALVES,  # It branches on its mask.
    "whisper": {**BOTH_HALVES, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1},
    "vit": IMAGE,
    "clip": {"text_config": TEXT, "vision_config": IMAGE},
    "wav2vec2": {
        **SMALL,
        "conv_dim": [8, 8],
        "conv_stride": [5, 4],
        "conv_kernel": [10, 4],
        "layerdrop": 0.9,
    },
}
# For one token of the Llama: q, k, v and o, then the three of the MLP, in two layers, and the head.
LLAMA_WEIGHTS = 2 * (16 * (16 + 8 + 8 + 16) + 3 * 16 * 32) + 16 * 64
LLAMA_PAIR = 2 * 2 * 16  # Scores and their use, for one pair of tokens in two layers.


def folder(kind, **changes):
    transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes).save_pretrained(kind)
    return f"hf:{kind}"


def test_a_count_needs_only_the_config(cli):
    report = cli.report("count", folder("llama"), "--batch", 3, "--seq", 10)
    assert report.by_module()["model.layers"].macs + report.by_module()["lm_head"].macs == 3 * (
        10 * LLAMA_WEIGHTS + 100 * LLAMA_PAIR
    )
    assert report.macs - report.causal_macs == 3 * 45 * LLAMA_PAIR
    assert (report.setup.device, report.setup.inputs) == ("meta", ("input_ids=3x10:int64",))
    assert cli.report("count", "llama", "--input", "3x10").macs == report.macs


def test_decode_counts_each_token_against_a_growing_cache(cli):
    rows = cli.report("count", folder("llama"), "--seq", 10, "--decode", 3, "--batch", 2).by_module()
    assert rows["model.layers"].macs + rows["lm_head"].macs == 2 * (
        3 * LLAMA_WEIGHTS + (11 + 12 + 13) * LLAMA_PAIR
    )


def test_each_repeat_of_a_profile_starts_from_the_same_cache(cli, machine):
    options = (folder("llama"), "--seq", 10, "--decode", 2)
    with machine.pushed():
        report = cli.report("profile", *options, "--repeats", 2, "--no-remedies")
    assert (report.macs, report.setup.device) == (cli.report("count", *options).macs, "cpu")
    assert not any("run to run" in note for note in report.setup.notes)


def test_the_dtype_is_the_configs_unless_given(cli):
    model = folder("llama", dtype="bfloat16")
    heads = [
        cli.report("count", model, *options).by_module()["lm_head"].bytes
        for options in ([], ["--dtype", "fp32"])
    ]
    assert heads == [size * (32 * 16 + 16 * 64 + 32 * 64) for size in (2, 4)]


@pytest.mark.parametrize(
    ("kind", "options", "inputs"),
    [
        ("bert", "--seq 8 --backward", "input_ids=1x8:int64 labels=1x8:int64"),
        ("bert", "--input 2x8 --input attention_mask=2x8", "input_ids=2x8:int64 attention_mask=2x8:int64"),
        ("mixtral", "--seq 8 --backward", "input_ids=1x8:int64 labels=1x8:int64"),
        ("mixtral", "--seq 8 --decode 2", "input_ids=1x1:int64"),
        ("mamba", "--seq 4 --decode 2", "input_ids=1x1:int64"),
        ("t5", "--seq 8 --input decoder_input_ids=1x4", "input_ids=1x8:int64 decoder_input_ids=1x4:int64"),
        ("t5", "--seq 8 --decode 2", "decoder_input_ids=1x1:int64 encoder_outputs=1x8x16:float32"),
        ("bart", "--seq 8", "input_ids=1x8:int64 decoder_input_ids=1x8:int64"),
        ("bart", "--seq 8 --dtype fp16", "input_ids=1x8:int64 decoder_input_ids=1x8:int64"),
        (
            "bart",
            "--seq 8 --dtype fp16 --decode 2",
            "decoder_input_ids=1x1:int64 encoder_outputs=1x8x16:float16",
        ),
        ("bart", "--seq 8 --input labels=2x4 --backward", "input_ids=2x8:int64 labels=2x4:int64"),
        ("whisper", "--input labels=2x4", "input_features=2x8x20:float32 labels=2x4:int64"),
        ("whisper", "--seq 4 --batch 2", "input_features=2x8x20:float32 decoder_input_ids=2x4:int64"),
        ("vit", "--backward", "pixel_values=1x3x16x16:float32"),
        ("clip", "", "input_ids=1x32:int64 pixel_values=1x3x16x16:float32"),
        ("wav2vec2", "--seq 800 --backward", "input_values=1x800:float32"),
    ],
)
def test_each_family_gets_its_inputs_and_counts_on_meta_as_on_the_cpu(cli, kind, options, inputs):
    meta, cpu = (
        cli.report("count", folder(kind), *options.split(), "--device", device) for device in ("meta", "cpu")
    )
    assert sorted(meta.setup.inputs) == sorted(inputs.split())
    assert meta.macs == cpu.macs > 0
    assert meta.uncounted == cpu.uncounted == {}


def test_a_head_that_the_config_calls_untied_has_its_own_weights(cli):
    model, path = folder("t5"), Path("t5/config.json")
    tied = cli.report("count", model).params
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": False}))
    assert cli.report("count", model).params == tied + 64 * 16


def test_layerdrop_hides_no_layer(cli):
    rows = cli.report("count", folder("wav2vec2"), "--seq", 800, "--backward").by_module()
    assert rows["encoder.layers.0"].macs == rows["encoder.layers.1"].macs > 0


def test_decode_after_speech_has_a_prompt_of_seq(cli):
    short, long = (cli.report("count", folder("whisper"), "--decode", 1, "--seq", n).macs for n in (1, 5))
    assert long - short == 4 * 2 * 16


def test_labels_size_the_decoders_input(cli):
    model = folder("t5", decoder_start_token_id=0)
    rows = cli.report("count", model, "--input", "input_ids=2x8", "--input", "labels=2x3").by_module()
    assert rows["lm_head"].macs == 2 * 3 * 16 * 64
    assert "takes no labels" in cli.error("count", model, "--input", "labels=2x3", "--decode", 1)


def test_decode_after_an_encoder_counts_the_decoders_steps_alone(cli):
    report = cli.report("count", folder("bart"), "--seq", 8, "--decode", 2)
    weights = (4 + 2) * 16 * 16 + 2 * 16 * 32 + 16 * 64  # Cross-attention's keys and values are cached.
    assert report.macs == 2 * weights + 2 * 16 * ((2 + 8) + (3 + 8))
    assert any("1 in the decoder's cache and 8 from the encoder" in note for note in report.setup.notes)


@pytest.mark.parametrize("options", [[], ["--decode", 2]])
def test_a_small_model_that_needs_values_falls_back_to_the_cpu_and_says_so(cli, monkeypatch, options):
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, **_: x if x.sum() > 0 else -x)
    command = ("count", folder("llama"), "--seq", 4, *options)
    status, _, err = cli(*command, "--json", "saved.json")
    assert (status, opcost.load("saved.json").setup.device) == (0, "cpu")
    assert "now runs on the CPU" in err
    assert "add --device cpu" in cli.error(*command, "--device", "meta")
    assert "add --device cpu" in cli.error(*command, "--set", f"vocab_size={2**25}")  # 4 GiB


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(cli):
    model = folder("llama", vocab_size=10**13)
    assert "weights take 1.28 PB" in cli.error("profile", model)


def test_a_model_too_big_to_load(cli):
    shape = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
    report = cli.report(
        "count", folder("llama", **shape, num_hidden_layers=80, vocab_size=128256), "--seq", 4096
    )
    assert report.params == 70_553_706_496


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bert", "--decode 2", "doesn't generate"),
        ("llama", "--decode 2 --backward", "leave out --backward"),
        ("vit", "--seq 8", "takes images"),
        ("vit", "--input pixels=1x3", "takes no pixels"),
        ("vit", "--input 1x3x8x8", "its usual --input is 1x3x16x16"),
        ("gpt2", "--input 1x3x8x8", "batch x tokens"),
        ("gpt2", "--input 8", "batch x tokens"),
        ("gpt2", "--input 1x8 --seq 16", "disagrees"),
        ("gpt2", "--seq 64 --device cpu", "32 positions, so lower --seq"),
    ],
)
def test_a_mistake_gets_one_line(cli, kind, options, message):
    assert message in cli.error("count", folder(kind), *options.split())


def test_a_wrong_name_or_config_gets_one_line(cli):
    assert "check the spelling" in cli.error("count", "hf:./no/such/folder")
    Path("odd").mkdir()
    for text, message in (("{", "can't use odd"), ('{"model_type": "odd"}', "doesn't know the model type")):
        Path("odd/config.json").write_text(text)
        assert message in cli.error("count", "hf:odd")


def test_a_repositorys_code_runs_only_when_asked(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    Path("own").mkdir()
    Path("own/code.py").write_text(
        "import torch, transformers\nopen('mark', 'w').close()\n"
        "class Config(transformers.PretrainedConfig):\n    model_type = 'own'\n    vocab_size = 9\n"
        "class Model(transformers.PreTrainedModel):\n    config_class = Config\n"
        "    def __init__(self, config):\n        super().__init__(config)\n"
        "        self.table = torch.nn.Embedding(9, 4)\n"
        "    def forward(self, input_ids):\n        return self.table(input_ids)\n"
    )
    classes = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    Path("own/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    assert "--trust-remote-code" in cli.error("count", "hf:own")
    assert not Path("mark").exists()
    assert cli.report("count", "hf:own", "--trust-remote-code").params == 36
    assert Path("mark").exists()


def test_a_config_cannot_name_a_kernel_to_fetch(cli):
    model, path = folder("llama"), Path("llama/config.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"attn_implementation": "not a/valid repository"})
    )
    assert "aten.scaled_dot_product_attention" in cli.report("count", model).by_op()


def test_weights_load_from_safetensors_and_never_from_a_pickle(cli, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder("gpt2")[3:])
    )
    torch.save(model.state_dict(), "gpt2/pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    assert cli.report("count", "hf:gpt2", "--device", "cpu").macs > 0
    assert "won't unpickle" in cli.error("count", "hf:gpt2", "--pretrained")
    index = Path("gpt2/model.safetensors.index.json")
    index.write_text(
        json.dumps({"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "pytorch_model.bin")})
    )
    assert "won't unpickle" in cli.error("count", "hf:gpt2", "--pretrained")
    index.unlink()
    model.save_pretrained("gpt2")
    assert "pretrained weights" in cli.output("count", "hf:gpt2", "--pretrained")


@pytest.mark.parametrize("options", [("--seq", 4), ("--decode", 2)], ids=["forward", "decode"])
def test_audio_that_fills_several_windows_is_one_sample(cli, options):
    """This encoder's window is 0.2 s, so each sample of 0.3 s takes two rows of the input."""
    report = cli.report("count", folder("whisper"), "--audio", "300ms", "--batch", 3, *options)
    assert any(text.startswith("decoder_input_ids=6x") for text in report.setup.inputs)
    estimate = report.on("h100")
    assert estimate.samples_per_second == 3 / estimate.seconds
    assert estimate.largest_batch == report.on("h100", batch=6).largest_batch // 2
