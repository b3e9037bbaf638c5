"""HTML pages from Jinja2 templates, in which all text is escaped unless it is marked as markup."""

import html
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from . import charts, wording

PAGE_START = b'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>svface: '
"""How base.html begins. A file that begins so is a page of svface's."""


def title_of(file: Path) -> str | None:
    """Return the title of a page of svface's, or None for any other file."""
    if not (page := file.read_bytes()).startswith(PAGE_START):
        return None
    return html.unescape(page.removeprefix(PAGE_START).partition(b"</title>")[0].decode(errors="replace"))


def write_page(file: Path, template: Path, **values: object) -> None:
    """Render a template, which may extend this folder's base.html, into `file`."""
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["shown"] = format
    page = environment.get_template(template.name).render(charts=charts, wording=wording, **values)
    file.write_text(page, encoding="utf-8", errors="replace", newline="\n")
