"""The disk cache of decoded images and derived data. Each entry ends with a CRC-32 checksum.

`open_entry` is for large, required entries. `load_entry` and `save_entry` are for small, optional ones.
"""

import hashlib
import logging
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from advstyle.data.catalog import ImageSource
from advstyle.errors import InputError
from advstyle.files import PARTIAL_SUFFIX, atomic_write_path, get_cache_directory

logger = logging.getLogger(__name__)

if sys.platform != "win32":
    import fcntl

FORMAT_VERSION = 4  # raise it when the files' layout or the decoded pixels change
DEFAULT_LIMIT_GB = 20.0
ALWAYS_VERIFIED_BYTES = 32 << 20  # a larger entry is verified once per boot
_ABANDONED_AFTER_SECONDS = 3600
_BLOCK_BYTES = 1 << 20
_TRAILER_BYTES = 8

Write = Callable[[memoryview], object]

_in_use: set[Path] = set()  # the small entries of this process, which it does not evict


def get_entry_path(name: str) -> Path:
    return get_cache_directory() / f"images-v{FORMAT_VERSION}" / name


def open_entry(path: Path, nbytes: int, write_content: Callable[[Write], object]) -> BinaryIO:
    """Like `try_open_entry`, for a `write_content` that always writes `nbytes` bytes."""
    file = try_open_entry(path, nbytes, write_content)
    if file is None:
        raise RuntimeError(f"The content written to {path} does not have the expected {nbytes} bytes.")
    return file


def try_open_entry(path: Path, nbytes: int, write_content: Callable[[Write], object]) -> BinaryIO | None:
    """Open a verified cache entry, which is not evicted until the file is closed.

    Args:
        path: The entry's path.
        nbytes: The size of its content.
        write_content: Called under an inter-process lock if the entry is missing or corrupt.

    Returns:
        The open file, or None if `write_content` wrote fewer than `nbytes` bytes.

    Raises:
        InputError: If the cache is not writable or the disk is full.
    """
    if file := _open_verified(path, nbytes):
        return file
    try:
        with _lock_entry(path):
            if file := _open_verified(path, nbytes):
                return file
            _evict_entries(path, nbytes)
            _write_entry(path, write_content)
            if path.stat().st_size < nbytes + _TRAILER_BYTES:
                path.unlink(missing_ok=True)
                return None
            file = _open_with_shared_lock(path)
    except OSError as error:
        raise _make_write_error(error) from error
    _mark_verified(file)
    return file


def load_entry(path: Path) -> bytes | None:
    """Return the content that `save_entry` stored, or None if it is missing or corrupt."""
    with _log_os_errors():
        entry_bytes = path.read_bytes()
        if entry_bytes[-_TRAILER_BYTES:] == _make_trailer(zlib.crc32(content := entry_bytes[:-_TRAILER_BYTES])):
            _in_use.add(path)
            _mark_used(path)
            return content
    return None


def save_entry(path: Path, content: bytes) -> None:
    """Store `content` at `path`. A write failure is logged and ignored."""
    _in_use.add(path)
    with _log_os_errors():
        _write_entry(path, lambda write: write(memoryview(content)))


@contextmanager
def _log_os_errors() -> Iterator[None]:
    """Log and ignore the `OSError` of an optional cache operation."""
    try:
        yield
    except OSError as error:
        logger.debug("Skipped a cache operation: %s", error)


