import numpy as np
import pytest

from advstyle.data.corruptions import CORRUPTIONS, corrupt_image, corrupt_images, sample_images
from advstyle.data.decode import decode_to_array
from advstyle.data_pipeline import load_catalog

imagecorruptions = pytest.importorskip("imagecorruptions", exc_type=ImportError)


@pytest.fixture(scope="module")
def images(shapes):
    return np.stack([decode_to_array(path, (32, 40)) for path in sorted(shapes.glob("dusk/*/0.png"))])


@pytest.mark.slow
def test_corrupt_changes_image_at_every_severity(images):
    assert list(CORRUPTIONS) == imagecorruptions.get_corruption_names("common")
    change = np.abs(corrupt_image(images[0], 0).astype(int) - images[0]).mean(axis=(2, 3, 4))
    assert change.shape == (15, 5)
    assert (change > 0).all()
    assert (np.diff(change.mean(axis=0)) > 0).all()


def test_corrupt_is_seeded_and_restores_global_random_state(images):
    np.random.seed(1)
    first = corrupt_image(images[0], 0)
    next_random = np.random.random()
    assert next_random == np.random.RandomState(1).random()
    np.testing.assert_array_equal(corrupt_image(images[0], 0), first)
    differs = dict(zip(CORRUPTIONS, (corrupt_image(images[0], 1) != first).any(axis=(1, 2, 3, 4)), strict=True))
    assert differs["gaussian_noise"]
    assert differs["impulse_noise"]
    assert differs["glass_blur"]
    assert not differs["contrast"]


@pytest.mark.slow
def test_corrupt_images_matches_serial_result(images, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    np.testing.assert_array_equal(
        list(corrupt_images(images, 7, lambda: None)), [corrupt_image(image, 7) for image in images]
    )


def test_sample_images_is_seeded_and_stratified(shapes):
    catalog = load_catalog(shapes)
    indices = np.arange(6, 108)
    sampled = sample_images(catalog, indices, 34, 0)
    assert catalog.select(sampled).count_labels().ravel().tolist() == [2] + [4] * 8
    assert (
        sampled.tolist()
        == sample_images(catalog, indices, 34, 0).tolist()
        != sample_images(catalog, indices, 34, 1).tolist()
    )
    assert sample_images(catalog, indices, 200, 0).tolist() == indices.tolist()
