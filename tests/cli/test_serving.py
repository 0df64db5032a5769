"""The cache as an engine holds it, and the bound for any implementation, against closed formulas."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import opcost
from tests.cli.test_huggingface import LLAMA_PAIR, LLAMA_WEIGHTS, TEXT, folder
from tests.versions import needs_transformers_5

BF16 = {"dtype": "bfloat16", "max_position_embeddings": 4096}
LATENT = {
    **TEXT,
    **BF16,
    "num_key_value_heads": 2,
    "kv_lora_rank": 12,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 8,
    "first_k_dense_replace": 2,
}


def model_of(kind, **settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    Path(kind).mkdir(exist_ok=True)
    Path(kind, "config.json").write_text(json.dumps({"model_type": kind, **settings}))
    return f"hf:{kind}"


def attention_work(report):
    """The least MACs and bytes of the attention modules' own operators."""
    work = [part for part in report.least_work if part.module.endswith("self_attn")]
    return sum(sum(part.macs.values()) for part in work), sum(part.bytes for part in work)


def test_each_step_reads_each_weight_and_cache_entry_once(cli):
    report = cli.report("count", folder("llama", **BF16), "--seq", 100, "--decode", 3, "--batch", 2)
    estimate = report.on("h100")
    weights = 2 * (LLAMA_WEIGHTS + 5 * 16 + 2 * 16) + 4 * 4  # With the norms, two embeddings and rotary's.
    cache = 2 * (100 + 101 + 102) * 64
    assert estimate.bytes == pytest.approx(3 * weights + cache, abs=3 * 16)  # The token ids are the rest.
    assert estimate.seconds == pytest.approx(estimate.bytes / 3.35e12) and estimate.bound == "memory"
    assert estimate.eager_seconds > report.bytes / 3.35e12 * 0.999 > 2.5 * estimate.seconds
    assert estimate.by_op()["aten.cat"].seconds == 0 < estimate.by_op()["aten.cat"].eager_seconds


def test_generate_reads_the_weights_for_each_token(cli):
    model, _, inputs = opcost.build(folder("llama"), seq=4)
    one, five = (
        opcost.count(model.generate, (), inputs | {"max_new_tokens": n, "min_new_tokens": n}) for n in (1, 5)
    )
    reads = [sum(w.bytes for w in report.least_work if w.module == "lm_head") for report in (one, five)]
    assert reads == [4 * 16 * 64, 5 * 4 * 16 * 64] and five.cache.tokens == 8


@pytest.mark.parametrize("options", [("--seq", 500), ("--seq", 499, "--decode", 1)], ids=["prompt", "decode"])
def test_a_window_keeps_only_its_own_tokens(cli, options):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    sizes = TEXT | BF16 | {"num_hidden_layers": 3, "head_dim": 8, "sliding_window": 16, "layer_types": kinds}
    report = cli.report("count", model_of("gemma3_text", **sizes), *options, "--batch", 3)
    assert report.cache.bytes == report.memory.cache == 3 * 32 * (500 + 2 * 16)
    assert (report.cache.bytes_per_token, report.cache.tokens) == (3 * 32, 500)
    assert "96 bytes a token, 32 past the window of 16" in str(report)


@pytest.mark.parametrize(("dtype", "width"), [("auto", 2), ("fp8", 1), ("NVFP4", 4.5 / 8), ("fp32", 4)])
def test_the_cache_dtype_sizes_memory_and_reads(cli, dtype, width):
    options = (folder("llama", **BF16), "--seq", 1023, "--decode", 1, "--cache-dtype", dtype)
    report = cli.report("count", *options)
    assert report.cache.bytes_per_token == 32 * width
    assert report.memory.cache == pytest.approx(1024 * 32 * width, abs=4)  # Each tensor is in whole bytes.
    assert attention_work(report)[1] == pytest.approx(1023 * 32 * width, abs=4)


def test_the_longest_context_fits_and_one_more_token_does_not(cli):
    card = opcost.Hardware("card", 1e12, 1e12, memory=1e6)

    def served(tokens):
        return cli.report("count", folder("llama", **BF16), "--seq", tokens - 1, "--decode", 1, "--batch", 4)

    estimate = served(9).on(card)
    longest = estimate.longest_context
    assert longest == pytest.approx((1e6 - 2 * estimate.report.params) / (4 * 64), abs=4)
    assert served(longest).on(card).fits and not served(longest + 1).on(card).fits
    assert served(longest).on(card).largest_batch == 4


