"""Trains a tiny GPT-2 with Hugging Face's Trainer, and resumes from its last checkpoint if it has one."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed
from durabench.integrations.trainer import Trainer
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
config = GPT2Config(
    vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (24, 8))]
arguments = TrainingArguments(
    "checkpoints",
    max_steps=6,
    per_device_train_batch_size=4,
    save_steps=2,
    save_total_limit=2,
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
)
last = get_last_checkpoint("checkpoints") if os.path.isdir("checkpoints") else None
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts).train(resume_from_checkpoint=last)
