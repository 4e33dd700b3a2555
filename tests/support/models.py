"""A tiny classifier, and its training with a plain Trainer."""

import tempfile

import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainingArguments


class TinyClassifier(nn.Module):
    def __init__(self, class_count=4):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 24, 5, 2, 2), nn.BatchNorm2d(24), nn.ReLU()),
            *(nn.Conv2d(24, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
        )
        self.classifier = nn.Linear(32 * 16, class_count)

    def forward(self, pixel_values, labels=None):
        logits = self.classifier(self.body(pixel_values))
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def to_model_input(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def to_tensor_rows(dataset):
    return [
        {"pixel_values": to_model_input(row["image"]), "labels": row["label"]} for row in dataset
    ]


def make_training_arguments(output_directory, **overrides):
    defaults = {
        "max_steps": 250,
        "per_device_train_batch_size": 32,
        "learning_rate": 5e-3,
        "use_cpu": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }
    return TrainingArguments(str(output_directory), **defaults | overrides)


def train_tiny_classifier(dataset):
    torch.manual_seed(0)
    model = TinyClassifier()
    with tempfile.TemporaryDirectory() as directory:
        Trainer(
            model,
            make_training_arguments(directory, max_steps=40),
            train_dataset=to_tensor_rows(dataset),
        ).train()
    return model
