"""The keyword options that several public functions have in common.

An option that is left out or None has its default. Ranges and defaults are in the configuration
class that receives the option, and the command line takes its flags from these definitions.
"""

import os
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    import datasets

type LoadedDataset = (
    datasets.Dataset
    | datasets.DatasetDict
    | datasets.IterableDataset
    | datasets.IterableDatasetDict
)
type DatasetInput = str | os.PathLike[str] | LoadedDataset
# A Hub id, a directory, a pipeline or a torch module; a suspect may also be a URL or a function.
type ModelInput = Any
# A transformers image processor, or a transform from a PIL image to the model's input.
type Processor = Any
OutputType = Literal["classes", "embedding"]


class DatasetOptions(TypedDict, total=False):
    """Which part of a dataset is meant. Each is needed only where the data is ambiguous.

    Args:
        split: The training split, if it is not "train".
        image_column: The column of images.
        label_column: The column of labels.
        label_file: The label file of an image directory, relative to that directory.
        split_level: The directory level of the splits: 1 is the top, and 0 means none.
        class_level: The directory level of the classes: 1 is the top, -1 each image's own.
        config: The dataset's configuration.
        revision: A Hub dataset's revision.
    """

    split: str | None
    image_column: str | None
    label_column: str | None
    label_file: str | None
    split_level: int | None
    class_level: int | None
    config: str | None
    revision: str | None


class KeyOptions(DatasetOptions, total=False):
    """The options of every key.

    Args:
        psnr: In dB: the minimum PSNR of a filtered image, or the mean with triggers. Higher is
            less visible and weaker.
        queries: The number of queries that a verification sends (1024; 512 for a model).
        candidates: The size of the pool of triggers (20; 64 for a model).
        marks: The number of triggers that each copy draws (10; 6 for a model).
    """

    psnr: float | None
    queries: int | None
    candidates: int | None
    marks: int | None


class DatasetKeyOptions(KeyOptions, total=False):
    """The options of a dataset key.

    Args:
        rate: The fraction of the rows to change. More gives more evidence, and can cost accuracy.
        surrogate: A timm checkpoint to use as the surrogate.
        holdout_pairs: Also withhold one row from each of this many pairs of hard rows.
        preset: For triggers, "standard" or "sparse".
        carriers: For triggers, the number of rows to change.
        budget: For triggers, the largest change to a pixel, out of 255 (16).
        steps: For triggers, the number of optimization steps (100).
        target: For class-aligned triggers, the target class.
        ood: For class-aligned triggers, the dataset to train the surrogate on.
        per_carrier: For class-aligned triggers, optimize again for each carrier.
    """

    rate: float | None
    surrogate: str | None
    holdout_pairs: int | None
    preset: str | None
    carriers: int | None
    budget: int | None
    steps: int | None
    target: str | int | None
    ood: DatasetInput | None
    per_carrier: bool | None


class ModelKeyOptions(KeyOptions, total=False):
    """The options of a model key.

    Args:
        extra_class: For a model, map the triggers to a new class.
        waves: For a model, the frequencies in each trigger (2; 0 for the whole band).
        threshold: For a model, a fixed error threshold of the sensitivity map.
        coefficient: For a model, a fixed amplitude of the heat map.
    """

    extra_class: bool | None
    waves: int | None
    threshold: float | None
    coefficient: float | None


class TrainingOptions(DatasetOptions, total=False):
    """The options of a training run.

    Args:
        model: A timm architecture, or a checkpoint to fine-tune.
        epochs: The number of epochs (30 from scratch, 5 for a checkpoint).
        image_size: The side of the model's input, in pixels.
        batch_size: The batch size of each process.
        learning_rate: The peak of the schedule.
        flips: Mirror images at random (on).
        workers: The number of data loader processes (0).
        seed: The seed of the weights and the augmentation (0).
    """

    model: str | None
    epochs: float | None
    image_size: int | None
    batch_size: int | None
    learning_rate: float | None
    flips: bool | None
    workers: int | None
    seed: int | None


class ReportOptions(TypedDict, total=False):
    """The options of every verification.

    Args:
        alpha: The bound on the false-positive rate (0.001).
        recipient: Test only this recipient's copy. The correction stays the same.
        processor: The suspect's preprocessing, if it states none or states a wrong one.
        output_type: "classes" or "embedding". A local model's configuration gives the default.
        labels_only: Use only the first label of each reply.
        stop_early: Stop after at most 300 queries if the interim analysis detects the watermark.
        owner: The owner's name, for the report.
        artifact: The name of the marked dataset or model, for the report.
        name_recipient: Name a detected copy's recipient in the public report.
    """

    alpha: float | None
    recipient: str | None
    processor: Processor | None
    output_type: OutputType | None
    labels_only: bool | None
    stop_early: bool | None
    owner: str | None
    artifact: str | None
    name_recipient: bool | None


class VerifyOptions(ReportOptions, total=False):
    """The options of `verify`.

    Args:
        report: A new directory for the report. Its private evidence goes beside it.
    """

    report: str | os.PathLike[str] | None
