"""File system primitives: atomic writes, the overwrite guard, verified downloads and the cache directory."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from advstyle.errors import InputError, format_exception_message

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, in UTF-8."""
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Write `content` atomically with one top-level key per line, which keeps long lists compact."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in content.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def require_replaceable(
    path: Path, is_previous_output: Callable[[Path], bool], description: str, parameter: str
) -> None:
    """Guard against overwriting a user's data: an existing `path` must be a previous output of the same type.

    Args:
        path: The file or directory to write.
        is_previous_output: Tests an existing `path`.
        description: The type of output, such as "export".
        parameter: The name of the parameter that set `path`.

    Raises:
        InputError: If `path` exists and `is_previous_output` rejects it.
    """
    if path.exists() and not is_previous_output(path):
        raise InputError(
            f"Cannot overwrite {path}: it exists and is not an earlier {description}. "
            f"Choose another `{parameter}`, or delete it."
        )


@dataclass(frozen=True)
class PinnedFile:
    """A file on the Hugging Face Hub, at one revision and with a known SHA-256."""

    repository: str
    revision: str
    name: str
    sha256: str
    megabytes: int | None = None
    repository_type: str = "model"

    @property
    def url(self) -> str:
        """The address for a manual download."""
        prefix = "" if self.repository_type == "model" else f"{self.repository_type}s/"
        return f"https://huggingface.co/{prefix}{self.repository}/resolve/{self.revision}/{self.name}"


def download_pinned_file(file: PinnedFile, description: str, offline_advice: str) -> Path:
    """Return the verified path of `file` in Hugging Face's cache. A cached file needs no network.

    Args:
        file: The file to download.
        description: Its name in error messages.
        offline_advice: A sentence on how to use a local copy, for the error message.

    Raises:
        InputError: If the download fails, or the file's SHA-256 differs.
    """
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(
            file.repository, file.name, repo_type=file.repository_type, revision=file.revision
        )
    except Exception as error:  # the client also raises its HTTP library's exception types
        size = f" ({file.megabytes} MB)" if file.megabytes else ""
        raise InputError(
            f"Cannot download {description}{size} from {file.url}: {format_exception_message(error)} {offline_advice}"
        ) from error
    if compute_sha256(Path(path)) != file.sha256:
        raise InputError(f"The SHA-256 check of {description} failed. Delete {Path(path).resolve()} and try again.")
    return Path(path)


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    """Return `$ADVSTYLE_CACHE`, or `advstyle` in the user's cache directory. It is safe to delete between runs."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ADVSTYLE_CACHE") or cache_home / "advstyle").expanduser()
