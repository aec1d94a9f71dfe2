"""Write results and sweep directories with specified scores, without training."""

from advstyle.runs import formats
from advstyle.runs.sweep import DEFAULT_ROLES, Sweep, SweepRow, Trial, remove_seed, write_sweep
from advstyle.settings import ClassificationSettings


def make_result(accuracy, target, classes, score_fields):
    """Return a run's result with one target domain. `source_val` decreases as `accuracy` increases."""
    score = {"value": accuracy, "count": 10, **score_fields}
    return {
        "metric": "accuracy",
        "accuracy": {target: accuracy},
        "target_pooled": accuracy,
        "target_mean": accuracy,
        "source_val": 100 - accuracy / 2,
        "source_test": None,
        "images_per_second": 1.0,
        "seconds": {"training": 1.0, "scoring": 1.0},
        "steps": 2,
        "sites": [target],
        "settings": ClassificationSettings().to_record(),
        "data": {"name": "synthetic", "fingerprint": "f", "sources": ["a"], "split": {"method": "given"}},
        "classes": classes,
        "preprocessing": {},
        "scores": {"targets": {target: score}, "source_val": None, "source_test": None},
        "history": {"step": [1, 2], "loss": [2.0, 1.0], "lr": [1, 1], "sigma": {target: [None, 0.5]}},
        "warnings": [],
        "versions": {},
        "hardware": {"name": "cpu", "precision": "float32"},
    }


def create_sweep(directory, accuracies, *, target="far", classes=("cat", "dog"), score_fields=None, row_fields=None):
    """Write a sweep into `directory`, and return `directory`.

    Args:
        directory: The sweep directory.
        accuracies: The target accuracy, as `accuracies[row][column][seed]`. None is a failed run.
        target: The name of the target domain.
        classes: The class names.
        score_fields: Extra fields for every run's target score.
        row_fields: Extra `Row` arguments, by row name.
    """
    settings = remove_seed(ClassificationSettings().get_identity())
    sweep = Sweep("Synthetic", {"name": "synthetic", "fingerprint": "f"}, settings, [], [])
    for row_name, accuracies_by_column in accuracies.items():
        row_settings = {**settings, "method": "none"} if row_name in DEFAULT_ROLES else settings
        extra_fields = (row_fields or {}).get(row_name, {})
        sweep.rows.append(SweepRow(row_name, row_settings, role=DEFAULT_ROLES.get(row_name, ""), **extra_fields))
        for column, accuracies_by_seed in accuracies_by_column.items():
            for seed, accuracy in enumerate(accuracies_by_seed):
                trial = Trial(row_name, column, seed)
                sweep.trials.append(trial)
                if accuracy is None:
                    sweep.failures[trial.directory] = "It diverged."
                else:
                    result = make_result(accuracy, target, classes, score_fields or {})
                    formats.write_record(directory / trial.directory / formats.RESULT_FILE, result)
    write_sweep(directory, sweep)
    return directory
