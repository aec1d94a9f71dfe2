import json
from pathlib import Path

import pytest
import torch

from advstyle.runs import formats
from advstyle.runs.migrations import (
    has_zeroed_block,
    migrate_metadata,
    migrate_settings,
    migrate_statistics,
    migrate_sweep,
)
from advstyle.settings import resolve_settings

STORED = Path(__file__).parents[1] / "inference"


def test_format_1_metadata_gets_its_original_preprocessing():
    preprocessing = formats.read_metadata(STORED / "format-1/run")["preprocessing"]
    assert (preprocessing["intensity"], preprocessing["scale"], preprocessing["draft"]) == (None, None, False)


def test_format_2_files_are_unchanged():
    run = STORED / "format-2/run"
    assert formats.read_metadata(run) == json.loads((run / "run.json").read_text())
    assert formats.read_result(run) == json.loads((run / "result.json").read_text())


def test_format_1_result_gets_class_metrics():
    result = formats.read_result(STORED / "format-1/run")
    score = result["scores"]["targets"]["dusk"]
    assert sum(score["support"].values()) == score["count"]
    assert result["balanced_accuracy"]["dusk"] == pytest.approx(sum(score["recall"].values()) / len(score["recall"]))


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["road", "car"], {"255": None, "0": "road", "1": "car"}),
        (["0", "128"], {"255": None, "0": "0", "128": "128"}),
        (["0", "255"], {"0": "0", "255": "255"}),
    ],
)
def test_format_1_segmentation_gets_label_map(classes, expected):
    record = {"settings": {"task": "segmentation"}, "classes": classes, "data": {}, "preprocessing": {}}
    assert migrate_metadata(record)["data"]["label_map"] == expected


def test_current_settings_are_unchanged():
    record = resolve_settings(objective="views", method_options={"clean_share": 0.5}).to_record()
    assert migrate_settings(record) == record


@pytest.mark.parametrize(("title", "command"), [("Does it help?", "compare"), ("Table 1", "reproduce")])
def test_sweep_gets_command_and_roles(title, command):
    rows = [{"name": "plain"}, {"name": "strong"}, {"name": "dsu"}, {"name": "none", "role": ""}]
    record = migrate_sweep({"title": title, "rows": rows})
    assert record["command"] == command
    assert [row["role"] for row in record["rows"]] == ["baseline", "control", "", ""]


def test_statistics_take_logit_sample_from_validation():
    validation = {"logits": torch.ones(1, 2), "labels": torch.ones(1, dtype=torch.int32)}
    migrated = migrate_statistics({}, validation)
    assert migrated["sample.logits"] is validation["logits"]
    assert migrated["sample.labels"].dtype == torch.int64
    assert migrated["duplicate_radius"].item() == pytest.approx(0.35)
    assert migrate_statistics({"sample.logits": torch.zeros(1, 2)}, validation)["sample.logits"].sum() == 0


def test_zeroed_block_detection():
    assert has_zeroed_block(bytes(8))
    assert has_zeroed_block(b"\1" + bytes(4096) + b"\1")
    assert not has_zeroed_block(b"\1" + bytes(4095) + b"\1")
