"""Time each feature through the API and the CLI, beside its alternative, on generated inputs.

An input is SIDE:ROWS:CLASSES. Times are in seconds. Short ones are medians, and those of slow
alternatives are extrapolated from a subset.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import timm
import torch
from benchmark_callback import measure_overhead
from benchmark_marking import create_benchmarks, measure_write_seconds
from benchmark_training import compare_throughput
from benchmark_verification import benchmark_endpoint, benchmark_local_model
from common import measure_medians, measure_seconds
from heat_map import create_analyzer, measure_error_rate
from PIL import Image

import hf_dwm
from hf_dwm.data.images import LOW_RESOLUTION_SIDE, encode_image
from hf_dwm.utils.device import get_device, use_fast_precision

DEFAULT_INPUTS = ["32:1000:2", "32:100000:200", "224:1000:2", "224:100000:200"]
# Narcissus, which Chen et al. follow: 200 epochs of Tiny-ImageNet and the target class, and then
# 1,000 epochs of trigger optimization over that class.
PAPER_TRAINING_IMAGES = 200 * 105_000
PAPER_OPTIMIZATION_IMAGES = 1000 * 5000


def generate_dataset(side, row_count, class_count):
    """Each image is its class's color plus low-frequency noise."""
    rng = np.random.default_rng(0)
    colors, labels = rng.integers(60, 196, (class_count, 3)), np.arange(row_count) % class_count
    format_name = "PNG" if side <= LOW_RESOLUTION_SIDE else "JPEG"

    def generate_file(label):
        pixels = (colors[label] + rng.normal(0, 30, (8, 8, 3))).clip(0, 255)
        image = Image.fromarray(pixels.astype(np.uint8)).resize((side, side), Image.BICUBIC)
        return {"bytes": encode_image(image, format_name, compress_level=1)}

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(class_count))
    columns = {"image": list(map(generate_file, labels)), "label": labels}
    return datasets.Dataset.from_dict(columns, features)


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def measure_cli_seconds(*arguments):
    return measure_seconds(run_python, "-m", "hf_dwm", *arguments)


def estimate_paper_seconds(side):
    model = timm.create_model("resnet18_32px" if side <= LOW_RESOLUTION_SIDE else "resnet18")
    model.to(get_device(), memory_format=torch.channels_last)
    pixels = torch.rand(32, 3, side, side).to(get_device(), memory_format=torch.channels_last)

    def run_backward_pass():
        with use_fast_precision(get_device()):
            loss = model(pixels).float().square().mean()
        loss.backward()
        loss.item()  # Synchronizes with the device.

    def measure_seconds_per_image():
        return min(measure_seconds(run_backward_pass) for _ in range(3)) / len(pixels)

    training_seconds = PAPER_TRAINING_IMAGES * measure_seconds_per_image()
    model.requires_grad_(False)
    pixels.requires_grad_()
    return training_seconds + PAPER_OPTIMIZATION_IMAGES * measure_seconds_per_image()


def benchmark_key_creation(source, side, key_path):
    return {
        "api": measure_seconds(hf_dwm.create_dataset_key, source),
        "cli": measure_cli_seconds("keygen", source, "--key", key_path),
        "first_paper": estimate_paper_seconds(side),
    }


def benchmark_marking(source, dataset, key):
    run_cli = partial(run_python, "-m", "hf_dwm", "mark", source, "--key", key.path, "--out")
    benchmarks = create_benchmarks(source, key) | {
        "cli": partial(measure_write_seconds, run_cli),
        "watermark": partial(measure_seconds, hf_dwm.watermark, dataset, key),
    }
    return measure_medians(benchmarks, 5)


def benchmark_heat_map(source, model, key_path):
    analyzer = create_analyzer(model, source)
    seconds_per_frequency = measure_seconds(measure_error_rate, analyzer.evaluator, (1, 1), 1.0)
    return {
        "api": measure_seconds(analyzer.compute_heat_map),
        "cli": measure_cli_seconds("keygen", source, "--model", model, "--key", key_path),
        "exhaustive": seconds_per_frequency * np.prod(analyzer.evaluator.shape),
    }


def train_suspect(dataset, backbone, side, directory):
    """Train mostly at 64 px, which is cheap. A heat map needs a model above chance."""
    train = partial(hf_dwm.train, batch_size=16)
    subset = dataset.take(min(len(dataset), 3000))
    options = {"image_size": 64, "epochs": 3, "learning_rate": 0.05 if side <= 64 else None}
    model = train(subset, directory / "64", model=backbone, **options).folder
    if side > 64:
        model = train(subset.take(480), directory / "model", model=str(model), epochs=1).folder
    return model


def run_benchmarks(side, row_count, class_count, directory):
    source, dataset = directory / "data", generate_dataset(side, row_count, class_count)
    dataset.to_parquet(source / "train.parquet")
    backbone, step_count, callback_row_count = (
        ("resnet10t", 150, 3000)
        if side <= LOW_RESOLUTION_SIDE
        else ("timm/resnet18.a1_in1k", 12, 480)
    )
    yield "keygen", benchmark_key_creation(source, side, directory / "key")
    key = hf_dwm.Key.load(directory / "key")
    yield "mark", benchmark_marking(source, dataset, key)
    yield "train_images_per_second", compare_throughput(dataset, backbone, side, step_count)
    model = train_suspect(dataset, backbone, side, directory)
    cli_seconds = measure_cli_seconds("verify", model, "--key", key.path)
    yield "verify", benchmark_local_model(str(model), key, [8, 32]) | {"cli": cli_seconds}
    yield "endpoint", benchmark_endpoint(key)
    yield "heat_map", benchmark_heat_map(source, model, directory / "model.key")
    model_key = hf_dwm.Key.load(directory / "model.key")
    subset = dataset.take(min(row_count, callback_row_count))
    yield "callback", measure_overhead(subset, model_key, backbone, 0.6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=DEFAULT_INPUTS)
    for name in parser.parse_args().inputs:
        with tempfile.TemporaryDirectory() as directory:
            for feature, results in run_benchmarks(*map(int, name.split(":")), Path(directory)):
                rounded = {label: round(float(value), 3) for label, value in results.items()}
                print(json.dumps({"input": name, "feature": feature, **rounded}), flush=True)
    import_seconds = measure_seconds(run_python, "-c", "import hf_dwm")
    print(json.dumps({"help": measure_cli_seconds("--help"), "import": import_seconds}))


if __name__ == "__main__":
    main()
