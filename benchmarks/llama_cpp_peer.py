"""llama.cpp as a peer: a transformers Llama written as a GGUF file, and decoded through its C interface."""

import ctypes
from pathlib import Path

import numpy as np
import torch

FORMATS = {"F16": 1, "Q8_0": 7, "Q4_0": 2}  # llama.cpp's numbers for them.


def write(model, folder):
    """Write the model in each format, with llama.cpp's own quantiser. Return each one's bits for a weight."""
    import gguf
    import llama_cpp

    config, source = model.config, f"{folder}/F16.gguf"
    file = gguf.GGUFWriter(source, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # Its rotary embedding pairs neighbours, and not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.detach().to(torch.float16 if weight.dim() == 2 else torch.float32)
        file.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    _silence(llama_cpp)
    for name in ("Q8_0", "Q4_0"):
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = FORMATS[name]
        if llama_cpp.llama_model_quantize(
            source.encode(), f"{folder}/{name}.gguf".encode(), ctypes.byref(options)
        ):
            raise RuntimeError(f"llama.cpp can't write {name}")
    return {
        name: 8 * Path(f"{folder}/{name}.gguf").stat().st_size / model.num_parameters() for name in FORMATS
    }


def _silence(llama_cpp):
    _silence.callback = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(_silence.callback, None)


class Decoder:
    """One sequence in llama.cpp, with its default settings but for the number of threads."""

    def __init__(self, path, vocabulary, longest):
        import llama_cpp

        self._api, self._vocabulary = llama_cpp, vocabulary
        _silence(llama_cpp)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = longest
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(longest, 0, 1)

    def logits(self, tokens, position, every=False):
        """Run tokens from a position on, forgetting any later ones. Give the last one's logits, or all."""
        api, batch = self._api, self._batch
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, position, -1)
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = (
                token,
                position + at,
                1,
                0,
            )
            batch.logits[at] = every or at == len(tokens) - 1
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp failed to decode")
        shape = len(tokens) if every else 1, self._vocabulary
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), shape)

    def generate(self, token, position, count):
        for step in range(count):
            token = int(self.logits([token], position + step).argmax())
