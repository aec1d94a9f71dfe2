"""Infers which column of a table has which role, and parses its labels, domains, splits and groups."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from advstyle.data.catalog import Groups, normalize_name
from advstyle.data.options import DataOptions
from advstyle.data.walk import is_image_name
from advstyle.datasets.layout import parse_split, split_words
from advstyle.datasets.table import (
    GROUP_ALIASES,
    IMAGE_ID_ALIASES,
    LABEL_ALIASES,
    Table,
    get_option_name,
    is_missing,
    match_columns,
    normalize_integer,
    normalize_integers,
)
from advstyle.errors import InputError, MissingColumnError

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "y", "t"), True) | dict.fromkeys(
    ("0", "false", "no", "n", "f", ""), False
)
_MAX_CATEGORIES = 30

SINGLE_LABEL_MESSAGE = "Each image must have one label: multi-label classification is not supported."
_MAX_FRACTIONAL_CLASSES = 20
_AMBIGUOUS_LABELS = ("None", "unknown", "Unknown", "UNKNOWN", "undefined", "missing")
# Copy-and-paste artifacts: ANSI color codes, HTML tags, Markdown emphasis and invisible characters.
_MARKUP = re.compile(r"\x1b\[[0-9;]*m|</?[a-z]+ ?/?>|\*\*|`|[\x00-\x08\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_HTML_ENTITY = re.compile(r"&(?:amp|nbsp|lt|gt|quot|apos|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});")
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"](?:[^,'"]*[^\s,'"])?)""")


def format_column_advice(table: Table, role: str) -> str:
    """Return error message text that lists the columns and names the option that selects one for `role`."""
    column_names = ", ".join(filter(None, table.header))
    return f"Its columns are: {column_names}. Select the {role} column with `{get_option_name(role)}`."


def make_missing_column_error(table: Table, role: str, name: str = "") -> InputError:
    """Return the error for a table that lacks the column `name` for `role`."""
    return MissingColumnError(f"{table.path} has no {name or role!r} column. {format_column_advice(table, role)}", role)


def require_named_columns(table: Table, options: DataOptions) -> None:
    """Raise `MissingColumnError` if `options` names a column that `table` lacks."""
    for role, name in options.get_columns_by_role().items():
        if name and role not in table.column_names:
            raise make_missing_column_error(table, role, name)


def infer_path_column(table: Table, options: DataOptions) -> Table:
    """Assign the path role to a column of image names, or else an ID column, or else the first unassigned column."""
    if "path" in table.cells:
        return table
    unassigned = list(table.unassigned_columns)
    if "path" in options.get_columns_by_role() or not unassigned:
        raise make_missing_column_error(table, "path", options.path_column or "")
    image_columns = [name for name in unassigned if is_image_name(table.unassigned_columns[name][0])]
    id_columns = [unassigned[index] for index in match_columns(unassigned, {"path": IMAGE_ID_ALIASES}).values()]
    name = (image_columns or id_columns or unassigned)[0]
    return table.assign("path", table.unassigned_columns[name], [name])


def infer_split_column(table: Table, options: DataOptions, default: str = "") -> Table:
    """Assign the split role from a column of split names, from boolean columns such as `is_valid`, or `default`."""
    overrides = options.get_columns_by_role()
    if "split" in table.cells:
        candidates = {table.column_names["split"]: table.cells["split"]}
    elif "split" in overrides:
        return table.assign("split", [default if overrides["split"] else ""] * len(table))
    else:
        for name, cells in table.unassigned_columns.items():
            if _contains_split_names(cells):
                return table.assign("split", cells, [name])
        # Without a label column, `train` may be a one-hot class column.
        has_labels = "label" in table.cells
        candidates = {
            name: cells
            for name, cells in table.unassigned_columns.items()
            if has_labels or split_words(name)[:1] == ["is"]
        }
    masks = {
        name: mask
        for name, cells in candidates.items()
        if _parse_split_flag_name(name) and (mask := _parse_booleans(cells))
    }
    if masks:
        return _assign_splits_from_masks(table, masks, default)
    return table if "split" in table.cells else table.assign("split", [default] * len(table))


