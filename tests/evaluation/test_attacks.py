import io
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

from hf_dwm.data.images import decode_image
from hf_dwm.data.rows import Row, Split
from hf_dwm.evaluation.attacks import ATTACKS, MODEL_ATTACKS
from hf_dwm.evaluation.context import AttackContext
from hf_dwm.evaluation.scoring import score_rows
from hf_dwm.training.collator import ImageCollator
from hf_dwm.training.config import TrainingConfig
from tests.support.data import CLASSES, encode_test_image, get_image_files, read_directory_tree

CONFIG = TrainingConfig(
    model="test_resnet", image_size=32, batch_size=32, learning_rate=0.05, epochs=5
)
NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def create_split(rows):
    return Split(lambda: iter(rows), tuple(CLASSES))


def read_rows(dataset):
    labels = (CLASSES[label] for label in dataset["label"])
    return [Row(*fields) for fields in zip(get_image_files(dataset), labels, strict=True)]


def run_attack(name, context):
    return ATTACKS["dataset"][name](context)


def list_weight_layers(model):
    return [layer for layer in model.module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def compute_accuracy(model, split):
    _, logits, labels = score_rows(model, split)
    return (logits.argmax(1) == labels).float().mean()


def compute_jpeg(pixels):
    data = encode_test_image(Image.fromarray(pixels), "JPEG", quality=75)
    return np.asarray(Image.open(io.BytesIO(data)))


def compute_resampled(pixels):
    image = Image.fromarray(pixels).resize((12, 12), Image.Resampling.BILINEAR)
    return np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR))


def compute_median(pixels):
    return ndimage.median_filter(pixels, (3, 3, 1), mode="nearest")


@pytest.fixture(scope="module")
def rows(data):
    return read_rows(data["train"])


@pytest.fixture
def context(rows, data, saved_model):
    files = read_directory_tree(saved_model.folder)
    dilution_split = create_split(read_rows(data["test"]))
    yield AttackContext(
        create_split(rows), create_split(rows[::-1]), dilution_split, saved_model.folder, CONFIG
    )
    assert read_directory_tree(saved_model.folder) == files


@pytest.fixture
def train_model(monkeypatch):
    """Records the training calls, and returns the already trained model."""
    mock = create_autospec(AttackContext.train_model)
    mock.side_effect = lambda context, *_, **__: context.load_model()
    monkeypatch.setattr(AttackContext, "train_model", mock)
    return mock


def test_attack_names_are_stable():
    data_names = "jpeg resizing blur median augmentation subset dilution cleaning"
    model_names = (
        "fine-tuning pruning channel-pruning int8 distillation input-jpeg input-resizing "
        "input-flip input-median output-noise"
    )
    assert " ".join(ATTACKS["dataset"]) == f"{data_names} {model_names}"
    assert " ".join(ATTACKS["model"]) == " ".join(MODEL_ATTACKS) == model_names


@pytest.mark.parametrize(
    ("name", "compute_expected", "tolerance"),
    [
        ("jpeg", compute_jpeg, 0),
        ("resizing", compute_resampled, 0),
        ("median", compute_median, 0),
        # Pillow approximates the Gaussian with box filters.
        (
            "blur",
            lambda pixels: ndimage.gaussian_filter(pixels * 1.0, (1, 1, 0), mode="nearest"),
            3,
        ),
    ],
)
def test_filter_attack_trains_on_filtered_images(
    train_model, saved_model, name, compute_expected, tolerance
):
    split = create_split([Row(encode_test_image(Image.fromarray(NOISE)), "elm"), Row(b"", "ash")])
    run_attack(name, AttackContext(split, split, None, saved_model.folder, CONFIG))
    (row,) = train_model.call_args.args[1].read()
    assert row.label == "elm"
    assert np.abs(decode_image(row.data) * 1.0 - compute_expected(NOISE)).mean() <= tolerance


def test_augmentation_changes_pixels_and_mixes_labels(context, train_model):
    run_attack("augmentation", context)
    _, split, augment_batch = train_model.call_args.args
    collator = ImageCollator({"ash": 0, "elm": 1, "fir": 2}, 16, [0.5] * 3, [0.5] * 3, 16)
    torch.manual_seed(0)
    pixels = (torch.rand(1, 3, 16, 16) * 2 - 1).expand(8, -1, -1, -1)
    batches = [augment_batch(collator, pixels, torch.arange(8) % 2) for _ in range(10)]
    augmented, targets = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    assert split is context.training_split
    assert (augmented - pixels[:1]).abs().mean() > 0.1 and augmented.abs().max() <= 1 + 1e-6
    assert torch.allclose(targets.sum(1), torch.tensor(1.0))
    assert torch.allclose(targets[:, 2], torch.tensor(0.1 / 3)) and targets.amax(1).min() < 0.85


