"""One epoch of Hugging Face's Trainer, whose compute_metrics keeps every evaluation's logits."""

from tempfile import TemporaryDirectory

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from memguard.transformers import MemGuard

all_logits = []


def compute_metrics(result):
    all_logits.append(result.predictions)  # the leak
    return {"mean_logit": result.predictions.mean()}


rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (48, 32))]
config = GPT2Config(vocab_size=1000, n_embd=32, n_layer=1, n_head=2, use_cache=False)

with TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        eval_strategy="steps",
        eval_steps=2,
        report_to=[],
        use_cpu=True,
    )
    Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:16],
        compute_metrics=compute_metrics,
        callbacks=[MemGuard()],
    ).train()
