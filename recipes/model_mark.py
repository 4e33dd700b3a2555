"""Mark a model with default options, attack the watermark, and verify from labels alone.

The parent, the unmarked models with other seeds and the marked model use one training schedule.
"""

import secrets
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from common import (
    create_parser,
    evaluate_attack,
    open_dataset,
    run_step,
    run_training_step,
    verify_from_labels,
)
from PIL import Image

import hf_dwm
from hf_dwm.data.distortion import Difference
from hf_dwm.data.images import add_perturbation, crop_center, decode_image
from hf_dwm.evaluation.attacks import MODEL_ATTACKS
from hf_dwm.evaluation.context import AttackContext
from hf_dwm.suspects.local import load_model
from hf_dwm.training.config import TrainingConfig

DEFAULT_ATTACKS = ("pruning", "fine-tuning", "input-jpeg", "input-flip", "input-resizing")
TEST_IMAGE_COUNT = 200


def load_test_images(split, key):
    """Return evenly spaced images at the model's input size, and their class indices."""
    rows = list(islice(split.read(), 0, None, max(split.size // TEST_IMAGE_COUNT, 1)))
    size = key.stored_design.input_spec.size
    images = np.stack([crop_center(decode_image(row.data), *size) for row in rows])
    return images, np.array([key.classes.index(row.label) for row in rows])


def predict_labels(model, images):
    inputs = model.preprocess(list(map(Image.fromarray, images)))
    return model.compute_logits(inputs).argmax(1).numpy()


def measure_trigger_accuracy(model, key, images, labels):
    """Measure at amplitude 1. Decoys are scored against the same classes as the marks."""
    marks = key.draw_assignment(key.resolve_copy())
    triggers = key.design.pool.triggers.astype(np.float32)
    decoys = np.delete(triggers, [mark.trigger for mark in marks], 0)
    hits, psnr_values = {"marks": [], "decoys": [], "untriggered": []}, []
    for mark in marks:
        originals = images[labels != mark.label]
        variants = {
            "marks": [add_perturbation(image, triggers[mark.trigger]) for image in originals],
            "decoys": [add_perturbation(image, secrets.choice(decoys)) for image in originals],
            "untriggered": originals,
        }
        for name, variant in variants.items():
            hits[name].extend(predict_labels(model, variant) == mark.label)
        differences = map(Difference.from_images, originals, variants["marks"], strict=True)
        psnr_values.extend(difference.psnr for difference in differences)
    rates = {name: round(np.mean(values), 4) for name, values in hits.items()}
    return rates | {"min_psnr": round(min(psnr_values), 2)}


def verify_model(directory, key, images, labels):
    accuracies = measure_trigger_accuracy(load_model(str(directory)), key, images, labels)
    return verify_from_labels(directory, key) | accuracies


def create_key(parent, dataset, path):
    key = hf_dwm.create_model_key(parent, dataset)
    key.save(path)
    return {"fingerprint": key.fingerprint}


def verify_with_unrelated_key(model, parent, dataset, path):
    """The key has its own triggers and secret, and is made from the same parent."""
    path.unlink(missing_ok=True)
    create_key(parent, dataset, path)
    key = hf_dwm.Key.load(path)
    key.restore_copy()
    return verify_from_labels(model, key)


def parse_arguments():
    parser = create_parser(__doc__, run_name="model-mark")
    parser.add_argument("--model", default="vgg5_32px")
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--epochs", type=float, default=12)
    parser.add_argument("--clean-seeds", type=int, default=2)
    parser.add_argument("--attacks", nargs="*", choices=MODEL_ATTACKS, default=DEFAULT_ATTACKS)
    parser.add_argument("--run", default="key1", help="a new name creates a fresh key")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    dataset, directory = arguments.dataset, arguments.out / arguments.run
    options = {name: getattr(arguments, name) for name in ("model", "image_size", "epochs")}
    parent = run_training_step(arguments.out, "clean-0", dataset, **options)
    if not (directory / "key").exists():
        run_step(directory, "keygen", partial(create_key, parent, dataset, directory / "key"))
    key = hf_dwm.Key.load(directory / "key")
    marked = run_training_step(directory, "marked", dataset, key=key, **options)

    source = open_dataset(dataset)
    held_out_split = source.open_held_out_split()
    images, labels = load_test_images(held_out_split, key)
    for name, model in (("marked", marked), ("parent", parent)):
        run_step(directory, f"verify-{name}", partial(verify_model, model, key, images, labels))
    verify = partial(verify_with_unrelated_key, marked, parent, dataset, directory / "other-key")
    run_step(directory, "verify-with-unrelated-key", verify)

    split = replace(source.open_training_split(), declared_classes=key.classes)
    context = AttackContext(split, split, None, marked, TrainingConfig(**options))
    for name in ("none", *arguments.attacks):
        attack = MODEL_ATTACKS.get(name, AttackContext.load_model)
        evaluate = partial(evaluate_attack, attack, context, key, held_out_split)
        run_step(directory, f"attack-{name}", evaluate)
    for seed in range(1, arguments.clean_seeds):
        run_training_step(arguments.out, f"clean-{seed}", dataset, seed=seed, **options)


if __name__ == "__main__":
    main()
