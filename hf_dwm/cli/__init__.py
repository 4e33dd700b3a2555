"""The `hf-dwm` command. It parses and prints; the work is in `hf_dwm.api`."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import hf_dwm
from hf_dwm.cli import evidence_commands, key_commands, release_commands
from hf_dwm.cli.allocator import configure_allocator
from hf_dwm.cli.output import log_to_stderr, print_error, print_result
from hf_dwm.errors import InputError, MarkError

INTERRUPTED_STATUS = 130

app = typer.Typer(
    help=hf_dwm.__doc__,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # They can print local variables, and so secrets.
)
for command in (
    release_commands.demo,
    key_commands.keygen,
    key_commands.info,
    key_commands.commit,
    key_commands.restore,
    release_commands.rehearse,
    release_commands.mark,
    release_commands.train,
    release_commands.publish,
    evidence_commands.verify,
    evidence_commands.scan,
    evidence_commands.trace,
    evidence_commands.audit,
):
    app.command()(print_result(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"hf-dwm {hf_dwm.__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def run() -> int:
    """The console script: `main`, with settings that suit a process of its own."""
    # Garbage collection among all that torch and transformers import slows a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    configure_allocator()
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # torch reads it when imported.
    as_json = "--json" in arguments
    try:
        with log_to_stderr():
            return app(arguments, prog_name="hf-dwm", standalone_mode=False) or 0
    except typer.TyperException as error:
        return print_error(f"{error.format_message()} See --help.", as_json)
    except (InputError, MarkError) as error:
        return print_error(str(error), as_json)
    except OSError as error:
        return print_error(f"{error}. Fix that, and run the command again.", as_json)
    except typer.Abort:
        return INTERRUPTED_STATUS
