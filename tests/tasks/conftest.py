import pytest

import advstyle
from tests.tasks.synthetic import REID, SEGMENTATION, write_market, write_scenes


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """Two re-identification data sets, which tests must not modify."""
    root = tmp_path_factory.mktemp("data") / "people"
    write_market(root / "north", train=40, test=12, images_per_group=6)
    write_market(root / "south", train=4, test=12, first=101)
    return root


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("data") / "scenes")


@pytest.fixture(scope="session")
def reid_run(people, tmp_path_factory):
    out = tmp_path_factory.mktemp("reid") / "run"
    return out, advstyle.train(people, "north", out=out, **{**REID, "steps": 200, "method": "advstyle-direction"})


@pytest.fixture(scope="session")
def segmentation_run(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("segmentation") / "run"
    return out, advstyle.train(
        scenes, "day", out=out, **{**SEGMENTATION, "steps": 150, "image_size": 48, "augment": "crop"}
    )
