"""The meter in transformers' Trainer, on a small Llama with random weights."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import opcost


def main(steps=20):
    config = LlamaConfig(
        vocab_size=1000, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (256, 64))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, max_steps=steps, logging_steps=5, disable_tqdm=True)
        trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=data)
        trainer.add_callback(opcost.transformers_callback(trainer))
        trainer.train()


if __name__ == "__main__":
    main()
