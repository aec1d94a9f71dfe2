import hashlib
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from advstyle.data.scan import scan_catalog
from advstyle.data.split import make_split
from advstyle.data_pipeline import load_catalog
from advstyle.datasets import classification_benchmarks
from advstyle.errors import InputError
from tests.data.samples import encode_image, make_pixels, write_image_tree

COMPACT = Path(__file__).parents[3] / "shared/data/pacs-compact.parquet"


def write_synthetic_pacs(path, skip=0, damaged=False):
    """PACS's domains and counts, with numbers for classes."""
    data = encode_image(make_pixels(0))
    table = [
        {"image": {"bytes": data, "path": f"{index}.png"}, "domain": domain, "label": label}
        for domain, counts in classification_benchmarks.PACS_COUNTS.items()
        for label, count in enumerate(counts)
        for index in range(count)
    ]
    if damaged:
        next(row for row in table if row["domain"] == "sketch")["image"] = {
            "bytes": b"x",
            "path": Path(classification_benchmarks.PACS_DAMAGED_FILE).name,
        }
    pq.write_table(pa.Table.from_pylist(table[skip:]), path)
    return path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the download, and records what was asked for."""
    asked, file = [], write_synthetic_pacs(tmp_path / "train.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: asked.append(k) or str(file))
    return asked


def test_pacs_is_recognized_by_counts(tmp_path):
    catalog = load_catalog(write_synthetic_pacs(tmp_path / "anything.parquet"))
    assert catalog.classes == classification_benchmarks.PACS_CLASSES and catalog.names[-1] == "sketch/person/159.png"
    assert load_catalog(write_synthetic_pacs(tmp_path / "other.parquet", skip=1)).classes == list("0123456")


def test_known_damaged_file_is_dropped(tmp_path):
    catalog = load_catalog(write_synthetic_pacs(tmp_path / "d.parquet", damaged=True))
    assert len(catalog) == 9990 and classification_benchmarks.PACS_DAMAGED_FILE in catalog.warnings[0]


def test_download_is_pinned_and_verified(hub, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="SHA-256"):
        load_catalog("pacs")
    monkeypatch.setattr(
        classification_benchmarks,
        "PACS_FILE",
        replace(
            classification_benchmarks.PACS_FILE,
            sha256=hashlib.sha256((tmp_path / "train.parquet").read_bytes()).hexdigest(),
        ),
    )
    catalog = load_catalog("PACS")
    assert (catalog.name, catalog.classes) == ("pacs", classification_benchmarks.PACS_CLASSES)
    assert hub[-1] == {"repo_type": "dataset", "revision": classification_benchmarks.PACS_FILE.revision}


def test_local_copy_needs_no_download(hub, tmp_path):
    write_image_tree(tmp_path / "pacs", "photo sketch", "dog horse")
    assert len(load_catalog("pacs")) == 8 and not hub


def test_download_error_suggests_local_copy(hub, monkeypatch):
    def offline(*args, **options):
        raise ConnectionError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"offline.*local copy"):
        load_catalog("pacs")


@pytest.mark.skipif(not COMPACT.exists(), reason="needs ../shared/data")
def test_real_pacs_gets_class_names_and_official_split():
    catalog = load_catalog(COMPACT)
    split = make_split(scan_catalog(catalog), ["photo"])
    assert catalog.classes == classification_benchmarks.PACS_CLASSES and (len(split.train), len(split.val)) == (
        1499,
        171,
    )
    assert len(np.concatenate(list(split.targets.values()))) == 9991 - 1670
