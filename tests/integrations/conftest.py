import os
import shutil
from pathlib import Path
from unittest.mock import patch

import matplotlib
import pytest
import torch
from PIL import Image


@pytest.fixture(scope="session")
def ultralytics_home(tmp_path_factory):
    """A separate settings directory, with the font that Ultralytics would otherwise download."""
    home = tmp_path_factory.mktemp("yolo")
    (home / "Ultralytics").mkdir()
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), home / "Ultralytics/Arial.ttf")
    return home


@pytest.fixture
def ultralytics(ultralytics_home, tmp_path, monkeypatch):
    """Import Ultralytics in offline mode, and restore the global state that it changes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "open", Image.open)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(ultralytics_home)}
    with patch.dict(os.environ, settings):
        yield pytest.importorskip("ultralytics")
