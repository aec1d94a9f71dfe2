"""Guards a run's output directory: the lock, and the check that a resumed run has the same settings and data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from advstyle.errors import InputError
from advstyle.files import PARTIAL_SUFFIX
from advstyle.runs import formats
from advstyle.runs.migrations import migrate_settings
from advstyle.settings import Settings
from advstyle.settings.resolve import load_stored_settings

_LOCK_FILE = ".lock"
_REMEDY = "Choose another `out`, or delete that directory."


@contextmanager
def lock_output_directory(directory: Path, marker: str) -> Iterator[None]:
    """Create and lock an output directory. The operating system releases the lock if the process dies.

    Args:
        directory: It must be new, be empty, or contain `marker`.
        marker: The name of the file that identifies an earlier output of the same command.

    Raises:
        InputError: If `directory` is a file, holds other files, or is locked.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Choose a directory for `out`.")
    has_files = any(not path.name.startswith(".") for path in directory.glob("*"))
    if has_files and not (directory / marker).exists():
        raise InputError(f"{directory} already holds other files. Choose a new or empty directory for `out`.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{directory} is in use by a live run. Wait for it, or choose another `out`.") from None
    with lock:
        for partial_file in directory.glob(f".*{PARTIAL_SUFFIX}"):  # left by an interrupted write
            partial_file.unlink()
        yield


def describe_differences(stored: dict[str, Any], requested: dict[str, Any]) -> str:
    """List the keys whose values differ, with both values. The result is empty for equal mappings."""
    names = [name for name in {**stored, **requested} if stored.get(name) != requested.get(name)]
    return "; ".join(f"{name} is {stored.get(name)} there and {requested.get(name)} now" for name in names)


def get_stored_identity(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `Settings.get_identity` for the stored settings of any release."""
    return load_stored_settings(migrate_settings(stored)).get_identity()


def require_same_run(directory: Path, settings: Settings, data: formats.DataRecord) -> None:
    """Check that the run in `directory`, if any, can be resumed. A different run without progress is replaced.

    Raises:
        InputError: If the directory holds an adapted run, or a run with progress and other settings or data.
    """
    if not (directory / formats.METADATA_FILE).exists():
        return
    metadata = formats.read_metadata(directory)
    if "adaptation" in metadata:
        raise InputError(f"{directory} holds an adapted run. {_REMEDY}")
    stored_data = metadata["data"]
    if stored_data.get("weights_sha256", data.get("weights_sha256")) != data.get("weights_sha256"):
        difference = "other starting weights"
    elif stored_data["fingerprint"] != data["fingerprint"]:
        difference = "other data: images or labels have changed"
    elif stored_data["split"]["hash"] != data["split"]["hash"]:
        difference = f"other sources or another split (it trained on {', '.join(stored_data['sources'])})"
    elif changes := describe_differences(get_stored_identity(metadata["settings"]), settings.get_identity()):
        difference = f"other settings: {changes}"
    else:
        return
    if has_progress(directory):
        raise InputError(f"{directory} holds a run with {difference}. {_REMEDY}")
    (directory / formats.CHECKPOINT_FILE).unlink(missing_ok=True)


def has_progress(directory: Path) -> bool:
    """Return whether a run is finished or resumable. A run that ran out of memory would fail again on resuming."""
    if (directory / formats.RESULT_FILE).exists() or (directory / formats.MODEL_FILE).exists():
        return True
    return (directory / formats.CHECKPOINT_FILE).exists() and not formats.read_metadata(directory).get("out_of_memory")


def record_out_of_memory(directory: Path) -> None:
    """Mark the run in `directory`, so that a run with other settings may replace it."""
    path = directory / formats.METADATA_FILE
    if path.exists():
        formats.write_record(path, {**formats.read_metadata(directory), "out_of_memory": True})
