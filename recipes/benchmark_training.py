"""Time `train` beside a stock Trainer with per-image PIL transforms, and beside a bare loop."""

import json
import tempfile
import time
from functools import partial

import datasets
import torch
from common import create_parser, measure_medians
from torchvision import transforms
from transformers import PrinterCallback, Trainer, TrainingArguments

import hf_dwm
from hf_dwm.models.backbones import create_classifier
from hf_dwm.utils.device import get_device, has_bf16, use_fast_precision


def measure_bare_loop(model, size, batch_size, step_count):
    """Return the throughput of training on one batch that is already on the device."""
    device = get_device()
    pixels = torch.randn(batch_size, 3, size, size).to(device, memory_format=torch.channels_last)
    labels = torch.randint(2, (batch_size,), device=device)
    optimizer = torch.optim.SGD(model.to(device).train().parameters(), 1e-3, 0.9)

    def run_steps(count):
        for _ in range(count):
            with use_fast_precision(device):
                loss = model(pixels, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Synchronizes with the device.

    run_steps(2)
    start_time = time.perf_counter()
    run_steps(step_count)
    return step_count * batch_size / (time.perf_counter() - start_time)


def measure_stock_trainer(model, dataset, size, batch_size, step_count, bf16):
    """Return the throughput of the recipe in the image-classification guide of transformers."""
    crop = transforms.RandomCrop(size, 4) if size <= 32 else transforms.RandomResizedCrop(size)
    augment = transforms.Compose(
        [
            crop,
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )
    dataset = dataset.with_transform(
        lambda batch: {
            "pixel_values": [augment(image.convert("RGB")) for image in batch["image"]],
            "labels": batch["label"],
        }
    )
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory,
            max_steps=step_count,
            per_device_train_batch_size=batch_size,
            bf16=bf16,
            use_cpu=get_device().type == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(model.to(memory_format=torch.contiguous_format), arguments, None, dataset)
        trainer.remove_callback(PrinterCallback)
        return trainer.train().metrics["train_samples_per_second"]


def compare_throughput(dataset, name, size, step_count):
    """Return images per second. `dataset` has the columns `image` and `label`."""
    batch_size = 128 if size <= 32 else 32
    dataset = (
        dataset.shuffle(seed=0).take(min(step_count * batch_size, len(dataset))).flatten_indices()
    )
    classes = dataset.features["label"].names

    def measure_train():
        options = {"epochs": step_count * batch_size / len(dataset), "batch_size": batch_size}
        with tempfile.TemporaryDirectory() as directory:
            result = hf_dwm.train(dataset, directory, model=name, image_size=size, **options)
        return result.images_per_second

    create_model = partial(create_classifier, name, size, classes)
    benchmarks = {
        "train": measure_train,
        "bare_loop": lambda: measure_bare_loop(create_model(), size, batch_size, step_count),
        "stock": lambda: measure_stock_trainer(
            create_model(), dataset, size, batch_size, step_count, False
        ),
        "stock_bf16": lambda: measure_stock_trainer(
            create_model(), dataset, size, batch_size, step_count, has_bf16(get_device())
        ),
    }
    return {label: round(speed, 1) for label, speed in measure_medians(benchmarks).items()}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--model", default="vgg6_32px")
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    dataset = datasets.load_dataset(arguments.dataset, split="train")
    dataset = dataset.rename_column("img", "image") if "img" in dataset.column_names else dataset
    print(
        json.dumps(
            compare_throughput(dataset, arguments.model, arguments.image_size, arguments.steps)
        )
    )


if __name__ == "__main__":
    main()
