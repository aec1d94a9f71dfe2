"""How often the data path decodes each image, and how stored intensity rules affect decoding."""

from collections import Counter
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from advstyle.data import cache, scan
from advstyle.data.intensity import IntensityRule
from advstyle.data.store import open_store
from advstyle.data_pipeline import load_catalog, prepare_dataset
from advstyle.settings import resolve_settings
from tests.data.samples import write_image_tree


@pytest.fixture
def decode_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(cache, "load_entry", lambda path: None)  # a cached scan would hide a repeated one
    counts = Counter()
    decode_image = scan.decode_image

    def count_and_decode(source, *options):
        counts[source] += 1
        return decode_image(source, *options)

    monkeypatch.setattr(scan, "decode_image", count_and_decode)
    return counts


@pytest.mark.parametrize(("has_16_bit_image", "expected_count"), [(False, 1), (True, 2)])
def test_prepare_dataset_decodes_once_per_pass(tmp_path, decode_counts, has_16_bit_image, expected_count):
    write_image_tree(tmp_path, "a b", "cat dog")
    if has_16_bit_image:
        Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8) * 60).save(tmp_path / "a/dog/1.png")
    settings = resolve_settings(recipe="paper", image_size=8)
    with prepare_dataset(load_catalog(tmp_path), ["a"], settings) as dataset:
        expected_pixels = dataset.store.read(np.arange(8))
        prepare_dataset(dataset.catalog, ["a"], settings).store.close()
        scan.scan_catalog(dataset.catalog)
    assert list(decode_counts.values()) == [expected_count] * 8

    decode_counts.clear()
    catalog = replace(dataset.catalog, intensity=None)
    assert np.array_equal([pixels for _, pixels in scan.Scanner(catalog, (8, 8))], expected_pixels)
    assert np.array_equal(list(scan.Scanner(catalog, (8, 8)).iter_pixels(np.arange(8))), expected_pixels)
    assert list(decode_counts.values()) == [2] * 8


@pytest.mark.parametrize("bit_depth", [9, 12, 15])
def test_stored_rule_determines_jpeg_2000_scaling(tmp_path, bit_depth):
    values = np.linspace(0, 2**bit_depth - 2, 64).astype(np.uint16).reshape(8, 8)
    (tmp_path / "cat").mkdir()
    content = imagecodecs.jpeg2k_encode(values, bitspersample=bit_depth, reversible=True, codecformat="jp2")
    (tmp_path / "cat/0.jp2").write_bytes(content)
    rule_without_key = IntensityRule.from_json({"source": {"uint": [[0, 65535]]}, "unseen": {}})
    current_rule = IntensityRule({"uint": [(0, 2**bit_depth - 1)]})
    for rule in (rule_without_key, current_rule):
        assert IntensityRule.from_json(rule.to_json()) == rule
        store = open_store(replace(load_catalog(tmp_path), intensity=rule), (8, 8))
        np.testing.assert_allclose(store.read([0])[0, ..., 0], values / values.max() * 255, atol=1)
