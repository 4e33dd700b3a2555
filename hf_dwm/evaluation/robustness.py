"""Training and attacking models on temporary draws. The key's own secret is never read."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter
from transformers import TrainerCallback

from hf_dwm.data.images import Pixels, decode_image
from hf_dwm.data.rows import Drop, Keep, Replace, Row, Split, compute_digest
from hf_dwm.data.sources import DatasetSource
from hf_dwm.data.store import compute_median_size
from hf_dwm.embedding.callback import WatermarkCallback
from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.evaluation.attacks import ATTACKS, DEFAULT_ATTACKS
from hf_dwm.evaluation.context import AttackContext
from hf_dwm.evaluation.results import (
    NO_ATTACK,
    ModelResult,
    RehearsalResult,
    Trial,
    generate_advice,
    save_plot,
)
from hf_dwm.evaluation.scoring import score_rows
from hf_dwm.evaluation.visibility import measure_visibility
from hf_dwm.evidence.verifier import VerificationOptions, Verifier
from hf_dwm.keys.key import Key
from hf_dwm.schemes.base import EditCounts, RowEditor
from hf_dwm.serialization.records import to_canonical_json
from hf_dwm.suspects.local import LocalModel, load_model
from hf_dwm.training.config import TrainingConfig
from hf_dwm.training.trainer import train_classifier
from hf_dwm.utils.filesystem import (
    atomic_output_directory,
    check_directories_empty,
    write_private_file,
)

logger = logging.getLogger(__name__)

MAX_TRAINING_SIDE = 128
# Distortion is measured on this many images, of at most this size, to bound the memory.
MAX_EXAMPLE_COUNT = 500
MAX_EXAMPLE_SIDE = 1024
HELD_OUT_DIGEST_BOUND = 26  # Of 256, for a tenth of the rows.

CallbackFactory = Callable[..., TrainerCallback]


@dataclass(frozen=True)
class RobustnessEvaluator:
    """Each finished model and measurement stays in `directory`, and is not computed again."""

    key: Key
    unmarked_split: Split
    held_out_split: Split | None  # If None, each draw holds out some of its unedited rows.
    dilution_split: Split | None
    config: TrainingConfig
    alpha: float
    directory: Path

    @classmethod
    def from_source(
        cls,
        key: Key,
        source: DatasetSource,
        dilution_split: Split | None,
        config: TrainingConfig,
        alpha: float,
        directory: Path,
    ) -> RobustnessEvaluator:
        split = replace(source.open_training_split(), declared_classes=key.classes)
        config = config.resolve_defaults(min(*compute_median_size(split.read()), MAX_TRAINING_SIDE))
        inputs = {"pool": key.stored_design.digest, "rows": _hash_split(split), "alpha": alpha}
        _claim_directory(directory, inputs | config.model_dump())
        if dilution_split:
            _claim_directory(directory / "other", {"rows": _hash_split(dilution_split)})
        held_out_split = source.open_held_out_split()
        return cls(key, split, held_out_split, dilution_split, config, alpha, directory)

    def run_draws(self, draw_count: int, attack_names: Sequence[str]) -> RehearsalResult:
        draws = [self._run_draw(number, attack_names) for number in range(1, draw_count + 1)]
        trials = [trial for draw_trials, _ in draws for trial in draw_trials]
        visibility = {name: fmean(item[name] for _, item in draws) for name in draws[0][1]}
        plot_path = self.directory / "rehearsal.png"
        save_plot(trials, self.alpha, visibility["psnr"], plot_path)
        advice = generate_advice(trials, self.key.kind, visibility["psnr"])
        return RehearsalResult(trials, visibility, advice, plot_path)

    def _run_draw(
        self, number: int, attack_names: Sequence[str]
    ) -> tuple[list[Trial], dict[str, float]]:
        """Return a trial for each attack, and the distortion of this draw's watermark."""
        directory = self.directory / f"draw-{number}"
        if not (directory / "key").exists():
            self.key.with_new_secret().save(directory / "key")
        key = Key.load(directory / "key")
        assignment = key.draw_assignment(key.restore_copy())
        unmarked, held_out, create_callback = self.unmarked_split, self.held_out_split, None
        edits: dict[bytes, Replace | Drop] = {}
        if key.kind == "model":
            create_callback = partial(WatermarkCallback, key)
            examples = key.scheme.render_examples(key.design, assignment)
        else:
            editor = key.scheme.create_row_editor(key.design, key.state, assignment)
            edits, examples = _collect_edits(unmarked, editor)
        control_directory = self.directory / "never-marked"
        if held_out is None:
            unmarked, held_out = _hold_out_rows(unmarked, edits)
            control_directory = directory / "never-marked"
        marked = replace(unmarked, read=partial(_apply_edits, unmarked, edits), size=None)
        context = AttackContext(
            marked, unmarked, self.dilution_split, directory / "model", self.config
        )
        self._train_model(context.model_directory, marked, create_callback)
        self._train_model(control_directory, unmarked)
        measure = partial(self._measure_model, key, held_out, directory)
        control = measure("never-marked", partial(load_model, str(control_directory)))
        results = {NO_ATTACK: measure(NO_ATTACK, context.load_model)} | {
            name: measure(name, partial(ATTACKS[key.kind][name], context)) for name in attack_names
        }
        trials = [
            Trial(number, name, result, control, results[NO_ATTACK].accuracy - result.accuracy)
            for name, result in results.items()
        ]
        if not examples:  # No pixel changes, which is the distortion of any image against itself.
            examples = [(decode_image(next(unmarked.read()).data, MAX_EXAMPLE_SIDE),) * 2]
        originals, marked_images = zip(*examples, strict=True)
        return trials, measure_visibility(originals, marked_images)

    def _train_model(
        self, directory: Path, split: Split, create_callback: CallbackFactory | None = None
    ) -> None:
        if not directory.exists():
            logger.info("Training %s.", directory)
            with atomic_output_directory(directory) as staging_directory:
                train_classifier(split, None, staging_directory, self.config, create_callback)

    def _measure_model(
        self,
        key: Key,
        held_out_split: Split,
        directory: Path,
        name: str,
        create_model: Callable[[], LocalModel],
    ) -> ModelResult:
        path, schema = directory / f"{name}.json", TypeAdapter(ModelResult)
        if not path.exists():
            logger.info("Measuring %s.", path.with_suffix(""))
            result = evaluate_model(create_model(), key, held_out_split, self.alpha)
            write_private_file(path, schema.dump_json(result))
        with reraise_as_input_error(f"Can't read {path}", "Remove it, to measure that step again."):
            return schema.validate_json(path.read_bytes())


