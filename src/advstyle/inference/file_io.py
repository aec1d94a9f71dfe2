"""The files of prediction: reading input images, and writing `evaluate`'s CSV file. This does not import PyTorch."""

import io
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from advstyle import console
from advstyle.data.catalog import Catalog, Files
from advstyle.data.decode import ImageDecodeError
from advstyle.data.findings import Finding, format_count
from advstyle.data.scan import Scanner
from advstyle.data.validation import get_image_warnings
from advstyle.errors import InputError
from advstyle.files import atomic_write_path, require_replaceable
from advstyle.models.preprocessing import Preprocessing
from advstyle.table import write_csv
from advstyle.tasks.base import PredictionRow

logger = logging.getLogger(__name__)

_PREDICTIONS_HEADER_PREFIX = b"path,domain,trained_on,"


class FilePredictor:
    """Runs a model on image files. An unreadable image is logged, recorded and skipped.

    Args:
        predict_batches: The method of that name of a `Predictor` or a `Graph`.
        preprocessing: How to decode and resize the images.
    """

    def __init__(self, predict_batches: Callable[..., Iterator[Any]], preprocessing: Preprocessing) -> None:
        self._predict_batches = predict_batches
        self._preprocessing = preprocessing
        self.unreadable: list[str] = []

    def __call__(self, paths: Sequence[Path], title: str = "Predicting") -> Iterator[tuple[list[Path], Any]]:
        """Yield batches of the readable `paths` with the model's outputs, under a progress bar named `title`."""
        return self._predict_batches(self.iter_readable_images(paths, title))

    def iter_readable_images(
        self, paths: Sequence[Path], title: str, digests: bool = False
    ) -> Iterator[tuple[Path, np.ndarray]]:
        """Yield each readable path with its pixels, then set `scan`. It has the images' digests if `digests`."""
        names = list(map(str, paths))
        intensity = self._preprocessing.intensity
        directories = [str(path.parent) for path in paths] if intensity.has_multiple_windows else None
        catalog = Catalog.build("the given images", names, Files(names), domains=directories)
        catalog = replace(catalog, intensity=intensity)
        scanner = Scanner(catalog, self._preprocessing.resize, digests=digests)
        # On a terminal the printed rows show the progress, and a bar would overwrite them.
        with nullcontext(lambda: None) if sys.stdout.isatty() else console.track_progress(title, len(paths)) as advance:
            for path, result in zip(paths, scanner.iter_results(), strict=True):
                advance()
                if isinstance(result, ImageDecodeError):
                    self.unreadable.append(result.name)
                    logger.info(str(result).encode(errors="backslashreplace").decode())
                elif result is not None:
                    yield path, result
        self.scan = scanner.result
        for warning in get_image_warnings(catalog, scanner.result):
            logger.warning(warning)

    def require_all_read(self) -> None:
        """Raise `InputError` if any image was skipped."""
        if self.unreadable:
            summary = f"Left out {format_count(len(self.unreadable), 'unreadable image')}:"
            raise InputError(Finding("unreadable", summary, self.unreadable).format_brief())


def validate_predictions_path(path: Path, data: Path) -> None:
    """Raise `InputError` if `path` is another file, or lies in `data`, where it could be read as a label table."""
    if path.resolve().is_relative_to(data.resolve()):
        location = "the data" if path.resolve() == data.resolve() else "inside the data"
        raise InputError(f"{path} is {location}. Choose another file for `predictions`.")
    _require_header(path, _PREDICTIONS_HEADER_PREFIX)


def write_predictions(path: Path, rows: Iterable[PredictionRow]) -> None:
    """Write `rows` as CSV. An existing file is replaced only if it has the same columns, so added ones are not lost."""
    remaining_rows = iter(rows)
    first_row = next(remaining_rows)
    first_lines = io.StringIO()
    write_csv([first_row], first_lines)
    _require_header(path, first_lines.getvalue().encode().partition(b"\n")[0] + b"\n")
    with atomic_write_path(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        write_csv(chain([first_row], remaining_rows), file)


def _require_header(path: Path, header: bytes) -> None:
    def has_header(existing_path: Path) -> bool:
        if not existing_path.is_file():
            return False
        with existing_path.open("rb") as file:
            return file.read(len(header)) in (b"", header)

    require_replaceable(path, has_header, "file of such predictions", "predictions")
