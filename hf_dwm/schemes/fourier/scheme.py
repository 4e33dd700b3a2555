"""The model watermark of Liu, Wu and Zhang."""

from collections.abc import Mapping

from PIL import Image

from hf_dwm.data.images import Pixels, add_perturbation
from hf_dwm.schemes.base import BatchEditor, InputSpec, KeySource, Scheme, TriggerSet
from hf_dwm.schemes.fourier.state import FourierConfig, Spectrum
from hf_dwm.schemes.trigger_test.design import Marks, TriggerDesign
from hf_dwm.serialization.container import Payload


class FourierScheme(Scheme[TriggerDesign, Spectrum, Marks]):
    artifact = "model"
    config_class = FourierConfig

    def create_design(
        self, source: KeySource, config: FourierConfig
    ) -> tuple[TriggerDesign, Spectrum]:
        from hf_dwm.schemes.fourier.creation import create_pool

        pool, spectrum = create_pool(source, config)
        return TriggerDesign(pool, self.artifact, "fourier"), spectrum

    def load_design(self, payload: Payload) -> TriggerDesign:
        return TriggerDesign.from_payload(payload)

    def load_state(self, payload: Payload) -> Spectrum:
        return Spectrum.from_payload(payload)

    def describe_plan(self, design: TriggerDesign, state: Spectrum) -> Mapping[str, int | float]:
        return {"waves": state.wave_count}

    def get_input_spec(self, design: TriggerDesign, state: Spectrum) -> InputSpec:
        height, width = design.pool.probes.shape[1:3]
        return InputSpec(size=(height, width), mean=state.mean.tolist(), std=state.std.tolist())

    def render_picture(self, design: TriggerDesign, state: Spectrum) -> Image.Image:
        from matplotlib.figure import Figure

        from hf_dwm.utils.plotting import render_figure

        figure = Figure((10, 3.3), 110, layout="constrained")
        maps = {
            "Heat map: error rate": state.heat_map,
            "Sensitivity map": state.sensitivity_mask,
            "Band: the lower-frequency cluster": state.band,
        }
        for axes, (title, values) in zip(figure.subplots(1, 3), maps.items(), strict=True):
            plot = axes.imshow(values, "gray" if values.dtype == bool else "inferno")
            axes.set(title=title, xticks=[], yticks=[])
            if values.dtype != bool:
                figure.colorbar(plot)
        return render_figure(figure)

    def create_batch_editor(
        self, design: TriggerDesign, state: Spectrum, assignment: Marks, input_spec: InputSpec
    ) -> BatchEditor:
        from hf_dwm.schemes.fourier.batch_editor import FourierBatchEditor

        return FourierBatchEditor(design.pool, state, assignment, input_spec)

    def create_trigger_set(self, design: TriggerDesign, assignment: Marks) -> TriggerSet:
        from hf_dwm.schemes.fourier.trigger_set import FourierTriggerSet  # It imports `datasets`.

        return FourierTriggerSet.from_marks(design.pool, assignment)

    def render_examples(
        self, design: TriggerDesign, assignment: Marks
    ) -> list[tuple[Pixels, Pixels]]:
        return [
            (probe, add_perturbation(probe, design.pool.triggers[mark.trigger].astype("float32")))
            for probe, mark in zip(design.pool.probes, assignment, strict=False)
        ]


FOURIER = FourierScheme()
