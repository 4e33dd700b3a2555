import pickle

import pytest
import torch

from hf_dwm.keys.record import Copy
from hf_dwm.schemes.base import EvaluationBatch, TrainingSchedule
from hf_dwm.schemes.fourier.batch_editor import AmplitudeCurriculum


@pytest.mark.parametrize(("min_learned", "low", "high"), [(0, 1, 1), (3, 2, 3), (9, 6, 6)])
def test_curriculum_stops_at_lowest_learned_amplitude(min_learned, low, high):
    curriculum = AmplitudeCurriculum(step_count=400)
    for step in range(1, 401):
        curriculum.update_amplitude(step, lambda amplitude: float(amplitude >= min_learned))
    assert low <= curriculum.amplitude <= high


@pytest.mark.parametrize(("min_learned", "expected"), [(0, 1), (2.4, 6**0.5), (9, 6)])
def test_curriculum_resumes_at_lowest_learned_amplitude(min_learned, expected):
    curriculum = AmplitudeCurriculum(step_count=400)
    curriculum.restore_amplitude(lambda amplitude: float(amplitude >= min_learned))
    assert curriculum.amplitude == pytest.approx(expected)


@pytest.mark.parametrize(
    ("step_count", "rate", "expected_rate"), [(1, None, 0.15), (10**6, None, 0.02), (1, 0.4, 0.4)]
)
def test_editor_relabels_rows_at_rate_and_perturbs_half_as_many_more(
    model_key, step_count, rate, expected_rate
):
    key, marks = model_key, model_key.draw_assignment(Copy())
    editor = key.scheme.create_batch_editor(
        key.design, key.state, marks, key.stored_design.input_spec
    )
    inputs, labels = torch.zeros(400, 3, 16, 16), torch.full((400,), -1)
    schedule = TrainingSchedule(step_count, 400, is_resumed=False, rate=rate)
    editor.start_training(schedule, EvaluationBatch(inputs, labels, None))
    serialized = pickle.dumps(editor)  # As for a loader worker.
    assert key.content.secret not in serialized
    new_inputs, new_labels = pickle.loads(serialized).edit_batch(inputs, labels)
    assert not inputs.any() and set(new_labels.tolist()) <= {-1, *(mark.label for mark in marks)}
    assert (new_labels >= 0).sum() == pytest.approx(400 * expected_rate, abs=1)
    assert new_inputs.flatten(1).any(1).sum() == pytest.approx(600 * expected_rate, abs=2)