def evaluate_model(model: LocalModel, key: Key, held_out_split: Split, alpha: float) -> ModelResult:
    """Return the verdict from labels, which is the least that a suspect gives, and the accuracy."""
    suspect = model.as_suspect()
    options = VerificationOptions(alpha=alpha, labels_only=True)
    report = Verifier(key, [suspect], options).verify_suspect(suspect)
    _, logits, labels = score_rows(model, held_out_split)
    accuracy = float((logits.argmax(1) == labels).float().mean())
    return ModelResult(
        report.verdict, report.p_value, report.success_rate, report.decoy_rate, accuracy
    )


def select_attacks(
    requested: str | Sequence[str] | None, kind: str, has_dilution_data: bool
) -> list[str]:
    known = list(ATTACKS[kind])
    if requested is None:
        return list(DEFAULT_ATTACKS[kind])
    names = [requested] if isinstance(requested, str) else list(requested)
    if names == ["all"]:
        return [name for name in known if has_dilution_data or name != "dilution"]
    if unknown := set(names).difference(known):
        raise InputError(
            f"There is no attack {min(unknown)!r} on a {kind} watermark. Use all, or some of "
            f"{', '.join(known)}."
        )
    if "dilution" in names and not has_dilution_data:
        raise InputError("The attack 'dilution' needs more labeled images. Give them as `other`.")
    return names


def _collect_edits(
    split: Split, editor: RowEditor
) -> tuple[dict[bytes, Replace | Drop], list[tuple[Pixels, Pixels]]]:
    """Return the edits by the digest of the unmarked file, and some images before and after."""
    edits: dict[bytes, Replace | Drop] = {}
    examples: list[tuple[Pixels, Pixels]] = []
    counts = EditCounts()
    for row in split.read():
        digest, edit = compute_digest(row.data), editor.edit_row(row)
        counts.add_edit(edit, editor.find_listed_digest(digest))
        if isinstance(edit, Keep):
            continue
        edits[digest] = Replace(edit.data) if isinstance(edit, Replace) else edit
        if isinstance(edit, Replace) and len(examples) < MAX_EXAMPLE_COUNT:
            before, after = (decode_image(data, MAX_EXAMPLE_SIDE) for data in (row.data, edit.data))
            examples.append((before, after))
    editor.check_complete(counts)
    return edits, examples


def _apply_edits(split: Split, edits: dict[bytes, Replace | Drop]) -> Iterator[Row]:
    for row in split.read():
        edit = edits.get(compute_digest(row.data))
        if not isinstance(edit, Drop):
            yield row._replace(data=edit.data) if edit else row


def _hold_out_rows(split: Split, edits: dict[bytes, Replace | Drop]) -> tuple[Split, Split]:
    def is_held_out(row: Row) -> bool:
        digest = compute_digest(row.data)
        return digest[0] < HELD_OUT_DIGEST_BOUND and digest not in edits

    return split.filter_rows(lambda row: not is_held_out(row)), split.filter_rows(is_held_out)


def _hash_split(split: Split) -> str:
    parts = (compute_digest(row.data) + str(row.label).encode() for row in split.read())
    return compute_digest(b"".join(parts)).hex()


def _claim_directory(directory: Path, inputs: dict[str, Any]) -> None:
    """Create `directory` for a run with `inputs`, or check that it was created for them."""
    path = directory / "rehearsal.json"
    if not path.is_file():
        check_directories_empty(directory)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        write_private_file(path, to_canonical_json(inputs))
    if path.read_bytes() != to_canonical_json(inputs):
        raise InputError(
            f"{directory} holds a rehearsal with another key, data or options. Use a new directory."
        )
