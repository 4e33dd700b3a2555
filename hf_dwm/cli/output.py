"""Printing: results on standard output, and everything else on standard error."""

import inspect
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from typing import Annotated, Any, NamedTuple

from typer import Exit, Option

import hf_dwm
from hf_dwm.utils.display import escape_control_characters
from hf_dwm.utils.distributed import is_main_process

INPUT_ERROR_STATUS = 2


class CommandResult(NamedTuple):
    fields: dict[str, Any]  # For --json.
    lines: list[str]
    exit_status: int = 0


def print_result(command: Callable[..., CommandResult]) -> Callable[..., None]:
    """Add --json to a command, apply its --device, and print what it returns."""

    @wraps(command)
    def run_command(as_json: bool, **options: Any) -> None:
        if options.get("device"):
            hf_dwm.use_device(options["device"])
        with redirect_stdout(sys.stderr):  # Libraries and a suspect's wrapper print too.
            fields, lines, exit_status = command(**options)
        if is_main_process():
            text = "\n".join(map(escape_control_characters, lines))
            print(json.dumps(fields, default=str) if as_json else text)
        if exit_status:
            raise Exit(exit_status)

    json_flag = inspect.Parameter(
        "as_json",
        inspect.Parameter.KEYWORD_ONLY,
        default=False,
        annotation=Annotated[bool, Option("--json", help="Print one JSON object.")],
    )
    parameters = [*inspect.signature(command).parameters.values(), json_flag]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {item.name: item.annotation for item in parameters}
    return run_command


def print_error(reason: str, as_json: bool) -> int:
    print(f"hf-dwm: {escape_control_characters(' '.join(reason.splitlines()))}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": reason}))
    return INPUT_ERROR_STATUS


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(escape_control_characters, super().format(record).split("\n")))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("hf_dwm"), logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
