import os
import shutil

import pytest
import torch

import advstyle
from tests.tiny import TINY, write_shapes

# Tiny networks gain nothing from threads, and parallel workers would fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
vars(torch.jit).setdefault("interface", lambda cls: cls)  # MONAI 1.6 needs it to import, and PyTorch 2.16 has none


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVSTYLE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A `domain/class/image` folder with three domains of three classes. Do not change it."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def run(shapes, tmp_path_factory):
    """A finished run on `day`, which gets some of the other domains' images wrong. Do not change it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    advstyle.train(shapes, "day", out=out, **{**TINY, "steps": 30})
    return out


@pytest.fixture
def copied_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copied")
