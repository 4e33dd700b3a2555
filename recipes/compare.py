"""Compare hf_dwm's two trigger methods and eight baselines on one suspect, from labels alone.

Each --round is one training run. Its entries, as in `twins:125:hard=1:budget=8`, share that suspect
on disjoint rows: keep methods with the same trigger apart. Without --round, each method gets a
run at 25 and at 125 rows. Finished rounds are skipped, and --effort 0.01 is a smoke test.
"""

import ast
import secrets
import shutil
import time
from functools import partial

import datasets
import numpy as np
import torch
from baselines import BASELINES
from baselines.context import BenchmarkContext
from common import create_parser, open_dataset, run_step, run_training_step, verify_from_labels
from PIL import Image

import hf_dwm
from hf_dwm.data.images import decode_image, encode_image
from hf_dwm.evaluation.visibility import measure_visibility
from hf_dwm.suspects.local import load_model

TRIGGER_METHODS = ("neutral", "class-aligned")


def to_pixels(images):
    return images.detach().mul(255).round().byte().permute(0, 2, 3, 1).numpy()


def create_dataset(context, pixels, labels):
    class_label = datasets.ClassLabel(names=list(context.classes))
    features = datasets.Features(image=datasets.Image(), label=class_label)

    def create_split(pixels, labels):
        files = [encode_image(Image.fromarray(image), "PNG", compress_level=1) for image in pixels]
        columns = {"image": [{"bytes": data} for data in files], "label": labels.tolist()}
        return datasets.Dataset.from_dict(columns, features)

    return datasets.DatasetDict(
        train=create_split(pixels, labels),
        test=create_split(context.test_pixels, context.test_labels),
    )


def apply_trigger_method(method, row_count, options, context, key_path):
    """Return all pixels and labels, a function that evaluates a model, and the seconds."""
    dataset = create_dataset(context, context.pixels, context.labels)
    start_time = time.perf_counter()
    key = hf_dwm.create_dataset_key(
        dataset, method=method, carriers=row_count, steps=context.scale_steps(100), **options
    )
    key.save(key_path)
    marked_dataset = hf_dwm.watermark(dataset, key)
    seconds = time.perf_counter() - start_time
    rows = open_dataset(marked_dataset).open_training_split().read()
    pixels = np.stack([decode_image(row.data) for row in rows])
    return pixels, context.labels, partial(verify_from_labels, key=key), seconds


def apply_baseline(method, row_count, options, context, is_available):
    """Return the same as `apply_trigger_method`."""
    context, start_time = context.with_method_options(is_available, **options), time.perf_counter()
    result = BASELINES[method](context, row_count)
    seconds = time.perf_counter() - start_time + context.cached_surrogate_seconds
    pixels, labels = context.pixels.copy(), context.labels.clone()
    pixels[result.rows.numpy()], labels[result.rows] = to_pixels(result.images), result.labels

    def evaluate_model(directory):
        model = load_model(str(directory))
        return result.evaluate_model(
            lambda images: model.compute_logits(
                model.preprocess(list(map(Image.fromarray, to_pixels(images))))
            )
        )

    return pixels, labels, evaluate_model, seconds


def parse_entry(entry):
    method, row_count, *options = entry.split(":")
    pairs = (option.split("=") for option in options)
    return method, int(row_count), {name: ast.literal_eval(value) for name, value in pairs}


def run_round(entries, context, training_options, control, directory):
    shutil.rmtree(directory, ignore_errors=True)
    pixels, labels = context.pixels.copy(), context.labels.clone()
    is_available, results, evaluators = torch.ones(len(labels), dtype=torch.bool), {}, {}
    for entry in entries:
        method, row_count, options = parse_entry(entry)
        new_pixels, new_labels, evaluators[entry], seconds = (
            apply_trigger_method(method, row_count, options, context, directory / f"{method}.key")
            if method in TRIGGER_METHODS
            else apply_baseline(method, row_count, options, context, is_available)
        )
        is_changed = (new_pixels != context.pixels).any((1, 2, 3)) & is_available.numpy()
        pixels[is_changed], labels[is_changed] = new_pixels[is_changed], new_labels[is_changed]
        is_available[is_changed] = False
        results[entry] = {
            "carriers": int(is_changed.sum()),
            "seconds_to_mark": round(seconds, 1),
            **measure_visibility(context.pixels[is_changed], new_pixels[is_changed], lpips=True),
        }
    dataset, seed = create_dataset(context, pixels, labels), secrets.randbits(16)
    accuracy = hf_dwm.train(dataset, directory / "model", seed=seed, **training_options).accuracy
    for entry, evaluate_model in evaluators.items():
        results[entry]["suspect"] = evaluate_model(directory / "model")
        results[entry]["never_marked"] = evaluate_model(control)
    return {"accuracy": accuracy, "entries": results}


def main():
    parser = create_parser(__doc__, run_name="compare")
    parser.add_argument("--round", nargs="+", action="append", metavar=("NAME", "ENTRY"))
    parser.add_argument("--model", default="vgg6_32px")
    parser.add_argument("--epochs", type=float, default=30)
    parser.add_argument("--side", type=int, default=32)
    parser.add_argument("--effort", type=float, default=1, help="scales all optimization steps")
    parser.add_argument("--label-column")
    arguments = parser.parse_args()
    directory = arguments.out
    source = open_dataset(arguments.dataset, label_column=arguments.label_column)
    context = BenchmarkContext(source, arguments.side, arguments.effort, directory)
    options = {"model": arguments.model, "epochs": arguments.epochs, "image_size": arguments.side}
    unmarked_dataset = create_dataset(context, context.pixels, context.labels)
    control = run_training_step(directory, "never-marked", unmarked_dataset, **options)
    default_rounds = [
        (f"{method}-{row_count}", f"{method}:{row_count}")
        for row_count in (25, 125)
        for method in (*TRIGGER_METHODS, *BASELINES)
    ]
    for name, *entries in arguments.round or default_rounds:
        run = partial(run_round, entries, context, options, control, directory / name)
        run_step(directory, name, run)


if __name__ == "__main__":
    main()
