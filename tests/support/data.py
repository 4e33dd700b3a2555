"""Small datasets, and scripted suspects."""

import io

import datasets
import numpy as np
from PIL import Image

from hf_dwm.keys.record import Copy

CLASSES = ["ash", "birch", "cedar", "elm"]
CLASS_COLORS = np.array([[160, 96, 96], [96, 160, 96], [96, 96, 160], [150, 150, 90]])
SMALL_TRIGGER_OPTIONS = {"candidates": 24, "marks": 4, "carriers": 24, "steps": 3, "queries": 256}


def make_synthetic_image(label, rng, size=(16, 16)):
    """Return the class's color plus low-frequency noise, which makes each image distinct."""
    coarse_noise = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
    texture = np.asarray(coarse_noise.resize(size, Image.Resampling.BICUBIC)).astype(float)
    noise = rng.normal(0, 2, texture.shape)
    pixels = CLASS_COLORS[label % 4] + 0.7 * (texture - texture.mean((0, 1))) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encode_test_image(image, format_name="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def make_dataset_from_files(files, labels, names=CLASSES):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    images = [{"bytes": data, "path": f"{index}.png"} for index, data in enumerate(files)]
    return datasets.Dataset.from_dict({"image": images, "label": labels}, features)


def make_synthetic_dataset(rows, seed, size=(16, 16), format_name="PNG"):
    rng = np.random.default_rng(seed)
    labels = [row % 4 for row in range(rows)]
    return make_dataset_from_files(
        [
            encode_test_image(make_synthetic_image(label, rng, size), format_name)
            for label in labels
        ],
        labels,
    )


def get_image_files(dataset, column="image"):
    cells = [
        cell
        for table in dataset.with_format("arrow").iter(100)
        for cell in table[column].to_pylist()
    ]
    return [cell["bytes"] for cell in cells]


def find_changed_rows(before, after):
    return [row for row, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]


def write_image_directory(dataset, root, names=CLASSES):
    for row, (data, label) in enumerate(
        zip(get_image_files(dataset), dataset["label"], strict=True)
    ):
        path = root / names[label] / f"{row:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return root


def read_directory_tree(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for path in sorted(root.rglob("*"))
        if path.is_file()
    }


def save_key_with_secret(key, path, secret=bytes(range(32))):
    copy = key.with_new_secret(secret)
    copy.save(path)
    return copy


def compute_color_scores(image):
    return (
        -np.linalg.norm(np.asarray(image.convert("RGB")).mean((0, 1)) - CLASS_COLORS, axis=1) / 10
    )


def predict_unmarked(images):
    return [int(compute_color_scores(image).argmax()) for image in images]


def make_marked_scorer(key, copy=None):
    """Return a function that scores images like a model that has learned one copy perfectly."""
    design, assignment = key.design, key.draw_assignment(copy or Copy())
    bonuses = np.zeros((len(design.queries), len(CLASSES)))
    if design.describe_test().test == "decoy":
        for mark in assignment:
            bonuses[design.queries.perturbation_indices == mark.trigger, mark.label] = 30
    else:
        bonuses[:] = np.concatenate(
            [SIGN_BONUSES[name](part, assignment[name]) for name, part in design.parts.items()]
        )
    images = design.render_queries(range(len(design.queries)))
    bonuses_by_pixels = {image.tobytes(): bonuses[index] for index, image in images}
    return lambda images: np.array(
        [
            compute_color_scores(image) + bonuses_by_pixels.get(image.tobytes(), 0)
            for image in images
        ]
    )


def compute_filter_bonuses(part, signs):
    queries = part.queries
    agreements = part.query_signs[queries.perturbation_indices] @ signs.reshape(len(CLASSES), -1).T
    return 3 * np.sign(queries.amplitudes)[:, None] * agreements


def compute_holdout_bonuses(part, signs):
    is_withheld = np.r_[np.zeros(part.images.reference_count), np.c_[signs < 0, signs > 0].ravel()]
    return (
        -30
        * np.eye(len(CLASSES))[part.queries.labels]
        * is_withheld[part.queries.image_indices, None]
    )


SIGN_BONUSES = {"filter": compute_filter_bonuses, "holdout": compute_holdout_bonuses}


def make_marked_classifier(key, copy=None):
    score_images = make_marked_scorer(key, copy)
    return lambda images: score_images(images).argmax(1)
