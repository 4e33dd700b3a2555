"""Time the callback's work on each batch relative to whole training steps, in one Trainer run."""

import json
import tempfile
import time
from contextlib import suppress
from unittest.mock import patch

from common import create_parser

import hf_dwm
from hf_dwm.schemes.fourier import batch_editor


def measure_overhead(dataset, key, model, epochs):
    """A short schedule marks at the highest default rate, and is expected to raise `MarkError`."""
    edit_batch, intervals = batch_editor.FourierBatchEditor.edit_batch, []

    def time_edit_batch(*args):
        start_time = time.perf_counter()
        result = edit_batch(*args)
        intervals.append((start_time, time.perf_counter()))
        return result

    with (
        patch.object(batch_editor.FourierBatchEditor, "edit_batch", time_edit_batch),
        patch.object(batch_editor, "CURRICULUM_CHECK_COUNT", 1),  # They would dominate a short run.
        tempfile.TemporaryDirectory() as directory,
        suppress(hf_dwm.MarkError),
    ):
        hf_dwm.train(dataset, directory, key=key, model=model, epochs=epochs)
    editing_seconds = sum(end - start for start, end in intervals[2:-1])
    total_seconds = intervals[-1][0] - intervals[2][0]
    return {"steps": len(intervals) - 3, "time_fraction": editing_seconds / total_seconds}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--key", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--epochs", type=float, default=0.2)
    arguments = parser.parse_args()
    key = hf_dwm.Key.load(arguments.key)
    print(json.dumps(measure_overhead(arguments.dataset, key, arguments.model, arguments.epochs)))


if __name__ == "__main__":
    main()
