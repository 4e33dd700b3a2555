"""The commands that create a key and maintain its record of copies."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import hf_dwm
from hf_dwm.api.selection import split_options
from hf_dwm.cli.options import Dataset, Device, KeyFile, add_options
from hf_dwm.cli.output import CommandResult, format_table
from hf_dwm.errors import InputError
from hf_dwm.keys.key_file import check_key_path_unused
from hf_dwm.utils.filesystem import check_directories_writable, write_private_image

MAX_LISTED_CLASSES = 20


@add_options(hf_dwm.create_dataset_key, hf_dwm.create_model_key)
def keygen(
    dataset: Dataset,
    key: Annotated[Path, Option(help="The key file to create. It is never overwritten.")],
    model: Annotated[str | None, Option(help="A trained model, to create a model key for.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print how the dataset is read.")
    ] = False,
    device: Device = None,
    **options: Any,
) -> CommandResult:
    """Create a dataset key or, with --model, a model key."""
    options = {name: value for name, value in options.items() if value is not None}
    check_key_path_unused(key)
    check_directories_writable(key.parent)
    if dry_run:
        from hf_dwm.data.sources import open_source

        description = open_source(dataset, split_options(options)[0]).describe_dataset()
        fields = vars(description) | {"skipped": dict(description.skipped.counts)}
        return CommandResult(fields, description.format_lines())
    if model is None:
        created = hf_dwm.create_dataset_key(dataset, **options)
    else:
        created = hf_dwm.create_model_key(model, dataset, **options)
    created.save(key)
    fields = {"key": key, **created.get_info()}
    lines = [f"Wrote {key}. Back it up and keep it secret: losing it loses the claim."]
    if picture := created.scheme.render_picture(created.design, created.state):
        write_private_image(picture, picture_path := key.with_name(f"{key.name}.maps.png"))
        fields["picture"] = picture_path
        lines.append(f"Its maps (private): {picture_path}")
    for field, verb in (("carriers", "change"), ("withheld", "withhold")):
        if fields.get(field):
            lines.append(f"Marking will {verb} {fields[field]} rows.")
    return CommandResult(fields, lines)


def info(key: KeyFile) -> CommandResult:
    """Show a key's scheme, classes, plan, copies and commitments."""
    fields = hf_dwm.Key.load(key).get_info()
    classes = ", ".join(fields["classes"][:MAX_LISTED_CLASSES])
    ellipsis = ", ..." if len(fields["classes"]) > MAX_LISTED_CLASSES else ""
    displayed_fields = fields | {
        "classes": f"{len(fields['classes'])}: {classes}{ellipsis}",
        "copies": len(fields["copies"]),
    }
    rows = [(name, str(value)) for name, value in displayed_fields.items() if value is not None]
    return CommandResult(fields, [*format_table(rows), *_format_copies(fields["copies"])])


@add_options(hf_dwm.Key.commit)
def commit(key: KeyFile, **options: Any) -> CommandResult:
    """Print the hash to publish before marking."""
    commitment, nonce_source = hf_dwm.Key.load(key).commit(**options), options["nonce_source"]
    lines = [commitment]
    if nonce_source:
        lines.append(
            f"Publish this hash and the source now. Once {nonce_source} is known, mark with "
            "--nonce."
        )
    return CommandResult({"commitment": commitment, "nonce_source": nonce_source}, lines)


@add_options(hf_dwm.Key.restore_copy)
def restore(
    key: KeyFile,
    source: Annotated[
        Path | None, Option("--from", help="Another file of this key, or its copies.json.")
    ] = None,
    **options: Any,
) -> CommandResult:
    """Add released copies to a key's record. Without options, add the general copy."""
    loaded = hf_dwm.Key.load(key)
    if source is None:
        loaded.restore_copy(**options)
    elif any(options.values()):
        raise InputError("Give either --from or the description of one copy.")
    else:
        loaded.restore_record(source)
    copies = loaded.get_info()["copies"]
    return CommandResult({"copies": copies}, _format_copies(copies))


def _format_copies(copies: list[dict[str, Any]]) -> list[str]:
    rows = [
        (
            copy["recipient"] or "(general copy)",
            copy["nonce_source"] or "",
            copy["nonce"] or ("(awaited)" if copy["nonce_source"] else ""),
            copy["commitment"],
        )
        for copy in copies
    ]
    return (
        format_table([("Recipient", "Nonce source", "Nonce", "Commitment"), *rows]) if rows else []
    )
