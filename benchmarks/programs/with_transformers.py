"""A fine-tune with Hugging Face's Trainer, which evaluates and saves as it goes."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def fine_tune(callbacks, epochs):
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (1200, 32))]
    sizes = {"vocab_size": 2000, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    arguments = TrainingArguments(
        "output",
        num_train_epochs=epochs,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=100,
        save_total_limit=1,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:32],
        callbacks=callbacks,
    ).train()
