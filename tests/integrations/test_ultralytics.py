import copy
import io
import json
import pickletools
import runpy
import zipfile

import cloudpickle
import pytest
import torch
from PIL import Image

import advstyle
from advstyle.placement import attached_layers
from tests.placement.networks import ALWAYS_ADVERSARIAL
from tests.test_examples import EXAMPLES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:advstyle")]

NETWORK_CONFIG = {
    "nc": 1,
    "backbone": [
        [-1, 1, "Conv", [8, 3, 2]],
        *[row for _ in range(3) for row in ([-1, 1, "Conv", [16, 3, 2]], [-1, 1, "C2f", [16]])],
    ],
    "head": [[[4, 6], 1, "Detect", ["nc"]]],
}


@pytest.fixture
def yolo(ultralytics, tmp_path):
    (tmp_path / "tiny.yaml").write_text(json.dumps(NETWORK_CONFIG))
    return ultralytics.YOLO(tmp_path / "tiny.yaml", task="detect")


@pytest.fixture
def arguments(tmp_path):
    for directory_name in ("images", "labels"):
        (tmp_path / directory_name).mkdir()
    for index in range(6):
        Image.effect_noise((64, 64), 40).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.5 0.5 0.4 0.4")
    data = {"path": str(tmp_path), "train": "images", "val": "images", "names": ["thing"]}
    (tmp_path / "data.yaml").write_text(json.dumps(data))
    run = {"project": tmp_path, "name": "run", "device": "cpu", "plots": False}
    return {"data": str(tmp_path / "data.yaml"), "imgsz": 64, "batch": 2, "nbs": 2, "epochs": 2, **run}


def get_sigmas(model):
    return {name: layer.sigma.detach().clone() for name, layer in attached_layers(model).items()}


def needs_advstyle(checkpoint):
    with zipfile.ZipFile(checkpoint) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    imported = [name for code, name, _ in pickletools.genops(io.BytesIO(pickled)) if code.name == "GLOBAL"]
    assert any(name.startswith("ultralytics") for name in imported)
    return any(name.startswith("advstyle") for name in imported)


@pytest.mark.parametrize("attach_to_network", [False, True])
def test_layers_train_and_are_excluded_from_checkpoints(yolo, arguments, attach_to_network):
    sites = advstyle.attach(yolo.model if attach_to_network else yolo, **ALWAYS_ADVERSARIAL)
    yolo.train(**arguments)
    trainer = yolo.trainer
    trained_sigmas = get_sigmas(trainer.model)
    assert list(trained_sigmas) == ["model.0", "model.2", "model.4", "model.6"]
    assert all(sigma.any() for sigma in (*trained_sigmas.values(), *get_sigmas(trainer.ema.ema).values()))
    assert list(get_sigmas(trainer.ema.ema)) == list(trained_sigmas)
    assert all(site.layer.sigma.any() for site in sites)
    assert not needs_advstyle(trainer.best) and not needs_advstyle(trainer.last)
    yolo.save("saved.pt")
    assert not needs_advstyle("saved.pt")
    # A multi-GPU run pickles the trainer class for its worker processes.
    assert "setup_model" in vars(cloudpickle.loads(cloudpickle.dumps(type(trainer))))


