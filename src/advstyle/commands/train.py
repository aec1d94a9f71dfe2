"""`advstyle train`: resolves the settings, lists the data, trains, and writes the ONNX model and the report."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from advstyle.data.catalog import Catalog
from advstyle.data.options import DataOptions
from advstyle.data_pipeline import load_catalog
from advstyle.datasets.in_memory import DataSource, materialize_dataset
from advstyle.errors import InputError
from advstyle.inference.onnx_export import write_graph
from advstyle.models import custom
from advstyle.runs.formats import RESULT_FILE, RunResult
from advstyle.settings import ClassificationSettings, Settings
from advstyle.settings.classification import FINETUNE_OBJECTIVE_OPTIONS, FINETUNE_SETTINGS, select_default_recipe
from advstyle.settings.resolve import apply_recipe, read_user_settings
from advstyle.tasks import TASKS
from advstyle.training.run import run_training

if TYPE_CHECKING:
    from advstyle.studies.cost import Preview

logger = logging.getLogger(__name__)


@overload
def train(
    data: DataSource,
    source: str | Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    model: custom.ModelFactory | None = None,
    dry_run: Literal[False] = False,
    config: str | Path | None = None,
    **settings: Any,
) -> RunResult: ...


@overload
def train(
    data: DataSource,
    source: str | Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    model: custom.ModelFactory | None = None,
    dry_run: Literal[True],
    config: str | Path | None = None,
    **settings: Any,
) -> "Preview": ...


@overload
def train(
    data: DataSource,
    source: str | Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    model: custom.ModelFactory | None = None,
    dry_run: bool,
    config: str | Path | None = None,
    **settings: Any,
) -> "RunResult | Preview": ...


def train(
    data: DataSource,
    source: str | Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    model: custom.ModelFactory | None = None,
    dry_run: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> "RunResult | Preview":
    """Train on the source domains, and test on every other domain.

    By default, this fits a linear head on a frozen pretrained backbone. After an interruption, the same call resumes
    from the last checkpoint.

    Args:
        data: A directory, a list of images, a parquet file, or `pacs`. Or a torch `Dataset` of images and labels,
            or a mapping from each domain to its `Dataset`.
        source: The domain or domains to train on, or `all`. Optional if the data has only one.
        out: The run directory. It must be new, empty, or contain this same run.
        model: A function from the number of classes to your own classifier, which replaces `backbone`.
        dry_run: Only plan the run, and estimate its time and memory. `out` is then optional, and is not written.
        config: A YAML file of settings.
        **settings: Fields of `advstyle.settings.Settings`, which override `config` and the recipe.
            Also the options of `check` for reading the data, such as `label_column` and `group`.

    Returns:
        The content of `out/result.json`, or a `Preview` with `dry_run=True`.

    Raises:
        InputError: If the data or a setting is invalid, or `out` is missing or contains other files.
        TrainingError: If training diverges or runs out of memory.
    """
    is_main_process = os.environ.get("RANK", "0") == "0"
    sources = source or ()
    data_options = DataOptions.pop_from(settings)
    with custom.register_factory(model, settings) as keywords:
        user_settings = read_user_settings(config, keywords)
        run_settings = apply_recipe(user_settings)
        if out is None and not dry_run:
            raise InputError("Set `out` to a directory for the run.")
        catalog = load_catalog(materialize_dataset(data), run_settings.task, data_options)
        if is_main_process and isinstance(run_settings, ClassificationSettings):
            _log_finetune_settings(user_settings)
        if out is None or dry_run:
            return _preview_run(catalog, sources, run_settings)
        run_directory = Path(out).expanduser()
        was_finished = (run_directory / RESULT_FILE).exists()
        result = run_training(catalog, sources, run_directory, run_settings)
    if is_main_process:
        if model is None and TASKS[run_settings.task].is_classifier and not was_finished:
            write_graph(run_directory)
        _write_report(run_directory)
    return result


def _log_finetune_settings(user_settings: Mapping[str, Any]) -> None:
    """Name the settings without which the default recipe would have been a linear probe, or that a probe ignores."""
    ignored = sorted(FINETUNE_SETTINGS & user_settings.keys())
    if ignored and "probe" in (user_settings.get("recipe"), user_settings.get("objective")):
        keywords = " and ".join(f"`{name}={user_settings[name]!r}`" for name in ignored)
        logger.warning(f"A probe fits its head without {keywords}. To fine-tune, set `recipe='finetune'`.")
    if user_settings.get("recipe", "default") != "default" or "objective" in user_settings:
        return
    causes = {name: value for name, value in user_settings.items() if name in FINETUNE_SETTINGS}
    options = user_settings.get("objective_options", {})
    if finetune_options := {name: value for name, value in options.items() if name in FINETUNE_OBJECTIVE_OPTIONS}:
        causes["objective_options"] = finetune_options
    other_settings = {name: value for name, value in user_settings.items() if name not in causes}
    if causes and select_default_recipe(other_settings) == "probe":
        keywords = " and ".join(f"`{name}={value!r}`" for name, value in causes.items())
        logger.info(
            f"Fine-tuning the whole network because of {keywords}, as with `recipe='finetune'`. "
            "Without that, the default is `recipe='probe'`, which fits only the head."
        )


def _preview_run(catalog: Catalog, sources: Sequence[str], settings: Settings) -> "Preview":
    from advstyle.studies.cost import preview_run

    with tempfile.TemporaryDirectory() as empty_directory:
        return preview_run(catalog, sources, settings, Path(empty_directory))


def _write_report(run_directory: Path) -> None:
    """Write the report if it is missing. A failure is only a warning, because the run is already finished."""
    from advstyle.commands.studies import report
    from advstyle.reporting.report import PAGE_FILENAME

    try:
        if not (run_directory / PAGE_FILENAME).exists():
            report(run_directory)
    except (InputError, OSError) as error:
        logger.warning(f"`advstyle report` could not write this run's report. {error}")
