"""The signatures, docstrings and argument errors of the public names."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import hf_dwm
from hf_dwm.api.options import DatasetKeyOptions, DatasetOptions, ModelKeyOptions, TrainingOptions
from hf_dwm.cli import app
from hf_dwm.schemes.registry import SCHEMES, select_dataset_scheme
from hf_dwm.training.config import TrainingConfig
from hf_dwm.utils.validation import parse_argument_descriptions

PACKAGE_DIRECTORY = Path(hf_dwm.__file__).parent
COMMAND_FUNCTIONS = {
    "keygen": ("create_dataset_key", "create_model_key"),
    "publish": ("push_to_hub",),
    **{name: (name,) for name in ("mark", "train", "rehearse", "verify", "scan", "trace", "audit")},
}
FUNCTION_NAMES = ["watermark", *(name for names in COMMAND_FUNCTIONS.values() for name in names)]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_every_parameter_is_typed_and_documented(name):
    function = getattr(hf_dwm, name)
    parameters = inspect.signature(function).parameters
    assert parse_argument_descriptions(function.__doc__).keys() == parameters.keys()
    assert all(item.annotation is not item.empty for item in parameters.values())
    assert all(f"\n{title}:\n" in function.__doc__ for title in ("Returns", "Raises", "Example"))


@pytest.mark.parametrize("command", COMMAND_FUNCTIONS)
def test_command_has_a_flag_for_each_keyword(command):
    flags = {parameter.name for parameter in typer.main.get_command(app).commands[command].params}
    for name in COMMAND_FUNCTIONS[command]:
        parameters = inspect.signature(getattr(hf_dwm, name)).parameters.values()
        assert {item.name for item in parameters if item.kind is item.KEYWORD_ONLY} <= flags


def test_keywords_are_the_fields_of_the_configuration_classes():
    def get_fields(artifact):
        schemes = [scheme for scheme in SCHEMES.values() if scheme.artifact == artifact]
        return {name for scheme in schemes for name in scheme.config_class.model_fields}

    for options_class, fields in (
        (DatasetKeyOptions, get_fields("dataset")),
        (ModelKeyOptions, get_fields("model")),
        (TrainingOptions, set(TrainingConfig.model_fields)),
    ):
        assert options_class.__optional_keys__ - DatasetOptions.__optional_keys__ == fields


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (None, ["psnr", "rate", "queries"], "filter"),
        (None, ["holdout_pairs"], "filter+holdout"),
        ("filter", ["holdout_pairs"], "filter+holdout"),
        ("holdout", ["holdout_pairs"], "holdout"),
        *((None, [name], "neutral") for name in ("preset", "marks", "candidates", "budget")),
    ],
)
def test_options_select_the_scheme(method, options, expected):
    assert select_dataset_scheme(method, options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"psnr": "high"}, "`psnr` must be a valid number.*got 'high'"),
        ({"psnr": 5}, "`psnr` must be greater than or equal to 24; got 5"),
        ({"carriers": 24.5}, "`carriers` must be a valid integer.*got 24.5"),
        ({"colors": 3}, "`colors` is no option of create_dataset_key"),
        ({"method": "holdout", "psnr": 40}, "`psnr` is no option of method='holdout'"),
        ({"method": "stripes"}, "no method 'stripes'"),
        ({"preset": "light"}, "'light' was removed"),
    ],
)
def test_bad_option_is_named_before_the_dataset_is_read(options, message):
    with pytest.raises(hf_dwm.InputError, match=message):
        hf_dwm.create_dataset_key("./missing", **options)


def test_path_instead_of_a_key_is_named():
    with pytest.raises(hf_dwm.InputError, match="`key` must be an instance of Key"):
        hf_dwm.verify(len, "photos.key")


def test_every_public_name_resolves():
    assert all(callable(getattr(hf_dwm, name)) for name in hf_dwm.__all__)
    assert re.fullmatch(r"\d+\.\d+\.\d+", hf_dwm.__version__)


def test_command_line_starts_without_heavy_imports():
    code = "import sys, hf_dwm.cli; print({'torch', 'datasets', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
