"""with_transformers.py FOLDER: three steps of transformers' Trainer, of two accumulated batches each."""

import sys
from pathlib import Path

import torch
from network import examples
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

folder = Path(sys.argv[1])
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
model = ViTForImageClassification(
    ViTConfig(image_size=64, patch_size=4, num_labels=4, hidden_dropout_prob=0.1, **sizes)
)
torch.save(model.state_dict(), folder / "before.pt")
# Trainer drops `name` only if it can still read the signature of `forward`.
data = [{"pixel_values": image, "labels": label, "name": 0} for image, label in examples(48)]
arguments = TrainingArguments(
    folder,
    num_train_epochs=1,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    optim="sgd",
    learning_rate=0.1,
    report_to="none",
    disable_tqdm=True,
)
assert Trainer(model, arguments, train_dataset=data).train().global_step == 3
torch.save(model.state_dict(), folder / "after.pt")
