"""Sizes, and large JPEGs decoded at less than their own."""

import numpy as np
import pytest
from PIL import Image

import advstyle
from advstyle.data.decode import decode_image
from advstyle.data.image import Resize
from advstyle.data.scan import Scanner, scan_catalog, scan_images
from advstyle.data.store import open_resized, open_store
from advstyle.data_pipeline import load_catalog
from advstyle.models.preprocessing import Preprocessing


@pytest.mark.parametrize(
    ("scale", "size", "expected"),
    [
        (None, (50, 900), (100, 200)),
        (1, (3000, 4000), (3000, 4000)),
        (1, (50, 900), (100, 1800)),
        (0.5, (3000, 4000), (1500, 2000)),
        (0.01, (3000, 4000), (300, 400)),
        (0.01, (150, 300), (150, 300)),
        (2, (150, 300), (300, 600)),
    ],
)
def test_compute_size_applies_scale_and_tile_limits(scale, size, expected):
    assert Resize((100, 200), scale).compute_size(*size) == expected


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    rng = np.random.default_rng(0)
    for name, orientation in (("cat/upright", 1), ("dog/sideways", 6)):
        image = Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8)).resize((1605, 1203), Image.BICUBIC)
        exif = Image.Exif()
        exif[274] = orientation
        (root / name).parent.mkdir()
        image.save(root / f"{name}.jpg", exif=exif, quality=95)
    return root


def test_large_jpeg_is_decoded_at_reduced_resolution(photos):
    wide = Resize((64, 200))
    upright, sideways = (decode_image(path, resize=wide) for path in sorted(photos.rglob("*.jpg")))
    assert (upright.draft.full_size, upright.image.size) == ((1203, 1605), (402, 301))
    assert (sideways.draft.full_size, sideways.image.size) == ((1605, 1203), (301, 402))
    for full_resolution in (Resize((64, 200), draft=False), Resize((64, 200), 1)):
        assert decode_image(photos / "cat/upright.jpg", resize=full_resolution).image.size == (1605, 1203)


def test_store_matches_scanner_and_digests_use_full_resolution(photos):
    catalog = load_catalog(photos)
    store = open_store(catalog, (64, 64))
    predicted, full_resolution = (
        np.stack([pixels for _, pixels in Scanner(catalog, Resize((64, 64), draft=draft), digests=False)])
        for draft in (True, False)
    )
    assert np.array_equal(store.read(np.arange(2)), predicted)
    assert 0 < np.abs(predicted.astype(int) - full_resolution).mean() < 1
    assert store.digests.tolist() == [
        decode_image(p).compute_digest()[:32].encode() for p in sorted(photos.rglob("*.jpg"))
    ]
    resized = open_resized(scan_catalog(catalog), store, Resize((64, 64), 0.2))
    assert [resized.read_rows(index).shape for index in range(2)] == [(241, 321, 3), (321, 241, 3)]
    assert np.array_equal(resized.read_rows(1, 7, 5), resized.read_rows(1)[7:12])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_decode_is_aligned_with_full_decode(orientation, tmp_path):
    x, y = np.meshgrid(np.arange(1025), np.arange(1033))
    exif = Image.Exif()
    exif[274] = orientation
    (tmp_path / "a").mkdir()
    Image.fromarray((128 + 60 * (np.sin(x / 20) + np.sin(y / 20))).astype(np.uint8)).save(
        tmp_path / "a/0.jpg", exif=exif
    )
    catalog = load_catalog(tmp_path)
    [(_, reduced)], [(_, full_resolution)] = (
        Scanner(catalog, Resize((64, 64), draft=draft)) for draft in (True, False)
    )
    assert np.abs(reduced.astype(int) - full_resolution)[1:-1, 1:-1].max() <= 3


def test_stored_draft_option_controls_reduced_decoding():
    stored = Preprocessing((64, 64)).to_json()
    assert Preprocessing.from_json(stored).resize.draft
    assert not Preprocessing.from_json({**stored, "draft": False}).resize.draft


def test_check_reports_full_sizes_duplicates_and_truncated_files(photos, tmp_path):
    content = (photos / "cat/upright.jpg").read_bytes()
    for name, file_content in (("cat/a", content), ("dog/b", content), ("dog/cut", content[: len(content) // 2])):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jpg").write_bytes(file_content)
    report = advstyle.check(tmp_path)
    assert {"conflicting-labels", "unreadable"} <= {finding.kind for finding in report.findings}
    assert scan_images(report.catalog).sizes[0].tolist() == [1203, 1605]
