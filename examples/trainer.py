"""`transformers.Trainer` on every rank: a tiny GPT-2 learns to count.

Needs `pip install transformers accelerate`, and downloads nothing.
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import torchfoo as tfoo


@tfoo.parallelize(world_size=torch.cuda.device_count() or 2)
def train(model, data):
    arguments = TrainingArguments(
        "trainer-output",
        max_steps=100,
        learning_rate=1e-2,
        logging_steps=25,
        save_strategy="no",
        report_to="none",
        ddp_find_unused_parameters=False,
        use_cpu=tfoo.current_device().type == "cpu",
    )
    Trainer(model, arguments, train_dataset=data).train()
    return model


torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
runs = [torch.arange(first, first + 8) for first in range(56)]
model = train(GPT2LMHeadModel(config), [{"input_ids": run, "labels": run} for run in runs])

logits = model.cpu().eval()(torch.tensor([[10, 11, 12]])).logits
print("after 10, 11, 12 comes", logits[0, -1].argmax().item())
