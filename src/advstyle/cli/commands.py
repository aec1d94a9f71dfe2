"""The subcommands. Each passes its flags to the Python function of the same name, and prints the result."""

import io
import json
import logging
import os
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import advstyle
from advstyle.cli.flags import Config, Data, Device, Intensity, Precision, Recall, Run, with_data_options, with_settings
from advstyle.console import STDERR_HANDLER
from advstyle.data.options import DataOptions
from advstyle.errors import InputError
from advstyle.settings.base import MACHINE_GROUP, get_all_fields
from advstyle.table import replace_control_characters, write_csv

if TYPE_CHECKING:
    from advstyle.runs.formats import RunResult


if TYPE_CHECKING:
    from advstyle.adaptation.drift import Drift

logger = logging.getLogger(__name__)

_SHEET_SETTINGS = (
    "task",
    "recipe",
    "backbone",
    "image_size",
    "tiles",
    "scale",
    "augment",
    "objective",
    "objective_options",
    "seed",
)

Out = Annotated[Path | None, typer.Option(help="The sweep's directory. The same command resumes from it.")]
Sources = Annotated[
    list[str] | None,
    typer.Option(
        "--source",
        "--sources",
        help="A domain to train on (a+b for two together), or under leave-one-out, to leave out. "
        "Repeat it for several. By default, each in turn.",
    ),
]
Jobs = Annotated[
    int | None,
    typer.Option(min=1, help="Runs at a time. By default one a GPU, or one on a CPU.", rich_help_panel=MACHINE_GROUP),
]
Slurm = Annotated[
    str | None,
    typer.Option(help="Run on Slurm, with options such as partition=gpu,time=120.", rich_help_panel=MACHINE_GROUP),
]
KeepWeights = Annotated[bool, typer.Option(help="Keep each run's weights and sample images.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count the runs and estimate their time.")]
METHODS_HELP = (
    "Style methods or import paths; plain (fine-tuning); strong (image augmentation alone); "
    "dinov2-probe, clip-probe or clip-zero-shot."
)
SEEDS_HELP = "How many seeds, or a list such as 3,4,5."

_make_corruption_option = partial(typer.Option, rich_help_panel="Corruptions")

_make_task_option = partial(typer.Option, rich_help_panel="Other tasks")

_MAX_ROW_COUNT = 10

NewImages = Annotated[list[Path], typer.Argument(help="Image files, and directories to search.", readable=False)]
SourceData = Annotated[str | None, typer.Option(help="For a run of an earlier advstyle: the data it was trained on.")]


def demo(
    out: Annotated[Path, typer.Option(help="The directory for the data, the runs and the figure.")] = Path(
        "advstyle-demo"
    ),
) -> None:
    """Train with and without AdvStyle on built-in data. Downloads nothing."""
    demo_report = advstyle.demo(out=out)
    print(demo_report)
    raise typer.Exit(1 if demo_report.failures else 0)


