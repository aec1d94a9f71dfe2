"""Reads CSV, TSV and JSON Lines tables, and matches their column names to roles."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from advstyle.data.options import DataOptions
from advstyle.data.walk import is_image_name
from advstyle.errors import InputError

if TYPE_CHECKING:
    from _csv import Reader

SUFFIXES = (".csv", ".tsv", ".tab")
JSON_LINES = ".jsonl"
MAX_BYTES = 1_000_000_000
_SEPARATORS = ",\t;|"
_MAX_HEADER_ROWS = 50

Cells = dict[str, list[str]]

PATH_ALIASES = ("path", "image_path", "img_path", "file_path", "file_name", "file", "image", "img", "image_name")
IMAGE_ID_ALIASES = ("image_id", "img_id", "photo_id", "picture_id", "file_id", "id_code", "fname", "id", "name")
LABEL_ALIASES = (
    "label",
    "class",
    "class_name",
    "label_name",
    "category",
    "labels",
    "class_id",
    "fine_label",
    "target",
)
DOMAIN_ALIASES = ("domain", "domain_name", "environment")
SPLIT_ALIASES = ("split", "subset", "set", "partition")
# In priority order: a patient is a coarser group than a lesion.
GROUP_ALIASES = tuple(
    unit + suffix
    for units, suffixes in (
        ("patient subject participant donor lot wafer specimen slide video", ("_id", "", "_number", "_no")),
        ("case study lesion batch part serial clip sequence group", ("_id",)),
        ("serial", ("_number", "_no", "")),
    )
    for unit in units.split()
    for suffix in suffixes
)
DEFAULT_ALIASES = {
    "path": PATH_ALIASES,
    "label": LABEL_ALIASES,
    "domain": DOMAIN_ALIASES,
    "split": SPLIT_ALIASES,
    "group": GROUP_ALIASES,
}
# Missing-value markers of data frames, spreadsheets and databases. `None` is excluded: it is a common defect class.
_MISSING_VALUE = re.compile(
    r"|NA|NaT|\\N|\?+|(?i:nan|null|#?n/a|<na>|#(value|ref|name|num|null|div/0)[!?]|unlabell?ed)"
)

ColumnAliases = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Table:
    """Columns of trimmed text, from one file or from several."""

    path: Path
    header: list[str]
    cells: Cells  # by role; an optional column that is absent or empty has no key
    unassigned_columns: Cells  # the columns that have no role, by name
    column_names: dict[str, str]  # each role's name in the header
    files: list[Path]  # the source file of each row
    lines: list[int]
    warnings: tuple[str, ...] = ()
    unit: str = "line"
    joined_files: tuple[Path, ...] = ()  # other tables that supplied a column

    @classmethod
    def from_columns(
        cls, path: Path, header: list[str], columns: Sequence[list[str]], lines: list[int], aliases: ColumnAliases
    ) -> "Table":
        """Build a table from parallel `columns`, assigning roles by `aliases`."""
        indices = match_columns(header, aliases)
        cells = {role: columns[index] for role, index in indices.items()}
        unassigned = {
            name: columns[index]
            for index, name in enumerate(header)
            if name and not name.startswith("Unnamed: ") and index not in indices.values() and any(columns[index])
        }
        titles = {role: header[index] for role, index in indices.items()}
        return cls(path, header, cells, unassigned, titles, [path] * len(lines), lines)

    def __len__(self) -> int:
        return len(self.lines)

    def format_location(self, row: int) -> str:
        """Return the file and line of `row`, for error messages."""
        return f"{self.files[row]}, {self.unit} {self.lines[row]}"

    def get_required_cells(self, column: str) -> list[str]:
        """Return the cells of `column`. Raise `InputError` if one is empty."""
        if "" in (cells := self.cells[column]):
            raise InputError(
                f"{self.format_location(cells.index(''))}: the {column} is empty. Fill it in or remove the row."
            )
        return cells

    def assign(self, role: str, cells: list[str], source_columns: Sequence[str] = (), warning: str = "") -> "Table":
        """Return a copy in which `role` has `cells`, and the `source_columns` are removed from `others`."""
        return replace(
            self,
            cells=self.cells | {role: cells},
            unassigned_columns={
                name: column for name, column in self.unassigned_columns.items() if name not in source_columns
            },
            column_names=self.column_names | ({role: ", ".join(source_columns)} if source_columns else {}),
            warnings=(*self.warnings, warning) if warning else self.warnings,
        )

    def select(self, rows: Sequence[int]) -> "Table":
        """Return a copy with only `rows`."""

        def select_rows(columns: Cells) -> Cells:
            return {name: [column[row] for row in rows] for name, column in columns.items()}

        files = [self.files[row] for row in rows]
        lines = [self.lines[row] for row in rows]
        return replace(
            self,
            cells=select_rows(self.cells),
            unassigned_columns=select_rows(self.unassigned_columns),
            files=files,
            lines=lines,
        )


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate the rows of `tables`. A column that a table lacks is filled with empty cells."""

    def stack_columns(parts: list[Cells]) -> Cells:
        columns: Cells = {name: [] for part in parts for name in part}
        for table, part in zip(tables, parts, strict=True):
            for name, column in columns.items():
                column += part.get(name) or [""] * len(table)
        return columns

    return replace(
        max(tables, key=lambda table: len(table.header)),
        cells=stack_columns([table.cells for table in tables]),
        unassigned_columns=stack_columns([table.unassigned_columns for table in tables]),
        column_names={role: title for table in tables for role, title in table.column_names.items()},
        files=[file for table in tables for file in table.files],
        lines=[line for table in tables for line in table.lines],
        warnings=tuple(dict.fromkeys(warning for table in tables for warning in table.warnings)),
        joined_files=tuple(file for table in tables for file in table.joined_files),
    )


