"""Measure `drift` and `adapt` on real shifts: `python -m results.adaptation NAME DATA RUN…`.

`DATA` is a `domain/class/image` directory, and every `RUN` was trained on one of its domains. The results go
to `results/adaptation/NAME/`. Labels only arrange the trials and score them.
"""

import hashlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import advstyle
from advstyle import console
from advstyle.adaptation.activations import Activations, concatenate_activations, create_extractor, get_batch_norms
from advstyle.adaptation.drift import compare_activations
from advstyle.adaptation.fitting import adapt_model, get_max_image_count, preserve_running_statistics
from advstyle.adaptation.statistics import get_head_parameters, load_statistics, sample_source_images, write_statistics
from advstyle.data.scan import scan_catalog
from advstyle.data.store import open_store
from advstyle.data_pipeline import load_catalog
from advstyle.files import write_json
from advstyle.inference.loading import load_run

SAMPLE_COUNT = 20  # of 50 images, to measure the alarm rate of a domain
TIMED_DATASET = "solar"
# Keyed by a hash of the backbone, which probe runs have in common.
_activation_cache: dict[str, dict[int, Activations]] = {}


class Benchmark:
    """Adaptation trials for one run. The model is restored after each trial."""

    def __init__(self, data: Path, run: Path) -> None:
        self.run = load_run(run)
        self.catalog = load_catalog(data)
        self.model = self.run.model
        self.extractor = create_extractor(self.run)
        self.statistics = load_statistics(self.run, data)
        self.rng = np.random.default_rng(0)
        self.store = open_store(self.catalog, self.run.preprocessing.size)
        self.label = self.catalog.label
        self.class_count = len(self.catalog.classes)
        self.state = {key: value.clone() for key, value in self.model.state_dict().items()}
        head = {id(parameter) for layer in self.extractor.heads for parameter in layer.parameters()}
        backbone = b"".join(p.detach().cpu().numpy().tobytes() for p in self.model.parameters() if id(p) not in head)
        self.unadapted = _activation_cache.setdefault(hashlib.sha256(backbone).hexdigest(), {})
        self.head = get_head_parameters(self.extractor.heads)

    def extract_activations(self, indices: np.ndarray) -> Activations:
        images = ((index, self.store.read(index)[0]) for index in indices[:, None])
        return concatenate_activations(activations for _, activations in self.extractor.extract_activations(images))

    def get_unadapted_activations(self, indices: np.ndarray) -> Activations:
        """Return the activations of the unadapted model, which are cached per image."""
        if len(missing_indices := np.setdiff1d(indices, list(self.unadapted))):
            activations = self.extract_activations(missing_indices)
            self.unadapted |= {
                i: {k: v[offset : offset + 1] for k, v in activations.items()}
                for offset, i in enumerate(missing_indices.tolist())
            }
        return concatenate_activations(self.unadapted[index] for index in indices.tolist())

    def get_current_activations(self, indices: np.ndarray) -> Activations:
        return (
            self.extract_activations(indices)
            if get_batch_norms(self.model)
            else self.get_unadapted_activations(indices)
        )

    def compute_recalls(self, features: torch.Tensor, indices: np.ndarray) -> np.ndarray:
        weight, bias = get_head_parameters(self.extractor.heads)
        is_correct = (features @ weight + bias).argmax(1).numpy() == self.label[indices]
        labels = self.label[indices]
        return 100 * np.bincount(labels, is_correct) / np.bincount(labels)

    def score_unadapted(self, test_indices: np.ndarray) -> np.ndarray:
        return self.compute_recalls(self.get_unadapted_activations(test_indices)["content"], test_indices)

    def score_adapted(
        self, fit_indices: np.ndarray, test_indices: np.ndarray, shots: int = 0, balanced: bool = False
    ) -> Any:
        """Return the recall of each class, or None if adaptation is refused."""
        fit_indices = self.rng.permutation(fit_indices)[: get_max_image_count(self.class_count)]
        labels = torch.full((len(fit_indices),), -1)
        for label in range(self.class_count):
            labels[np.flatnonzero(self.label[fit_indices] == label)[:shots]] = label
        try:
            adapt_model(
                self.model,
                self.extractor.heads,
                self.statistics,
                lambda offset: self.get_current_activations(fit_indices[offset]),
                labels,
                balanced,
            )
            return self.compute_recalls(self.get_current_activations(test_indices)["content"], test_indices)
        except advstyle.RefusedError:
            return None
        finally:
            self.model.load_state_dict(self.state)

    def score_centered(self, fit_indices: np.ndarray, test_indices: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Plain centring: the mean feature is moved onto the source's."""
        mean_offset = self.get_unadapted_activations(source)["content"].mean(0) - self.get_unadapted_activations(
            fit_indices
        )["content"].mean(0)
        return self.compute_recalls(self.get_unadapted_activations(test_indices)["content"] + mean_offset, test_indices)

    def score_target_batch_norm(self, fit_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray | None:
        """Plain target batch norm: the running statistics are estimated anew."""
        if not get_batch_norms(self.model):
            return None
        with preserve_running_statistics(self.model):
            for norm in get_batch_norms(self.model):
                norm.reset_running_stats()
                norm.train().momentum = None
            for batch_indices in np.array_split(
                self.rng.permutation(fit_indices), -(-len(fit_indices) // self.extractor.batch_size)
            ):
                self.extract_activations(batch_indices)
            self.model.eval()
            return self.compute_recalls(self.extract_activations(test_indices)["content"], test_indices)

    def split_halves(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        indices = self.rng.permutation(indices)
        indices = indices[np.argsort(self.label[indices], kind="stable")]
        yield from ((indices[::2], indices[1::2]), (indices[1::2], indices[::2]))

    def iter_skewed_samples(self, indices: np.ndarray) -> Iterator[tuple[str, int | None, np.ndarray]]:
        """Yield the type, the majority class and the image indices of every trial."""
        for label in range(self.class_count):
            class_indices, other_indices = (indices[(self.label[indices] == label) == same] for same in (True, False))
            yield "one class", label, class_indices
            for trial_type, ratio in (("95:5", 19), ("80:20", 4)):
                yield (
                    trial_type,
                    label,
                    np.concatenate(
                        [class_indices, self.rng.permutation(other_indices)[: max(1, len(class_indices) // ratio)]]
                    ),
                )
        yield "8 images", None, self.rng.permutation(indices)[:8]

    def count_alarms(self, sets: list[np.ndarray]) -> list[int]:
        activations = (
            compare_activations(self.statistics, [self.get_unadapted_activations(batch_indices)])
            for batch_indices in sets
        )
        return [sum(comparison.shifted for comparison in activations), len(sets)]

    def draw_samples(self, indices: np.ndarray) -> list[np.ndarray]:
        return [self.rng.permutation(indices)[:50] for _ in range(SAMPLE_COUNT)]


def _compute_mean(recalls: np.ndarray | None) -> float | None:
    return None if recalls is None else round(float(recalls.mean()), 2)


def measure_run(data: Path, run: Path) -> dict[str, Any]:
    benchmark = Benchmark(data, run)
    settings = benchmark.run.task.settings
    split = benchmark.run.task.split_dataset(
        scan_catalog(benchmark.catalog), benchmark.run.metadata["data"]["sources"], settings.split_seed
    )
    source = sample_source_images(benchmark.label, split.train, split.val, settings.image_size)
    unused_indices = benchmark.rng.permutation(np.setdiff1d(np.union1d(split.train, split.val), source))[:240]
    reference_indices = benchmark.rng.permutation(np.union1d(source, unused_indices))[:256]
    gains = []
    trials = []
    alarms = {
        "50 source images": benchmark.count_alarms(benchmark.draw_samples(unused_indices)),
        "source images of one class": benchmark.count_alarms(
            [unused_indices[benchmark.label[unused_indices] == c] for c in set(benchmark.label[unused_indices])]
        ),
        "one source image": benchmark.count_alarms(list(unused_indices[:, None])),
    }
    detections = {
        domain: benchmark.count_alarms(benchmark.draw_samples(indices)) for domain, indices in split.targets.items()
    }
    for domain, indices in split.targets.items():
        for fit_indices, test_indices in benchmark.split_halves(indices):
            recalls = {
                "before": benchmark.score_unadapted(test_indices),
                "centring": benchmark.score_centered(fit_indices, test_indices, reference_indices),
                "batch norm": benchmark.score_target_batch_norm(fit_indices, test_indices),
                "adapt": benchmark.score_adapted(fit_indices, test_indices),
                "balanced": benchmark.score_adapted(fit_indices, test_indices, balanced=True),
                "labelled": benchmark.score_adapted(fit_indices, test_indices, shots=5),
            }
            gains.append(
                {"domain": domain, **{name: _compute_mean(class_recalls) for name, class_recalls in recalls.items()}}
            )
        before = benchmark.score_unadapted(indices)
        for trial_type, label, fit_indices in benchmark.iter_skewed_samples(indices):
            trial: dict[str, Any] = {"kind": trial_type, "domain": domain, "class": label}
            for name, after in (
                ("adapt", benchmark.score_adapted(fit_indices, indices)),
                ("centring", benchmark.score_centered(fit_indices, indices, reference_indices)),
            ):
                changes = [] if after is None else [(after - before).mean(), (after - before)[label or 0]]
                trial[name] = [round(float(change), 1) for change in changes[: 1 if label is None else 2]]
            trials.append(trial)
    for fit_indices in (
        unused_indices,
        unused_indices[benchmark.label[unused_indices] == np.bincount(benchmark.label[unused_indices]).argmax()],
    ):
        after = benchmark.score_adapted(fit_indices, source)
        before = benchmark.score_unadapted(source)
        trials.append({"kind": "source images", "adapt": [] if after is None else [_compute_mean(after - before)]})
    record = {
        "backbone": settings.backbone,
        "size": settings.image_size,
        "hardware": benchmark.run.context.describe(),
    }
    return {**record, "gains": gains, "trials": trials, "alarms": alarms, "caught": detections}


def measure_cpu_seconds(data: Path, run: Path) -> dict[str, float]:
    """Return the CPU time of every command on 150 images of a target domain."""
    run = load_run(run)
    domain = next(
        directory for directory in sorted(data.iterdir()) if directory.name not in run.metadata["data"]["sources"]
    )
    paths = np.random.default_rng(0).permutation(sorted(map(str, domain.glob("*/*"))))[:150].tolist()
    with TemporaryDirectory() as temporary_directory:
        (copy := Path(temporary_directory) / "run").mkdir()
        for file in run.iterdir():
            (copy / file.name).symlink_to(file.resolve())
        write_statistics(copy, load_statistics(run, data))
        commands = {
            "predict": lambda: list(advstyle.predict(copy, paths)),
            "drift": lambda: advstyle.drift(copy, paths),
            "adapt": lambda: advstyle.adapt(copy, paths, out=Path(temporary_directory) / "new", balanced=True),
        }
        list(advstyle.predict(copy, paths[:20]))  # imports, and the kernels' first use
        times = {}
        for name, command in commands.items():
            start_time = time.process_time()
            command()
            times[name] = round(time.process_time() - start_time, 2)
    return times


if __name__ == "__main__":
    name, data, *runs = sys.argv[1], *map(Path, sys.argv[2:])
    with console.suppress_logging():
        for run in runs:
            result = measure_run(data, run) | (
                {"seconds": measure_cpu_seconds(data, run)} if run == runs[0] and data.name == TIMED_DATASET else {}
            )
            seed = json.loads((run / "run.json").read_text(encoding="utf-8"))["settings"]["seed"]
            write_json(Path(__file__).with_suffix("") / name / f"{data.name}-seed{seed}.json", result)
