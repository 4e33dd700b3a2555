"""An ONNX file, with the preprocessing that the config files beside it define."""

import json
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hf_dwm.errors import require_extra, reraise_as_input_error
from hf_dwm.models import preprocessing
from hf_dwm.models.checkpoints import compute_file_sha256
from hf_dwm.models.heads import is_headless_config
from hf_dwm.models.inference import EMBEDDING_OUTPUTS, pool_features
from hf_dwm.suspects.base import FunctionSuspect, SuspectIdentity
from hf_dwm.suspects.outputs import OutputType, get_class_names


def load_onnx(
    path: Path,
    processor: Any,
    default: preprocessing.Preprocess | None,
    output_type: OutputType | None,
) -> FunctionSuspect:
    """Load an ONNX model with one input of images.

    Args:
        path: The `.onnx` file.
        processor: Overrides the saved preprocessing.
        default: Used if no preprocessing is saved.
        output_type: None to read it from `config.json` and the names of the graph's outputs.

    Raises:
        InputError: The file can't be loaded, or its preprocessing is unknown.
    """
    with require_extra("onnx"):
        import onnxruntime
    with reraise_as_input_error(
        f"Can't load {path}", "Pass an ONNX model with one input of images."
    ):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (graph_input,) = session.get_inputs()
        is_channels_last = graph_input.shape[3] in (1, 3)
        batch_size, channel_count, height, width = (
            graph_input.shape[axis] for axis in ((0, 3, 1, 2) if is_channels_last else range(4))
        )
        # Hub repositories keep their exports in onnx/, below the config files.
        directory = path.absolute().parent
        directories = [directory, directory.parent] if directory.name == "onnx" else [directory]
        configs = [_read_config(directory) for directory in directories]
        config = next(filter(None, configs), {})
        class_names = get_class_names(
            config.get("id2label") or dict(enumerate(config.get("label_names") or ()))
        )
        size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
        channel_count = 1 if channel_count == 1 else 3
        preprocess = None if processor is None else preprocessing.from_processor(processor)
        for directory, saved in zip(directories, configs, strict=True):
            preprocess = preprocess or preprocessing.load_saved_preprocessing(
                [str(directory)], saved.get("pretrained_cfg"), size, channel_count
            )

    description = None
    if preprocess is None:
        if default is None:
            raise preprocessing.create_missing_processor_error(str(path))
        preprocess, description = default, preprocessing.describe_default_preprocessing(default)
    preprocess_images = preprocessing.with_color_mode(preprocess, channel_count)
    output_names = [output.name for output in session.get_outputs()]
    if output_type is None:
        is_headless = output_names[0] in EMBEDDING_OUTPUTS or (
            "logits" not in output_names and is_headless_config(config)
        )
        output_type = "embedding" if is_headless else "classes"
    preferred_names = EMBEDDING_OUTPUTS if output_type == "embedding" else ()
    output_name = next((name for name in preferred_names if name in output_names), output_names[0])
    fixed_batch_size = batch_size if isinstance(batch_size, int) and batch_size > 0 else None

    def run_session(images: list[Image.Image]) -> Any:
        dtype = np.float16 if "16" in graph_input.type else np.float32
        inputs = preprocess_images(images).numpy().astype(dtype)
        inputs = np.resize(inputs, (fixed_batch_size or len(images), *inputs.shape[1:]))
        inputs = np.moveaxis(inputs, 1, 3) if is_channels_last else inputs
        outputs = session.run([output_name], {graph_input.name: inputs})[0][: len(images)]
        return pool_features(torch.tensor(outputs)) if output_type == "embedding" else outputs

    def compute_outputs(images: list[Image.Image]) -> list[Any]:
        batches = batched(images, fixed_batch_size or len(images), strict=False)
        return [output for batch in batches for output in run_session(list(batch))]

    identity = SuspectIdentity(
        kind="ONNX file",
        name=path.name,
        weights_sha256=compute_file_sha256(path),
        preprocessing=description,
    )
    return FunctionSuspect(
        compute_outputs,
        identity,
        class_names,
        batch_size=max(fixed_batch_size or 0, FunctionSuspect.batch_size),
        output_type=output_type,
    )


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
