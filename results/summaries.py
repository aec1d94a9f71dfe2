"""Tables of the measurements that are no sweeps: those of the scripts beside this one; and of one class."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from advstyle.reporting.estimates import Estimate
from advstyle.reporting.tables import format_mean_std
from advstyle.table import Table

REAL = {"wbc": "bccd", "plants": "lab", "solar": "mono"}
MODELS = {"default": "The default", "resnet18": "ResNet-18"}


def _read(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8"))


def _over_seeds(values: Iterable[float]) -> str:
    return format_mean_std(Estimate.from_values(values))


def _runs(folder: Path, pattern: str) -> list[dict]:
    return [_read(path) for path in sorted(folder.glob(pattern))]


def one_line(folder: Path) -> str:
    """Each arm's unseen score, with the source's in brackets."""

    def cell(name: str, source: str, arm: str) -> str:
        runs, figures = _runs(folder / name / source, f"{arm}-seed*.json"), []
        for scores in runs:
            unseen = [score for domain, score in scores.items() if domain != source]
            measure = "accuracy" if name == "pacs" else "balanced_accuracy"
            weights = [score["images"] if name == "pacs" else 1 for score in unseen]
            figures.append((fmean([score[measure] for score in unseen], weights), scores[source][measure]))
        return "{} ({})".format(*map(_over_seeds, zip(*figures, strict=True))) if runs else "–"

    pairs = [*REAL.items(), *(("pacs", source.name) for source in sorted(folder.glob("pacs/*")))]
    lines = [
        [f"{name} ({source})", *(cell(name, source, arm) for arm in ("plain", "advstyle"))] for name, source in pairs
    ]
    return Table("", ["Set (source)", "Plain loop", "With attach and StyleAugment"], lines).to_markdown()


def cracks(folder: Path) -> str:
    """The IoU of the class of cracks alone."""
    domains, lines = ("cfd", "crack500", "walls"), []
    for row in sorted(path.name for path in folder.iterdir() if path.is_dir()):
        runs = [run["scores"] for run in _runs(folder / row, "*/seed*/result.json")]
        unseen = [[run["targets"][domain]["iou"]["1"] for domain in domains] for run in runs]
        columns = [*zip(*unseen, strict=True), map(fmean, unseen), [run["source_val"]["iou"]["1"] for run in runs]]
        lines.append([row, *map(_over_seeds, columns), str(len(runs))])
    return Table("", ["Row", *domains, "Mean", "On source", "Seeds"], lines).to_markdown()


def frozen_norm(file: Path) -> str:
    """The first seed's mean over the unseen domains, with the source in brackets."""
    sources, cells = {"pacs": "photo", "wbc": "bccd", "plants": "lab"}, defaultdict(dict)
    for key, scores in _read(file).items():
        name, arm, seed = key.split("/")
        if seed == "seed 0":
            own = scores.pop(sources[name])
            cells[arm][name] = f"{fmean(scores.values()):.1f} ({own:.1f})"
    lines = [[arm, *map(row.get, sources)] for arm, row in cells.items()]
    return Table("", ["Layers", *(f"{name} ({source})" for name, source in sources.items())], lines).to_markdown()


def yolo(file: Path) -> str:
    runs, labs, lines = _read(file), ("bccd", "pbc", "raabin"), []
    for method in ("none", "advstyle"):
        own = [scores for key, scores in runs.items() if key.startswith(method)]
        lines.append([method, *(_over_seeds(scores[lab] for scores in own) for lab in labs), str(len(own))])
    return Table("", ["Method", "bccd (source)", *labs[1:], "Seeds"], lines).to_markdown()


def gains(folder: Path) -> str:
    """A refusal leaves the model as it was, and is scored so."""
    methods, lines = ("before", "centring", "batch norm", "adapt", "balanced", "labelled"), []

    def score(run: dict, method: str) -> float:
        return fmean(half["before"] if half[method] is None else half[method] for half in run["gains"])

    for model, title in MODELS.items():
        sets = {name: _runs(folder / model, f"{name}-*.json") for name in REAL}
        for name, chosen in {**{name: [runs] for name, runs in sets.items()}, "Mean": list(sets.values())}.items():
            halves = [half for runs in chosen for run in runs for half in run["gains"]]
            cells = [
                _over_seeds(fmean(score(run, method) for run in seed) for seed in zip(*chosen, strict=True))
                if method != "batch norm" or halves[0][method] is not None
                else "–"
                for method in methods
            ]
            lines.append([title, name, *cells, f"{sum(half['adapt'] is None for half in halves)} of {len(halves)}"])
    header = ["Model", "Set", "Before", "Centring", "Batch norm", "adapt", "--balanced", "--labelled", "Refused"]
    return Table("", header, lines, names=2).to_markdown()


def safety(folder: Path) -> str:
    """The worst change over all trials: in balanced accuracy, then in the main class's recall."""

    def worst(trials: list[dict], method: str) -> str:
        changes = [trial[method] for trial in trials if trial.get(method)]
        return " / ".join(f"{min(column):+.1f}" for column in zip(*changes, strict=True)) or "–"

    lines = []
    for model, title in MODELS.items():
        every = [trial for run in _runs(folder / model, "*.json") for trial in run["trials"]]
        for kind in ("one class", "95:5", "80:20", "8 images", "source images"):
            trials = [trial for trial in every if trial["kind"] == kind]
            refused = f"{sum(not trial['adapt'] for trial in trials)} of {len(trials)}"
            lines.append([title, kind, refused, worst(trials, "adapt"), worst(trials, "centring")])
    header = ["Model", "Fitted on", "Refused", "Worst change by adapt", "Worst change by centring"]
    return Table("", header, lines, names=2).to_markdown()


def alarms(folder: Path) -> str:
    counts = defaultdict(lambda: defaultdict(list))
    for model in MODELS:
        for path in sorted((folder / model).glob("*.json")):
            run, name = _read(path), path.name.split("-")[0]
            caught = {f"50 images of {name} ({domain})": count for domain, count in run["caught"].items()}
            for images, count in (run["alarms"] | caught).items():
                counts[images][model].append(count)
    lines = [
        [images, *("{} of {}".format(*map(sum, zip(*row[model], strict=True))) for model in MODELS)]
        for images, row in counts.items()
    ]
    return Table("", ["Called shifted", *MODELS.values()], lines).to_markdown()
