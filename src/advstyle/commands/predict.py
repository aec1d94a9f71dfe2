"""`advstyle predict`."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from advstyle.data.walk import find_images
from advstyle.errors import InputError
from advstyle.inference.file_io import FilePredictor
from advstyle.inference.onnx_runtime import load_graph
from advstyle.runs import formats
from advstyle.runs.remarks import format_threshold

if TYPE_CHECKING:
    from advstyle.inference.loading import Recall
    from advstyle.models.custom import ModelFactory
    from advstyle.tasks.base import PredictionRow

logger = logging.getLogger(__name__)


def predict(
    run: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    model: "ModelFactory | None" = None,
    probabilities: bool = False,
    recall: "Recall | None" = None,
    gallery: str | Path | None = None,
    top: int | None = None,
    out: str | Path | None = None,
    intensity: tuple[float, float] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator["PredictionRow"]:
    """Run a trained model on images. The rows are computed lazily, as they are iterated.

    An unreadable image is logged and skipped.

    Args:
        run: The directory of a finished run.
        model: The function that built the run's network, if that was your own.
        paths: Image files, and directories to search.
        probabilities: For a classifier: add each class's probability, under its name.
        recall: For a classifier: a class's recall to reach, such as `{"defect": 0.95}` or `"defect=0.95"`. The
            threshold is picked on the run's source validation images. By default, the rule that the run has.
        gallery: For re-identification: images to match against.
        top: For re-identification: the matches to give for each image.
        out: For segmentation: the directory to write masks into.
        intensity: The values of black and white in images of more than 8 bits, in place of the run's rule.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "float32", "bfloat16" or "float16".

    Returns:
        Dictionaries, in the order of the paths. A classifier's have `path`, `label` and `probability`.

    Raises:
        InputError: If the run or an argument is invalid. After the last row, if an image was unreadable.
    """
    input_paths = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    run_directory = Path(run).expanduser()
    formats.read_metadata(run_directory)  # report an invalid run before searching any directory
    files = find_images(input_paths)

    needs_pytorch = any(option is not None for option in (model, recall, gallery, top, out))
    classifier = None if needs_pytorch else load_graph(run_directory, len(files), device, precision)
    if classifier:
        if classifier.decision.threshold:
            logger.info(format_threshold(classifier.decision.threshold))
        predictor = FilePredictor(classifier.graph.predict_batches, classifier.preprocessing.with_window(intensity))
        return _iter_rows_then_raise(classifier.decision.iter_rows(predictor(files), probabilities), predictor)

    from advstyle.inference.loading import load_run  # imports PyTorch

    loaded = load_run(run, device, precision, intensity, factory=model)
    task_options = {"probabilities": probabilities or None, "gallery": gallery, "top": top, "out": out}
    task_options = {name: value for name, value in task_options.items() if value is not None}
    loaded.task.require_options(task_options, loaded.task.predict_options)
    loaded.set_recall(recall)
    if out is not None:
        for path in input_paths:
            if Path(out).expanduser().resolve().is_relative_to(path.resolve()):
                raise InputError(f"{out} is inside the input {path}. Choose another `out`.")
    predictor = FilePredictor(loaded.predictor.predict_batches, loaded.preprocessing)
    return _iter_rows_then_raise(loaded.task.predict(files, predictor, **task_options), predictor)


def _iter_rows_then_raise(rows: Iterator["PredictionRow"], predictor: FilePredictor) -> Iterator["PredictionRow"]:
    yield from rows
    predictor.require_all_read()
