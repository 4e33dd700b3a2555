"""Command-line options, derived from the signatures and docstrings of the public functions."""

import inspect
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, Option

from hf_dwm.utils.validation import is_opaque_type, parse_argument_descriptions

Dataset = Annotated[
    str,
    Argument(help="A Hub id, or a path to images, archives, Parquet, tar or Arrow shards."),
]
KeyFile = Annotated[Path, Option("--key", help="The key file.")]
OutputDirectory = Annotated[Path, Option(help="A new or empty directory.")]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda or mps.")]
TokenEnv = Annotated[
    str | None,
    Option(help="The environment variable with the endpoint's token. None is sent otherwise."),
]


def add_options[Command: Callable[..., Any]](
    *functions: Callable[..., Any], exclude: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command's `**options` a flag for each optional parameter of `functions`."""

    def decorate_command(command: Command) -> Command:
        command_parameters = inspect.signature(command).parameters.values()
        parameters = {
            item.name: item for item in command_parameters if item.kind is not item.VAR_KEYWORD
        }
        for function in functions:
            descriptions = parse_argument_descriptions(function.__doc__)
            for name, parameter in inspect.signature(function).parameters.items():
                if parameter.default is not parameter.empty and name not in exclude:
                    parameters.setdefault(name, _to_flag(parameter, descriptions[name]))
        command.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
        return command

    return decorate_command


def _to_flag(parameter: inspect.Parameter, description: str) -> inspect.Parameter:
    annotation: Any = parameter.annotation
    members = {get_origin(member) or member for member in get_args(annotation)}
    if Sequence in members:
        annotation = list[str] | None
    elif is_opaque_type(annotation) or members & {str, os.PathLike}:
        annotation = str | None
    return parameter.replace(
        kind=parameter.KEYWORD_ONLY, annotation=Annotated[annotation, Option(help=description)]
    )
