"""Selecting the adapter for a suspect. torch is imported only for local models."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_protocol_members

from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.models.checkpoints import check_checkpoint, compute_file_sha256
from hf_dwm.suspects.base import FunctionSuspect, Suspect, SuspectIdentity
from hf_dwm.suspects.endpoint import Endpoint
from hf_dwm.suspects.outputs import OutputType, check_output_type

if TYPE_CHECKING:
    from hf_dwm.models.preprocessing import Preprocess
    from hf_dwm.suspects.local import LocalModel


@dataclass(frozen=True)
class PreprocessingOptions:
    """How a suspect's input is prepared and its output is read.

    Args:
        processor: Overrides the model's preprocessing. An image processor, the Hub id or directory
            of one, or a transform from a PIL image to a tensor.
        default: Used for a model that defines no preprocessing.
        output_type: What the suspect returns. If None, a local model's config decides, and a
            function or URL returns classes. With "embedding", a local classifier returns the
            input of its head.
    """

    processor: Any = None
    default: Preprocess | None = None
    output_type: OutputType | None = None

    def __post_init__(self) -> None:
        if self.output_type is not None:
            check_output_type(self.output_type)


class Adapter(NamedTuple):
    """One kind of suspect: a predicate, a constructor, and a check that loads no weights."""

    matches: Callable[[Any], bool]
    create_suspect: Callable[[Any, PreprocessingOptions], Suspect]
    check_suspect: Callable[[Any], object] = lambda _: None


def is_address(suspect: object) -> bool:
    """Return whether `suspect` is a URL or an `endpoint:` name."""
    return isinstance(suspect, str) and suspect.lower().startswith(
        ("http://", "https://", "endpoint:")
    )


def is_name(suspect: object) -> bool:
    """Return whether `suspect` is a string or a path."""
    return isinstance(suspect, str | os.PathLike)


def check_suspect(suspect: Any) -> None:
    """Check that a suspect exists, without loading weights or sending a query.

    A Hub id or an `endpoint:` name takes one metadata request, and `module:function` is imported.

    Args:
        suspect: Anything that `resolve_suspect` accepts.

    Raises:
        InputError: The type is unsupported, the path or Hub model is missing, the URL is invalid,
            or the function can't be imported.
    """
    _find_adapter(suspect).check_suspect(suspect)


def resolve_suspect(suspect: Any, options: PreprocessingOptions) -> Suspect:
    """Return the adapter for a suspect, loading its weights if it is a saved model.

    Args:
        suspect: A Hub id, a directory, an ONNX file, a URL, `module:function`, a pipeline, a torch
            module, a function, or an object that implements `Suspect`.
        options: The preprocessing and the output type.

    Raises:
        InputError: The suspect can't be loaded, or it is saved without its preprocessing and
            `options` gives none.
    """
    return _find_adapter(suspect).create_suspect(suspect, options)


def resolve_local_model(model: Any, options: PreprocessingOptions) -> LocalModel:
    """Return a local model, which is a classifier unless `options.output_type` is "embedding".

    Args:
        model: A Hub id, a directory, a pipeline or a torch module.
        options: The preprocessing. `identity.preprocessing` is set if a fallback is used.

    Raises:
        InputError: The model can't be loaded.
    """
    if not (is_name(model) or _is_torch_model(model)):
        raise InputError(
            f"A {type(model).__name__} is not a model. Pass a Hub id, a directory, a pipeline or "
            "a torch module."
        )
    options = replace(options, output_type=options.output_type or "classes")
    return _load_local_model(model, options, require_preprocessing=False)


def _find_adapter(suspect: Any) -> Adapter:
    for adapter in ADAPTERS:
        if adapter.matches(suspect):
            return adapter
    raise InputError(
        f"A {type(suspect).__name__} can't be a suspect. Pass a Hub id, a directory, a URL, a "
        "model, a pipeline, a function, or an object that implements `Suspect`."
    )


def _is_onnx_path(suspect: Any) -> bool:
    return (
        is_name(suspect) and str(suspect).lower().endswith(".onnx") and not os.path.isdir(suspect)
    )


def _is_import_path(suspect: object) -> bool:
    return isinstance(suspect, str) and bool(re.fullmatch(r"[\w.]+:[\w.]+", suspect))


def _is_torch_model(suspect: object) -> bool:
    return hasattr(suspect, "image_processor") or hasattr(suspect, "named_modules")


def _as_endpoint(suspect: Endpoint | str) -> Endpoint:
    return suspect if isinstance(suspect, Endpoint) else Endpoint(suspect)


def _check_endpoint(suspect: Endpoint | str) -> None:
    _ = _as_endpoint(suspect).url


def _create_endpoint(suspect: Endpoint | str, options: PreprocessingOptions) -> Suspect:
    endpoint = _as_endpoint(suspect)
    if options.output_type and options.output_type != endpoint.output_type:
        endpoint = replace(endpoint, output_type=options.output_type)
    _check_endpoint(endpoint)
    return endpoint


def _check_protocol(suspect: Any) -> None:
    missing = [name for name in get_protocol_members(Suspect) if not hasattr(suspect, name)]
    if missing:
        raise InputError(
            f"{type(suspect).__name__} must also define {', '.join(sorted(missing))} to implement "
            "`Suspect`."
        )
    if not isinstance(suspect.identity, SuspectIdentity):
        raise InputError(f"{type(suspect).__name__}.identity must be a `SuspectIdentity`.")
    check_output_type(suspect.output_type)


def _use_protocol_object(suspect: Suspect, options: PreprocessingOptions) -> Suspect:
    _check_protocol(suspect)
    if options.output_type not in (None, suspect.output_type):
        raise InputError(
            f"`output_type` is {options.output_type!r}, but {suspect.identity.name} declares "
            f"{suspect.output_type!r}. Omit `output_type`."
        )
    return suspect


def _check_onnx_file(path: Any) -> None:
    if not os.path.isfile(path):
        raise InputError(f"{path} does not exist. Check the path.")


def _create_onnx_suspect(path: Any, options: PreprocessingOptions) -> Suspect:
    _check_onnx_file(path)
    from hf_dwm.suspects.onnx import load_onnx

    return load_onnx(Path(path), options.processor, options.default, options.output_type)


def _import_object(name: str) -> Any:
    """Import the user's own wrapper, also from the working directory."""
    working_directory = os.getcwd()
    sys.path.append(working_directory)
    try:
        with reraise_as_input_error(
            f"Can't import {name}", "Pass module:function, relative to the working directory."
        ):
            target = pkgutil.resolve_name(name)
    finally:
        sys.path.remove(working_directory)
    if not (callable(target) or hasattr(target, "answer_queries")):
        raise InputError(f"{name} is a {type(target).__name__}. Name a function or a model.")
    return target


