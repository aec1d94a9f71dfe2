"""Tables as plain text, Markdown, LaTeX and CSV. Every format escapes its cells, so user text stays text."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|~$&#!{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        **{mark: f"{{{mark}}}" for mark in "[]*"},  # after \\, these would be read as its options
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "→": r"$\rightarrow$",
        "λ": r"$\lambda$",
        "Σ": r"$\Sigma$",
        "–": "--",
    }
)
_CSV_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def replace_control_characters(text: str) -> str:
    """Replace the characters that would corrupt a table row, an SVG file or a terminal with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]", " ", text)


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", replace_control_characters(text))


def escape_csv_formula(text: str, prefix: str = "'") -> str:
    """Prepend `prefix` to `text` if a spreadsheet would evaluate it as a formula."""
    return prefix + text if _CSV_FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


@dataclass(frozen=True)
class Table:
    """A table of strings.

    Attributes:
        title: The line above the table.
        header: The column headings.
        lines: The rows.
        caption: The text below the table.
        names: The number of leading columns that are left-aligned, because they hold names and not numbers.
        published: The number of trailing columns that hold published results.
        footer: Rows below a second rule, in the plain text format only.
    """

    title: str
    header: list[str]
    lines: list[list[str]]
    caption: str = ""
    names: int = 1
    published: int = 0
    footer: list[list[str]] = field(default_factory=list)

    def to_text(self, rules: bool = True) -> str:
        """Return the table in aligned columns, with horizontal lines if `rules`."""
        from rich.cells import cell_len  # imported here, because `attach` must load only PyTorch

        rows = [[replace_control_characters(cell) for cell in row] for row in (self.header, *self.lines, *self.footer)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        rule = ["-" * width for width in widths]
        if rules and self.footer:
            rows.insert(1 + len(self.lines), rule)
        if rules and self.lines:
            rows.insert(1, rule)

        def pad_cell(column: int, cell: str) -> str:
            padding = " " * (widths[column] - cell_len(cell))
            return cell + padding if column < self.names else padding + cell

        body = ["  ".join(pad_cell(column, cell) for column, cell in enumerate(row)).rstrip() for row in rows]
        lines = [replace_control_characters(self.title), *body, replace_control_characters(self.caption)]
        return "\n".join(filter(None, lines))

    def to_markdown(self) -> str:
        """Return a Markdown table, without the title and the caption."""
        rows = [[escape_markdown(cell) for cell in row] for row in (self.header, *self.lines)]
        rows.insert(1, ["---" if column < self.names else "---:" for column in range(len(self.header))])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def to_latex(self) -> str:
        """Return a `table` environment, which needs the booktabs package."""

        def format_row(row: list[str]) -> str:
            return " & ".join(replace_control_characters(cell).translate(_LATEX) for cell in row) + r" \\"

        caption = replace_control_characters(f"{self.title}. {self.caption}").strip().translate(_LATEX)
        alignment = "l" * self.names + "r" * (len(self.header) - self.names)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{alignment}}}"]
        body = [r"\toprule", format_row(self.header), r"\midrule", *map(format_row, self.lines), r"\bottomrule"]
        return "\n".join([*opening, *body, r"\end{tabular}", r"\end{table}"])


def write_csv(rows: Iterable[Mapping[str, Any]], out: TextIO) -> None:
    """Write and flush each of `rows` to `out`. The keys of the first row are the header."""
    for index, row in enumerate(rows):
        if index == 0:
            out.write(_format_csv_line(row))
        out.write(_format_csv_line(row.values()))
        out.flush()


def _format_csv_line(values: Iterable[Any]) -> str:
    line = io.StringIO()
    # With lineterminator="\n", the writer would not quote a cell that contains "\r".
    csv.writer(line).writerow(map(_format_csv_cell, values))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _format_csv_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return escape_csv_formula(str(value), f".{os.sep}" if isinstance(value, Path) else "'")
