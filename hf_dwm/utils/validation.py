"""Checking the arguments of public functions against their annotations, with pydantic."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeAliasType, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from hf_dwm.errors import InputError


def validate_arguments[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Raise `InputError` for an unknown or ill-typed argument.

    `**options: Unpack[SomeTypedDict]` is expanded in the signature and the docstring. Parameters
    that are annotated with a `type` alias accept anything, and are checked where they are used.
    """
    signature, docstring = _expand_options(function)
    function_name = function.__qualname__.removesuffix(".__init__")
    option_names = [name for name in signature.parameters if name != "self"]

    @wraps(function)
    def call_validated(*args: Any, **kwargs: Any) -> Result:
        if unknown := kwargs.keys() - signature.parameters.keys():
            raise InputError(
                f"`{min(unknown)}` is no option of {function_name}. The options are "
                f"{', '.join(option_names)}."
            )
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if adapter := _create_adapter(signature.parameters[name].annotation):
                with _reraise_validation_error(name):
                    bound.arguments[name] = adapter.validate_python(value)
        return function(*bound.args, **bound.kwargs)

    call_validated.__signature__ = signature  # type: ignore[attr-defined]
    call_validated.__doc__ = docstring
    return call_validated


def create_config[Config: BaseModel](
    config_class: type[Config], options: Mapping[str, Any], owner: str
) -> Config:
    """Validate `options` as a whole. `owner` names the thing that they configure."""
    if unknown := options.keys() - config_class.model_fields.keys():
        raise InputError(
            f"`{min(unknown)}` is no option of {owner}. Its options are "
            f"{', '.join(config_class.model_fields)}."
        )
    with _reraise_validation_error(None):
        return config_class(**options)


def parse_argument_descriptions(docstring: str | None) -> dict[str, str]:
    """Return the entries of a Google-style "Args:" section."""
    section = inspect.cleandoc(docstring or "").partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def is_opaque_type(annotation: Any) -> bool:
    """Return whether `annotation` is a `type` alias, or a union with one."""
    return any(isinstance(part, TypeAliasType) for part in (annotation, *get_args(annotation)))


@cache
def _create_adapter(annotation: Any) -> TypeAdapter[Any] | None:
    if annotation is inspect.Parameter.empty or is_opaque_type(annotation):
        return None
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def _expand_options(function: Callable[..., Any]) -> tuple[inspect.Signature, str]:
    signature, docstring = inspect.signature(function), inspect.getdoc(function) or ""
    *parameters, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature, docstring
    (options_class,) = get_args(last.annotation)
    descriptions = _collect_descriptions(options_class)
    parameters += [
        inspect.Parameter(name, last.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in get_type_hints(options_class).items()
    ]
    entries = "".join(f"\n    {name}: {text}" for name, text in descriptions.items())
    docstring = re.sub(rf"\n    \*\*{last.name}: .*", lambda _: entries, docstring)
    return signature.replace(parameters=parameters), docstring


def _collect_descriptions(options_class: Any) -> dict[str, str]:
    descriptions = parse_argument_descriptions(options_class.__doc__)
    for base in getattr(options_class, "__orig_bases__", ()):
        if isinstance(base, type):
            descriptions |= _collect_descriptions(base)
    return descriptions


@contextmanager
def _reraise_validation_error(parameter: str | None) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        detail = error.errors()[0]
        if isinstance(cause := detail.get("ctx", {}).get("error"), InputError):
            raise cause from None
        value = detail["input"]
        value_text = (
            repr(value)[:80] if isinstance(value, str | int | float) else type(value).__name__
        )
        name = parameter or ".".join(map(str, detail["loc"][:1]))
        requirement = detail["msg"].replace("Input should", "must")
        raise InputError(f"`{name}` {requirement}; got {value_text}.") from None
