"""Writes an HTML page from its template."""

import html
from pathlib import Path

from . import charts, wording
from .templates import environment

PAGE_START = b'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>svface: '
"""How base.html begins. A file that begins so is a page of svface's."""


def title_of(file: Path) -> str | None:
    """Return the title of a page of svface's, or None for any other file."""
    if not (page := file.read_bytes()).startswith(PAGE_START):
        return None
    return html.unescape(page.removeprefix(PAGE_START).partition(b"</title>")[0].decode(errors="replace"))


def write_page(file: Path, template: Path, **values: object) -> None:
    """Render a template, which may extend this folder's base.html, into `file`."""
    page = environment(template.parent).get_template(template.name)
    text = page.render(charts=charts, wording=wording, **values)
    file.write_text(text, encoding="utf-8", errors="replace", newline="\n")
