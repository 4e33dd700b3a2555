"""Run the sweeps of both papers, with the exact test in place of theirs.

Finished points are skipped. `compare.py` has the first paper's comparison with its baselines.
"""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
from common import (
    create_parser,
    evaluate_attack,
    open_dataset,
    run_step,
    run_training_step,
    verify_from_labels,
)

import hf_dwm
from hf_dwm.evaluation.attacks.model import prune_channels, prune_weights
from hf_dwm.evaluation.context import AttackContext
from hf_dwm.training.config import TrainingConfig


@dataclass(frozen=True)
class Scale:
    models: tuple[str, ...]  # The first is the suspect in sweeps that do not vary it.
    epochs: float
    image_size: int
    stride: int  # Over the values of a sweep.
    optimization_steps: int | None = None


SCALES = {
    "paper": Scale(("resnet18", "vgg16_bn", "mobilenetv3_small_100", "densenet121"), 200, 64, 1),
    "reduced": Scale(("vgg6_32px", "vgg5_32px"), 30, 32, 2),
    "smoke": Scale(("vgg5_32px",), 6, 32, 9, optimization_steps=2),
}
RATES = (0.0005, 0.00004, 0.0001, 0.001, 0.005, 0.01, 0.05)
BUDGETS = (16, 2, 4, 8, 32)
SURROGATES = ("timm/resnet18.a1_in1k", "timm/vgg16.tv_in1k", "timm/mobilenetv3_small_100.lamb_in1k")
TRIGGER_ROW_COUNTS = (500, 100, 200, 1000)
FRACTIONS = (0.5, 0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9)  # Of the weights, or of the schedule.


@dataclass(frozen=True)
class MarkedRun:
    key: hf_dwm.Key
    context: AttackContext
    control: Path  # The never-marked model.


class SweepRunner:
    def __init__(self, arguments):
        self.scale, self.ood = SCALES[arguments.scale], arguments.ood
        self.output_directory = arguments.out
        self.dataset = datasets.load_dataset(arguments.dataset)
        if arguments.label_column:
            columns = [arguments.image_column, arguments.label_column]
            self.dataset = self.dataset.select_columns(columns)
        self.source = open_dataset(self.dataset)

    def select_values(self, values):
        return values[:: self.scale.stride]

    def train_marked_model(self, name, model, create_key, **marking_options):
        """`create_key` receives the directory of the never-marked model."""
        directory, scale = self.output_directory, self.scale
        options = {"model": model, "epochs": scale.epochs, "image_size": scale.image_size}
        control = run_training_step(directory, f"clean-{model}", self.dataset, **options)
        key_path = directory / f"{name}.key"
        if not key_path.exists():
            shutil.rmtree(directory / name, ignore_errors=True)
            (directory / f"{name}.json").unlink(missing_ok=True)
            create_key(control).save(key_path)
        key = hf_dwm.Key.load(key_path)
        marked_dataset = hf_dwm.watermark(self.dataset, key, **marking_options)
        suspect = run_training_step(directory, name, marked_dataset, **options)
        split = self.source.open_training_split()
        context = AttackContext(split, split, None, suspect, TrainingConfig(**options))
        return MarkedRun(key, context, control)

    def train_with_dataset_key(self, name, model=None, rate=None, **overrides):
        steps = self.scale.optimization_steps
        options = {"method": "class-aligned", "steps": steps, "ood": self.ood} | overrides
        if rate:
            options["carriers"] = max(round(rate * len(self.dataset["train"])), 2)
            if options["carriers"] == 2:  # Two marks need a larger pool to reach alpha.
                options |= {"marks": 2, "candidates": 128}
        return self.train_marked_model(
            name,
            model or self.scale.models[0],
            lambda _: hf_dwm.create_dataset_key(self.dataset, **options),
        )

    def train_with_model_key(self, model, row_count):
        create_key = partial(
            hf_dwm.create_model_key, dataset=self.dataset, extra_class=True, waves=0
        )
        name = f"rows-{row_count}-{model}"
        return self.train_marked_model(name, model, create_key, trigger_rows=row_count)

    def evaluate_run(self, run, name="verify", attack=AttackContext.load_model):
        def compute_result():
            held_out_split = self.source.open_held_out_split()
            return {
                "suspect": evaluate_attack(attack, run.context, run.key, held_out_split),
                "never_marked": verify_from_labels(run.control, run.key),
            }

        run_step(
            self.output_directory, f"{run.context.model_directory.name}-{name}", compute_result
        )

    def evaluate_attacks(self, run, prune):
        for fraction in self.select_values(FRACTIONS):
            for name, attack in (("pruned", prune), ("fine-tuned", fine_tune_model)):
                self.evaluate_run(run, f"{name}-{fraction}", partial(attack, fraction=fraction))


def fine_tune_model(context, fraction):
    return context.train_model(
        context.unmarked_split, model=str(context.model_directory), epochs=fraction * context.epochs
    )


def sweep_rate(runner):
    for rate in runner.select_values(RATES):
        runner.evaluate_run(runner.train_with_dataset_key(f"rate-{rate}", rate=rate))


def sweep_budget(runner):
    for budget in runner.select_values(BUDGETS):
        runner.evaluate_run(runner.train_with_dataset_key(f"budget-{budget}", budget=budget))


def sweep_architectures(runner):
    for surrogate in runner.select_values(SURROGATES):
        for model in runner.scale.models[:3]:
            name = f"{surrogate.removeprefix('timm/')}-on-{model}"
            run = runner.train_with_dataset_key(name, model, surrogate=surrogate, ood=None)
            runner.evaluate_run(run)


def sweep_dataset_robustness(runner):
    run = runner.train_with_dataset_key(f"rate-{RATES[0]}", rate=RATES[0])
    runner.evaluate_attacks(run, prune_channels)


def sweep_trigger_rows(runner):
    for model in runner.scale.models:
        for row_count in runner.select_values(TRIGGER_ROW_COUNTS):
            runner.evaluate_run(runner.train_with_model_key(model, row_count))


def sweep_model_robustness(runner):
    for model in runner.scale.models:
        run = runner.train_with_model_key(model, TRIGGER_ROW_COUNTS[0])
        runner.evaluate_attacks(run, prune_weights)


SWEEPS = {
    "rate": sweep_rate,
    "budget": sweep_budget,
    "architectures": sweep_architectures,
    "dataset-robustness": sweep_dataset_robustness,
    "trigger-rows": sweep_trigger_rows,
    "model-robustness": sweep_model_robustness,
}


def main():
    parser = create_parser(__doc__, run_name="papers")
    parser.add_argument("--sweeps", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--scale", choices=SCALES, default="reduced")
    parser.add_argument("--ood", help="the surrogate's dataset; by default it is pretrained")
    parser.add_argument("--image-column", default="img")
    parser.add_argument("--label-column", help="with --image-column, where there are several")
    arguments = parser.parse_args()
    runner = SweepRunner(arguments)
    for name in arguments.sweeps:
        SWEEPS[name](runner)


if __name__ == "__main__":
    main()
