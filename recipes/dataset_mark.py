"""Mark a dataset, train a suspect on it, and verify it beside a never-marked control.

Each name given to --runs is one fresh key, with one suspect for each of --models. All suspects and
controls use the same seed. Finished steps are skipped, so a run can be resumed, and runs can
share --out.
"""

import argparse
import secrets
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import datasets
import numpy as np
from common import create_parser, evaluate_attack, open_dataset, run_step
from linear_probe import train_linear_probe

import hf_dwm
from hf_dwm.data.images import decode_image
from hf_dwm.evaluation.attacks import ATTACKS
from hf_dwm.evaluation.context import AttackContext
from hf_dwm.evaluation.visibility import measure_visibility
from hf_dwm.statistics.keyed_stream import KeyedStream
from hf_dwm.training.config import TrainingConfig

ALPHAS = (0.05, 0.01, 0.001)
LPIPS_IMAGE_COUNT = 24
KEY_OPTIONS = ("method", "psnr", "rate", "holdout_pairs")
TRAINING_OPTIONS = ("model", "epochs", "image_size", "learning_rate", "flips")


def parse_arguments():
    parser = create_parser(__doc__, run_name="dataset-mark")
    parser.add_argument("--rows", type=int, help="use only the first rows of the training split")
    parser.add_argument("--test-rows", type=int, help="the same for the test split")
    parser.add_argument("--classes", type=int, nargs="+", help="use only these class indices")
    parser.add_argument("--runs", nargs="*", default=["key1"])
    parser.add_argument("--design", type=Path, help="reuse this key's design, with a fresh secret")
    parser.add_argument("--method")
    parser.add_argument("--psnr", type=float)
    parser.add_argument("--rate", type=float)
    parser.add_argument("--holdout-pairs", type=int)
    parser.add_argument("--models", nargs="+", default=["densenet_32px"])
    parser.add_argument("--linear-probe", action="store_true", help="freeze the backbone")
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--no-flips", dest="flips", action="store_false")
    parser.add_argument("--no-control", dest="has_control", action="store_false")
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS["dataset"], default=())
    parser.add_argument("--lpips", action="store_true", help="needs the lpips extra")
    parser.add_argument("--null-draws", type=int, default=10_000)
    return parser.parse_args()


def write_subset(arguments):
    """Return the directory of the selected rows, as Parquet files."""
    directory = arguments.out / "unmarked"
    if not directory.exists():
        splits = datasets.load_dataset(arguments.dataset)
        for name, limit in (("train", arguments.rows), ("test", arguments.test_rows)):
            split = splits[name]
            if arguments.classes:
                split = split.select(np.flatnonzero(np.isin(split["label"], arguments.classes)))
            split.take(min(limit or len(split), len(split))).to_parquet(
                directory / f"{name}.parquet"
            )
    return directory


def create_key(arguments, dataset, path):
    if arguments.design:
        key = hf_dwm.Key.load(arguments.design).with_new_secret()
    else:
        key = hf_dwm.create_dataset_key(dataset, **select_options(arguments, KEY_OPTIONS))
    key.save(path)
    return {name: value for name, value in key.get_info().items() if name != "classes"}


def mark_dataset(unmarked, key, directory):
    return asdict(hf_dwm.mark(unmarked, key, directory))


def select_options(arguments, names):
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def train_suspect(arguments, dataset, directory):
    if arguments.linear_probe:
        splits = open_split(dataset), open_split(dataset, "test")
        accuracy = train_linear_probe(*splits, arguments.model, arguments.image_size, directory)
        return {"accuracy": accuracy}
    result = hf_dwm.train(dataset, directory, **select_options(arguments, TRAINING_OPTIONS))
    return {"accuracy": result.accuracy}