def read_table(path: Path, required: ColumnAliases, optional: ColumnAliases, lenient: bool = False) -> Table:
    """Read a CSV, TSV or JSON Lines file.

    The header is the first row that contains every required column, which also determines the delimiter. Title rows,
    empty rows, `#` comments and repeated headers are skipped.

    Args:
        path: A UTF-8 file.
        required: The accepted column names of each required role.
        optional: The accepted column names of each optional role.
        lenient: Infer the header from the row widths if no row contains the required columns.

    Returns:
        The table. Optional columns that are entirely empty are omitted.

    Raises:
        InputError: If the file is unreadable or malformed, or has no header or no rows.
    """
    text = read_text(path)
    aliases = {**required, **optional}
    if path.suffix.lower() == JSON_LINES:
        table = _parse_json_lines(path, text, aliases)
    elif header_location := _find_header(text, required) or (lenient and _infer_header(text, aliases)):
        table = _parse_delimited(path, text, *header_location, aliases)
    else:
        first_line = text.lstrip()[:100].partition("\n")[0]
        raise InputError(
            f"{path} has no header row with the columns {' and '.join(required)}. It starts with {first_line!r}. "
            f"Add a first row such as: {','.join(required)}"
        )
    if not table.lines:
        raise InputError(f"{path} has no rows under its header.")
    return replace(table, cells={role: cells for role, cells in table.cells.items() if role in required or any(cells)})


def has_header(path: Path, required: ColumnAliases) -> bool:
    """Return whether the table at `path` has every `required` column."""
    text = read_text(path)
    if path.suffix.lower() == JSON_LINES:
        return len(_parse_json_lines(path, text, required).cells) == len(required)
    return _find_header(text, required) is not None