@needs_transformers_5("in 4, the cache holds the expanded keys")
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_latent_attention_is_never_expanded(cli, implementation):
    model = model_of("deepseek_v3", **LATENT, attn_implementation=implementation)
    report = cli.report("count", model, "--seq", 199, "--decode", 1, "--batch", 3)
    expansion = 12 * 2 * (6 + 8)
    assert report.by_module()["model.layers.0.self_attn.kv_b_proj"].macs == 3 * 200 * expansion
    assert attention_work(report) == (3 * 2 * 2 * 200 * (12 + 4 + 12), 3 * 2 * 199 * 2 * (12 + 4))
    absorbed = [w.macs for w in report.least_work if w.module.endswith("kv_b_proj") and w.macs]
    assert absorbed == [{"bfloat16": 3 * expansion}] * 2
    assert report.cache.bytes_per_token == 2 * 2 * (12 + 4)
    prompt = cli.report("count", model, "--seq", 200)  # For a prompt, expanding is the cheaper form.
    assert attention_work(prompt)[0] == 2 * 2 * (200 * 201 // 2) * (10 + 8)


def test_sparse_attention_counts_and_reads_only_its_top_keys(cli):
    model = model_of("glm_moe_dsa", **LATENT, index_topk=16, index_n_heads=2, index_head_dim=8)
    pairs = sum(min(query + 1, 16) for query in range(100))
    for device in ("meta", "cpu"):
        report = cli.report("count", model, "--seq", 100, "--device", device)
        assert report.by_op()["aten.scaled_dot_product_attention"].unmasked_macs == 2 * 2 * pairs * (10 + 8)
        assert not any("no values to read" in note for note in report.setup.notes)
    step = cli.report("count", model, "--seq", 999, "--decode", 1)
    macs, read = attention_work(step)
    assert macs == 2 * 2 * 16 * (12 + 4 + 12) and read == pytest.approx(2 * 16 * 2 * (12 + 4), abs=2)
    assert step.cache.bytes_per_token == 2 * 2 * (12 + 4 + 8)  # With the indexer's keys.


def test_attention_to_the_best_blocks_counts_and_reads_only_their_keys(cli):
    sizes = {"num_hidden_layers": 1, "layer_types": ["minimax_m3_sparse"], "mlp_layer_types": ["dense"]}
    sizes |= {"num_attention_heads": 4, "head_dim": 8, "rotary_dim": 4, "dense_intermediate_size": 32}
    sizes |= {"index_n_heads": 1, "index_head_dim": 8, "index_block_size": 4, "index_topk_blocks": 2}
    model = model_of("minimax_m3_vl_text", **TEXT | BF16 | sizes)
    macs, read = attention_work(cli.report("count", model, "--seq", 399, "--decode", 1))
    assert macs == 4 * 8 * (8 + 8) and read == pytest.approx(8 * 2 * (8 + 8), abs=2)


def test_a_table_of_experts_pooled_keys_and_keys_that_are_values(cli):
    sizes = {"head_dim": 16, "qk_rope_head_dim": 4, "q_lora_rank": 8, "o_groups": 1, "o_lora_rank": 8}
    sizes |= {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "num_hash_layers": 1,
    }
    sizes |= {
        "compress_ratios": [0, 4],
        "sliding_window": 8,
        "index_topk": 4,
        "index_n_heads": 2,
        "index_head_dim": 8,
    }
    report = cli.report("count", model_of("deepseek_v4", **TEXT | BF16 | sizes), "--seq", 64)
    assert report.params - report.active_params == 2 * 6 * 3 * 16 * 32
    assert report.cache.bytes_per_token == 2 * (2 * 16 + (16 + 8) // 4)
    window, chosen = (
        sum(seen(query + 1) for query in range(64))
        for seen in (lambda n: min(n, 8), lambda n: min(n // 4, 4))
    )
    assert attention_work(report)[0] == 2 * 32 * (2 * window + chosen)


def test_linear_attention_has_a_fixed_state(cli):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 4}
    sizes = TEXT | BF16 | heads | {"linear_value_head_dim": 4, "head_dim": 8, "num_key_value_heads": 2}
    model = model_of("qwen3_5_text", **sizes, layer_types=["linear_attention", "full_attention"])
    short, long = (cli.report("count", model, "--seq", n, "--decode", 1).cache for n in (8, 80))
    state = 4 * 2 * 4 * 4 + 2 * 4 * (3 * 2 * 4)  # A float32 matrix for each head, and the convolution's taps.
    assert (short.state_bytes, long.state_bytes, long.bytes_per_token) == (state, state, 64)
    assert cli.report("count", model, "--decode", 1, "--tp", 2).cache.state_bytes == state // 2
    # The layer's loop over a prompt would have 16,384 turns.
    huge = cli.report("count", model, "--seq", "1M", "--decode", 1).cache
    assert (huge.state_bytes, huge.tokens) == (state, 2**20 + 1)


def test_the_bound_lets_ranks_share_what_transformers_leaves_whole(cli):
    sizes = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "num_key_value_heads": 2}
    model = model_of("jamba", **TEXT | BF16 | sizes, use_mamba_kernels=False)
    if not getattr(transformers.AutoConfig.from_pretrained("jamba"), "base_model_tp_plan", None):
        pytest.skip("this transformers has no plan for it")
    whole, half = (cli.report("count", model, "--decode", 1, "--tp", ranks) for ranks in (1, 2))
    name = "model.layers.0.mamba.in_proj"
    assert whole.by_module()[name].macs == half.by_module()[name].macs == 16 * 64
    assert [w.macs for w in half.least_work if w.module == name] == [{"bfloat16": 16 * 64 // 2}]
    assert whole.cache.state_bytes == 2 * half.cache.state_bytes


def test_an_engine_runs_a_long_prompt_in_chunks(cli):
    report = cli.report("count", folder("llama", **BF16, vocab_size=4096), "--seq", "16k", "--batch", 2)
    chunk, sequence = 2048 * 2 * (16 + 4096), 16384 * 64
    weights = report.memory.weights
    estimate = report.on(opcost.Hardware("card", 1e12, 1e12, memory=weights + chunk + 10 * sequence))
    assert estimate.peak_bytes == weights + chunk + 2 * sequence < report.peak_bytes / 10
    assert (estimate.fits, estimate.largest_batch, estimate.longest_context) == (True, 10, 5 * 16384)


@torch.no_grad()
def test_a_chunk_holds_tokens_also_where_the_weight_is_on_the_left():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).eval()
    model.model.norm.register_forward_hook(lambda norm, _, y: y + (norm.weight[None] @ y[0].T).sum())
    report = opcost.count(model, torch.zeros(1, 32, dtype=torch.int64))
    assert report.cache.chunk_bytes == 2048 * 4 * (16 + 64)  # The head's input and output.


def test_a_config_that_training_left_without_a_cache_is_served_with_one(cli):
    model = folder("llama", **BF16, use_cache=False)
    assert cli.report("count", model).cache.bytes_per_token == 64
    assert cli.report("count", model, "--set", "use_cache=false").cache is None


@pytest.mark.parametrize("options", [["--device", "meta"], ["--device", "cpu"], ["--checkpointing"]])
def test_attention_written_as_products_has_the_fused_bound(cli, options):
    fused, written = (
        cli.report("count", folder("llama"), "--seq", 20, "--set", f"attn_implementation={name}", *options)
        for name in ("sdpa", "eager")
    )
    assert written.unmasked_macs == written.macs
    assert written.on("h100").macs == fused.on("h100").macs == fused.unmasked_macs


def test_a_backward_pass_skips_what_a_written_mask_hides():
    def attend(q, k, v):
        scores = (q @ k.mT).masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -torch.inf)
        return scores.softmax(-1) @ v

    operands = tuple(torch.randn(2, 8, 4, requires_grad=True) for _ in range(3))
    assert opcost.count(attend, operands, backward=True).on("h100").macs == 3 * 2 * 36 * (4 + 4)


def test_tokens_that_choose_independently_share_experts(cli):
    def read(batch):
        report = cli.report("count", folder("mixtral"), "--decode", 1, "--batch", batch)
        return sum(work.bytes for work in report.least_work if ".experts" in work.module)

    every = 4 * 2 * 4 * 3 * 16 * 32
    assert [read(batch) for batch in (1, 2, 3)] == [every * (1 - 0.5**batch) for batch in (1, 2, 3)]


@needs_transformers_5("in 4, experts are linear layers")
def test_a_router_that_picks_one_expert_at_a_time_has_them_all_active(cli):
    model = model_of("phimoe", **TEXT, num_local_experts=8, num_experts_per_tok=2)
    report = cli.report("count", model, "--decode", 1)
    assert report.params - report.active_params == 2 * 6 * 3 * 16 * 32
    assert sum(w.bytes for w in report.least_work if ".experts" in w.module) == 4 * 2 * 2 * 3 * 16 * 32


def test_an_expert_with_no_tokens_reads_no_weights():
    expert = torch.nn.Linear(64, 64)
    assert opcost.count(expert, torch.ones(0, 64)).on("h100").bytes == 0


def test_experts_that_all_run_on_every_token_have_a_sparse_bound(cli):
    sizes = TEXT | {"num_local_experts": 4, "intermediate_size_mlp": 32, "head_dim": 8}
    report = cli.report("count", model_of("llama4_text", **sizes), "--seq", 8)
    least = sum(sum(work.macs.values()) for work in report.least_work if work.module.endswith(".experts"))
    assert least == 2 * 8 * 3 * 16 * 32 == report.by_module()["model.layers.0.feed_forward.experts"].macs // 2


def test_key_value_heads_are_replicated_over_more_ranks(cli):
    model = folder("llama", **BF16, num_attention_heads=8, num_key_value_heads=2, head_dim=8)
    whole, two, eight = (
        cli.report("count", model, "--decode", 1, *more) for more in ([], ["--tp", 2], ["--tp", 8])
    )
    assert whole.cache.bytes_per_token == 2 * two.cache.bytes_per_token == 2 * eight.cache.bytes_per_token
    assert eight.by_module()["model.layers.0.self_attn.k_proj"].macs == 16 * 8
    assert eight.params == whole.params


def test_values_narrower_than_keys_are_split_by_their_heads(cli):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 12, "v_head_dim": 8}
    model = model_of("mimo_v2_flash", **TEXT | BF16 | heads, n_routed_experts=8, moe_intermediate_size=16)
    whole, half = (cli.report("count", model, "--decode", 1, "--tp", ranks).cache for ranks in (1, 2))
    assert whole.bytes_per_token == 2 * half.bytes_per_token == 2 * (2 + 4) * (12 + 8)


def test_a_built_decoder_keeps_no_graph(cli):
    report = opcost.count(*opcost.build(folder("llama"), seq=8, decode=2))
    assert report.saved_bytes == 0 and report.cache.tokens == 10


@needs_transformers_5("in 4, experts are linear layers")
@pytest.mark.parametrize(
    ("options", "rows", "batches", "exchanged"),
    [("--ep 4", 16, 4, 3 / 4), ("--ep 2 --tp 2", 8, 1, 0), ("--ep 4 --tp 2", 8, 2, 1 / 2)],
)
def test_ep_gives_a_rank_its_experts_and_their_tokens(cli, options, rows, batches, exchanged):
    model, ranks = folder("mixtral", num_key_value_heads=2), int(options.split()[1])
    whole, part = (cli.report("count", model, "--seq", 8, *more.split()) for more in ("", options))
    assert part.by_module()["model.layers.0.mlp.experts"].macs == rows * 3 * 16 * 32
    assert (part.params, part.active_params) == (whole.params, whole.active_params)
    assert (part.setup.ranks, part.setup.data_ranks) == (ranks, batches)
    sent = sum(c.sent_bytes for c in part.collectives if c.kind == "all_to_all")
    assert sent == 2 * 2 * rows * 16 * 4 * exchanged
    if "--tp" not in options:
        assert whole.memory.weights - part.memory.weights == 4 * 2 * 3 * 3 * 16 * 32


@needs_transformers_5("in 4, rotary positions take a product too")
def test_the_answer_comes_first_everywhere(cli):
    options = ("count", folder("llama"), "--seq", 8, "--decode", 1, "--on", "h100")
    text = cli.output(*options, "--html", "r.html", "--md", "r.md", "--json", "r.json")
    notebook = opcost.load("r.json").on("h100")._repr_html_()
    for shown in (text, Path("r.html").read_text("utf-8"), Path("r.md").read_text("utf-8"), notebook):
        places = [shown.index(words) for words in ("fits: ", "Any code", "This code", "Assumes", "lm_head")]
        assert places == sorted(places)
    assert text.index("Assumes") < text.index("FLOPs")
    assert opcost.load("r.json").macs == LLAMA_WEIGHTS + 9 * LLAMA_PAIR
