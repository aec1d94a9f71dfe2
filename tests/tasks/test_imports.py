"""Start-up time depends on reading and validating data without the model libraries."""

import subprocess
import sys

import numpy as np
import pytest

from tests.tasks.synthetic import save, write_market, write_scenes

ASSERT_NO_TORCH = "import sys; assert not {'torch', 'timm'} & set(sys.modules)"


def run_without_torch(code):
    result = subprocess.run([sys.executable, "-c", f"{code}\n{ASSERT_NO_TORCH}"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def write_classes(root):
    rng = np.random.default_rng(0)
    for index in range(20):
        save(root / f"class{index % 2}" / f"{index}.png", rng.integers(0, 256, (16, 16, 3), dtype=np.uint8))


@pytest.mark.slow
def test_task_modules_do_not_import_torch():
    run_without_torch("import advstyle.tasks, advstyle.data_pipeline, advstyle.tasks.classification.decision")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "write_dataset"),
    [("classification", write_classes), ("reid", write_market), ("segmentation", write_scenes)],
)
def test_check_does_not_import_torch(tmp_path, task, write_dataset):
    write_dataset(tmp_path / "data")
    run_without_torch(f"import advstyle; advstyle.check({str(tmp_path / 'data')!r}, task={task!r})")
