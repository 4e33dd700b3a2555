"""Optimize a filter bank: for low-resolution images or for photographs, as the dataset's are.

The filters are orthonormal combinations of a whitened basis. Each should shift the surrogates'
whitened features far, and in its own direction, so the objective is the log determinant of the
shifts' Gram matrix. The package's banks are from CIFAR-10 and from the TensorFlow flowers.

    accelerate launch recipes/filter_banks.py uoft-cs/cifar10 --out low_resolution.npy
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import create_parser, open_dataset
from jpeg_simulation import simulate_jpeg
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

from hf_dwm.data.distortion import psnr_to_rms
from hf_dwm.data.images import crop_center, decode_image
from hf_dwm.schemes.filter.bank import compute_filter_basis
from hf_dwm.schemes.filter.creation import HIGH_RESOLUTION_DEFAULTS, LOW_RESOLUTION_DEFAULTS
from hf_dwm.schemes.filter.perturbation import (
    CANONICAL_SIDE,
    ENERGY_FLOOR,
    ENERGY_WINDOW,
    MASK_FLOOR,
    PEAK_RATIO,
)
from hf_dwm.surrogates.networks import TimmSurrogate, train_surrogate
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample, DatasetStatistics
from hf_dwm.training.augmentation import apply_shift_and_flip
from hf_dwm.utils.device import use_fast_precision
from hf_dwm.utils.progress import show_progress

FILTER_COUNT = 32
GAIN = 1.2  # Compensates for the energy that the pixel limits remove.
LEARNING_RATE = 0.15
SHIFT_MOMENTUM = 0.93
WHITENING_RIDGE = 0.3
SURROGATES_PER_STEP = 2
JPEG_FRACTION = 0.35  # Of a batch of low-resolution images.
MIN_JPEG_QUALITY = 75
MAX_JPEG_QUALITY = 90
CROP_SIDE = 112
PHOTOGRAPH_SURROGATES = {  # Each checkpoint's stages.
    "timm/mobilenetv3_large_100.ra_in1k": (-3, -2, -1),
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": (3, 7, 11),
    "timm/convnext_atto.d2_in1k": (-3, -2, -1),
}


class TrainableBank(nn.Module):
    def __init__(self, basis):
        super().__init__()
        self.register_buffer("basis", torch.from_numpy(basis))
        self.mixing = nn.Parameter(torch.randn(FILTER_COUNT, len(basis)))

    def compute_filters(self):
        """Return (filter, kernel row, kernel column, input channel, output channel)."""
        factor = torch.linalg.cholesky(self.mixing @ self.mixing.T)
        orthonormal = torch.linalg.solve_triangular(factor, self.mixing, upper=False)
        return torch.tensordot(orthonormal, self.basis, 1)

    def forward(self, images, signs):
        """A differentiable `compute_direction` for color images, each with its row of `signs`."""
        kernels = torch.einsum("nf,fhwio->noihw", signs, self.compute_filters()).flatten(0, 1)
        padded = pad_edges(255 * images - 128, kernels.shape[-1]).flatten(0, 1)
        output = functional.conv2d(padded, kernels, groups=len(images))
        output = normalize_rms(output.unflatten(0, (-1, 3)))
        energy = blur_images(output.square().mean(1, keepdim=True), ENERGY_WINDOW)
        output = normalize_rms(output * (energy + ENERGY_FLOOR) ** -0.25)
        return normalize_rms(clip_softly(output, PEAK_RATIO))


def pad_edges(images, window_size):
    return functional.pad(images, [window_size // 2] * 4, "replicate")


def blur_images(images, window_size):
    return functional.avg_pool2d(pad_edges(images, window_size), window_size, 1)


def normalize_rms(images):
    return images * (images.square().mean((1, 2, 3), keepdim=True) + 1e-10).rsqrt()


def clip_softly(values, limits):
    return values * (1 + (values / limits).square()).rsqrt()


def add_ridge(matrix, ridge):
    return matrix + torch.diag(ridge * matrix.diagonal().mean().expand(len(matrix)))


class LowResolutionSetting:
    """A small ResNet from scratch, for lossless files that are sometimes recompressed."""

    kernel_size = 5
    component_count = 24
    step_count = 250
    gram_ridge = 0.5
    psnr = LOW_RESOLUTION_DEFAULTS.psnr

    def __init__(self, sample, runtime):
        self.pixels = sample.pixels
        self.extractors = [
            train_surrogate(sample, runtime)[0].requires_grad_(False).extract_features
        ]

    def augment_images(self, images):
        return apply_shift_and_flip(images)

    def encode_perturbations(self, perturbations):
        return perturbations

    def distort_pairs(self, pairs):
        count = round(JPEG_FRACTION * len(pairs))
        images = pairs[:count].flatten(0, 1) - 0.5
        compressed = simulate_jpeg(images, images.new_tensor(MIN_JPEG_QUALITY)) + 0.5
        return torch.cat([compressed.unflatten(0, (-1, 2)), pairs[count:]])


class HighResolutionSetting:
    """Pretrained networks, for JPEG files that are cropped at random."""

    kernel_size = 7
    component_count = 48
    step_count = 400
    gram_ridge = 0.3
    psnr = HIGH_RESOLUTION_DEFAULTS.psnr

    def __init__(self, sample, runtime):
        files = map(sample.store.read_bytes, range(len(sample.store)))
        images = (decode_image(data, 2 * CANONICAL_SIDE) for data in files)
        self.pixels = np.stack(
            [crop_center(item, CANONICAL_SIDE, CANONICAL_SIDE) for item in images]
        )
        self.extractors = []
        for name, stages in PHOTOGRAPH_SURROGATES.items():
            model = TimmSurrogate(name, CROP_SIDE).to(runtime.device).eval().requires_grad_(False)
            self.extractors.append(partial(model.extract_features, stages=stages))
        crop = v2.RandomResizedCrop(CROP_SIDE, (0.05, 0.7), antialias=False)
        self.transform = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def augment_images(self, images):
        return images

    def encode_perturbations(self, perturbations):
        """Marking keeps a file's quantization tables, so only the perturbation is quantized."""
        qualities = perturbations.new_empty(len(perturbations))
        return simulate_jpeg(perturbations, qualities.uniform_(MIN_JPEG_QUALITY, MAX_JPEG_QUALITY))

    def distort_pairs(self, pairs):
        return torch.stack([self.transform(pair) for pair in pairs])


