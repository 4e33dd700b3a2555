"""Fetching a model's config and weight files at one pinned revision, and validating them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import errors

from hf_dwm.errors import InputError, reraise_as_input_error

SAFETENSORS_PATTERNS = ["*config.json", "model*.safetensors*", "adapter_model.safetensors"]
# Downloaded only if there are no safetensors weights.
PICKLE_PATTERNS = ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"]
# timm passes `model_args` to the model's constructor unfiltered, and these name files to load.
LOADING_ARGUMENTS = ("checkpoint", "pretrained", "cache_dir", "weight", "file", "path", "url")
LOADING_FIELDS = ("quantization_config", "transformers_weights", "megatron_config", "backbone")
# Their keys are class names, which no library interprets.
LABEL_FIELDS = ("label2id", "id2label", "label_descriptions")
TIMM_CONFIG_FIELDS = ("input_size", "fixed_input_size", "mean", "std", "first_conv", "classifier")
METADATA_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Checkpoint:
    """A saved model or PEFT adapter whose config loads no other files or code.

    Attributes:
        name: The path or Hub id.
        directory: Where the files are.
        revision: The Hub commit, or None for a local directory.
        config: The contents of `adapter_config.json`, or else of `config.json`.
    """

    name: str
    directory: Path
    revision: str | None
    config: dict[str, Any]

    @classmethod
    def fetch(cls, name: str) -> Checkpoint:
        """Open a directory, or download a Hub id or `id@revision`.

        Raises:
            InputError: The download failed, files are missing, or the config is unsafe.
        """
        directory, revision = Path(name), None
        if not os.path.isdir(name):
            with _translate_hub_errors(name):
                name, requested_revision = _parse_hub_id(name)
                directory = _download_files(name, requested_revision, SAFETENSORS_PATTERNS)
                revision = directory.name
                if not _has_safetensors(directory):
                    _download_files(name, revision, PICKLE_PATTERNS)
        if not _list_weight_files(directory):
            raise InputError(
                f"{name} has neither model.safetensors nor pytorch_model.bin. Pass a directory "
                "that `save_pretrained` or timm wrote, or query the model as an endpoint."
            )
        adapter_path = directory / "adapter_config.json"
        config_path = adapter_path if adapter_path.exists() else directory / "config.json"
        with reraise_as_input_error(
            f"Can't read the config of {name}", "Pass the directory of a saved model."
        ):
            config = dict(json.loads(config_path.read_bytes()))
            _check_config(name, directory, config)
        return cls(name, directory, revision, config)

    @property
    def is_adapter(self) -> bool:
        """Whether this is a PEFT adapter."""
        return "peft_type" in self.config

    @property
    def has_safetensors(self) -> bool:
        """Whether the weights are safetensors files instead of pickles."""
        return _has_safetensors(self.directory)

    @property
    def is_sharded(self) -> bool:
        """Whether the weights are in several files that an index lists."""
        return any(self.directory.glob("*.index.json"))

    @cached_property
    def base(self) -> Checkpoint:
        """The model that this adapter applies to."""
        name, revision = map(self.config.get, ("base_model_name_or_path", "revision"))
        if not name or not isinstance(name, str):
            raise InputError(f"{self.name} has no base_model_name_or_path. Pass the merged model.")
        base = Checkpoint.fetch(f"{name}@{revision}" if revision else name)
        if base.is_adapter:
            raise InputError(f"The base of {self.name} is also an adapter. Merge that one first.")
        return base

    def load_weights(self) -> dict[str, Any]:
        """Return the state dict of an unsharded checkpoint, unpickling only tensors."""
        import torch
        from safetensors.torch import load_file

        if self.has_safetensors:
            stem = "adapter_model" if self.is_adapter else "model"
            return load_file(self.directory / f"{stem}.safetensors")
        stem = "adapter_model" if self.is_adapter else "pytorch_model"
        return dict(torch.load(self.directory / f"{stem}.bin", "cpu", weights_only=True))

    def build_timm_config(self) -> dict[str, Any]:
        """Return a `pretrained_cfg` that makes timm load these weights and download nothing."""
        saved, weights = self.config["pretrained_cfg"], self.load_weights()
        return {
            **{field: saved[field] for field in TIMM_CONFIG_FIELDS if field in saved},
            "num_classes": self.config["num_classes"],
            "state_dict": {name.removeprefix("timm_model."): weights[name] for name in weights},
        }

    def compute_weights_digest(self) -> str:
        """Return the SHA-256 of the weight files' SHA-256 digests, in file name order."""
        digests = map(compute_file_sha256, _list_weight_files(self.directory))
        return hashlib.sha256("".join(digests).encode()).hexdigest()


