"""`advstyle evaluate` and `advstyle export`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from advstyle.data.corruptions import DEFAULT_LIMIT, require_corruptible
from advstyle.datasets.in_memory import DataSource, materialize_dataset
from advstyle.errors import InputError, make_unknown_name_error
from advstyle.files import require_replaceable
from advstyle.inference.evaluation import Evaluation, score_corrupted, score_domains, select_images
from advstyle.inference.file_io import validate_predictions_path
from advstyle.inference.loading import Recall, load_run
from advstyle.inference.onnx_export import read_onnx_metadata, write_onnx
from advstyle.inference.onnx_runtime import require_onnx_extra
from advstyle.models.custom import ModelFactory
from advstyle.runs import formats
from advstyle.runs.seen import get_lineage
from advstyle.runs.weights import read_safetensors_metadata, save_tensors

logger = logging.getLogger(__name__)

FORMATS = ("onnx", "safetensors")
_RUN_FILES = (
    formats.METADATA_FILE,
    formats.RESULT_FILE,
    formats.SAMPLES_FILE,
    formats.MODEL_FILE,
    formats.CHECKPOINT_FILE,
    formats.SEEN_FILE,
    formats.VALIDATION_FILE,
    formats.STATISTICS_FILE,
    formats.GRAPH_FILE,
)


def evaluate(
    run: str | Path,
    data: DataSource,
    *,
    model: ModelFactory | None = None,
    domain: str | Sequence[str] = (),
    split: str | None = None,
    recall: Recall | None = None,
    predictions: str | Path | None = None,
    corruptions: bool = False,
    limit: int | None = None,
    seed: int = 0,
    intensity: tuple[float, float] | None = None,
    device: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> Evaluation:
    """Score a trained model on labelled data, by domain.

    Classes match by name. Images of a class that the model lacks count as errors.

    Args:
        run: The directory of a finished run.
        model: The function that built the run's network, if that was your own.
        data: Anything that `train` reads, or a released ImageNet-C or CIFAR-C directory.
        domain: Score only this domain, or these.
        split: Score only this split of the data's own, such as `test`.
        recall: For a classifier: a class's recall to reach, such as `{"defect": 0.95}` or `"defect=0.95"`. The
            threshold is picked on the run's source validation images. By default, the rule that the run has.
        predictions: For a classifier: a CSV file to write, with a row for each image.
        corruptions: Score the images under 15 corruptions at 5 severities instead.
        limit: With `corruptions`: the most images to corrupt. The default is 200.
        seed: With `corruptions`: the seed of the corruptions and of the image sample.
        intensity: The values of black and white in images of more than 8 bits, in place of the run's rule.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "float32", "bfloat16" or "float16".
        **options: How to read the data, such as `label_column`, as for `check`.

    Returns:
        The scores, by domain and overall.

    Raises:
        InputError: If the run, the data or an argument is invalid.
    """
    if limit is not None and not corruptions:
        raise InputError(f"`limit={limit}` applies only with `corruptions=True`.")
    if seed < 0 or (limit is not None and limit < 1):
        raise InputError(f"`limit` must be at least 1 and `seed` at least 0, but they are {limit} and {seed}.")
    if predictions is not None and corruptions:
        raise InputError("`predictions` does not apply with `corruptions=True`.")
    loaded = load_run(run, device, precision, intensity, factory=model)
    data = materialize_dataset(data)
    if predictions is not None:
        loaded.task.require_options(["predictions"], loaded.task.evaluate_options)
        predictions = Path(predictions).expanduser()
        validate_predictions_path(predictions, Path(data).expanduser())
    loaded.set_recall(recall)
    if corruptions:
        require_corruptible(loaded.task.settings)
    domains = [domain] if isinstance(domain, str) else domain
    catalog, warnings = select_images(loaded, loaded.load_catalog(data, **options), domains, split)
    if corruptions:
        result = score_corrupted(loaded, catalog, warnings, limit or DEFAULT_LIMIT, seed)
    else:
        result = score_domains(loaded, catalog, warnings, predictions)
    for warning in result["warnings"]:
        logger.warning(warning)
    return result


def export(
    run: str | Path,
    *,
    out: str | Path,
    format: str | None = None,
    recall: Recall | None = None,
    model: ModelFactory | None = None,
) -> Path:
    """Write a run's model as one file that needs nothing of this package.

    Its classes, preprocessing and calibration are JSON values in the file's own metadata. A threshold is in the
    weights, so the argmax of a classifier's output is always its label.

    Args:
        run: The directory of a finished run.
        model: The function that built the run's network, if that was your own.
        out: The file to write, or a directory (existing, or ending in a slash) to write `model.FORMAT` into.
        format: `onnx` or `safetensors`. Not needed where `out` ends in one of them.
        recall: For a classifier: a class's recall to reach, such as `{"defect": 0.95}` or `"defect=0.95"`. The
            threshold is picked on the run's source validation images. By default, the rule that the run has.

    Returns:
        The file.

    Raises:
        InputError: If `format` is unknown, if it is `onnx` without the `onnx` extra, or if `out` is another file.
    """
    path = Path(out).expanduser()
    file_format = (format or path.suffix[1:]).lower()
    if file_format not in FORMATS:
        if format:
            raise make_unknown_name_error("format", format, FORMATS)
        raise InputError("Set `format='onnx'` or `format='safetensors'`.")
    if path.is_dir() or str(out).endswith(("/", os.sep)):
        path /= f"model.{file_format}"
    if file_format == "onnx":
        require_onnx_extra()
    _validate_output_path(path, file_format)

    loaded = load_run(run, "cpu", "float32", factory=model)
    loaded.set_recall(recall)
    loaded.task.prepare_export(loaded.model)
    metadata = {
        "format_version": formats.FORMAT_VERSION,
        "task": loaded.task.settings.task,
        "preprocessing": loaded.preprocessing.to_export_metadata(),
        "sources": formats.get_trained_domains(loaded.metadata),
        **loaded.task.get_export_metadata(),
    }
    if file_format == "onnx":
        write_onnx(loaded, path, loaded.task.output_name, metadata)
    else:  # a later run can start from this file, so it records which images the model has seen
        save_tensors(path, loaded.model.state_dict(), **metadata | get_lineage(loaded.directory, loaded.metadata))
    return path


def _validate_output_path(path: Path, file_format: str) -> None:
    resolved_path = path.resolve()
    if resolved_path.name.lower() in _RUN_FILES and (resolved_path.parent / formats.METADATA_FILE).exists():
        raise InputError(f"{path} is one of a run's own files. Choose another `out`.")
    suffix = path.suffix.lower()[1:]
    if suffix != file_format and suffix in FORMATS:
        raise InputError(f"{path} is named as {suffix}, which conflicts with `format={file_format!r}`.")
    require_replaceable(path, _is_export_or_empty, "export", "out")


def _is_export_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    metadata = read_safetensors_metadata(path) or read_onnx_metadata(path)
    return {"format_version", "task", "preprocessing"} <= metadata.keys()