@contextmanager
def _lock_entry(path: Path) -> Iterator[None]:
    """Lock `path` for writing, so that concurrent processes wait instead of repeating the work."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f"{path.name}.lock"))
    try:
        lock.acquire(timeout=5)
    except Timeout:
        logger.info("Waiting for another process that is decoding the same images.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _make_trailer(checksum: int) -> bytes:
    return b"CRC:" + checksum.to_bytes(4)


def _write_entry(path: Path, write_content: Callable[[Write], object]) -> None:
    checksum = 0
    with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as out:

        def write(block: memoryview) -> None:
            nonlocal checksum
            checksum = zlib.crc32(block, checksum)
            out.write(block)

        write_content(write)
        out.write(_make_trailer(checksum))


def _open_verified(path: Path, nbytes: int) -> BinaryIO | None:
    with _log_os_errors(), ExitStack() as stack:
        file = stack.enter_context(_open_with_shared_lock(path))
        if os.fstat(file.fileno()).st_size != nbytes + _TRAILER_BYTES:
            return None
        if not _get_marker_path(file).exists():
            checksum = 0
            for start in range(0, nbytes, _BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, nbytes - start)), checksum)
            if file.read() != _make_trailer(checksum):
                return None
            file.seek(0)
            _mark_verified(file)
        _mark_used(path)
        stack.pop_all()
        return file
    return None


def _get_marker_path(file: BinaryIO) -> Path:
    """Return the path of the marker that records that `file` has been verified since the last boot.

    A power failure can zero a file's blocks without changing its size or timestamp, but it implies a reboot.
    """
    status = os.fstat(file.fileno())
    boot_time = round(time.time() - time.monotonic(), -1)
    metadata_hash = ascii((file.name, status.st_ino, status.st_size, status.st_mtime_ns, boot_time))
    return get_entry_path(f"{hashlib.sha256(metadata_hash.encode()).hexdigest()}.verified")


def _mark_verified(file: BinaryIO) -> None:
    if os.fstat(file.fileno()).st_size > ALWAYS_VERIFIED_BYTES:
        with _log_os_errors():
            _get_marker_path(file).touch()


def _open_with_shared_lock(path: Path) -> BinaryIO:
    file = path.open("rb")
    if sys.platform != "win32":  # where an open file cannot be removed anyway
        with _log_os_errors():  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _is_in_use(path: Path) -> bool:
    if sys.platform != "win32":
        with _log_os_errors(), path.open("rb+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return path in _in_use


def _mark_used(path: Path) -> None:
    with _log_os_errors():  # the cache may be read-only
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def _evict_entries(path: Path, nbytes: int) -> None:
    """Remove the least recently used entries, of any format version, until `nbytes` more fit.

    The caller holds the lock of `path`. Entries in use are retained, even if they exceed the size limit.
    """
    limit = _get_size_limit()
    entries = []
    with _log_os_errors():
        path.unlink()
    for entry_path in get_cache_directory().glob("images-v*/*"):
        with _log_os_errors():  # another process may be evicting entries too
            status = entry_path.stat()
            if entry_path.name.endswith(PARTIAL_SUFFIX):
                idle_seconds = time.time() - status.st_mtime
                if entry_path.name.startswith(f".{path.name}.") or idle_seconds > _ABANDONED_AFTER_SECONDS:
                    entry_path.unlink()
            elif entry_path.suffix != ".lock":
                entries.append((status.st_atime_ns, status.st_size, entry_path))
    total_bytes = sum(size for _, size, _ in entries)
    for _, size, entry_path in sorted(entries):
        if total_bytes + nbytes <= limit and nbytes <= shutil.disk_usage(path.parent).free:
            return
        with _log_os_errors():
            if not _is_in_use(entry_path):
                entry_path.unlink()
                total_bytes -= size
    if nbytes > (free := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"The decoded images need {nbytes / 1e9:.1f} GB; {get_cache_directory()} has {free / 1e9:.1f} GB free. "
            "Set ADVSTYLE_CACHE to a directory on a larger disk, or use a smaller image size."
        )


def _make_write_error(error: OSError) -> InputError:
    return InputError(
        f"Cannot write to the image cache in {get_cache_directory()}: {error.strerror or error}. "
        "Set ADVSTYLE_CACHE to a writable directory with free space."
    )


def _get_size_limit() -> float:
    text = os.environ.get("ADVSTYLE_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"ADVSTYLE_CACHE_GB must be a number of gigabytes, not {text!r}.")


# Timestamps can have a resolution of two seconds, so a more recent file could change without a new timestamp.
SETTLED_AFTER_SECONDS = 2.5


def compute_content_key(images: ImageSource) -> str:
    """Return the SHA-256 of the images' bytes, in order. It is independent of paths and timestamps."""
    metadata_hash = _hash_metadata(images)
    key_path = get_entry_path(f"{metadata_hash}.key")
    if metadata_hash and (key := load_entry(key_path)):
        return key.decode()
    digest = hashlib.sha256()
    for source in images.iter_sources():
        digest.update(_hash_source(source))
    if metadata_hash:
        save_entry(key_path, digest.hexdigest().encode())
    return digest.hexdigest()


def _hash_source(source: bytes | Path) -> bytes:
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    digest = hashlib.sha256()
    with _log_os_errors(), source.open("rb", buffering=0) as file:  # decoding reports an unreadable file
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()


def _hash_metadata(images: ImageSource) -> str | None:
    """Return a hash of the files' metadata, or None if the metadata cannot detect a modification.

    It includes the inode change time, which every write updates and no program can reset. Windows has none.
    """
    if os.name == "nt":
        return None
    max_ctime_ns = (time.time() - SETTLED_AFTER_SECONDS) * 1e9
    metadata_hash = hashlib.sha256(images.get_selection_key())
    for path in images.list_files():
        try:
            status = os.stat(path)  # noqa: PTH116 (twice as fast as through Path)
        except (OSError, ValueError):
            return None
        if status.st_ctime_ns > max_ctime_ns:
            return None
        metadata_hash.update(
            ascii((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        )
    return metadata_hash.hexdigest()
