"""Small models from transformers, built from their configurations alone."""

import torch
import transformers as hf

_SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2}
_ENCODER = {**_SIZES, "num_attention_heads": 4, "intermediate_size": 64}
_DECODER = {**_ENCODER, "num_key_value_heads": 2}
_WHISPER = {
    "vocab_size": 96,
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
}
_T5 = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}

BUILDERS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**_ENCODER)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_T5)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**_WHISPER)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER, num_local_experts=4)),
    "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(**_SIZES, state_size=4)),
}
BATCH, TOKENS = 2, 8


def build(name, device="cpu"):
    """A model and its keyword arguments."""
    with torch.device(device):
        ids = torch.randint(2, 96, (BATCH, TOKENS))
        inputs = {"input_features": torch.randn(BATCH, 8, 20)} if name == "whisper" else {"input_ids": ids}
        if name in ("t5", "whisper"):
            inputs["decoder_input_ids"] = ids
        return BUILDERS[name](), inputs
