import json
import logging
import re
import subprocess
import sys

import pytest

import advstyle
from advstyle import console
from advstyle.cli import COMMANDS_BY_PANEL, main
from advstyle.cli.flags import format_keywords_as_flags
from advstyle.settings import resolve_settings
from tests.tiny import TINY, to_flags


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code


def list_imported_packages(code):
    script = f"import sys\n{code}\nprint(*{{name.split('.')[0] for name in sys.modules}})"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_does_not_import_heavy_packages():
    assert not list_imported_packages("import advstyle.cli; advstyle.cli.build_app()") & {
        "torch",
        "numpy",
        "PIL",
        "pyarrow",
    }


@pytest.mark.slow
def test_attach_imports_only_torch():
    assert not list_imported_packages("from advstyle import AdvStyle, attach") & {
        "timm",
        "numba",
        "PIL",
        "torchvision",
        "rich",
    }


def test_command_with_triton_exits_without_output():
    pytest.importorskip("triton")
    script = "import triton, advstyle.cli; advstyle.cli.main()"
    assert subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True).stderr == b""


@pytest.mark.parametrize("command", [command.__name__ for panel in COMMANDS_BY_PANEL.values() for command in panel])
def test_every_command_has_help(command, capsys):
    assert run_command(command, "--help") == 0
    assert f"advstyle {command}" in capsys.readouterr().out


@pytest.mark.slow
def test_train_prints_scores_and_reads_config_file(shapes, tmp_path, capsys):
    (tmp_path / "settings.yaml").write_text("method: dsu\nseed: 3\n")
    arguments = ["--source", "day", "--source", "fog", "--config", tmp_path / "settings.yaml", "--seed", 4]
    assert run_command("train", shapes, "--out", tmp_path / "run", *arguments, *to_flags(TINY)) == 0
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert (result["settings"]["method"], result["settings"]["seed"]) == ("dsu", 4)
    assert capsys.readouterr().out.splitlines()[2].split()[:2] == ["dusk", f"{result['accuracy']['dusk']:.1f}"]


def test_invalid_input_exits_with_one_message(shapes, tmp_path):
    assert run_command("train", shapes, "--source", "dask", "--out", tmp_path).startswith(
        "Error: Unknown domain 'dask'. Did you mean 'dusk'?"
    )


def test_help_shows_recipe_defaults_and_common_flags_first(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    run_command("train", "--help")
    text, settings = " ".join(capsys.readouterr().out.split()), resolve_settings()
    assert text.index("--source") < text.index("--backbone") < text.index("--group") < text.index("--momentum")
    for name in ("backbone", "batch_size", "sampler"):
        assert re.search(rf"--{name.replace('_', '-')} [^[]*\[default: \({getattr(settings, name)}\)", text)


def test_progress_log_estimates_remaining_time(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(console, "monotonic", lambda: clock[0])
    with console.track_progress("Training", 100, completed=38) as advance:
        for seconds in (5, 30):  # the first step, which warms up, does not affect the estimate
            clock[0] += seconds
            advance()
    assert capsys.readouterr().err.strip() == "Training: 40/100, about 30 min left"


@pytest.mark.slow
def test_unwritable_report_does_not_fail_run(shapes, tmp_path, capsys):
    arguments = ["train", shapes, "--source", "day", "--out", tmp_path, *to_flags(TINY)]
    assert run_command(*arguments) == 0
    (tmp_path / "report.html").unlink()
    (tmp_path / "summary.csv").write_text("mine")
    assert run_command(*arguments) == 0 and (tmp_path / "summary.csv").read_text() == "mine"
    assert "could not write" in capsys.readouterr().err


def test_error_names_keyword_in_python_and_flag_on_command_line(shapes, tmp_path):
    with pytest.raises(advstyle.InputError, match="`batch_size=0`"):
        advstyle.train(shapes, "day", out=tmp_path, batch_size=0)
    assert "Invalid --batch-size 0:" in run_command("train", shapes, "--out", tmp_path, "--batch-size", 0)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Choose another `out`.", "Choose another --out."),
        ("`tiles=True` or `tiles=False`", "--tiles or --no-tiles"),
        ("`out='my runs'`", "--out 'my runs'"),
        ("`out=DIRECTORY`", "--out DIRECTORY"),
        ("`image_size=(256, 128)`", "--image-size 256x128"),
        ("`recall={'defect': 0.95}`", "--recall defect=0.95"),
        ("Pass `model` to `advstyle train`.", "Pass `model` to `advstyle train`."),
    ],
)
def test_format_keywords_as_flags(message, expected):
    assert format_keywords_as_flags(message, {"out", "tiles", "image_size", "recall"}) == expected


def test_logger_level_silences_messages(capsys):
    logger = logging.getLogger("advstyle.training")
    logger.warning("visible")
    with console.suppress_logging():
        logger.warning("hidden")
    assert capsys.readouterr().err == "Warning: visible\n"


def test_message_prints_once_when_application_configures_logging():
    script = "import logging, advstyle; logging.basicConfig(); logging.getLogger('advstyle.data').info('text')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b"INFO:advstyle.data:text\n"
