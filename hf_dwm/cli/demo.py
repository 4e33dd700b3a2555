"""Marking, training and verification on scikit-learn's handwritten digits, offline."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

from hf_dwm.api.keys import create_dataset_key
from hf_dwm.api.marking import mark
from hf_dwm.api.options import DatasetKeyOptions
from hf_dwm.api.training import train
from hf_dwm.api.verification import verify
from hf_dwm.embedding.results import MarkingResult
from hf_dwm.evidence.report import Report
from hf_dwm.utils.filesystem import check_directories_empty

logger = logging.getLogger(__name__)

IMAGE_SIDE = 24
TEST_ROW_INTERVAL = 6
# Pure black and white would clip half of every trigger.
BACKGROUND_COLOR = "#c8c2b0"
FOREGROUND_COLOR = "#8a8a96"
# Digits are so easy that no row is hard. They are also too few and too smooth for the filters,
# so the demo uses triggers, on far more carriers than usual.
KEY_OPTIONS: DatasetKeyOptions = {"psnr": 25, "carriers": 500, "steps": 40}
TRAINING_OPTIONS = {
    "model": "test_resnet",
    "image_size": 32,
    "epochs": 10,
    "batch_size": 32,
    "learning_rate": 0.1,
    "flips": False,
}


@dataclass(frozen=True)
class DemoResult:
    marked: MarkingResult
    reports: dict[str, Report]
    accuracy: dict[str, float | None]


def run_demo(out: Path) -> DemoResult:
    check_directories_empty(out)
    write_digits(out / "digits")
    key = create_dataset_key(out / "digits", **KEY_OPTIONS)
    key.save(out / "digits.key")
    marked = mark(out / "digits", key, out / "marked-digits")
    accuracy = {}
    for name, data in (("thief", "marked-digits"), ("innocent", "digits")):
        logger.info("Training the %s model on %s.", name, out / data)
        accuracy[name] = train(out / data, out / name, **TRAINING_OPTIONS).accuracy  # type: ignore[arg-type]
    reports = dict(zip(accuracy, verify([out / name for name in accuracy], key), strict=True))
    reports["thief"].save(out / "report")
    return DemoResult(marked, reports, accuracy)


def write_digits(output_directory: Path) -> None:
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        split = "train" if index % TEST_ROW_INTERVAL else "test"
        path = output_directory / split / str(label) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        original = Image.fromarray(np.uint8(image * 255 / 16))
        enlarged = original.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC)
        ImageOps.colorize(enlarged, BACKGROUND_COLOR, FOREGROUND_COLOR).save(path)