def _contains_split_names(cells: Sequence[str]) -> bool:
    values = set(cells)
    if len(values) >= 10:
        return False
    splits = set(map(parse_split, values))
    return len(splits) > 1 and all(splits)


def _assign_splits_from_masks(table: Table, masks: dict[str, list[bool]], default: str) -> Table:
    """Convert boolean columns to splits. Where masks overlap, test overrides val and val overrides train."""
    split_by_column = {name: _parse_split_flag_name(name) for name in masks}
    remainder = "test" if "train" in split_by_column.values() else default or "train"
    splits = [remainder] * len(table)
    for name in sorted(masks, key=lambda name: ("train", "val", "test").index(split_by_column[name])):
        splits = [split_by_column[name] if is_set else split for is_set, split in zip(masks[name], splits, strict=True)]
    description = ", ".join(f"{name!r} marks {split}" for name, split in split_by_column.items())
    warning = f"The splits come from flags: {description}. If that is wrong, pass `split_column='none'`."
    return table.assign("split", splits, list(masks), warning)


def infer_label_column(table: Table) -> Table:
    """Assign the label role from one-hot columns, or from the only unassigned column.

    Args:
        table: A table with a split column.

    Returns:
        The table with a label column.

    Raises:
        InputError: If no column qualifies, or a one-hot row has several labels, or none outside the test split.
    """
    if "label" in table.cells:
        return table
    masks = {name: mask for name, cells in table.unassigned_columns.items() if (mask := _parse_booleans(cells))}
    if len(masks) > 1:
        labels = []
        for row, row_flags in enumerate(zip(*masks.values(), strict=True)):
            names = [name for name, is_set in zip(masks, row_flags, strict=True) if is_set]
            if len(names) > 1:
                message = f"{table.format_location(row)} has several labels: {' and '.join(names)}."
                raise InputError(f"{message} {SINGLE_LABEL_MESSAGE} {format_column_advice(table, 'label')}")
            if not names and table.cells["split"][row] != "test":
                raise InputError(
                    f"{table.format_location(row)} has none of the labels. {format_column_advice(table, 'label')}"
                )
            labels.append("".join(names))
        return table.assign("label", labels, list(masks))
    if len(table.unassigned_columns) == 1 and len(set(cells := next(iter(table.unassigned_columns.values())))) < len(
        cells
    ):
        warning = f"The labels come from the column {next(iter(table.unassigned_columns))!r}, the only one left."
        return table.assign("label", cells, list(table.unassigned_columns), warning)
    raise make_missing_column_error(table, "label")


def read_domains(table: Table) -> list[str] | None:
    """Return each row's domain, or None if the table has none. Raise `InputError` for a missing value."""
    if not any(table.cells.get("domain", ())):
        return None
    # `NA` may denote North America.
    return normalize_integers(require_complete_column(table, "domain", allowed=("NA",)))


def require_complete_column(table: Table, role: str, description: str = "", allowed: Sequence[str] = ()) -> list[str]:
    """Return the cells of `role`. Raise `InputError` for a missing-value marker that is not in `allowed`."""
    cells = table.cells[role]
    for cell in dict.fromkeys(cells):
        if is_missing(cell) and cell not in allowed:
            location = table.format_location(cells.index(cell))
            raise InputError(
                f"{location}: the {description or role} is {cell or 'empty'}. Fill it in or remove the row."
            )
    return cells


def read_splits(table: Table, domains: Sequence[str] | None, extra_splits: tuple[str, ...] = ()) -> list[str]:
    """Parse the split column. Within a domain, either all rows or none must have a split.

    Args:
        table: A table with a split column.
        domains: Each row's domain, or None for a single domain.
        extra_splits: Task-specific splits in addition to train, val and test.

    Returns:
        Each row's canonical split name, or "".

    Raises:
        InputError: If a split is unknown, or empty in a domain that has splits.
    """
    cells = table.cells["split"]
    split_by_cell = {
        cell: cell.lower() if cell.lower() in extra_splits else parse_split(cell) for cell in dict.fromkeys(cells)
    }
    if invalid_cell := next((cell for cell, split in split_by_cell.items() if cell and not split), None):
        raise InputError(
            f"{table.format_location(cells.index(invalid_cell))}: the split {invalid_cell!r} is not one of "
            f"{', '.join(('train', 'val', *extra_splits))} and test. To ignore it, pass `split_column='none'`."
        )
    domain_keys = list(map(normalize_name, domains or [""] * len(cells)))
    domains_with_splits = {domain for domain, cell in zip(domain_keys, cells, strict=True) if cell}
    for row, (domain, cell) in enumerate(zip(domain_keys, cells, strict=True)):
        if not cell and domain in domains_with_splits:
            raise InputError(
                f"{table.format_location(row)}: the split is empty. Write train, val or test, as in the other rows."
            )
    return [split_by_cell[cell] for cell in cells]


