"""`advstyle reproduce`, `compare`, `report` and `demo`: commands that run sweeps and report on them."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast, overload

from advstyle.data.options import DataOptions
from advstyle.datasets.generated import DIGITS_SOURCE, render_digits, write_digits
from advstyle.datasets.in_memory import DataSource, materialize_dataset
from advstyle.errors import InputError
from advstyle.models import custom
from advstyle.reporting.plots import save_demo_figure
from advstyle.reporting.report import Report, SuiteReport, write_report
from advstyle.runs.directory import lock_output_directory
from advstyle.runs.sweep import SINGLE_SOURCE, SUITE
from advstyle.settings.resolve import read_user_settings
from advstyle.settings.values import parse_names
from advstyle.studies.cost import Cost
from advstyle.studies.plan import SweepPlan, iter_suite_datasets, plan_sweep
from advstyle.studies.runner import SlurmOptions, estimate_remaining_cost, initialize_suite, run_sweep
from advstyle.studies.study import Seeds, Sources, Study, load_study, make_methods_study

logger = logging.getLogger(__name__)

_DEMO_DATA_FILE = "digits.parquet"
_DEMO_SETTINGS: dict[str, Any] = {
    "recipe": "quick",
    "backbone": "test_resnet",  # timm's smallest ResNet
    "weights": "random",
    "image_size": 32,
    "batch_size": 32,
    "augment": "none",  # a flipped digit is another symbol
    "optimizer": "adamw",
    "lr": 0.01,
    "method_options": {"strength": 1},
    "precision": "float32",
    "device": "cpu",
}


@overload
def reproduce(study: str | Path | Study, data: str | Path, *, dry_run: Literal[True], **settings: Any) -> Cost: ...


@overload
def reproduce(
    study: str | Path | Study, data: str | Path, *, dry_run: Literal[False] = False, **settings: Any
) -> Report | SuiteReport: ...


@overload
def reproduce(
    study: str | Path | Study, data: str | Path, *, dry_run: bool, **settings: Any
) -> Report | SuiteReport | Cost: ...


def reproduce(
    study: str | Path | Study,
    data: str | Path,
    *,
    out: str | Path | None = None,
    datasets: str | Sequence[str] | None = None,
    rows: str | Sequence[str] | None = None,
    sources: Sources | None = None,
    source: Sources | None = None,
    seeds: Seeds | None = None,
    jobs: int | None = None,
    slurm: SlurmOptions = None,
    config: str | Path | None = None,
    keep_weights: bool = True,
    dry_run: bool = False,
    isolate: bool = False,
    **settings: Any,
) -> Report | SuiteReport | Cost:
    """Run one of the paper's tables or figures, or a study file, and write its report.

    Args:
        study: A built-in study's name, such as `table1`, or the path of a YAML file.
        data: As for `train`. For a study of several data sets, the directory that contains or receives them.
        out: The sweep's directory. The same call resumes from it; more rows, sources or seeds extend it.
        datasets: The study's data sets to run. By default, all.
        rows: Names or patterns, such as `resnet18*`, of the rows to run. By default, all.
        sources: As for `compare`. By default, the study's.
        source: Another name for `sources`.
        seeds: A count, or a list of seeds. By default, the study's.
        jobs: The number of concurrent runs, each in a worker process. By default one per GPU, or one on a CPU.
        slurm: Options for `sbatch`, such as `{"partition": "gpu"}`, to run on a cluster.
        config: A YAML file of settings.
        keep_weights: If False, delete each run's weights and sample images when it finishes.
        dry_run: Only count the runs and estimate their time.
        isolate: Use a worker process even for one run at a time, so that a killed run cannot end this process.
        **settings: Fields of `advstyle.settings.Settings` that override the study's; the report lists them.
            Also `check`'s options for reading the data, such as `label_column` and `group`.

    Returns:
        The `Report`, which prints as the table and the verdict, or a `SuiteReport` for a study of several data
        sets. With `dry_run`, the `Cost`.

    Raises:
        InputError: If an argument is invalid, or `out` contains an incompatible sweep.
    """
    definition = study if isinstance(study, Study) else load_study(study)
    if out is None and not dry_run:
        raise InputError("Set `out` to a directory for the runs and the report.")
    if source and sources:
        raise InputError("Set either `source` or `sources`, not both.")
    if datasets and not definition.datasets:
        raise InputError("This study runs on one data set. Omit `datasets`.")
    options = DataOptions.pop_from(settings)
    overrides = read_user_settings(config, settings)

    def create_plan(sweep_study: Study, sweep_data: str | Path, directory: Path) -> SweepPlan:
        return plan_sweep(
            sweep_study,
            sweep_data,
            directory,
            overrides,
            rows=rows,
            sources=sources or source,
            seeds=seeds,
            options=options,
            keep_weights=keep_weights,
        )

    with tempfile.TemporaryDirectory() as empty_directory:
        output_directory = Path(empty_directory if out is None else out).expanduser()
        if not definition.datasets:
            plan = create_plan(definition, data, output_directory)
            if dry_run:
                return estimate_remaining_cost(plan, jobs, slurm)
            run_sweep(plan, jobs, slurm, isolate)
            return report(output_directory)

        plans = (
            (name, create_plan(dataset_study, path, output_directory / name))
            for name, dataset_study, path in iter_suite_datasets(definition, data, datasets)
        )
        if dry_run:
            return Cost.concatenate({name: estimate_remaining_cost(plan, jobs, slurm) for name, plan in plans})
        initialize_suite(definition, output_directory)
        for _, plan in plans:
            run_sweep(plan, jobs, slurm, isolate)
            report(plan.out)
        return report(output_directory)


@overload
def compare(
    data: DataSource, methods: str | Sequence[str] | None = None, *, dry_run: Literal[True], **options: Any
) -> Cost: ...


@overload
def compare(
    data: DataSource, methods: str | Sequence[str] | None = None, *, dry_run: Literal[False] = False, **options: Any
) -> Report: ...


@overload
def compare(
    data: DataSource, methods: str | Sequence[str] | None = None, *, dry_run: bool, **options: Any
) -> Report | Cost: ...


def compare(
    data: DataSource,
    methods: str | Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    model: custom.ModelFactory | None = None,
    seeds: Seeds = 3,
    sources: Sources | None = None,
    protocol: str = SINGLE_SOURCE,
    dry_run: bool = False,
    **options: Any,
) -> Report | Cost:
    """Train methods × sources × seeds with one recipe and one split, and report their paired differences.

    The same call skips finished runs and resumes the rest. More methods, seeds or sources extend the sweep.

    Args:
        data: As for `train`. If it has one domain, image corruptions replace the target domains.
        methods: Method names or import paths, `plain` (plain fine-tuning) and `strong` (strong image
            augmentation alone), and the alternatives `dinov2-probe`, `clip-probe` and `clip-zero-shot`.
            By default `plain`, `strong` and `advstyle`.
        out: The sweep's directory.
        model: A function from the number of classes to a custom classifier, instead of `backbone`.
        seeds: A count, or a list of seeds.
        sources: The domains to train on, one at a time; a list or `a+b` trains on several together. Under
            leave-one-out, the domains to leave out. By default, each domain in turn.
        protocol: `single-source` or `leave-one-out`.
        dry_run: Only count the runs and estimate their time.
        **options: `source` (another name for `sources`), `jobs`, `slurm`, `config`, `group`,
            `keep_weights`, `isolate` and any setting, as for `reproduce`.

    Returns:
        The `Report`, which prints as the table and the verdict. With `dry_run`, the `Cost`.

    Raises:
        InputError: If an argument is invalid, or `out` contains an incompatible sweep.
    """
    baselines = ("none",) if options.get("recipe") == "probe" else ("plain", "strong")  # the latter two fine-tune
    default_methods = (*baselines, options.get("method") or "advstyle")
    study = make_methods_study(parse_names(methods or ()) or default_methods, protocol)
    if model is not None:
        if options.get("jobs") not in (None, 1) or options.get("slurm") is not None or options.get("isolate"):
            raise InputError("With `model`, the runs execute in this process. Omit `jobs`, `slurm` and `isolate`.")
        options["jobs"] = 1
    with custom.register_factory(model, options) as options:
        result = reproduce(
            study, materialize_dataset(data), out=out, seeds=seeds, sources=sources, dry_run=dry_run, **options
        )
    return cast(Report | Cost, result)  # the study has one data set


def report(folder: str | Path, *, out: str | Path | None = None) -> Report | SuiteReport:
    """Write the HTML page and the tables of a sweep or a single run, from its saved results.

    Args:
        folder: The `out` of `compare`, `reproduce` or `train`. A sweep need not have finished.
        out: The directory for `report.html`, `tables.md`, `tables.tex`, `summary.csv` and `runs.csv`. By default,
            `folder`.

    Returns:
        The `Report`, which prints as the main table and the verdict. For a study of several data sets, a
        `SuiteReport`; each data set's subdirectory already has a report.

    Raises:
        InputError: If `folder` contains no results.
    """
    directory = Path(folder).expanduser()
    if (directory / SUITE).exists():
        return SuiteReport.from_directory(directory)
    result = write_report(directory, directory if out is None else Path(out).expanduser())
    logger.info(f"The report is {result.page}.")
    return result


def demo(*, out: str | Path = "advstyle-demo", seeds: int = 3, steps: int = 300) -> Report:
    """Train a small network on digits in one synthetic style, with and without AdvStyle, and test it on four others.

    Nothing is downloaded.

    Args:
        out: The directory for the data and `demo.png`. Its subdirectory `runs` gets the models and `report.html`.
        seeds: The number of seeds for each method.
        steps: The training steps of each run.

    Returns:
        The report of the comparison.

    Raises:
        InputError: If `out` contains unrelated files.
    """
    out = Path(out).expanduser()
    logger.info(
        f"The shift is synthetic: scikit-learn's digits, rendered in five styles. The source is {DIGITS_SOURCE}."
    )
    styles = render_digits()
    with lock_output_directory(out, _DEMO_DATA_FILE):
        write_digits(styles, out / _DEMO_DATA_FILE)
        result = compare(
            out / _DEMO_DATA_FILE,
            "none,advstyle",
            sources=DIGITS_SOURCE,
            seeds=seeds,
            out=out / "runs",
            steps=steps,
            **_DEMO_SETTINGS,
        )
        save_demo_figure(result.results, {name: images for name, (images, _) in styles.items()}, out / "demo.png")
    logger.info(f"The figure is {out / 'demo.png'}.")
    return result
