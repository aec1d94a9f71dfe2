import json
import os
import shutil

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import advstyle
from advstyle import InputError
from tests.tiny import TINY

pytestmark = pytest.mark.slow

WEIGHT_FORMS = ["in run", "copied", "exported"]
FROZEN = {**TINY, "lr": 0, "method": "none", "steps": 1}


def write_random_weights(path, **arguments):
    path.parent.mkdir(exist_ok=True)
    save_file(timm.create_model("test_resnet", **arguments).state_dict(), path)
    return path


def get_weights(run, form, directory):
    directory.mkdir(exist_ok=True)
    if form == "copied":
        return shutil.copy(run / "model.safetensors", directory / "copy.safetensors")
    if form == "exported":
        return advstyle.export(run, out=directory / "export.safetensors")
    return run / "model.safetensors"


@pytest.mark.parametrize("form", WEIGHT_FORMS)
def test_source_of_initial_weights_is_not_target(shapes, run, tmp_path, form):
    weights = get_weights(run, form, tmp_path)
    second = advstyle.train(shapes, "dusk", out=tmp_path / "second", **{**TINY, "weights": weights})
    assert list(second["accuracy"]) == ["fog"] and any("trained on day" in line for line in second["warnings"])
    assert advstyle.evaluate(tmp_path / "second", shapes)["target_pooled"] == second["accuracy"]["fog"]
    third = advstyle.train(
        shapes, "fog", out=tmp_path / "third", **{**TINY, "weights": tmp_path / "second/model.safetensors"}
    )
    assert third["accuracy"] == {}


@pytest.mark.parametrize("form", WEIGHT_FORMS)
def test_renamed_domain_is_recognized_by_its_images(shapes, run, tmp_path, form):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "day").rename(data / "noon")
    result = advstyle.train(data, "dusk", out=tmp_path / "run", **{**TINY, "weights": get_weights(run, form, tmp_path)})
    assert list(result["accuracy"]) == ["fog"]


@pytest.mark.parametrize("form", WEIGHT_FORMS)
@pytest.mark.parametrize("is_labeled", [False, True])
def test_adapted_domain_is_not_target_after_chain_of_warm_starts(shapes, run, tmp_path, form, is_labeled):
    sample = tmp_path / "sample"  # under half of the domain, under another name
    for path in [*shapes.glob("dusk/*/[0-4].png"), *shapes.glob("dusk/[bd]*/5.png")]:
        (sample / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, sample / path.parent.name)
    options = {"labelled": sample} if is_labeled else {"balanced": True}
    advstyle.adapt(run, sample, out=tmp_path / "adapted", **options)
    previous = tmp_path / "adapted"
    for name in ("second", "third"):
        weights = get_weights(previous, form, tmp_path / f"{name}-weights")
        previous = tmp_path / name
        data = shutil.copytree(shapes, tmp_path / f"{name}-data")
        (data / "dusk").rename(data / name)
        result = advstyle.train(data, "day", out=previous, **{**TINY, "weights": weights})
        assert list(result["accuracy"]) == ["fog"]
        assert advstyle.evaluate(previous, shapes)["target_pooled"] == result["accuracy"]["fog"]


@pytest.mark.parametrize("form", WEIGHT_FORMS)
def test_domain_adapted_to_through_other_images_is_not_target(shapes, run, tmp_path, form):
    for path in shapes.glob("dusk/*/*.png"):
        directory = tmp_path / "inbox/dusk" / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / f"{path.stem}.jpg")
    advstyle.adapt(run, tmp_path / "inbox/dusk", balanced=True, out=tmp_path / "adapted")
    weights = get_weights(tmp_path / "adapted", form, tmp_path / "weights")
    result = advstyle.train(shapes, "day", out=tmp_path / "second", **{**TINY, "weights": weights})
    assert list(result["accuracy"]) == ["fog"]


