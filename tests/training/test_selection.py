"""Backbone selection, with tiny networks that replace CLIP and DINOv2."""

import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import advstyle
from advstyle import InputError
from advstyle.models import weights
from advstyle.settings.base import CLIP, DINO, TIMM_NAMES
from advstyle.tasks.classification.text_head import are_words, get_class_prompts
from advstyle.training.linear_probe import FrozenPredictor

SHORT = {"steps": 1, "batch_size": 4, "method": "none", "precision": "float32"}


@pytest.fixture
def pretrained(shapes, tmp_path, monkeypatch):
    """Mock one-hot features, and a text head that is correct for the names in the returned set."""
    recognized_names = set()
    labels = advstyle.check(shapes).catalog.label
    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / "cache"))  # the choice is cached
    for name in (CLIP, DINO):
        monkeypatch.setitem(TIMM_NAMES, name, "test_vit")
    save_file(timm.create_model("test_vit", img_size=224).state_dict(), weights := tmp_path / "tiny.safetensors")
    monkeypatch.setattr("advstyle.models.backbones.download_backbone", lambda name: weights)
    monkeypatch.setattr(
        FrozenPredictor, "get_features", lambda _, indices, dtype=None: np.eye(64, dtype="f4")[labels[indices]]
    )

    def build_text_head(file, texts):
        return torch.eye(64)[[number if text in recognized_names else 9 for number, text in enumerate(texts)]]

    monkeypatch.setattr("advstyle.tasks.classification.text_head.build_text_head", build_text_head)
    return recognized_names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recognized_names", "backbone", "reason"),
    [
        ({"bar", "disc", "post"}, CLIP, "get 100%"),
        (set(), DINO, "get 33%"),
        ({"bar", "disc"}, DINO, "a probe on dinov2-small 100%"),
    ],
)
def test_text_head_is_selected_only_if_accurate_on_source(
    shapes, tmp_path, pretrained, recognized_names, backbone, reason
):
    pretrained |= recognized_names
    result = advstyle.train(shapes, "day", out=tmp_path / "run", **SHORT)
    assert (result["settings"]["backbone"], result["settings"]["text_head"]) == (backbone, backbone == CLIP)
    assert reason in result["data"]["choice"] and result["target_pooled"] == 100
    assert advstyle.train(shapes, "day", out=tmp_path / "run", **SHORT) == result


@pytest.mark.slow
def test_class_codes_need_descriptions_for_text_head(shapes, tmp_path, pretrained):
    data = shutil.copytree(shapes, tmp_path / "data")
    pretrained_names = ("bar", "disc", "post")
    for directory in list(data.glob("*/*")):
        directory.rename(directory.with_name(str(pretrained_names.index(directory.name))))
    pretrained |= set(pretrained_names)
    assert "codes" in advstyle.train(data, "day", out=tmp_path / "codes", **SHORT)["data"]["choice"]
    described = advstyle.train(data, "day", out=tmp_path / "words", descriptions="0=bar,1=disc,2=post", **SHORT)
    assert described["settings"]["backbone"] == CLIP
    with pytest.raises(InputError, match="Unknown class to describe '7'"):
        advstyle.train(data, "day", out=tmp_path / "typo", descriptions="7=bar", **SHORT)


@pytest.mark.slow
def test_compare_runs_probe_and_zero_shot_rows(shapes, tmp_path, pretrained):
    report = advstyle.compare(
        shapes,
        "dinov2-probe,clip-zero-shot,strong,dsu",
        source="day",
        seeds=1,
        out=tmp_path / "sweep",
        steps=1,
        batch_size=4,
    )
    scores = {trial.row: result["target_pooled"] for trial, result in report.results.runs.items()}
    assert scores == pytest.approx({"dinov2-probe": 100, "clip-zero-shot": 100 / 3, "strong": 100, "dsu": 100})


def test_class_prompts_normalize_names():
    assert get_class_prompts(["Alarm_Clock", "017.RedPanda", "n0144_tench", "7"], {"7": "a seven"}) == [
        *("alarm clock", "red panda", "tench", "a seven")
    ]
    assert are_words(["cat", "dog"]) and are_words(["猫", "犬"])
    assert not any(map(are_words, (["0", "1"], ["class 1", "class 2", "class 3"], ["a1", "b2"])))


def test_download_errors_explain_remedy(tmp_path, monkeypatch):
    def raise_offline(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_offline)
    with pytest.raises(InputError, match=rf"resolve/a6f597a3.*DIRECTORY/{CLIP}\.safetensors.*`backbone='{DINO}'`"):
        weights.download_backbone.__wrapped__(CLIP)
    (other := tmp_path / "other").write_text("other")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *arguments, **options: other)
    with pytest.raises(InputError, match="SHA-256"):
        weights.download_backbone.__wrapped__(DINO)