def read_text(path: Path) -> str:
    """Read a UTF-8 file with an optional BOM. Raise `InputError` if it is unreadable or exceeds `MAX_BYTES`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**9} GB for a list. Use parquet.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def format_cell(value: object) -> str:
    """Convert a JSON or parquet value to the text of a CSV cell."""
    return "" if value is None else str(value).strip()


def _parse_json_lines(path: Path, text: str, aliases: ColumnAliases) -> Table:
    records: dict[int, Mapping[str, object]] = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records[line_number] = {**json.loads(line)}
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {line_number}: expected one JSON object, not {line[:100]!r}."
                ) from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    columns = [[format_cell(record.get(key)) for record in records.values()] for key in header]
    return Table.from_columns(path, header, columns, list(records), aliases)


def _parse_delimited(path: Path, text: str, separator: str, header_row: int, aliases: ColumnAliases) -> Table:
    reader = _make_csv_reader(text, separator)
    header = [cell.strip() for cell in next(islice(reader, header_row, None))]
    indices = match_columns(header, aliases)
    # A row is empty if its key columns are. If the path column is unmatched, every column is a key column.
    key_indices = indices.values() if next(iter(aliases)) in indices else range(len(header))
    columns: list[list[str]] = [[] for _ in header]
    lines = []
    end_line = reader.line_num
    try:
        for raw_row in reader:
            start_line = end_line + 1
            end_line = reader.line_num
            row = [cell.strip().lstrip("\ufeff") for cell in raw_row]
            row += [""] * (len(header) - len(row))
            if not any(row[index] for index in key_indices) or row == header:
                continue
            if row[0].startswith(("#", "```")) and not any(raw_row[1:]):
                continue
            if any(row[len(header) :]):
                raise InputError(
                    f"{path}, line {start_line}: more cells than the header has. Quote each cell that "
                    f"contains {separator!r}."
                )
            if end_line > start_line and any("\n" in row[index] for index in indices.values()):
                raise InputError(f"{path}, line {start_line}: a cell runs over several lines. Is a quote left open?")
            for column, value in zip(columns, row, strict=False):
                column.append(value)
            lines.append(start_line)
    except csv.Error as error:
        raise InputError(f"{path}, line {end_line + 1}: {error}. Is a quote left open?") from error
    return Table.from_columns(path, header, columns, lines, aliases)


def _make_csv_reader(text: str, separator: str) -> "Reader":
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _read_first_rows(text: str, separator: str) -> Iterator[list[str]]:
    return islice(_make_csv_reader(text[: csv.field_size_limit()], separator), _MAX_HEADER_ROWS)


def _find_header(text: str, required: ColumnAliases) -> tuple[str, int] | None:
    for separator in _SEPARATORS:
        for index, row in enumerate(_read_first_rows(text, separator)):
            if len(match_columns(row, required)) == len(required):
                return separator, index
    return None


def _infer_header(text: str, aliases: ColumnAliases) -> tuple[str, int] | None:
    """Return the delimiter that splits most rows, and the index of the first full-width row unless it is data."""

    def count_split_rows(separator: str) -> int:
        return sum(_get_row_width(row) > 1 for row in _read_first_rows(text, separator))

    separator = max(_SEPARATORS, key=count_split_rows)
    rows = list(_read_first_rows(text, separator))
    widths = [_get_row_width(row) for row in rows]
    modal_width = max(sorted(set(widths) - {0}, reverse=True), key=widths.count, default=0)
    full_rows = [index for index, width in enumerate(widths) if width >= max(modal_width, 1)]
    rows_with_aliases = [index for index, row in enumerate(rows) if match_columns(row, aliases) and index in full_rows]
    header_index = next(iter(rows_with_aliases or full_rows), None)
    if header_index is None or any(is_image_name(cell.strip()) for cell in rows[header_index]):
        return None
    return separator, header_index


def _get_row_width(row: Iterable[str]) -> int:
    """Count cells up to the last nonempty one. The header cell of a data frame's index is empty."""
    return max((position for position, cell in enumerate(row, 1) if cell.strip()), default=0)


def get_option_name(role: str) -> str:
    """Return the `DataOptions` field that names the column for `role`."""
    return role if role == "group" else f"{role}_column"


def get_column_aliases(options: DataOptions, defaults: ColumnAliases = DEFAULT_ALIASES) -> ColumnAliases:
    """Return each role's column name from `options`, or else its `defaults` that no other role has reserved."""
    overrides = options.get_columns_by_role()
    reserved = {_normalize_column_name(name) for name in overrides.values()}
    aliases = {
        role: [name for name in names if _normalize_column_name(name) not in reserved]
        for role, names in defaults.items()
    }
    return aliases | {role: [name] if name else [] for role, name in overrides.items()}


def match_columns(header: Sequence[str], aliases: ColumnAliases) -> dict[str, int]:
    """Match column names to roles, ignoring case, whitespace and punctuation.

    Args:
        header: The column names.
        aliases: The accepted names of each role, in priority order.

    Returns:
        The column index of each role that is present.

    Raises:
        InputError: If a matched name occurs twice.
    """
    normalized_header = [_normalize_column_name(cell) for cell in header]
    indices = {}
    for role, names in aliases.items():
        if name := next((name for name in map(_normalize_column_name, names) if name in normalized_header), None):
            if normalized_header.count(name) > 1:
                raise InputError(
                    f"Two columns are called {header[normalized_header.index(name)]!r}. Remove or rename one."
                )
            indices[role] = normalized_header.index(name)
    return indices


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker."""
    return bool(_MISSING_VALUE.fullmatch(cell))


def normalize_integer(text: str) -> str:
    """Convert `3.0` to `3`. `3,000` and `3.000` are unchanged, because they may denote thousands."""
    match = re.fullmatch(r"(?!-?[1-9][0-9]{0,2}[.,]000$)(-?[0-9]+)[.,]0+", text)
    return match[1] if match else text


def normalize_integers(cells: Sequence[str]) -> list[str]:
    """Apply `whole_number` to a column. If it contains `0.000`, three trailing zeros are decimals too."""
    unique_cells = set(cells)
    decimals = "|".join(re.escape(zero[1:]) for zero in unique_cells & {"0.000", "0,000"})
    normalized = {cell: re.sub(rf"^(-?[0-9]+)({decimals})$", r"\1", normalize_integer(cell)) for cell in unique_cells}
    return [normalized[cell] for cell in cells]


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()