@with_settings(without=tuple(name for name in get_all_fields() if name not in _SHEET_SETTINGS))
@with_data_options
def check(
    data: Data,
    sheet: Annotated[
        Path | None, typer.Option(help="Write a PNG of what the model will see under the settings below.")
    ] = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Show the classes and domains of a data set, and its problems."""
    check_report = advstyle.check(data, sheet=sheet, config=config, **settings)
    print(STDERR_HANDLER.format_text(str(check_report)))
    raise typer.Exit(0 if check_report.ok else 1)


@with_settings()
@with_data_options
def train(
    data: Data,
    source: Annotated[list[str] | None, typer.Option(help="A domain to train on, or all. Repeat for several.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run's directory. The same command resumes from it.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan, its time and its memory.")] = False,
    config: Config = None,
    **settings: Any,
) -> None:
    """Train on the source domains, and test on every other domain.

    The defaults shown are those of the default recipe for classification. Other recipes and backbones change them.
    """
    outcome = advstyle.train(data, source or (), out=out, dry_run=dry_run, config=config, **settings)
    if os.environ.get("RANK", "0") != "0":
        return
    if out is None or not isinstance(outcome, dict):  # a dry run returns a `Preview`
        print(outcome)
    else:
        data_arguments: list[str | Path] = [Path(data)]
        for option in fields(DataOptions):
            if settings[option.name]:
                data_arguments += [f"--{option.name.replace('_', '-')}", settings[option.name]]
        _print_run_summary(outcome, data_arguments, out)


def _print_run_summary(result: "RunResult", data_arguments: list[str | Path], run: Path) -> None:
    from advstyle.reporting.scores import (
        MAX_TERMINAL_CLASS_ROWS,
        build_run_tables,
        describe_missing_target,
        format_terminal_tables,
        get_scores_by_set,
    )
    from advstyle.reporting.shipping import list_next_steps
    from advstyle.runs.remarks import format_threshold

    print(
        format_terminal_tables(build_run_tables(result, MAX_TERMINAL_CLASS_ROWS), get_scores_by_set(result)), flush=True
    )
    if warning := describe_missing_target([result]):
        print(warning, flush=True)
    if "threshold" in result:
        logger.info(format_threshold(result["threshold"]))
    for message in list_next_steps(result, data_arguments, run.expanduser()):
        logger.info(message)


def _exit_with_report(outcome: Any) -> None:
    """Print a sweep's report or cost. A failed run makes the exit status 1."""
    _print_report(outcome)
    raise typer.Exit(1 if getattr(outcome, "failures", None) else 0)


@with_settings(without=("method",))
@with_data_options
def compare(
    data: Data,
    out: Out = None,
    methods: Annotated[str, typer.Option(help=METHODS_HELP)] = "plain,strong,advstyle",
    seeds: Annotated[str, typer.Option(metavar="N", help=SEEDS_HELP)] = "3",
    sources: Sources = None,
    protocol: Annotated[str, typer.Option(help="single-source or leave-one-out.")] = "single-source",
    jobs: Jobs = None,
    slurm: Slurm = None,
    keep_weights: KeepWeights = True,
    dry_run: DryRun = False,
    config: Config = None,
    **settings: Any,
) -> None:
    """Train methods × sources × seeds on your data, and report their paired differences."""
    settings |= {"jobs": jobs, "slurm": slurm, "keep_weights": keep_weights, "dry_run": dry_run, "isolate": True}
    settings |= {"out": out, "seeds": seeds, "sources": sources, "config": config}
    _exit_with_report(advstyle.compare(data, methods, protocol=protocol, **settings))


@with_settings(defaults=False)  # a study has its own
@with_data_options
def reproduce(
    study: Annotated[str | None, typer.Argument(help="A built-in study, or the path of a study file.")] = None,
    data: Annotated[str | None, typer.Option(help="A directory, a CSV or TSV list, a parquet file, or pacs.")] = None,
    out: Out = None,
    listing: Annotated[bool, typer.Option("--list", help="List the studies, or the rows of one.")] = False,
    datasets: Annotated[str | None, typer.Option(help="Of a study with several data sets, those to run.")] = None,
    rows: Annotated[str | None, typer.Option(help="Names or patterns of the rows to run, with commas.")] = None,
    seeds: Annotated[str | None, typer.Option(metavar="N", help=SEEDS_HELP)] = None,
    sources: Sources = None,
    jobs: Jobs = None,
    slurm: Slurm = None,
    keep_weights: KeepWeights = True,
    dry_run: DryRun = False,
    config: Config = None,
    **settings: Any,
) -> None:
    """Run one of the paper's tables or figures, or a study of your own."""
    if listing or study is None:
        from advstyle.studies.study import format_row_list, format_study_list

        print(format_study_list() if study is None else format_row_list(study))
        return
    if data is None:
        raise InputError("Set `data`: a directory, a list of images, a parquet file, or pacs.")
    settings |= {"jobs": jobs, "slurm": slurm, "keep_weights": keep_weights, "dry_run": dry_run, "isolate": True}
    settings |= {"out": out, "seeds": seeds, "sources": sources, "config": config}
    _exit_with_report(advstyle.reproduce(study, data, datasets=datasets, rows=rows, **settings))


def report(
    directory: Annotated[Path, typer.Argument(help="The directory of a sweep, or of a single run.")],
    out: Annotated[Path | None, typer.Option(help="Where to write the report. By default, that directory.")] = None,
) -> None:
    """Write an HTML page, and Markdown, LaTeX and CSV tables, from saved results."""
    _print_report(advstyle.report(directory, out=out))


def _print_report(outcome: Any) -> None:
    """Print a report and its recommended run, or a sweep's cost estimate."""
    print(outcome, flush=True)
    if ship := getattr(outcome, "ship", None):
        logger.info(f"\n{ship}")


@with_data_options
def evaluate(
    run: Run,
    data: Data,
    domain: Annotated[list[str] | None, typer.Option(help="Score only this domain. Repeat it for several.")] = None,
    split: Annotated[str | None, typer.Option(help="Score only this split of the data, such as test.")] = None,
    recall: Recall = None,
    predictions: Annotated[Path | None, typer.Option(help="A CSV file to write, with a row for each image.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every score as JSON, not the table.")] = False,
    corruptions: Annotated[
        bool, _make_corruption_option("--corruptions", help="Score 15 corruptions at 5 severities.")
    ] = False,
    limit: Annotated[
        int | None, _make_corruption_option(help="The most images to corrupt.", show_default="200")
    ] = None,
    seed: Annotated[int, _make_corruption_option(help="Seeds the corruptions, and the image sample.")] = 0,
    intensity: Intensity = None,
    device: Device = "auto",
    precision: Precision = "auto",
    **options: Any,
) -> None:
    """Score a trained model on any labelled data."""
    result = advstyle.evaluate(
        run,
        data,
        domain=domain or (),
        split=split,
        recall=recall,
        predictions=predictions,
        corruptions=corruptions,
        limit=limit,
        seed=seed,
        intensity=intensity,
        device=device,
        precision=precision,
        **options,
    )
    from advstyle.reporting.scores import build_evaluation_tables, describe_missed_recall, format_terminal_tables
    from advstyle.reporting.shipping import format_export_advice

    print(
        json.dumps(result) if as_json else format_terminal_tables(build_evaluation_tables(result), result["scores"]),
        flush=True,
    )
    if recall:
        advice = format_export_advice(
            result["scores"], result["threshold"], run.expanduser(), "--recall", ",".join(recall)
        )
        logger.info(f"The run itself is unchanged. {advice}")
    elif missed_recall := describe_missed_recall(result["scores"], result["threshold"]):
        logger.info(missed_recall)


def predict(
    run: Run,
    paths: Annotated[list[Path], typer.Argument(help="Image files, and directories to search.", readable=False)],
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column for each class.")] = False,
    recall: Recall = None,
    gallery: Annotated[Path | None, _make_task_option(help="Re-identification: images to match against.")] = None,
    top: Annotated[int | None, _make_task_option(help="Re-identification: matches for each image.", min=1)] = None,
    out: Annotated[Path | None, _make_task_option(help="Segmentation: the directory to write masks into.")] = None,
    intensity: Intensity = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Run a trained model on images, and write CSV to standard output."""
    options: dict[str, Any] = {"probabilities": probabilities, "recall": recall, "gallery": gallery, "top": top}
    rows = advstyle.predict(run, paths, **options, out=out, intensity=intensity, device=device, precision=precision)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # a file name keeps its bytes
    write_csv(rows, sys.stdout)


def drift(
    run: Run,
    paths: NewImages,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    data: SourceData = None,
    intensity: Intensity = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Say whether new images are unlike the training images, and in what."""
    result = advstyle.drift(run, paths, data=data, intensity=intensity, device=device, precision=precision)
    print(json.dumps(result) if as_json else _format_drift(result))


def _format_drift(result: "Drift") -> str:
    verdict = "Shifted: these images are unlike" if result["shifted"] else "Not shifted: these images are like"
    lines = [
        f"{verdict} the ones that the model knows.",
        f"The median distance of the {result['images']:,} is {result['distance']:.2f}, where a typical held-out "
        f"image is at 1 and the limit is {result['limit']:.2f}.",
        f"{result['outlier_fraction']:.0%} of them are outliers: further out than any held-out image.",
    ]
    if result["mean_shift"] is not None:
        lines.append(
            f"Their mean style is shifted by {result['mean_shift']:.2f}, "
            f"where the limit is {result['mean_shift_limit']:.2f}."
        )
    if shifted_rows := [row for row in result["subdirectories"] if row["shifted"]]:
        shifted_rows.sort(key=lambda row: -row["distance"] / row["limit"])
        lines += ["", f"Shifted subdirectories ({len(shifted_rows)} of {len(result['subdirectories'])}), by distance:"]
        lines += [
            f"  {row['distance']:6.1f}  {replace_control_characters(row['path'])}"
            for row in shifted_rows[:_MAX_ROW_COUNT]
        ]
    if result["differences"]:
        lines += ["", "What differs, in multiples of the source's standard deviation:"]
        lines += [f"  {row['size']:6.1f}  {row['property']}: {row['change']}" for row in result["differences"]]
    lines += ["", "The most unusual, by distance:"]
    lines += [f"  {row['distance']:6.1f}  {replace_control_characters(row['path'])}" for row in result["unusual"]]
    return "\n".join(lines)


def adapt(
    run: Run,
    paths: NewImages,
    out: Annotated[Path, typer.Option(help="The new run's directory.")],
    balanced: Annotated[
        bool, typer.Option("--balanced", help="You know that the classes are about equally common in these images.")
    ] = False,
    labelled: Annotated[str | None, typer.Option(help="Labelled images of the new domain: 5 to 20 a class.")] = None,
    data: SourceData = None,
    intensity: Intensity = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Adapt a classifier to unlabelled images of a new domain, as a new run."""
    result = advstyle.adapt(
        run,
        paths,
        out=out,
        balanced=balanced,
        labelled=labelled,
        data=data,
        intensity=intensity,
        device=device,
        precision=precision,
    )
    from advstyle.reporting.scores import get_scores_by_set
    from advstyle.reporting.shipping import format_export_advice

    logger.info(format_export_advice(get_scores_by_set(result), result.get("threshold"), out))


def export(
    run: Run,
    out: Annotated[str, typer.Option(help="The file to write.")],
    format: Annotated[str | None, typer.Option(help="onnx or safetensors. Taken from --out if absent.")] = None,
    recall: Recall = None,
) -> None:
    """Write a model that runs without this package."""
    logger.info(f"Wrote {advstyle.export(run, out=out, format=format, recall=recall)}.")
