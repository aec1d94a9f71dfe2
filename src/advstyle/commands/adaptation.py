"""`advstyle drift` and `advstyle adapt`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from advstyle.adaptation.adapted_run import adapt_run, load_labeled_images, load_unlabeled_images, require_adaptable
from advstyle.adaptation.drift import Drift, measure_drift
from advstyle.adaptation.statistics import load_statistics
from advstyle.data.walk import find_images
from advstyle.inference.loading import load_run
from advstyle.models.custom import ModelFactory
from advstyle.runs.formats import RunResult


def adapt(
    run: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    out: str | Path,
    balanced: bool = False,
    labelled: str | Path | None = None,
    data: str | Path | None = None,
    intensity: tuple[float, float] | None = None,
    model: ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> RunResult:
    """Write a new run whose classifier is adapted to unlabelled images of a target domain.

    Unreadable images are logged and skipped.

    Args:
        run: The directory of a finished run. It is not modified.
        paths: Image files, and directories to search. The result does not depend on their names or order.
        out: The new run's directory, which must be new or empty.
        balanced: Assume that the classes are about equally frequent in `paths`, instead of testing the images.
        labelled: A few target images of each class, in class directories or in a table like the run's.
        data: The data set that the run was trained on. Needed only if the run has no source statistics.
        intensity: The values of black and white in images of more than 8 bits. The new run stores this window.
        model: The function that built the run's network, if it was trained with `model`.
        device: As for `train`.
        precision: As for `train`.

    Returns:
        The content of `out/result.json`. Its `adaptation` lists the images.

    Raises:
        InputError: If the run cannot be adapted, or `out` is in use.
        RefusedError: If the images are too few, or may be nearly all of one class. Nothing is written.
    """
    loaded_run = load_run(run, device, precision, intensity, model)
    output_directory = Path(out).expanduser()
    require_adaptable(loaded_run, output_directory)
    image_paths = find_images(paths)
    statistics = load_statistics(loaded_run, data)
    labeled_images = [] if labelled is None else load_labeled_images(loaded_run, labelled)
    unlabeled_images, intensity_rule = load_unlabeled_images(loaded_run, image_paths)
    loaded_run = replace(loaded_run, preprocessing=replace(loaded_run.preprocessing, intensity=intensity_rule))
    return adapt_run(loaded_run, statistics, labeled_images + unlabeled_images, balanced, output_directory)


def drift(
    run: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    data: str | Path | None = None,
    intensity: tuple[float, float] | None = None,
    model: ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Drift:
    """Test images for a distribution shift from those that a run was trained on, or adapted to.

    Unreadable images are logged, listed in the result, and skipped.

    Args:
        run: The directory of a finished run.
        paths: Image files, and directories to search.
        data: The data set that the run was trained on. Needed only if the run has no source statistics.
        intensity: The values of black and white in images of more than 8 bits, instead of the run's rule.
        model: The function that built the run's network, if it was trained with `model`.
        device: As for `train`.
        precision: As for `train`.

    Returns:
        Whether the images are shifted, by how much, and in which properties.

    Raises:
        InputError: If no image is readable, or the source statistics are unavailable.
    """
    loaded_run = load_run(run, device, precision, intensity, model)
    image_paths = find_images(paths)
    statistics = load_statistics(loaded_run, data)
    return measure_drift(loaded_run, statistics, image_paths)
