"""Adding one copy's triggers to training batches that are already augmented and normalized."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_dwm.data.images import LOW_RESOLUTION_SIDE, LUMA
from hf_dwm.schemes.base import BatchEditor, EvaluationBatch, InputSpec, TrainingSchedule
from hf_dwm.schemes.fourier.state import Spectrum
from hf_dwm.schemes.fourier.waves import generate_wave_patterns
from hf_dwm.schemes.trigger_test.design import Marks
from hf_dwm.schemes.trigger_test.patterns import Pattern
from hf_dwm.schemes.trigger_test.pool import EXTRA_CLASS, TriggerPool
from hf_dwm.utils.device import move_to_device, to_channel_tensor

logger = logging.getLogger(__name__)

MIN_RATE = 0.02
MAX_RATE = 0.15  # A rate of 0.33 cost a fine-tuned ResNet 7 points of accuracy.
EXAMPLES_PER_MARK = 5000  # What a model needs to learn a mark.

# Negative patterns come from the same band and keep their rows' labels, so decoys stay inactive.
NEGATIVES_PER_MARKED_ROW = 0.5
NEGATIVE_PATTERN_BYTES = 32 << 20
MIN_NEGATIVE_PATTERNS = 64
MAX_NEGATIVE_PATTERNS = 2048

NORMAL_AMPLITUDE_RANGE = (0.7, 1.4)
HIGH_AMPLITUDE_RANGE = (2.0, 6.0)  # Queries amplify triggers this much.
HIGH_AMPLITUDE_FRACTION = 0.2
MAX_ZOOM = 1.15  # Most processors resize and then keep the central 87.5%.

INITIAL_AMPLITUDE = 6.0
MIN_DECAY_FRACTION = 0.3  # Of the schedule.
CURRICULUM_CHECK_COUNT = 16
MIN_CURRICULUM_ACCURACY = 0.9
AMPLITUDE_LEVEL_COUNT = 6

FINAL_CHECK_AMPLITUDE = 2.5  # About the mean amplitude of a verification's queries.
MIN_FINAL_ACCURACY = 0.6
EVAL_SAMPLES_PER_MARK = 24
STEP_EVAL_SAMPLES_PER_MARK = 8


@dataclass
class AmplitudeCurriculum:
    """Decays the triggers' amplitude to 1, only while the model's trigger accuracy stays high.

    A trigger that the model can't yet detect acts as label noise, and costs accuracy.
    """

    step_count: int
    amplitude: float = INITIAL_AMPLITUDE
    is_decaying: bool = False

    def restore_amplitude(self, measure_accuracy: Callable[[float], float]) -> None:
        """Checkpoints store nothing about marks, so find the lowest amplitude that is learned."""
        for level in range(AMPLITUDE_LEVEL_COUNT):
            amplitude = INITIAL_AMPLITUDE ** (level / AMPLITUDE_LEVEL_COUNT)
            if measure_accuracy(amplitude) >= MIN_CURRICULUM_ACCURACY:
                self.amplitude = amplitude
                return

    def update_amplitude(self, step: int, measure_accuracy: Callable[[float], float]) -> None:
        if self.amplitude > 1 and step % max(self.step_count // CURRICULUM_CHECK_COUNT, 1) == 0:
            self.is_decaying = measure_accuracy(self.amplitude) >= MIN_CURRICULUM_ACCURACY
        if self.is_decaying:
            divisor = INITIAL_AMPLITUDE ** (1 / (MIN_DECAY_FRACTION * self.step_count))
            self.amplitude = max(self.amplitude / divisor, 1)


class FourierBatchEditor(BatchEditor):
    def __init__(
        self, pool: TriggerPool, spectrum: Spectrum, marks: Marks, input_spec: InputSpec
    ) -> None:
        self.input_spec = input_spec
        self.output_count = len(pool.classes) + pool.has_extra_class
        self.extra_class_name = EXTRA_CLASS if pool.has_extra_class else None
        self._patterns = pool.triggers[[mark.trigger for mark in marks]]
        self._labels = tuple(mark.label for mark in marks)
        self._band, self._wave_count = spectrum.band, spectrum.wave_count

    def compute_digest(self) -> bytes:
        return hashlib.sha256(self._patterns.tobytes() + repr(self._labels).encode()).digest()

    def start_training(self, schedule: TrainingSchedule, batch: EvaluationBatch) -> None:
        example_count = schedule.step_count * schedule.rows_per_step
        required_rate = EXAMPLES_PER_MARK * len(self._labels) / example_count
        self._rate = schedule.rate or min(max(required_rate, MIN_RATE), MAX_RATE)
        self._negative_patterns = self._generate_negative_patterns()
        self._curriculum = AmplitudeCurriculum(schedule.step_count)
        if schedule.is_resumed:
            self._curriculum.restore_amplitude(partial(self._measure_accuracy, batch))
        # Loader workers read it while the main process updates it.
        self._amplitude = torch.tensor(self._curriculum.amplitude).share_memory_()

    def edit_batch(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        inputs, labels = inputs.clone(), labels.clone()
        if labels.ndim == 2:
            labels = functional.pad(labels, (0, self.output_count - labels.shape[1]))
        # Stochastic rounding keeps the rate for batches of any size.
        fractions = torch.tensor([1, NEGATIVES_PER_MARKED_ROW]) * self._rate
        marked_count, negative_count = (fractions * len(inputs) + torch.rand(2)).int().tolist()
        rows = torch.randperm(len(inputs))[: marked_count + negative_count]
        if len(rows):
            marks = torch.randint(len(self._labels), (marked_count,))
            negatives = torch.randint(len(self._negative_patterns), (len(rows) - marked_count,))
            patterns = np.concatenate(
                [self._patterns[marks.numpy()], self._negative_patterns[negatives.numpy()]]
            )
            perturbations = _randomize_amplitudes(_to_tensor(patterns), float(self._amplitude))
            device_rows = move_to_device(rows, inputs.device)
            inputs[device_rows] = self._add_perturbations(inputs[device_rows], perturbations)
            targets = torch.tensor(self._labels)[marks]
            if labels.ndim == 2:
                targets = functional.one_hot(targets, self.output_count)
            labels[rows[:marked_count]] = targets.to(labels)
        return inputs, labels

    def finish_step(self, step: int, batch: EvaluationBatch) -> None:
        measure = partial(self._measure_accuracy, batch, sample_count=STEP_EVAL_SAMPLES_PER_MARK)
        self._curriculum.update_amplitude(step, measure)
        self._amplitude.fill_(self._curriculum.amplitude)

    def measure_trigger_accuracy(self, batch: EvaluationBatch) -> float:
        return self._measure_accuracy(batch, 1)

    def find_embedding_failure(self, batch: EvaluationBatch) -> str | None:
        accuracy = self._measure_accuracy(batch, FINAL_CHECK_AMPLITUDE)
        result = f"trigger accuracy at amplitude {FINAL_CHECK_AMPLITUDE} is {accuracy:.1%}"
        logger.info("The final model's %s.", result)
        if accuracy >= MIN_FINAL_ACCURACY:
            return None
        return (
            f"{result}, below the minimum of {MIN_FINAL_ACCURACY:.0%}. Increase the number of "
            "epochs or the learning rate, or lower the key's `psnr`."
        )

    def _generate_negative_patterns(self) -> Pattern:
        patterns = self._patterns
        count = NEGATIVE_PATTERN_BYTES // patterns[0].size
        count = min(max(count, MIN_NEGATIVE_PATTERNS), MAX_NEGATIVE_PATTERNS)
        rms = float(np.sqrt((patterns.astype(np.float32) ** 2).mean()))
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))  # Follows Trainer's seed.
        return generate_wave_patterns(
            self._band, count, self._wave_count, patterns.shape[3], rms, rng
        )

    def _add_perturbations(self, inputs: Tensor, perturbations: Tensor) -> Tensor:
        """`perturbations` are in 8-bit levels, and are clipped as in a saved image."""
        std = to_channel_tensor(self.input_spec.std, inputs)
        pixels = inputs.float() * std + to_channel_tensor(self.input_spec.mean, inputs)
        perturbed = pixels + move_to_device(perturbations, inputs.device) / 255
        perturbed = perturbed.clamp(pixels.clamp(max=0), pixels.clamp(min=1))
        return (inputs + (perturbed - pixels) / std).to(inputs.dtype)

    def _measure_accuracy(
        self, batch: EvaluationBatch, amplitude: float, sample_count: int = EVAL_SAMPLES_PER_MARK
    ) -> float:
        """Return how often a trigger gives its mark's class, on images of other classes."""
        hits = []
        for perturbation, label in zip(_to_tensor(self._patterns), self._labels, strict=True):
            inputs = batch.inputs[batch.labels != label]
            stride = max(len(inputs) // sample_count, 1)  # The rows may be sorted by class.
            if len(inputs):
                triggered = self._add_perturbations(
                    inputs[::stride][:sample_count], amplitude * perturbation
                )
                hits.append(batch.compute_logits(triggered).argmax(1) == label)
        return float(torch.cat(hits).float().mean())


def _to_tensor(patterns: Pattern) -> Tensor:
    return torch.from_numpy(patterns).permute(0, 3, 1, 2).float()


def _randomize_amplitudes(perturbations: Tensor, base_amplitude: float) -> Tensor:
    """Only high-amplitude triggers are also distorted, since the others are hard enough."""
    selector, quantile = torch.rand(2, len(perturbations), 1, 1, 1)
    normal_amplitudes, high_amplitudes = (
        low * (high / low) ** quantile
        for low, high in (NORMAL_AMPLITUDE_RANGE, HIGH_AMPLITUDE_RANGE)
    )
    is_high = (selector < HIGH_AMPLITUDE_FRACTION).flatten()
    result = perturbations * base_amplitude * normal_amplitudes
    if is_high.any():
        result[is_high] = _distort_perturbations(perturbations[is_high]) * high_amplitudes[is_high]
    return result


def _distort_perturbations(perturbations: Tensor) -> Tensor:
    """Simulate a suspect's preprocessing: a center crop, and JPEG's loss of chroma."""
    _, channel_count, height, width = perturbations.shape
    is_cropped, is_compressed = torch.rand(2) < 0.5
    if is_cropped and min(height, width) > LOW_RESOLUTION_SIDE:
        zoom = 1 + (MAX_ZOOM - 1) * float(torch.rand(()))
        top, left = (round(side * (1 - 1 / zoom) / 2) for side in (height, width))
        center = perturbations[:, :, top : height - top, left : width - left]
        perturbations = functional.interpolate(center, (height, width), mode="bicubic")
    if is_compressed and channel_count == 3:
        weights = to_channel_tensor(LUMA.tolist(), perturbations)
        perturbations = (perturbations * weights).sum(1, keepdim=True)
    return perturbations
