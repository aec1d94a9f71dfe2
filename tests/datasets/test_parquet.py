import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from advstyle.data.decode import decode_to_array
from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.data.samples import encode_image, get_catalog_rows, make_pixels, write_image_tree, write_images

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def write_parquet(path, names=None, prefix="", **columns):
    count = len(next(iter(columns.values())))
    images = [
        {"bytes": encode_image(make_pixels(f"{prefix}{i}.png")), "path": f"{prefix}{i}.png"} for i in range(count)
    ]
    table = pa.table({"image": pa.array(images, IMAGE), **columns})
    if names:
        features = {column: {"names": values, "_type": "ClassLabel"} for column, values in names.items()}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=2)
    return path


def test_parquet_reads_class_label_metadata(tmp_path):
    names = {"label": ["dog", "cat"], "domain": ["a", "b"]}
    catalog = load_catalog(
        write_parquet(
            tmp_path / "d.parquet",
            names,
            label=[1, 0, -1],
            domain=[0, 1, 1],
            split=["train", "valid", "test"],
        )
    )
    assert catalog.name == "d" and catalog.classes == ["dog", "cat"]
    assert list(get_catalog_rows(catalog).values()) == [("a", "cat", "train"), ("b", "dog", "val"), ("b", None, "test")]


def test_shards_define_splits_and_domains_and_stream_in_order(tmp_path):
    for domain in "ab":
        for split in ("train", "test"):
            write_parquet(
                tmp_path / domain / f"{split}-00000-of-00001.parquet", prefix=domain + split, label=[*"xyxyx"]
            )
    catalog = load_catalog(tmp_path)
    assert get_catalog_rows(catalog)["btest1.png"] == ("b", "y", "test")
    for values in (catalog, catalog.select(np.array([3, 4, 12, 19]))):
        assert np.array_equal(
            [decode_to_array(s, None) for s in values.iter_sources()], [make_pixels(n) for n in values.names]
        )


@pytest.mark.parametrize(
    "images",
    [
        pa.array([encode_image(make_pixels("x.png"))]),
        pa.array([{"bytes": encode_image(make_pixels("x.png")), "path": None}], IMAGE),
        pa.array([{"bytes": None, "path": "x.png"}], IMAGE),
        pa.array(["x.png"]),
    ],
    ids=["bytes", "no-path", "linked", "paths"],
)
def test_parquet_accepts_image_column_types(tmp_path, images):
    pq.write_table(pa.table({"img": images, "label": [0]}), write_images(tmp_path, ["x.png"]) / "d.parquet")
    catalog = load_catalog(tmp_path / "d.parquet")
    (source,) = catalog.iter_sources()
    assert np.array_equal(decode_to_array(source, None), make_pixels("x.png"))
    assert (str(tmp_path / "x.png") in catalog.images.list_files()) != isinstance(source, bytes)


def test_stream_bounds_memory_for_large_row_group(tmp_path):
    blobs = [np.random.default_rng(index).bytes(20_000) for index in range(2000)]
    pq.write_table(pa.table({"image": blobs, "label": [0] * 2000}), tmp_path / "d.parquet", write_batch_size=16)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in load_catalog(tmp_path / "d.parquet").iter_sources()) - before < 15e6


def test_parquet_without_images_is_ignored_beside_class_directories(tmp_path):
    pq.write_table(
        pa.table({"path": ["cat/0.png"], "label": ["dog"]}), write_image_tree(tmp_path, "cat dog") / "out.parquet"
    )
    assert len(load_catalog(tmp_path)) == 4


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"kind": [0]}, "no 'label' column.*image, kind"),
        ({"label": [[0, 1]]}, "one name or number a row"),
        ({"label": [0, 1], "domain": ["a", None]}, "1.png has no domain"),
        ({"label": [2], "names": {"label": ["a", "b"]}}, "only 2"),
        ({"label": [0], "image": [1.5]}, "encoded images"),
    ],
)
def test_parquet_reports_invalid_columns(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        load_catalog(write_parquet(tmp_path / "d.parquet", **columns))


def test_parquet_reports_corrupt_file(tmp_path):
    (tmp_path / "d.parquet").write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"d\.parquet as parquet"):
        load_catalog(tmp_path / "d.parquet")


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ("train-00000-of-00001 holdout-00000-of-00001", "d/train d/test"),
        ("train eval hold_out", "d/train d/test d/test"),
        ("art_painting-train site1-00000-of-00002 site1-00001-of-00002", "art_painting/train site1/ site1/"),
        ("train-00000-of-00001-0a1b2c3d4e5f6a7b ood", "d/train ood/"),
        ("pets_train_0 pets_train_1 pets_test_0", "d/train d/train d/test"),
        ("0000 0001", "d/ d/"),
        ("pets-part1 pets-part2", "d/ d/"),
        ("part-00000-1b4e28ba-2fa1-11d2-883f-0016d3cca427-c000.snappy data_1", "d/ d/"),
    ],
)
def test_shard_names_map_to_domains_and_splits(tmp_path, shards, expected):
    for shard in shards.split():
        write_parquet(tmp_path / "d" / f"{shard}.parquet", prefix=shard, label=[0, 1])
    actual = get_catalog_rows(load_catalog(tmp_path / "d"))
    assert ["/".join(actual[f"{shard}0.png"][::2]) for shard in shards.split()] == expected.split()


def test_class_named_shards_form_one_domain(tmp_path):
    for name in ("cat", "dog"):
        write_parquet(tmp_path / "d" / f"{name}.parquet", prefix=name, label=[name])
    assert load_catalog(tmp_path / "d").domain_names == ["d"]


def test_parquet_rejects_unknown_split_beside_training_shard(tmp_path):
    for name in ("train", "ood"):
        write_parquet(tmp_path / f"{name}.parquet", prefix=name, label=[0, 1], domain=["a", "b"])
    with pytest.raises(InputError, match=r"ood\.parquet, row 1 has no split"):
        load_catalog(tmp_path)


def test_parquet_infers_columns_like_manifest(tmp_path):
    columns = {"label": ["a", "b", "nan"], "is_valid": [False, True, False], "patient_id": [7, 7, 9]}
    file = write_parquet(tmp_path / "d.parquet", **columns).rename(tmp_path / "caf\udce9.parquet")
    catalog = load_catalog(file)
    assert [row[1:] for row in get_catalog_rows(catalog).values()] == [("a", "train"), ("b", "val"), (None, "train")]
    assert catalog.groups.index.tolist() == [0, 0, 1] and catalog.name == "caf\\udce9"
    assert len(list(catalog.iter_sources())) == 3
