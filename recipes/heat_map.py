"""Time a model's heat map and, with --exhaustive, the map of every frequency on every image.

The exhaustive map becomes a key, so that `model_mark.py --run` can measure how well its band marks.
"""

import json
import secrets
import time
from pathlib import Path

import numpy as np
from common import create_parser, open_dataset

import hf_dwm
from hf_dwm.keys.key_file import SECRET_BYTES, KeyContent
from hf_dwm.keys.stored_design import StoredDesign
from hf_dwm.schemes.fourier.creation import create_pool_from_heat_map, select_band
from hf_dwm.schemes.fourier.scheme import FOURIER
from hf_dwm.schemes.fourier.sensitivity import FourierSensitivityAnalyzer
from hf_dwm.schemes.fourier.state import FourierConfig
from hf_dwm.schemes.fourier.waves import get_frequency_grid
from hf_dwm.schemes.registry import DEFAULT_MODEL_SCHEME
from hf_dwm.schemes.trigger_test.design import TriggerDesign
from hf_dwm.suspects.local import load_model


def create_analyzer(model, dataset):
    split = open_dataset(dataset).open_evaluation_split()
    return FourierSensitivityAnalyzer(load_model(str(model)), split, True, np.random.default_rng())


def measure_error_rate(evaluator, frequency, coefficient):
    rows = np.arange(len(evaluator.images))
    return evaluator.compute_errors(np.tile(frequency, (len(rows), 1)), rows, coefficient).mean()


def compute_exhaustive_heat_map(analyzer):
    evaluator, coefficient = analyzer.evaluator, analyzer.fit_coefficient()
    frequencies = get_frequency_grid(evaluator.shape).reshape(-1, 2)
    rates = [measure_error_rate(evaluator, frequency, coefficient) for frequency in frequencies]
    return np.array(rates, np.float32).reshape(evaluator.shape)


def create_key_from_heat_map(analyzer, heat_map):
    rng = np.random.default_rng()
    pool, spectrum = create_pool_from_heat_map(analyzer, heat_map, FourierConfig(), rng)
    design = TriggerDesign(pool, "model", DEFAULT_MODEL_SCHEME)
    input_spec = FOURIER.get_input_spec(design, spectrum)
    stored_design = StoredDesign.from_design(DEFAULT_MODEL_SCHEME, design, input_spec)
    secret = secrets.token_bytes(SECRET_BYTES)
    return hf_dwm.Key(KeyContent(stored_design, spectrum.to_payload(), secret))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--model", required=True, help="a model trained on that dataset")
    parser.add_argument("--exhaustive", type=Path, metavar="KEY", help="where to save its key")
    arguments = parser.parse_args()
    analyzer = create_analyzer(arguments.model, arguments.dataset)
    start_time = time.perf_counter()
    heat_map = analyzer.compute_heat_map()
    result = {"size": heat_map.shape, "seconds": time.perf_counter() - start_time}
    if arguments.exhaustive:
        start_time = time.perf_counter()
        exhaustive_map = compute_exhaustive_heat_map(analyzer)
        result["exhaustive_seconds"] = time.perf_counter() - start_time
        band, exhaustive_band = (select_band(item, None)[1] for item in (heat_map, exhaustive_map))
        result["correlation"] = np.corrcoef(heat_map.ravel(), exhaustive_map.ravel())[0, 1]
        result["band_overlap"] = exhaustive_band[band].mean()
        create_key_from_heat_map(analyzer, exhaustive_map).save(arguments.exhaustive)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
