"""The 15 common corruptions at 5 severities (Hendrycks and Dietterich, ICLR 2019), made from any images.

They come from the imagecorruptions-imaug library, and differ from the released ImageNet-C files.
"""

import hashlib
import importlib.util
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import BinaryIO

import numpy as np

from advstyle.data import cache
from advstyle.data.catalog import Catalog
from advstyle.errors import InputError
from advstyle.metrics.accuracy import ALEXNET_ERROR
from advstyle.settings import ClassificationSettings, Settings

CORRUPTIONS = tuple(ALEXNET_ERROR)
SEVERITIES = 5
DEFAULT_LIMIT = 200  # source images; each yields 75 corrupted ones
MIN_IMAGE_SIDE = 32  # required by the library
BLOCK_SIZE = 64  # source images per cache entry
_SEEDED_CORRUPTIONS = ("impulse_noise", "glass_blur")  # these take a seed; the others use NumPy's global state


def require_corruptible(settings: Settings) -> None:
    """Raise `InputError` unless corruptions support `settings` and the corruptions library can be imported."""
    if not isinstance(settings, ClassificationSettings):
        raise InputError(f"Corruptions score classifiers only, not a {settings.task} run.")
    if min(settings.image_size) < MIN_IMAGE_SIDE:
        raise InputError(f"Corruptions need a run with an image size of at least {MIN_IMAGE_SIDE} pixels.")
    if not importlib.util.find_spec("imagecorruptions"):
        raise InputError("Corruptions need another package: pip install imagecorruptions-imaug.")
    try:
        importlib.import_module("imagecorruptions")
    except ImportError as error:
        raise InputError(
            f"The corruptions library cannot be loaded: {error}. On a machine with no display: "
            "pip uninstall opencv-python, then pip install opencv-python-headless."
        ) from None


def sample_images(catalog: Catalog, indices: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """Draw a sample that is stratified by domain and class.

    Args:
        catalog: The data set.
        indices: The ascending indices to sample from.
        limit: The maximum sample size.
        seed: Seeds the sample.

    Returns:
        The sampled indices, ascending.
    """
    if len(indices) <= limit:
        return indices
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(indices)
    by_stratum = shuffled[np.lexsort((catalog.label[shuffled], catalog.domain[shuffled]))]
    return np.sort(by_stratum[(np.arange(limit) * len(indices) + rng.integers(len(indices))) // limit])


def corrupt_image(pixels: np.ndarray, seed: int) -> np.ndarray:
    """Return the uint8 `(15, 5, H, W, 3)` corruptions of `pixels`. They depend only on `pixels` and `seed`."""
    import imagecorruptions

    entropy = [seed, int.from_bytes(hashlib.sha256(pixels.tobytes()).digest())]
    seeds = np.random.SeedSequence(entropy).generate_state(len(CORRUPTIONS) * SEVERITIES)
    corrupted = np.empty((len(CORRUPTIONS), SEVERITIES, *pixels.shape), np.uint8)
    state = np.random.get_state()
    try:
        for (corruption_index, severity_index), corruption_seed in zip(
            np.ndindex(corrupted.shape[:2]), seeds.tolist(), strict=True
        ):
            np.random.seed(corruption_seed)
            name = CORRUPTIONS[corruption_index]
            options = {"seed": corruption_seed} if name in _SEEDED_CORRUPTIONS else {}
            corrupted[corruption_index, severity_index] = imagecorruptions.corrupt(
                pixels, severity_index + 1, name, **options
            )
    finally:
        np.random.set_state(state)
    return corrupted


def corrupt_images(images: np.ndarray, seed: int, advance: Callable[[], None]) -> Iterator[np.ndarray]:
    """Yield the cached result of `corrupt` for each image, computing it on all cores if it is missing.

    Args:
        images: uint8 `(N, H, W, 3)`.
        seed: Seeds the corruptions.
        advance: A progress callback, called once per image.
    """
    key = hashlib.sha256(repr((version("imagecorruptions-imaug"), seed, images.shape)).encode())
    key.update(images.tobytes())
    shape = (len(CORRUPTIONS), SEVERITIES, *images.shape[1:])
    with _open_corrupted_entry(f"{key.hexdigest()}.corrupted", images, seed, advance) as file:
        for _ in images:
            yield np.fromfile(file, np.uint8, int(np.prod(shape))).reshape(shape)


def _open_corrupted_entry(name: str, images: np.ndarray, seed: int, advance: Callable[[], None]) -> BinaryIO:
    from joblib import Parallel, delayed

    generated_count = 0

    def write_images(write: cache.Write) -> None:
        nonlocal generated_count
        # Processes, since threads would share the global random state.
        for corrupted in Parallel(-1, "loky", "generator")(delayed(corrupt_image)(image, seed) for image in images):
            write(corrupted.data)
            generated_count += 1
            advance()

    file = cache.open_entry(cache.get_entry_path(name), images.nbytes * len(CORRUPTIONS) * SEVERITIES, write_images)
    for _ in images[generated_count:]:
        advance()
    return file
