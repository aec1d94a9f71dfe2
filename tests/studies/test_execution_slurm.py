import pytest

from advstyle import InputError
from advstyle.studies.execution import create_slurm_executor

pytest.importorskip("submitit")


@pytest.fixture(autouse=True)
def mock_slurm(monkeypatch):
    monkeypatch.setattr("submitit.SlurmExecutor.affinity", classmethod(lambda cls: 2))


@pytest.mark.parametrize(
    "options",
    [
        "setup=module load cuda,teardown=echo done,srun_args=--cpu-bind=none -v,additional_parameters=nice=5",
        {
            "setup": ["module load cuda"],
            "teardown": "echo done",
            "srun_args": ["--cpu-bind=none", "-v"],
            "additional_parameters": {"nice": 5},
        },
    ],
)
def test_list_options_reach_batch_script_intact(tmp_path, options):
    script = create_slurm_executor(tmp_path, options, None, "cpu")._executor._make_submission_file_text("train", "0")
    assert {"module load cuda", "echo done", "#SBATCH --nice=5"} <= set(script.splitlines())
    assert " --cpu-bind=none -v train" in script


@pytest.mark.parametrize("options", ["srun_args=--comment 'open", "additional_parameters=nice"])
def test_malformed_list_option_is_rejected(tmp_path, options):
    with pytest.raises(InputError, match="The Slurm option"):
        create_slurm_executor(tmp_path, options, None, "cpu")
