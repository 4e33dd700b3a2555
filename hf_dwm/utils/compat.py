"""Private library APIs that have no public form. Each has a test in tests/utils/test_compat.py."""

import inspect
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from types import FrameType
from typing import Any, NamedTuple


def get_stream_format(stream: Any) -> str | None:
    """Return the format that `with_format` set on a `datasets.IterableDataset`."""
    return stream._formatting.format_type if stream._formatting else None


def reset_accelerator_state() -> None:
    """Let the next `Accelerator` choose its own precision, as `TrainingArguments` does."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()


def create_process_pool(
    worker_count: int, initializer: Callable[..., None], *arguments: object
) -> Executor:
    """Return a pool of single-threaded workers that neither fork nor import `__main__`."""
    from joblib.externals.loky import ProcessPoolExecutor

    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return ProcessPoolExecutor(
        worker_count, initializer=initializer, initargs=arguments, env=dict.fromkeys(names, "1")
    )


class MapCall(NamedTuple):
    """A running `Dataset.map` or `Dataset.filter`. `datasets` tells its function none of this."""

    dataset: Any
    is_batched: bool
    split_name: str | None  # The dataset's key, if a `DatasetDict` made the call.
    split_names: tuple[str, ...]


def find_map_call(function: object, in_any_thread: bool = False) -> MapCall | None:
    """Return the running call that passes whole rows to `function` itself, if any.

    Args:
        function: The function or predicate.
        in_any_thread: Also search other threads. A process pool pickles tasks in its own thread.
    """
    other_frames = sys._current_frames().values() if in_any_thread else ()
    for start in (inspect.currentframe(), *other_frames):
        calls = (
            frame
            for frame in _iterate_frames(start, "Dataset.map", "Dataset.filter")
            if frame.f_locals.get("function") is function and not frame.f_locals["input_columns"]
        )
        if frame := next(calls, None):
            call = MapCall(frame.f_locals["self"], frame.f_locals["batched"], None, ())
            for parent in _iterate_frames(frame, "DatasetDict.map", "DatasetDict.filter"):
                variables = parent.f_locals
                name = variables["split" if parent.f_code.co_name == "map" else "k"]
                return call._replace(split_name=name, split_names=tuple(variables["self"]))
            return call
    return None


def find_filtered_row() -> Any:
    """Return the undecoded row that an unbatched `Dataset.filter` is testing, as a lazy batch."""
    for frame in _iterate_frames(inspect.currentframe(), "get_indices_from_mask_function"):
        batch: Any = frame.f_locals.get("batch")
        if hasattr(batch, "pa_table"):
            return type(batch)(batch.pa_table.slice(frame.f_locals["i"], 1), batch.formatter)
    return None


def _iterate_frames(frame: FrameType | None, *function_names: str) -> Iterator[FrameType]:
    while frame:
        if frame.f_code.co_qualname in function_names:
            yield frame
        frame = frame.f_back


def get_base_dataloader(loader: Any) -> Any:
    """Return the torch loader inside Accelerate's wrapper, which does not forward assignments."""
    return getattr(loader, "base_dataloader", loader)