def check_checkpoint(name: str) -> None:
    """Check a directory's files and config, or that a Hub id exists, without reading weights.

    An unreachable Hub is no error here, because the model may be cached.

    Raises:
        InputError: `Checkpoint.fetch(name)` would fail.
    """
    if os.path.isdir(name):
        Checkpoint.fetch(name)
        return
    with _translate_hub_errors(name), suppress(httpx2.TransportError, errors.OfflineModeIsEnabled):
        repo_id, revision = _parse_hub_id(name)
        try:
            huggingface_hub.repo_info(repo_id, revision=revision, timeout=METADATA_TIMEOUT_SECONDS)
        except errors.HfHubHTTPError:
            if not huggingface_hub.try_to_load_from_cache(
                repo_id, "config.json", revision=revision
            ):
                raise


def compute_file_sha256(path: Path) -> str:
    """Return the file's SHA-256 digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parse_hub_id(name: str) -> tuple[str, str | None]:
    if os.path.isfile(name):
        raise InputError(
            f"{name} is a single file, which does not define the architecture. Pass its "
            "directory, with config.json and the weights, or an .onnx file."
        )
    repo_id, _, revision = name.partition("@")
    return repo_id, revision or None


def _download_files(repo_id: str, revision: str | None, patterns: list[str]) -> Path:
    directory = huggingface_hub.snapshot_download(
        repo_id, revision=revision, allow_patterns=patterns
    )
    return Path(str(directory))


@contextmanager
def _translate_hub_errors(name: str) -> Iterator[None]:
    with reraise_as_input_error(
        f"Can't download {name} from the Hub", "Fix that cause, and run the command again."
    ):
        try:
            yield
        except errors.HFValidationError as error:
            raise InputError(f"{name} does not exist, and is not a valid Hub id.") from error
        except errors.GatedRepoError as error:
            raise InputError(f"{name} is gated. Request access on the Hub, and log in.") from error
        except errors.RepositoryNotFoundError as error:
            raise InputError(
                f"{name} is neither a directory nor a Hub model. Check the spelling, and log in "
                "if the model is private."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"The revision in {name} does not exist on the Hub.") from error
        except httpx2.TransportError as error:  # Its message can be empty.
            raise OSError(f"{type(error).__name__}: {error}") from error


def _has_safetensors(directory: Path) -> bool:
    if (directory / "adapter_config.json").exists():
        return (directory / "adapter_model.safetensors").exists()
    return any((directory / f"model.safetensors{end}").exists() for end in ("", ".index.json"))


def _list_weight_files(directory: Path) -> list[Path]:
    if _has_safetensors(directory):
        return sorted(directory.glob("*.safetensors"))
    is_adapter = (directory / "adapter_config.json").exists()
    return sorted(directory.glob("adapter_model.bin" if is_adapter else "pytorch_model*.bin"))


def _check_config(name: str, directory: Path, config: dict[str, Any]) -> None:
    """Reject a config that makes a library load other files, kernels or modules."""
    fields = [
        argument
        for argument in config.get("model_args") or {}
        if any(part in argument for part in LOADING_ARGUMENTS)
        and argument not in ("drop_path_rate", "weight_init")
    ]
    fields += _find_loading_fields(config)
    weight_names = {path.name for path in _list_weight_files(directory)}
    stem = "model.safetensors" if _has_safetensors(directory) else "pytorch_model.bin"
    if (index_path := directory / f"{stem}.index.json").exists():
        shard_names = json.loads(index_path.read_bytes())["weight_map"].values()
        if not weight_names.issuperset(shard_names):
            fields.append(index_path.name)
    if fields:
        raise InputError(
            f"The config of {name} loads other files or code through {fields[0]!r}. Query the "
            "model as an endpoint instead."
        )


def _find_loading_fields(config: dict[str, Any]) -> Iterator[str]:
    for field, value in config.items():
        is_identifier = isinstance(value, str) and re.fullmatch(r"[\w.-]*", value)
        selects_code = "_implementation" in field or field == "architecture"
        if value and (field in LOADING_FIELDS or (selects_code and not is_identifier)):
            yield field
        elif isinstance(value, dict) and field not in LABEL_FIELDS:
            yield from _find_loading_fields(value)
