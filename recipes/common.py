"""Helpers of the recipes: arguments, timing, and resumable steps with JSON results."""

import argparse
import json
import logging
import time
from dataclasses import asdict
from pathlib import Path
from statistics import median

import small_models  # noqa: F401  Registers the 32 px networks with timm.
import torch

import hf_dwm
from hf_dwm.cli.allocator import configure_allocator
from hf_dwm.data.sources import DatasetSelection, open_source
from hf_dwm.evaluation.robustness import evaluate_model
from hf_dwm.statistics.correction import DEFAULT_ALPHA
from hf_dwm.utils.device import get_device


def create_parser(description, default_dataset="uoft-cs/cifar10", run_name=None):
    configure_allocator()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_dwm").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("dataset", nargs="?", default=default_dataset, help="a Hub id or a path")
    if run_name:
        parser.add_argument("--out", type=Path, default=Path("runs") / run_name)
    return parser


def open_dataset(dataset, **selection):
    return open_source(dataset, DatasetSelection(**selection), streaming=False)


def run_step(directory, name, compute_result):
    """Print the result called `name`, computing and saving it unless an earlier run has."""
    path = directory / f"{name}.json"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        start_time = time.perf_counter()
        result = compute_result()
        result["seconds"] = round(time.perf_counter() - start_time, 1)
        result["device"] = f"{get_device()}, {torch.get_num_threads()} thread(s)"
        path.write_text(json.dumps(result, default=str))
    result = json.loads(path.read_text())
    print(json.dumps({"step": str(directory / name), **result}), flush=True)


def run_training_step(directory, name, dataset, **options):
    """Train the model `directory / name` unless an earlier run has, and return that path."""
    run_step(directory, name, lambda: asdict(hf_dwm.train(dataset, directory / name, **options)))
    return directory / name


def measure_seconds(function, *args, **kwargs):
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def measure_medians(benchmarks, round_count=3):
    """Return each benchmark's median. They are interleaved, so that load affects all equally."""
    rounds = [[benchmark() for benchmark in benchmarks.values()] for _ in range(round_count)]
    return dict(zip(benchmarks, map(median, zip(*rounds, strict=True)), strict=True))


def verify_from_labels(suspect, key):
    report = hf_dwm.verify(suspect, key, labels_only=True)
    return {
        "verdict": report.verdict,
        "p_value": report.p_value,
        "queries": report.queries,
        "success_rate": round(report.success_rate, 3),
        "decoy_rate": round(report.decoy_rate, 3),
    }


def evaluate_attack(attack, context, key, held_out_split):
    """Return the verdict from labels, and the accuracy, of the model that `attack` produces."""
    return asdict(evaluate_model(attack(context), key, held_out_split, DEFAULT_ALPHA))
