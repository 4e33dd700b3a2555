import numpy as np
import pytest

import hf_dwm


def test_success_rate_excludes_target_class():
    result = hf_dwm.load_metric("success_rate").compute(
        predictions=[2, 2, 2, 1, 0], references=[2, 2, 0, 1, 0], target=2
    )
    assert result == {"success_rate": pytest.approx(1 / 3)}


def test_target_accuracy_counts_only_target_classes():
    result = hf_dwm.load_metric("target_accuracy").compute(
        predictions=[0, 1, 1, 2], references=[0, 0, 1, 2], targets=[0]
    )
    assert result == {"accuracy": 0.75, "target_accuracy": 0.5}


def test_imperceptibility_matches_known_perturbation():
    originals = [np.random.default_rng(0).integers(50, 200, (16, side, 3)) for side in (16, 24)]
    marked = [image + 8 for image in originals]
    result = hf_dwm.load_metric("imperceptibility").compute(
        predictions=marked, references=originals
    )
    assert result["psnr"] == pytest.approx(20 * np.log10(255 / 8))
    assert result["l_infinity"] == 8
    assert 0.99 < result["ssim"] < 1


def test_ownership_test_ranks_ties_last():
    metric, marks = hf_dwm.load_metric("ownership_test"), [(3, 0), (5, 1)]
    responses = np.zeros((10, 2))
    assert metric.compute(responses=responses, marks=marks) == {"p_value": 1, "ranks": [10, 9]}
    responses[3, 0] = responses[5, 1] = 1
    assert metric.compute(responses=responses, marks=marks)["p_value"] == pytest.approx(1 / 90)


def test_wilcoxon_is_significant_for_uniform_predictions():
    predictions = np.arange(200) % 10
    result = hf_dwm.load_metric("wilcoxon").compute(predictions=predictions, target=0)
    assert result["nominal_p"] < 1e-20


def test_unknown_metric_raises_without_hub_lookup():
    with pytest.raises(hf_dwm.InputError, match="success_rate"):
        hf_dwm.load_metric("someone/script")