def read_groups(table: Table, options: DataOptions) -> Groups | None:
    """Return the groups of the rows. If an inferred column yields no groups, try the next candidate column."""
    if "group" not in table.cells:
        return None
    groups = _build_groups(table.column_names["group"], table.cells["group"])
    unassigned = list(table.unassigned_columns)
    if (
        groups is None
        and "group" not in options.get_columns_by_role()
        and (matches := match_columns(unassigned, {"group": GROUP_ALIASES}))
    ):
        name = unassigned[matches["group"]]
        return read_groups(table.assign("group", table.unassigned_columns[name], [name]), options)
    return groups


def _build_groups(title: str, cells: list[str]) -> Groups | None:
    """Group rows by cell, ignoring case and leading zeros. A row with a missing value has no group."""
    keys = {
        cell: re.sub(r"^0+(?=[0-9]+$)", "", normalize_name(normalize_integer(unicodedata.normalize("NFKC", cell))))
        for cell in set(cells)
    }
    return Groups.from_column(title, [None if is_missing(cell) else keys[cell] for cell in cells])


def find_categorical_columns(table: Table) -> list[str]:
    """Return the names of the unassigned columns that have few distinct values."""
    max_count = min(_MAX_CATEGORIES, len(table) // 2)
    return [name for name, cells in table.unassigned_columns.items() if 1 < len(set(cells)) <= max_count]


def get_label_column_warnings(table: Table, options: DataOptions) -> list[str]:
    """Return a warning if the label column was inferred and another candidate partitions the rows differently."""
    if "label" in options.get_columns_by_role():
        return []
    labels = table.cells["label"]
    for name in find_categorical_columns(table):
        cells = table.unassigned_columns[name]
        is_candidate = match_columns([name], {"label": LABEL_ALIASES}) or split_words(name)[:1] in (["is"], ["has"])
        is_same_partition = len(set(labels)) == len(set(zip(labels, cells, strict=True))) == len(set(cells))
        if is_candidate and not is_same_partition:
            return [
                f"The labels come from {table.column_names['label']!r}. For {name!r}, pass `label_column={name!r}`."
            ]
    return []


def get_domain_column_warnings(table: Table, options: DataOptions) -> list[str]:
    """Return a warning that lists the unassigned columns that could divide single-domain data into domains."""
    names = find_categorical_columns(table)
    if not names or "domain" in options.get_columns_by_role():
        return []
    return [f"The data is read as one domain. If a column ({', '.join(names)}) holds domains, pass `domain_column`."]


def _parse_split_flag_name(name: str) -> str:
    """Return the split that a boolean column such as `is_valid` or `in_test_set` selects, or an empty string."""
    return parse_split(" ".join(word for word in split_words(name) if word not in ("is", "in", "for", "use", "flag")))


def _parse_booleans(cells: Sequence[str]) -> list[bool] | None:
    """Parse `cells` as booleans. Return None if one is not a boolean."""
    value_by_cell = {}
    for cell in set(cells):
        if (text := normalize_integer(cell).lower()) not in _BOOLEANS:
            return None
        value_by_cell[cell] = _BOOLEANS[text]
    return [value_by_cell[cell] for cell in cells]


def read_labels(table: Table) -> tuple[list[str | None], list[str]]:
    """Parse the label column.

    Args:
        table: A table with a label column.

    Returns:
        Each row's class name, or None for a missing label; and warnings about ambiguous labels.

    Raises:
        InputError: If a cell has several labels, or the column is a regression target.
    """
    cells = table.cells["label"]
    unique_cells = dict.fromkeys(cells)
    items = {cell: _split_label_list(_decode_html_entities(cell)) for cell in unique_cells}
    for cell in unique_cells:
        parts = [part for part in re.split(r"[\s,;+&/]+", cell) if part]
        if len(items[cell]) > 1 or (len(set(parts)) > 1 and all(part in unique_cells for part in parts)):
            raise InputError(
                f"{table.format_location(cells.index(cell))}: {cell!r} is several labels. {SINGLE_LABEL_MESSAGE} "
                "Keep one name or number a "
                "row, or name the combination as a class of its own, such as a_and_b."
            )
    unicode_names = [unicodedata.normalize("NFC", "".join(cell_items)) for cell_items in items.values()]
    normalized = dict(zip(unique_cells, normalize_integers(unicode_names), strict=True))
    missing = _find_missing_markers(set(normalized.values()))
    classes = dict.fromkeys(name for name in normalized.values() if name not in missing)
    fractions = [name for name in classes if re.fullmatch(r"-?[0-9]*[.,][0-9]+", name)]
    if len(fractions) > _MAX_FRACTIONAL_CLASSES and 2 * len(fractions) > min(len(cells), 2000):
        raise InputError(
            f"{table.path} has {len(fractions):,} different fractions as labels, such as {fractions[0]}. "
            "Regression and soft labels are not supported: give each image a class."
        )
    warnings = [
        f"The label {name!r} is read as a class. If it means no label, remove its rows."
        for name in _AMBIGUOUS_LABELS
        if name in classes
    ]
    warnings += [
        f"The labels {name!r} and {other!r} are read as different classes. If they are one, use one spelling."
        for name in classes
        if re.fullmatch(r"[0-9]+[.,]000", name)
        for other in (name[:-4], name[:-4] + "000")
        if other in classes
    ]
    return [None if normalized[cell] in missing else normalized[cell] for cell in cells], warnings


def find_label_typos(labels: Iterable[str | None]) -> dict[str, str]:
    """Map variants such as `Cat` and `cat.` to the most frequent spelling, and 0 and 1 to `False` and `True`.

    Labels of up to two characters are case-sensitive codes, such as `Aa`, and are not merged.
    """
    canonical: dict[str, str] = {}
    typos = {}
    counts = Counter(filter(None, labels))
    for label, _ in counts.most_common():
        key = " ".join(_MARKUP.sub("", unicodedata.normalize("NFKC", label)).split()).casefold().rstrip(".")
        if len(key) > 2 and canonical.setdefault(key, label) != label:
            typos[label] = canonical[key]
    remaining_labels = set(counts) - set(typos) - set(canonical.values())
    if remaining_labels <= {"0", "1"} and set(canonical) <= {"true", "false"}:
        for digit, word in (("0", "false"), ("1", "true")):
            if digit in counts and word in canonical:
                typos[digit] = canonical[word]
    return typos


def _decode_html_entities(cell: str) -> str:
    """Decode entities such as `&amp;` and `&nbsp;`, whose semicolons would otherwise separate labels."""
    return _HTML_ENTITY.sub(lambda match: html.unescape(match[0]), cell).strip()


def _split_label_list(cell: str) -> Sequence[str]:
    """Split `a|b`, `a;b` or a Python, NumPy or JSON list. An interval such as `[0, 5)` is one label."""
    if cell.startswith("[") and cell.endswith("]"):
        return ["".join(groups) for groups in _LIST_ITEM.findall(re.sub(r"(?<=[0-9.]) +(?=[0-9])", ",", cell[1:-1]))]
    return [part.strip() for part in re.split(r"[|;]", cell) if part.strip()] or [cell]


def _find_missing_markers(labels: set[str]) -> set[str]:
    """Return the markers for "no label", including a sole negative number (except in {-1, 1}) and `-` without `+`."""
    missing = {label for label in labels if is_missing(label) or (label in ("-", "--", "–", "—") and "+" not in labels)}
    negative = {label for label in labels if re.fullmatch(r"-[0-9]+", label)}
    return missing | negative if len(negative) == 1 and labels - missing != {"-1", "1"} else missing