def test_evaluate_warns_of_adaptation_only_for_seen_images(shapes, run, tmp_path):
    advstyle.adapt(run, shapes / "dusk", labelled=shapes / "dusk", out=tmp_path / "adapted")
    assert advstyle.evaluate(tmp_path / "adapted", shapes, domain="fog")["warnings"] == []
    assert "adapted from" in advstyle.evaluate(tmp_path / "adapted", shapes, domain="dusk")["warnings"][-1]


def test_stored_head_is_matched_by_class_name(shapes, run, tmp_path):
    data = shutil.copytree(shapes / "dusk", tmp_path / "data")
    (data / "bar").rename(data / "rod")  # bar, disc, post become disc, post, rod
    advstyle.train(data, out=tmp_path / "run", **{**FROZEN, "weights": run / "model.safetensors"})
    before, after = (load_file(directory / "model.safetensors")["fc.weight"] for directory in (run, tmp_path / "run"))
    assert torch.equal(after[:2], before[1:])
    assert not any(torch.equal(after[2], row) for row in before)


def test_changed_weights_file_is_another_run_and_sweep(shapes, tmp_path):
    settings = {**TINY, "weights": write_random_weights(tmp_path / "w.safetensors")}
    calls = [
        lambda: advstyle.train(shapes, "day", out=tmp_path / "run", **settings),
        lambda: advstyle.compare(shapes, "none", source="day", seeds=1, out=tmp_path / "sweep", **settings),
    ]
    for call in calls * 2:
        call()
    write_random_weights(tmp_path / "w.safetensors")
    for call in calls:
        with pytest.raises(InputError, match="other starting weights"):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if "running_var" not in k}, "missing"),
        (lambda state: {k: torch.zeros_like(v) for k, v in state.items()}, "only zeros"),
        (lambda state: {**state, "conv1.0.weight": state["conv1.0.weight"] / 0}, "not finite"),
    ],
)
def test_incomplete_weights_are_rejected(shapes, tmp_path, change, message):
    save_file(change(timm.create_model("test_resnet").state_dict()), tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=message):
        advstyle.train(shapes, "day", out=tmp_path / "run", **{**TINY, "weights": tmp_path / "w.safetensors"})


def test_pickle_is_never_executed(shapes, tmp_path, monkeypatch):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"extra": CreatesDirectory()}, tmp_path / "w.pth")
    monkeypatch.setattr(
        "advstyle.models.weights.load_state_dict", lambda path, **_: torch.load(path, weights_only=False)
    )
    with pytest.raises(InputError, match="Cannot load"):
        advstyle.train(shapes, "day", out=tmp_path / "run", **{**TINY, "weights": tmp_path / "w.pth"})
    assert not (tmp_path / "ran").exists() and "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ


def test_local_timm_directory_is_not_needed_after_training(shapes, tmp_path):
    weights = write_random_weights(tmp_path / "mine/model.safetensors", num_classes=3)
    config = {"architecture": "test_resnet", "num_classes": 3}
    config["pretrained_cfg"] = {"mean": [0.1] * 3, "std": [0.9] * 3, "classifier": "fc", "first_conv": "conv1.0"}
    (weights.parent / "config.json").write_text(json.dumps(config))
    settings = {**FROZEN, "backbone": f"local-dir:{weights.parent}", "weights": "pretrained"}
    result = advstyle.train(shapes, "day", out=tmp_path / "run", **settings)
    initial, trained = load_file(weights), load_file(tmp_path / "run/model.safetensors")
    assert torch.equal(trained["conv1.0.weight"], initial["conv1.0.weight"])
    assert not torch.equal(trained["fc.weight"], initial["fc.weight"])  # three other classes
    assert result["preprocessing"]["mean"] == [0.1] * 3
    shutil.rmtree(weights.parent)
    assert advstyle.evaluate(tmp_path / "run", shapes, domain="fog")["accuracy"]["fog"] == result["accuracy"]["fog"]
