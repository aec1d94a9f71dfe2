"""Resolution of the paths and IDs in a label table to image files."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from advstyle.data.catalog import normalize_name
from advstyle.data.walk import walk_directory
from advstyle.datasets.layout import find_split, is_mask_directory_name
from advstyle.datasets.table import normalize_integer
from advstyle.errors import InputError

logger = logging.getLogger(__name__)


class PathResolver:
    """Resolves paths ignoring case and Unicode normalization, as Windows and macOS do. Caches directory listings."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, list[str]]] = {}

    def resolve_file(self, root: Path, path: str) -> str:
        """Resolve `path`, which is absolute or relative to `~` or `root`. A missing file's path is only normalized."""
        path = os.path.expanduser(path.replace("\\", "/"))  # noqa: PTH111
        return self._match_on_disk(os.path.normpath(os.path.join(root, path)))  # noqa: PTH118

    def find_root(self, paths: Sequence[str], roots: Iterable[Path], min_fraction: float = 0.0) -> Path | None:
        """Return the root that contains most of a sample of `paths`, if it contains more than `min_fraction`."""
        sample = paths[:: max(1, len(paths) // 20)]
        match_counts = {
            root: sum(os.path.isfile(self.resolve_file(root, path)) for path in sample)  # noqa: PTH113
            for root in roots
        }
        best_root = max(match_counts, key=match_counts.__getitem__)
        return best_root if match_counts[best_root] > min_fraction * len(sample) else None

    def _match_on_disk(self, path: str) -> str:
        try:
            os.lstat(path)
        except ValueError as error:  # a NUL, or a character that the locale cannot encode
            raise InputError(f"No file can be named {path!r} here: {error}.") from error
        except OSError as error:
            logger.debug("Retrying with a case-insensitive lookup: %s", error)
        else:
            return path
        parts = path.split(os.sep)  # noqa: PTH206
        prefix = parts[0] + os.sep
        for part in parts[1:]:
            matches = (
                [part] if os.path.lexists(prefix + part) else self._list_directory(prefix).get(normalize_name(part), [])
            )
            if len(matches) != 1:
                return path
            prefix += matches[0] + os.sep
        return prefix[:-1]

    def _list_directory(self, directory: str) -> dict[str, list[str]]:
        if directory not in self._listings:
            self._listings[directory] = defaultdict(list)
            try:
                for name in os.listdir(directory):  # noqa: PTH208
                    self._listings[directory][normalize_name(name)].append(name)
            except (OSError, ValueError) as error:
                logger.debug("Cannot list %s: %s", directory, error)
        return self._listings[directory]


class PathHint(NamedTuple):
    """The split and other cell values of a row, which disambiguate files with the same name."""

    split: str = ""
    directories: tuple[str, ...] = ()


def locate_images(
    paths: Sequence[str],
    roots: Sequence[Path],
    source_file: Path,
    hints: Sequence[PathHint] | None = None,
    advice: str = "",
) -> tuple[Path, list[str]]:
    """Resolve `paths` relative to one of `roots`, or else by a recursive search of the first root.

    Args:
        paths: Image paths or IDs.
        roots: Candidate root directories, in priority order.
        source_file: The table or list, for error messages.
        hints: One hint per path.
        advice: A sentence to append to the error message.

    Returns:
        The root, and the file of each path. Individual files may be missing.

    Raises:
        InputError: If no image is found, or a path matches several files.
    """
    resolver = PathResolver()
    root = resolver.find_root(paths, roots, min_fraction=0.5)
    hints = hints or [PathHint()] * len(paths)
    if root is None and (files := _search_by_suffix(paths, roots[0], source_file, hints)):
        return roots[0], files
    if (root := root or resolver.find_root(paths, roots)) is None:
        if files := _search_without_prefix(paths, roots[0], source_file, hints):
            return roots[0], files
        raise InputError(
            f"Cannot find the images that {source_file} lists, such as {paths[0]!r}. Paths must be absolute, "
            f"or name files in or below {roots[0]}. {advice}".rstrip()
        )
    return root, [resolver.resolve_file(root, path) for path in paths]


def get_relative_names(files: Sequence[str], root: Path) -> list[str]:
    """Return POSIX paths relative to `root`, or to the common ancestor if a file is outside `root`."""
    base = f"{root}{os.sep}"
    if not all(file.startswith(base) for file in files):
        base = os.path.commonpath([Path(file).parent for file in files]).rstrip(os.sep) + os.sep
    return [file.removeprefix(base).replace(os.sep, "/") for file in files]


def _search_without_prefix(
    paths: Sequence[str], root: Path, source_file: Path, hints: Sequence[PathHint]
) -> list[str] | None:
    """Locate another machine's absolute paths or URLs below `root`, by dropping their leading components.

    A component that names a split or distinguishes two paths is never dropped, and every path must match a file.
    """
    if not all(re.match(r"[/\\]|\w+:[/\\]", path) for path in paths):
        return None
    # Label Studio serves local storage as /data/local-files/?d=QUOTED_PATH.
    unquoted = (unquote(path.replace("?d=", "")) if "?d=" in path or "://" in path else path for path in paths)
    components = [re.split(r"[/\\]+", path) for path in unquoted]
    path_count = len(set(paths))
    while any(len(parts) > 1 for parts in components):
        if find_split({parts[0] for parts in components if len(parts) > 1} - {""}):
            return None
        components = [parts[1:] or parts for parts in components]
        tails = ["/".join(parts) for parts in components]
        if len(set(tails)) < path_count:
            return None
        files = _search_by_suffix(tails, root, source_file, hints)
        if files and len(set(files)) == path_count and all(Path(file).is_file() for file in files):
            return files
    return None


class _Match(NamedTuple):
    parents: tuple[str, ...]  # the directories between the root and the matched suffix
    file: str


def _index_by_suffix(keys: Iterable[str], root: Path) -> dict[str, list[_Match]]:
    """Return the images below `root` whose normalized paths end in each key, with or without the extension."""
    matches: dict[str, list[_Match]] = {key: [] for key in keys}
    for parts, names in walk_directory(root):
        for level in range(len(parts) + 1):
            prefix = normalize_name("".join(f"{part}/" for part in parts[level:]))
            for name in names:
                stem = normalize_name(name.rpartition(".")[0])
                if stem.isdecimal() and prefix + stem not in matches:  # spreadsheets drop leading zeros
                    stem = stem.lstrip("0") or "0"
                for key in (prefix + normalize_name(name), prefix + stem):
                    if key in matches:
                        matches[key].append(_Match(parts[:level], os.path.join(root, *parts, name)))  # noqa: PTH118
    return matches


def _search_by_suffix(
    paths: Sequence[str], root: Path, source_file: Path, hints: Sequence[PathHint]
) -> list[str] | None:
    """Return the best match below `root` for each of `paths`, or None if nothing matches."""
    keys = [normalize_name(path.replace("\\", "/")).removeprefix("./") for path in paths]
    matches = _index_by_suffix(keys, root)
    if not any(matches.values()):
        # Retry for IDs exported as floats, and for DICOM files that were converted to another format.
        bare_keys = [normalize_integer(key.removesuffix(".dcm")) for key in keys]
        return None if bare_keys == keys else _search_by_suffix(bare_keys, root, source_file, hints)
    directories = {match.parents for key_matches in matches.values() for match in key_matches}
    splits = {parents: find_split(parents) for parents in directories}
    mask_directories = {parents for parents in directories if any(map(is_mask_directory_name, parents))}
    directory_names = {parents: set(map(normalize_name, parents)) for parents in directories}
    has_duplicates = any(len(key_matches) > 1 for key_matches in matches.values())
    resolver = PathResolver()
    files = []
    for path, key, hint in zip(paths, keys, hints, strict=True):
        hint_names = set(map(normalize_name, hint.directories))
        ranks = {}
        for parents, file in matches[key]:
            split = splits[parents]
            is_mask = parents in mask_directories
            overlap = len(hint_names & directory_names[parents])
            # With duplicate names, a missing `train/7.jpg` must not resolve to `test/7.jpg` or to its mask.
            if has_duplicates and (split not in ("", "train", hint.split) or (is_mask and not overlap)):
                continue
            ranks[file] = (not is_mask, overlap, split == hint.split, split == "")
        best_rank = max(ranks.values(), default=None)
        best_files = [file for file, rank in ranks.items() if rank == best_rank]
        if len(best_files) > 1:
            first, second = get_relative_names(best_files[:2], root)
            raise InputError(f"{source_file} lists {path!r}, which could be {first} or {second}. Write its full path.")
        files.append(best_files[0] if best_files else resolver.resolve_file(root, path))
    return files
