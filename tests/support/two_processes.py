"""The script that each process of `launch_two_processes` runs."""

import json
import sys
from pathlib import Path

from transformers import Trainer

import hf_dwm
from tests.support.data import SMALL_TRIGGER_OPTIONS, make_synthetic_dataset
from tests.support.models import (
    make_training_arguments,
    to_model_input,
    to_tensor_rows,
    train_tiny_classifier,
)

output_directory = Path(sys.argv[1])
data = make_synthetic_dataset(160, seed=1)
dataset_key = hf_dwm.create_dataset_key(data, **SMALL_TRIGGER_OPTIONS)
dataset_key.save(output_directory / "dataset.key")
model = train_tiny_classifier(data)
key = hf_dwm.create_model_key(model, data, candidates=32, marks=4, queries=256, psnr=22)
key.save(output_directory / "model.key")
arguments = make_training_arguments(output_directory, per_device_train_batch_size=16)
Trainer(
    model, arguments, train_dataset=to_tensor_rows(data), callbacks=[hf_dwm.WatermarkCallback(key)]
).train()
result = {
    "processes": arguments.world_size,
    "keys": [dataset_key.fingerprint, key.fingerprint],
    "weights": model.classifier.weight.sum().item(),
    "verdict": hf_dwm.verify(model, key, processor=to_model_input).verdict,
}
(output_directory / f"{arguments.process_index}.json").write_text(json.dumps(result))