@dataclass
class BankOptimizer:
    """A pair is an image plus and minus its perturbation. A layer is one surrogate's stage."""

    bank: TrainableBank
    setting: LowResolutionSetting | HighResolutionSetting
    runtime: Runtime
    batch_size: int
    estimation_batch_count: int

    def __post_init__(self):
        self.model = self.runtime.accelerator.prepare_model(self.bank.to(self.runtime.device))
        self.pixels = self.runtime.to_device(self.setting.pixels)
        self.whiteners = list(map(self.estimate_whiteners, self.setting.extractors))

    def sample_images(self):
        images, _ = self.runtime.sample_batch(self.pixels, self.batch_size)
        return self.setting.augment_images(images)

    def extract_features(self, extractor, images):
        with use_fast_precision(self.runtime.device):
            return [features.float() for features in extractor(images)]

    def estimate_whiteners(self, extractor):
        batches = []
        for _ in range(self.estimation_batch_count):
            pairs = self.sample_images()[:, None].expand(-1, 2, -1, -1, -1)
            features = self.extract_features(extractor, self.setting.distort_pairs(pairs)[:, 0])
            batches.append(self.runtime.accelerator.gather(features))
        covariances = (torch.cov(torch.cat(layer).T) for layer in zip(*batches, strict=True))
        return [
            torch.linalg.cholesky(add_ridge(covariance, WHITENING_RIDGE)).inverse().T
            for covariance in covariances
        ]

    def sample_pairs(self):
        images, rms = self.sample_images(), psnr_to_rms(self.setting.psnr) / 255
        shape, generator = (len(images), FILTER_COUNT), self.runtime.process_generator
        signs = 2 * torch.randint(2, shape, generator=generator).to(images) - 1
        variances = blur_images(images.square(), 3) - blur_images(images, 3).square()
        limits = MASK_FLOOR / 255 + variances.mean(1, keepdim=True).clamp(min=0).sqrt()
        limited = rms * normalize_rms(clip_softly(GAIN * rms * self.model(images, signs), limits))
        perturbations = rms * normalize_rms(self.setting.encode_perturbations(limited))
        pairs = torch.stack([images + perturbations, images - perturbations], 1).clamp(0, 1)
        return self.setting.distort_pairs(pairs), signs

    def estimate_shifts(self, surrogate_indices):
        """Return, by layer, one batch's estimate of each filter's shift of whitened features."""
        (pairs, signs), shifts = self.sample_pairs(), {}
        for index in surrogate_indices:
            stages = self.extract_features(self.setting.extractors[index], pairs.flatten(0, 1))
            for stage, features in enumerate(stages):
                differences = (features[::2] - features[1::2]) / 2 @ self.whiteners[index][stage]
                shifts[index, stage] = signs.T @ differences / len(signs)
        return shifts

    def compute_gram_matrix(self, shifts):
        return add_ridge(shifts @ shifts.T, self.setting.gram_ridge)

    @torch.no_grad()
    def measure_objective(self):
        """Return the log determinant per filter, averaged over the layers."""
        indices, values = range(len(self.whiteners)), []
        batches = [self.estimate_shifts(indices) for _ in range(self.estimation_batch_count)]
        for layer in batches[0]:
            shifts = sum(batch[layer] for batch in batches) / len(batches)
            gram = self.compute_gram_matrix(self.runtime.accelerator.reduce(shifts, "mean"))
            values.append(gram.logdet().item() / FILTER_COUNT)
        return np.mean(values)

    def run_steps(self, step_count):
        accelerator, averages = self.runtime.accelerator, {}
        optimizer = torch.optim.Adam(self.bank.parameters(), LEARNING_RATE, (0.9, 0.99))
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, 1.5 * (1 - step / step_count))
        )
        for step in show_progress(range(step_count), "Optimizing the filters", unit="step"):
            indices = {(step + shift) % len(self.whiteners) for shift in range(SURROGATES_PER_STEP)}
            loss = 0
            for layer, shifts in self.estimate_shifts(sorted(indices)).items():
                # One batch is too noisy, so the objective is linearized at a moving average.
                current = accelerator.reduce(shifts.detach(), "mean")
                average = averages.get(layer, current)
                gradient = torch.linalg.solve(self.compute_gram_matrix(average), average)
                loss = loss - (gradient * shifts).sum()
                averages[layer] = current.lerp(average, SHIFT_MOMENTUM)
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/filter_bank.npy"))
    parser.add_argument("--steps", type=int, help="250 at low resolution, 400 for photographs")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument(
        "--estimation-batches", type=int, default=32, help="for the covariances and the objective"
    )
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    statistics = DatasetStatistics.from_split(open_dataset(options.dataset).open_training_split())
    with Runtime(options.seed) as runtime:
        sample = DatasetSample(statistics, tuple(statistics.class_counts), runtime.rng)
        setting_class = (
            LowResolutionSetting if statistics.is_low_resolution else HighResolutionSetting
        )
        setting = setting_class(sample, runtime)
        bank = TrainableBank(
            compute_filter_basis(setting.pixels, setting.kernel_size, setting.component_count, 3)
        )
        optimizer = BankOptimizer(
            bank, setting, runtime, options.batch_size, options.estimation_batches
        )
        runtime.accelerator.print(f"Initial objective: {optimizer.measure_objective():.2f}")
        optimizer.run_steps(options.steps or setting.step_count)
        runtime.accelerator.print(f"Final objective: {optimizer.measure_objective():.2f}")
        if runtime.accelerator.is_main_process:
            np.save(options.out, bank.compute_filters().detach().cpu().numpy())


if __name__ == "__main__":
    main()
