"""The recipes `probe` and `finetune` end to end, and the default recipe's selection between them."""

import json

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import advstyle
from advstyle.cli import main
from advstyle.settings.base import DINO, TIMM_NAMES
from tests.tiny import to_flags

SETTINGS = {"backbone": DINO, "image_size": 32, "steps": 2, "batch_size": 4, "precision": "float32", "device": "cpu"}
HEAD_KEYS = {"head.weight", "head.bias"}


@pytest.fixture
def initial_weights(tmp_path, monkeypatch):
    """Replace the pretrained DINOv2 with a tiny transformer, and return its weights."""
    torch.manual_seed(0)
    state = timm.create_model("test_vit", img_size=32, init_values=None).state_dict()
    save_file(state, tmp_path / "tiny.safetensors")
    monkeypatch.setitem(TIMM_NAMES, DINO, "test_vit")
    monkeypatch.setattr("advstyle.models.backbones.download_backbone", lambda name: tmp_path / "tiny.safetensors")
    return state


def find_changed_keys(initial_weights, run_directory):
    trained_weights = load_file(run_directory / "model.safetensors")
    return {key for key, tensor in trained_weights.items() if not torch.equal(tensor, initial_weights[key])}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "objective"), [("probe", "probe"), ("finetune", "views")])
def test_cli_recipe_determines_trained_weights(shapes, tmp_path, initial_weights, recipe, objective):
    out = tmp_path / "run"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", str(shapes), "--source=day", f"--out={out}", f"--recipe={recipe}", *to_flags(SETTINGS)])
    settings = json.loads((out / "result.json").read_text())["settings"]
    assert (settings["recipe"], settings["objective"]) == (recipe, objective)
    changed_keys = find_changed_keys(initial_weights, out)
    assert changed_keys >= HEAD_KEYS
    assert (changed_keys == HEAD_KEYS) == (recipe == "probe")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "objective", "cause"),
    [
        ({}, "probe", None),
        ({"weight_decay": 0.1}, "views", "`weight_decay=0.1`"),
        ({"objective_options": "edges=false"}, "views", "`objective_options={'edges': False}`"),
        ({"weight_decay": 0.1, "recipe": "probe"}, "probe", None),
        ({"weight_decay": 0.1, "recipe": "finetune"}, "views", None),
        ({"weight_decay": 0.1, "weights": "random"}, "views", None),
    ],
)
def test_default_recipe_logs_cause_of_finetuning(
    shapes, tmp_path, initial_weights, caplog, overrides, objective, cause
):
    result = advstyle.train(shapes, "day", out=tmp_path / "run", **SETTINGS, **overrides)
    assert result["settings"]["objective"] == objective
    messages = [message for message in caplog.messages if message.startswith("Fine-tuning")]
    assert len(messages) == (1 if cause else 0)
    for message in messages:
        assert cause in message
        assert "`recipe='probe'`" in message
        assert "`recipe='finetune'`" in message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"recipe": "probe", "objective": "views"}, "conflicts with"),
        ({"recipe": "finetune", "objective": "probe"}, "conflicts with"),
        ({"objective": "prob"}, "Did you mean 'probe'"),
    ],
)
def test_train_rejects_invalid_objective(shapes, tmp_path, overrides, message):
    with pytest.raises(advstyle.InputError, match=message):
        advstyle.train(shapes, "day", out=tmp_path, **SETTINGS, **overrides)
