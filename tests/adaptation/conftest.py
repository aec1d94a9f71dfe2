import shutil

import numpy as np
import pytest
from PIL import Image

import advstyle
from advstyle.cli import main
from tests.tiny import TINY, write_shapes


def run_command(arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert not exit_info.value.code


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    directory = write_shapes(tmp_path_factory.mktemp("adaptation") / "shapes", each=40)
    for path in directory.glob("dusk/*/*"):
        Image.open(path).point(lambda value: value // 3).save(path)
    return directory


@pytest.fixture(scope="session")
def run(data):
    """A run trained on the `day` domain, without style layers."""
    settings = {**TINY, "steps": 60, "method": "none", "recall": "bar=0.5"}
    advstyle.train(data, "day", out=data.parent / "run", **settings)
    return data.parent / "run"


@pytest.fixture(scope="session")
def adapted(run, data):
    """The run adapted to the even-numbered `dusk` images."""
    advstyle.adapt(run, data.glob("dusk/*/*[02468].png"), out=data.parent / "adapted")
    return data.parent / "adapted"


@pytest.fixture(scope="session")
def holdout_directory(data):
    return shutil.copytree(data / "dusk", data.parent / "rest", ignore=shutil.ignore_patterns("*[02468].png"))


@pytest.fixture
def write_frames(tmp_path):
    def write_noisy_copies(path, count=30):
        rng = np.random.default_rng(0)
        pixels = np.array(Image.open(path))
        (directory := tmp_path / f"scene-{path.parent.name}-{path.stem}").mkdir()
        for index in range(count):
            noisy = (pixels + rng.normal(0, 0.6, pixels.shape)).round().clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).save(directory / f"{index}.png")
        return directory

    return write_noisy_copies