def _create_imported_suspect(name: str, options: PreprocessingOptions) -> Suspect:
    target = _import_object(name)
    if _is_torch_model(target) or hasattr(target, "answer_queries"):
        return resolve_suspect(target, options)
    # An edited wrapper may query another model, whose answers must not join the journaled ones.
    source = getattr(sys.modules[name.partition(":")[0]], "__file__", None)
    source_digest = compute_file_sha256(Path(source)) if source else ""
    output_type = options.output_type or "classes"
    return FunctionSuspect(
        target,
        SuspectIdentity(kind="function", name=name),
        journal_name=f"{name} {source_digest} {output_type}",
        output_type=output_type,
    )


def _load_local_model(
    model: Any, options: PreprocessingOptions, require_preprocessing: bool
) -> LocalModel:
    from hf_dwm.suspects.local import LocalModel, load_model

    processor, default, output_type = options.processor, options.default, options.output_type
    if is_name(model):
        return load_model(os.fspath(model), processor, default, output_type, require_preprocessing)
    if hasattr(model, "image_processor"):
        processor = model.image_processor if processor is None else processor
        model = model.model
    return LocalModel.from_module(model, processor, default, output_type)


def _create_local_suspect(model: Any, options: PreprocessingOptions) -> Suspect:
    return _load_local_model(model, options, require_preprocessing=True).as_suspect()


def _create_function_suspect(function: Any, options: PreprocessingOptions) -> Suspect:
    name = getattr(function, "__name__", type(function).__name__)
    identity = SuspectIdentity(kind="function", name=name)
    return FunctionSuspect(function, identity, output_type=options.output_type or "classes")


# The first match is used.
ADAPTERS = [
    Adapter(
        lambda suspect: isinstance(suspect, Endpoint) or is_address(suspect),
        _create_endpoint,
        _check_endpoint,
    ),
    Adapter(
        lambda suspect: hasattr(suspect, "answer_queries"), _use_protocol_object, _check_protocol
    ),
    Adapter(_is_onnx_path, _create_onnx_suspect, _check_onnx_file),
    Adapter(_is_import_path, _create_imported_suspect, _import_object),
    Adapter(is_name, _create_local_suspect, lambda name: check_checkpoint(os.fspath(name))),
    Adapter(_is_torch_model, _create_local_suspect),
    Adapter(callable, _create_function_suspect),
]
