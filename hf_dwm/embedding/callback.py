"""The Trainer callback that marks a model."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from accelerate.utils import broadcast_object_list
from pydantic import Field, FiniteFloat, PositiveFloat
from safetensors.torch import save_model
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_dwm.embedding import trainer_checks
from hf_dwm.embedding.collator import WatermarkCollator
from hf_dwm.errors import InputError, MarkError, reraise_as_input_error
from hf_dwm.keys.key import Key
from hf_dwm.models.heads import add_output_class, get_output_count
from hf_dwm.models.inference import compute_logits
from hf_dwm.schemes.base import EvaluationBatch, InputSpec, TrainingSchedule
from hf_dwm.utils.compat import get_base_dataloader
from hf_dwm.utils.validation import validate_arguments

logger = logging.getLogger(__name__)

CLEAN_ROW_COUNT = 512
MAX_ACCURACY_LOSS = 0.01
FAILED_CHECKPOINT_NAME = "weakly-marked"

type TrainerDataset = Any  # Anything that Trainer accepts as `train_dataset`.


class WatermarkCallback(TrainerCallback):
    """Adds a model key's triggers to Trainer's batches, and checks that the model learns them.

    The copy is recorded in the key's file just before the first update of the weights. If the final
    model has not learned the watermark, `Trainer.train` saves it under "weakly-marked" in
    `output_dir` and raises `MarkError`.

    Args:
        key: A model key.
        recipient: Who gets this copy of the model.
        nonce: The randomness that `Key.commit` named.
        rate: The fraction of each batch to mark, at most 0.5. By default it is from 0.02 to 0.15,
            depending on the length of the schedule.
        mean: The normalization mean of each channel of the batches, if it is not the key's. By
            default a common normalization replaces the key's if it clearly fits the batches better.
        std: The same for the standard deviation.
        reference_model: An unmarked model with the same preprocessing, to compare the final
            accuracy with. The default is the model at the start of training.
        reference_dataset: Rows in the format of `train_dataset` for that comparison, preferably
            held-out ones. The default is `train_dataset`. Up to 512 rows are used.

    Attributes:
        trigger_accuracy: How often a trigger gave its class, at the latest evaluation or the end.
        clean_accuracy: The final model's accuracy on rows without a trigger.
        reference_accuracy: The reference's accuracy on the same rows.

    Raises:
        InputError: If `key` is a dataset key, an argument is invalid, or training is sharded.

    Example:
        >>> callback = hf_dwm.WatermarkCallback(key, recipient="Acme")
        >>> Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        >>> callback.trigger_accuracy, callback.clean_accuracy
    """

    @validate_arguments
    def __init__(
        self,
        key: Key,
        *,
        recipient: str | None = None,
        nonce: str | None = None,
        rate: Annotated[float, Field(gt=0, le=0.5)] | None = None,
        mean: list[FiniteFloat] | tuple[FiniteFloat, ...] | None = None,
        std: list[PositiveFloat] | tuple[PositiveFloat, ...] | None = None,
        reference_model: nn.Module | None = None,
        reference_dataset: TrainerDataset | None = None,
    ) -> None:
        key_spec = key.scheme.get_input_spec(key.design, key.state)
        if key.kind != "model" or key_spec is None:
            raise InputError("This is a dataset key. Create a model key to mark a model.")
        is_normalization_given = mean is not None or std is not None
        mean, std = tuple(mean or key_spec.mean), tuple(std or key_spec.std)
        if len(mean) != len(std):
            raise InputError(
                f"`mean` has {len(mean)} values and `std` has {len(std)}. Give one of each for "
                "each channel."
            )
        trainer_checks.check_not_sharded()
        copy = key.resolve_copy(recipient, nonce)
        input_spec = InputSpec(size=key_spec.size, mean=mean, std=std)
        self._editor = key.scheme.create_batch_editor(
            key.design, key.state, key.draw_assignment(copy), input_spec
        )
        self._recorder, self._is_recorded = key.create_recorder(copy), False
        self._rate = rate
        self._pixel_std = (
            None if is_normalization_given else trainer_checks.measure_pixel_std(key.design)
        )
        self._reference_model, self._reference_dataset = reference_model, reference_dataset
        self._evaluation_batch: EvaluationBatch | None = None
        self.trigger_accuracy: float | None = None
        self.clean_accuracy: float | None = None
        self.reference_accuracy: float | None = None

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        trainer_checks.check_not_sharded(args)
        model, class_name = context["model"], self._editor.extra_class_name
        # Later, the optimizer and DDP would already hold the old head.
        if class_name and get_output_count(model) == self._editor.output_count - 1:
            index = add_output_class(model)
            if config := getattr(model, "config", None):
                config.id2label = {**config.id2label, index: class_name}
                config.label2id = {name: label for label, name in config.id2label.items()}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        trainer_checks.check_not_sharded(args)  # `add_callback` skips `on_init_end`.
        model, loader = context["model"], get_base_dataloader(context["train_dataloader"])
        collate = loader.collate_fn
        if isinstance(collate, WatermarkCollator):
            collate = collate.collate
        [(inputs, labels)] = trainer_checks.sample_batches(
            loader.dataset, collate, trainer_checks.BATCH_SIZE
        )
        editor = self._editor
        trainer_checks.check_input_shape(inputs, editor.input_spec)
        if self._pixel_std:
            editor.input_spec = trainer_checks.resolve_normalization(
                inputs, editor.input_spec, self._pixel_std
            )
        trainer_checks.check_normalization(inputs, editor.input_spec)
        trainer_checks.check_model(model, inputs, editor)
        trainer_checks.check_processes_agree(editor)
        self._evaluation_batch = EvaluationBatch(inputs, labels, partial(compute_logits, model))
        with reraise_as_input_error(
            "Can't measure the reference accuracy",
            "Check that the collator accepts the rows of `reference_dataset`, and that "
            "`reference_model` accepts its batches.",
        ):
            self._measure_reference_accuracy(model, loader.dataset, collate)
        schedule = TrainingSchedule(
            state.max_steps,
            args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            is_resumed=state.global_step > 0,
            rate=self._rate,
        )
        editor.start_training(schedule, self._evaluation_batch)
        loader.collate_fn = self._collator = WatermarkCollator(collate, editor)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        # On a stream, only the first process collates.
        if state.is_world_process_zero and not self._collator.batch_count:
            raise InputError(
                "The batches do not pass through the loader's `collate_fn`, so no trigger reaches "
                "the model. Use Trainer's own data loader."
            )
        self._record_copy()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        assert self._evaluation_batch
        self._editor.finish_step(state.global_step, self._evaluation_batch)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        logs = context["logs"]
        if self._evaluation_batch and any(name.startswith("eval_") for name in logs):
            self.trigger_accuracy = self._editor.measure_trigger_accuracy(self._evaluation_batch)
            for record in (logs, *state.log_history[-1:]):
                record["eval_trigger_accuracy"] = self.trigger_accuracy

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        """Trainer has loaded the best checkpoint by now, if it was asked to."""
        assert self._evaluation_batch
        self._record_copy()  # A resumed run may have had no step left.
        self.trigger_accuracy = self._editor.measure_trigger_accuracy(self._evaluation_batch)
        self._log_final_accuracy(context["model"])
        message = None
        if state.is_world_process_zero and (
            failure := self._editor.find_embedding_failure(self._evaluation_batch)
        ):
            # The error will skip the caller's own `save_model`.
            path = _save_checkpoint(context["model"], context["processing_class"], args)
            message = f"Watermark embedding failed: {failure} The model was saved to {path}."
        # The launcher stops all processes when one fails, so the others wait for the checkpoint.
        if message := broadcast_object_list([message])[0]:
            raise MarkError(message)

    def _record_copy(self) -> None:
        if not self._is_recorded:
            self._recorder.record_copy()
            self._is_recorded = True

    def _measure_reference_accuracy(
        self, model: nn.Module, training_dataset: TrainerDataset, collate: Callable[[Any], Any]
    ) -> None:
        dataset = training_dataset if self._reference_dataset is None else self._reference_dataset
        self._clean_batches = [
            (inputs.to("cpu", torch.float16), labels.cpu())
            for inputs, labels in trainer_checks.sample_batches(dataset, collate, CLEAN_ROW_COUNT)
        ]
        reference = model if self._reference_model is None else self._reference_model
        self.reference_accuracy = self._measure_clean_accuracy(reference)

    def _measure_clean_accuracy(self, model: nn.Module) -> float:
        is_correct = [
            compute_logits(model, inputs).argmax(1) == labels
            for inputs, labels in self._clean_batches
        ]
        return float(torch.cat(is_correct).float().mean())

    def _log_final_accuracy(self, model: nn.Module) -> None:
        assert self.reference_accuracy is not None and self.trigger_accuracy is not None
        self.clean_accuracy = self._measure_clean_accuracy(model)
        reference = "at the start" if self._reference_model is None else "for `reference_model`"
        comparison = f"{self.clean_accuracy:.1%}, and {self.reference_accuracy:.1%} {reference}"
        logger.info("Trigger accuracy is %.1f%%.", 100 * self.trigger_accuracy)
        if self.reference_accuracy - self.clean_accuracy > MAX_ACCURACY_LOSS:
            logger.warning(
                "The marked model lost accuracy on clean rows: it has %s. Train longer, or lower "
                "`rate` or the key's `psnr`.",
                comparison,
            )
        else:
            logger.info("Accuracy on clean rows is %s.", comparison)


def _save_checkpoint(model: Any, processor: Any, arguments: TrainingArguments) -> Path:
    """Save the weights, and what `from_pretrained` needs if the model has that method."""
    directory = Path(arguments.output_dir or ".") / FAILED_CHECKPOINT_NAME
    directory.parent.mkdir(parents=True, exist_ok=True)
    weights_path = directory.with_suffix(".safetensors")
    save_model(model, str(weights_path))
    if not hasattr(model, "save_pretrained"):
        return weights_path
    model.save_pretrained(directory)
    if processor is not None:
        processor.save_pretrained(directory)
    return directory