def verify_suspect(suspect, key, null_draw_count=0):
    """Query once, and return p from labels and from scores, with each test's uncorrected p."""
    report = hf_dwm.verify(suspect, key)
    analysis = report.evidence.analysis
    transcript = analysis.transcript.with_top_labels_only()
    labels = replace(
        report.evidence, analysis=analysis.from_transcript(key.stored_design, transcript)
    )
    details = labels.describe_result()
    result = {
        "p_labels": labels.compute_finding(0.001, 1).p_value,
        "p_scores": report.p_value,
        "queries": report.queries,
        "success_rate": round(details.success_rate, 3),
    }
    if report.summary.test == "sign":
        result["uncorrected_p_labels"] = {row[0]: float(row[-1]) for row in details.rows}
    if null_draw_count:
        streams = (KeyedStream(secrets.token_bytes(32)) for _ in range(null_draw_count))
        compute_p_value = partial(key.design.compute_p_value, labels.analysis.responses)
        p_values = list(map(compute_p_value, map(key.design.draw_assignment, streams)))
        result["null_draws"] = null_draw_count
        result["false_positive_rates"] = {
            str(alpha): fmean(p_value <= alpha for p_value in p_values) for alpha in ALPHAS
        }
    return result


def open_split(dataset, name="train"):
    return open_dataset(dataset).open_split(name)


def measure_lpips(unmarked, marked):
    """Return the distortion of evenly spaced changed rows. No row may have been withheld."""
    rows = zip(open_split(unmarked).read(), open_split(marked).read(), strict=True)
    pairs = [(before.data, after.data) for before, after in rows if before.data != after.data]
    pairs = pairs[:: max(len(pairs) // LPIPS_IMAGE_COUNT, 1)][:LPIPS_IMAGE_COUNT]
    images = (list(map(decode_image, files)) for files in zip(*pairs, strict=True))
    return measure_visibility(*images, lpips=True)


def run_attack(arguments, name, key, unmarked, marked_directory, model_directory):
    config = TrainingConfig(**select_options(arguments, TRAINING_OPTIONS))
    marked, original = (
        replace(open_split(path), declared_classes=key.classes)
        for path in (marked_directory, unmarked)
    )
    held_out = open_split(unmarked, "test")
    context = AttackContext(marked, original, held_out, model_directory, config)
    return evaluate_attack(ATTACKS["dataset"][name], context, key, held_out)


def get_suspect_arguments(arguments, model):
    image_size = arguments.image_size or (32 if model.endswith("_32px") else None)
    return argparse.Namespace(**vars(arguments) | {"model": model, "image_size": image_size})


def get_suspect_name(arguments):
    return Path(arguments.model).name + ("-probe" if arguments.linear_probe else "")


def run_suspect(arguments, key, unmarked, key_directory):
    name, marked = get_suspect_name(arguments), key_directory / "marked"
    directory, model = key_directory / name, key_directory / name / "model"
    run_step(directory, "train", partial(train_suspect, arguments, marked, model))
    run_step(directory, "verify", partial(verify_suspect, model, key))
    if arguments.has_control:
        control = arguments.out / "control" / name / "model"
        verify_control = partial(verify_suspect, control, key, arguments.null_draws)
        run_step(directory, "verify-control", verify_control)
    for attack in arguments.attacks:
        compute_result = partial(run_attack, arguments, attack, key, unmarked, marked, model)
        run_step(directory, attack, compute_result)


def main():
    arguments = parse_arguments()
    unmarked = write_subset(arguments)
    suspects = [get_suspect_arguments(arguments, name) for name in arguments.models]
    for suspect in suspects if arguments.has_control else ():
        directory = arguments.out / "control" / get_suspect_name(suspect)
        run_step(directory, "train", partial(train_suspect, suspect, unmarked, directory / "model"))
    for directory in (arguments.out / name for name in arguments.runs):
        run_step(directory, "keygen", partial(create_key, arguments, unmarked, directory / "key"))
        key, marked = hf_dwm.Key.load(directory / "key"), directory / "marked"
        run_step(directory, "mark", partial(mark_dataset, unmarked, key, marked))
        if arguments.lpips:
            run_step(directory, "lpips", partial(measure_lpips, unmarked, marked))
        for suspect in suspects:
            run_suspect(suspect, key, unmarked, directory)


if __name__ == "__main__":
    main()
