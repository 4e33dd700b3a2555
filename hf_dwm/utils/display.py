"""Showing text that other people wrote, in terminals, pages and notebooks."""

import html
from collections.abc import Mapping


def escape_control_characters(text: str) -> str:
    """Replace terminal escapes, bidirectional controls and line breaks by backslash escapes."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def render_html_table(caption: str, fields: Mapping[str, object]) -> str:
    rows = "".join(
        f"<tr><th>{name}</th><td>{html.escape(escape_control_characters(str(value)))}</td></tr>"
        for name, value in fields.items()
        if value is not None
    )
    return f"<table><caption>{caption}</caption>{rows}</table>"
