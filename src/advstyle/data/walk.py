"""Directory traversal that skips hidden and system files."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from advstyle.errors import InputError

logger = logging.getLogger(__name__)

# HEIC cannot be decoded, but is listed so that such files are reported instead of skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".raw")
_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
_SUFFIX = re.compile(r"(\.(nii|tar))?\.(?=[0-9]*[a-z])[a-z0-9]{1,10}$")
_MAX_EXAMPLES = 3
_MAX_DIRECTORIES = 20


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden or system file or directory."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def is_image_name(name: str) -> bool:
    """Return whether `name` has an image suffix."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk_directory(
    root: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Yield `(path components below root, file names)` for each directory with files of `suffixes`, sorted."""
    for parts, names in _walk_directories(root):
        if matches := [name for name in names if name.lower().endswith(suffixes)]:
            yield parts, matches


def _walk_directories(root: Path) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Yield (path components below `root`, file names) for every directory, parents first.

    Links are followed, except one that points to an ancestor directory. A broken link counts as a file.
    """
    stack: list[tuple[tuple[str, ...], frozenset[Path]]] = [((), frozenset())]
    while stack:
        parts, ancestors = stack.pop()
        directory = root.joinpath(*parts)
        real_path = directory.resolve()
        if real_path in ancestors:
            continue
        try:
            with os.scandir(directory) as listing:
                entries = [entry for entry in listing if not is_system_file(entry.name)]
            subdirectories = {entry.name for entry in entries if entry.is_dir()}
        except OSError as error:
            raise InputError(f"Cannot list the directory {directory}: {error.strerror}.") from error
        yield parts, sorted(entry.name for entry in entries if entry.name not in subdirectories)
        stack += [((*parts, name), ancestors | {real_path}) for name in sorted(subdirectories, reverse=True)]


def describe_unused_files(root: Path, used_files: Iterable[str | Path], ignored_suffixes: tuple[str, ...] = ()) -> str:
    """Count the files below `root` that are not in `used_files`, by type.

    Args:
        root: The data path. If it is a file, nothing is below it.
        used_files: The paths of all files that are read.
        ignored_suffixes: Lowercase suffixes of files that count as used.

    Returns:
        A warning that also names each directory with no used file, or "" if everything is used.

    Raises:
        InputError: A directory cannot be listed.
    """
    if not root.is_dir():
        return ""
    directories = dict(_walk_directories(root))
    locations = {}
    for parts, names in directories.items():
        directory = root.joinpath(*parts)
        locations.update({str(directory / name): (parts, name) for name in names})
    used_paths = set(map(str, used_files))
    unused = {path for path in locations.keys() - used_paths if not path.lower().endswith(ignored_suffixes)}
    if unused and (aliases := {os.path.realpath(path) for path in used_paths - locations.keys()}):
        unused = {path for path in unused if os.path.realpath(path) not in aliases}  # a table may list a symlink
    names_by_type = defaultdict(list)
    used_parents = set()
    for path, (parts, name) in locations.items():
        if path in unused:
            names_by_type[_detect_file_type(Path(path))].append("/".join((*parts, name)))
        else:
            used_parents.add(parts)
    used_directories = {(), *(parts[:depth] for parts in used_parents for depth in range(len(parts) + 1))}
    unused_directories = [
        "/".join(parts) + "/"
        for parts in directories
        if parts not in used_directories and parts[:-1] in used_directories
    ]
    sentences = []
    if unused:
        counts = "; ".join(
            f"{len(names):,} {file_type} ({_format_examples(names, _MAX_EXAMPLES)})"
            for file_type, names in sorted(names_by_type.items(), key=lambda item: -len(item[1]))
        )
        sentences.append(f"Left out {len(unused):,} {'file' if len(unused) == 1 else 'files'}: {counts}.")
    if unused_directories:
        sentences.append(f"No file is used in {_format_examples(unused_directories, _MAX_DIRECTORIES)}.")
    return " ".join(sentences).encode(errors="backslashreplace").decode()


def _detect_file_type(path: Path) -> str:
    """Return the suffix. DICOM files often have none, or end in the digits of a UID, so their magic is checked."""
    if suffix := _SUFFIX.search(path.name.lower()):
        return suffix[0]
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            if file.read(132)[128:] == b"DICM":
                return "DICOM"
    return "with no extension"


def _format_examples(names: list[str], max_count: int) -> str:
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder


def find_images(paths: str | Path | Iterable[str | Path]) -> list[Path]:
    """List the files in `paths` and the images below its directories, and warn of all other files there.

    Args:
        paths: Files and directories.

    Returns:
        Each file once, sorted, without hidden and system files.

    Raises:
        InputError: A path does not exist, or there is no image.
    """
    inputs = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    images: set[Path] = set()
    for path in inputs:
        if path.is_dir():
            images.update(path.joinpath(*parts, name) for parts, names in walk_directory(path) for name in names)
        elif not path.exists():
            raise InputError(f"No such file or directory: {path}")
        elif not is_system_file(path.name):
            images.add(path)
    files = [path for path in inputs if not path.is_dir()]
    warnings = [
        f"{path}: {warning}" for path in inputs if (warning := describe_unused_files(path, files, IMAGE_SUFFIXES))
    ]
    if not images:
        message = f"Found no images in {', '.join(map(str, inputs)) or 'an empty list of paths'}."
        raise InputError(" ".join([message, *warnings]))
    for warning in warnings:
        logger.warning(warning)
    return sorted(images, key=lambda path: path.parts)