def test_subset_trains_on_half_of_rows_for_twice_the_epochs(context, train_model, rows):
    run_attack("subset", context)
    subset = list(train_model.call_args.args[1].read())
    assert 0.4 < len(subset) / len(rows) < 0.6 and all(row in rows for row in subset)
    assert train_model.call_args.kwargs == {"epochs": 10}


def test_dilution_appends_other_rows(context, train_model, rows):
    run_attack("dilution", context)
    assert list(train_model.call_args.args[1].read()) == [*rows, *context.dilution_split.read()]


def test_cleaning_drops_mislabeled_rows(train_model, rows, saved_model):
    mislabeled = [Row(row.data, "ash") for row in rows[1:12:4]]
    assert {row.label for row in rows[1:12:4]} == {"birch"}
    split = create_split(rows[12:150] + mislabeled + rows[150:])
    run_attack("cleaning", AttackContext(split, split, None, saved_model.folder, CONFIG))
    scoring_call, final_call = train_model.call_args_list
    assert scoring_call.kwargs == {"epochs": 1} and final_call.kwargs == {}
    assert list(final_call.args[1].read()) == rows[12:]


def test_fine_tuning_resumes_from_model_on_unmarked_rows(context, train_model):
    run_attack("fine-tuning", context)
    overrides = {"model": str(context.model_directory), "epochs": 1, "learning_rate": None}
    train_model.assert_called_once_with(context, context.unmarked_split, **overrides)


def test_distillation_learns_from_teacher_instead_of_labels(rows, saved_model):
    wrong_labels = np.random.default_rng(0).choice(CLASSES, len(rows)).tolist()
    split = create_split(
        [Row(row.data, label) for row, label in zip(rows, wrong_labels, strict=True)]
    )
    student = run_attack(
        "distillation", AttackContext(split, split, None, saved_model.folder, CONFIG)
    )
    assert compute_accuracy(student, create_split(rows)) > 0.9


def test_pruning_zeroes_smaller_half_of_each_inner_layer(context):
    model = run_attack("pruning", context)
    first, *pairs, last = zip(
        list_weight_layers(context.load_model()), list_weight_layers(model), strict=True
    )
    assert all(torch.equal(old.weight, new.weight) for old, new in (first, last))
    for original, pruned in pairs:
        is_zero = pruned.weight == 0
        assert is_zero.float().mean() == pytest.approx(0.5, abs=0.01)
        assert original.weight[is_zero].abs().max() <= original.weight[~is_zero].abs().min()
    assert compute_accuracy(model, context.dilution_split) > 0.8


def test_channel_pruning_zeroes_fifth_of_each_inner_layer(context):
    for layer in list_weight_layers(run_attack("channel-pruning", context))[1:-1]:
        assert (layer.weight.flatten(1) == 0).all(1).sum() == round(0.2 * len(layer.weight))


def test_int8_quantizes_weights_and_activations(context):
    model = run_attack("int8", context)
    layers, activations = list_weight_layers(model), []
    layers[0].register_forward_hook(lambda _, inputs, __: activations.append(inputs[0]))
    model.compute_logits(torch.randn(2, 3, 32, 32))
    for values in [activations[0], *(layer.weight for layer in layers)]:
        levels = values.flatten(1) / (values.flatten(1).abs().amax(1, keepdim=True) / 127 + 1e-20)
        assert (levels - levels.round()).abs().max() < 1e-3
    assert compute_accuracy(model, context.dilution_split) > 0.9


@pytest.mark.parametrize(
    ("name", "compute_expected"),
    [
        ("input-jpeg", compute_jpeg),
        ("input-resizing", compute_resampled),
        ("input-median", compute_median),
        ("input-flip", np.fliplr),
    ],
)
def test_input_attack_filters_each_query(context, name, compute_expected):
    expected = context.load_model().preprocess([Image.fromarray(compute_expected(NOISE))])
    assert torch.equal(run_attack(name, context).preprocess([Image.fromarray(NOISE)]), expected)


def test_output_noise_has_standard_deviation_of_one_half(context, rows):
    split = create_split(rows)
    noisy_logits = score_rows(run_attack("output-noise", context), split)[1]
    noise = noisy_logits - score_rows(context.load_model(), split)[1]
    assert noise.std().item() == pytest.approx(0.5, abs=0.06)  # Six standard errors.