def train_one_epoch(yolo, arguments):
    def raise_interrupt(trainer):
        raise KeyboardInterrupt

    yolo.add_callback("on_model_save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        yolo.train(**arguments)
    return yolo.trainer


def test_resume_restores_sigma(ultralytics, yolo, arguments):
    advstyle.attach(yolo, **ALWAYS_ADVERSARIAL)
    first_trainer = train_one_epoch(yolo, arguments)
    assert not needs_advstyle(first_trainer.last)
    resumed = ultralytics.YOLO(first_trainer.last)
    initial_sigmas = {}
    resumed.add_callback("on_train_start", lambda trainer: initial_sigmas.update(get_sigmas(trainer.model)))
    advstyle.attach(resumed, **ALWAYS_ADVERSARIAL)
    resumed.train(resume=True)
    assert resumed.trainer.start_epoch == 1
    torch.testing.assert_close(initial_sigmas, get_sigmas(first_trainer.model), rtol=0, atol=0)
    assert not any(
        torch.equal(sigma, initial_sigmas[name]) for name, sigma in get_sigmas(resumed.trainer.model).items()
    )


def test_detached_model_trains_without_layers_and_cannot_resume_with_them(ultralytics, yolo, arguments):
    advstyle.attach(yolo)
    first_trainer = train_one_epoch(advstyle.detach(yolo), arguments)
    assert attached_layers(first_trainer.model) == {}
    resumed = ultralytics.YOLO(first_trainer.last)
    advstyle.attach(resumed)
    with pytest.raises(advstyle.InputError, match="began with no style layers"):
        resumed.train(resume=True)


def test_only_last_frozen_block_gets_a_layer(yolo, arguments):
    advstyle.attach(yolo, **ALWAYS_ADVERSARIAL)
    trained_sigmas = get_sigmas(train_one_epoch(yolo, {**arguments, "freeze": 5}).model)
    assert list(trained_sigmas) == ["model.4", "model.6"]
    assert all(sigma.any() for sigma in trained_sigmas.values())


def test_example_script_trains_with_layers(ultralytics, arguments, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["", arguments["data"]])
    monkeypatch.setattr(
        "ultralytics.cfg.ROOT", tmp_path / "package"
    )  # under pytest, the run directory is relative to ROOT
    trainer = runpy.run_path(str(EXAMPLES / "ultralytics_yolo.py"))["model"].trainer
    assert trainer.best.is_relative_to(tmp_path) and not needs_advstyle(trainer.best)
    assert list(attached_layers(trainer.model)) == [f"model.{index}" for index in (0, 2, 4, 6, 10)]


def test_deep_copy_trains_with_layers(yolo, arguments):
    advstyle.attach(yolo, **ALWAYS_ADVERSARIAL)
    trainer = train_one_epoch(copy.deepcopy(yolo), arguments)
    assert list(attached_layers(trainer.model)) == ["model.0", "model.2", "model.4", "model.6"]


@pytest.mark.parametrize("event", ["on_train_epoch_start", "on_train_epoch_end"])
def test_nan_recovery_restores_finite_sigma(yolo, arguments, event):
    """At the end of an epoch the loss is still finite, so the NaN reaches `save_model` before it is detected."""
    corrupted_epochs = []

    def corrupt_sigma(trainer):
        if trainer.epoch == 1 and not corrupted_epochs:
            corrupted_epochs.append(trainer.epoch)
            trainer.style_layers["model.0"].sigma.data.fill_(torch.nan)

    advstyle.attach(yolo, **ALWAYS_ADVERSARIAL)
    yolo.add_callback(event, corrupt_sigma)
    yolo.train(**{**arguments, "epochs": 3})
    trainer = yolo.trainer
    assert corrupted_epochs == [1]
    assert trainer.loss.isfinite()
    for network in (trainer.model, trainer.ema.ema):
        assert all(sigma.isfinite().all() and sigma.any() for sigma in get_sigmas(network).values())


@pytest.mark.parametrize("version", ["8.3.250", "8.4.189", "8.4.20"])
def test_old_version_raises(ultralytics, yolo, monkeypatch, version):
    monkeypatch.setattr(ultralytics, "__version__", version)
    with pytest.raises(advstyle.InputError, match=f"ultralytics>=8.4.190, but {version} is installed"):
        advstyle.attach(yolo)
    assert attached_layers(yolo) == {}


@pytest.mark.parametrize("version", ["8.4.190", "8.10.0", "9.0.0rc1"])
def test_supported_version_attaches(ultralytics, yolo, monkeypatch, version):
    monkeypatch.setattr(ultralytics, "__version__", version)
    assert len(advstyle.attach(yolo)) == 4
