import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from advstyle.data import cache, scan
from advstyle.data.store import open_store
from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.data.samples import encode_image, make_pixels, write_image_tree

SIZE = (6, 8)


@pytest.fixture(autouse=True)
def image_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache"


@pytest.fixture
def data(tmp_path):
    return write_image_tree(tmp_path / "data", "a b", "cat dog", count=3)


def test_read_returns_writable_copies_and_is_thread_safe(data):
    catalog = load_catalog(data)
    store = open_store(catalog, SIZE)
    expected = np.stack([make_pixels(name) for name in catalog.names])
    assert (store.shape, store.nbytes) == (expected.shape, expected.nbytes)
    batches = np.random.default_rng(0).integers(0, len(catalog), (200, 5))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(store.read, batches)), expected[batches])
    store.read(np.array([0]))[:] = 0
    assert np.array_equal(store.read(np.array([0])), expected[:1])
    assert store.read(np.array([], dtype=int)).shape == (0, *SIZE, 3)
    with pytest.raises(IndexError):
        store.read(np.array([len(catalog)]))


def test_reopening_reads_no_image(data, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_AFTER_SECONDS", 0)
    first = open_store(load_catalog(data), SIZE)
    monkeypatch.setattr(scan, "decode_image", None)
    monkeypatch.setattr(cache, "_hash_source", None)
    assert open_store(load_catalog(data), SIZE).fingerprint == first.fingerprint


@pytest.mark.parametrize("settled", [False, True])
def test_modification_with_equal_size_and_mtime_is_detected(data, monkeypatch, settled):
    if settled:
        monkeypatch.setattr(cache, "SETTLED_AFTER_SECONDS", 0)
    file = data / "a/cat/0.png"
    file.write_bytes(encode_image(make_pixels("old"), "BMP"))
    before = file.stat()
    catalog = load_catalog(data)
    old = open_store(catalog, SIZE)
    while True:
        file.write_bytes(encode_image(make_pixels("new"), "BMP"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        if not settled or file.stat().st_ctime_ns != before.st_ctime_ns:
            break
    new = open_store(catalog, SIZE)
    assert np.array_equal(new.read(np.array([0]))[0], make_pixels("new"))
    assert new.fingerprint != old.fingerprint


def test_modification_during_decoding_is_not_cached(data, monkeypatch, image_cache):
    decode_image = scan.decode_image

    def modify_and_decode(source, *rule):
        if source == data / "b/dog/2.png":
            source.write_bytes(encode_image(make_pixels("new")))
        return decode_image(source, *rule)

    monkeypatch.setattr(scan, "decode_image", modify_and_decode)
    with pytest.raises(InputError, match="changed while"):
        open_store(load_catalog(data), SIZE)
    assert not list(image_cache.rglob("*.pixels"))


@pytest.mark.parametrize("part", ["", "a"])
def test_fingerprint_depends_only_on_content_and_labels(data, tmp_path, part):
    first = open_store(load_catalog(data / part), SIZE).fingerprint
    moved = shutil.copytree(data / part, tmp_path / "moved")
    assert open_store(load_catalog(moved), (4, 4)).fingerprint == first
    last = sorted(moved.rglob("dog"))[-1]
    last.rename(last.with_name("fox"))
    assert open_store(load_catalog(moved), SIZE).fingerprint != first


def test_unreadable_files_are_all_reported_and_not_modified(data, image_cache):
    (data / "a/cat/1.png").write_bytes(b"")
    (data / "b/dog/2.png").write_bytes(truncated := encode_image(make_pixels(0))[:60])
    (data / "b/dog/link.png").symlink_to("gone.png")
    with pytest.raises(InputError, match=r"(?s)3 images.*a/cat/1.png.*b/dog/2.png.*b/dog/link.png"):
        open_store(load_catalog(data), SIZE)
    assert (data / "b/dog/2.png").read_bytes() == truncated
    assert not [*image_cache.rglob("*.pixels"), *image_cache.rglob("*.partial")]


def zero_bytes(path, part):
    """Simulate a power failure, which preserves the size and the modification time."""
    before = path.stat()
    content = np.fromfile(path, np.uint8)
    content[part(len(content))] = 0
    content.tofile(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("pattern", ["*.pixels", "*.scan", "*.key"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"short"),
        lambda path: zero_bytes(path, slice),
        lambda path: zero_bytes(path, lambda size: slice(size // 3, size // 2)),
    ],
    ids=["short", "zeros", "some zeros"],
)
def test_corrupt_entry_is_rebuilt(data, image_cache, monkeypatch, pattern, damage):
    def read_store():
        store = open_store(load_catalog(data), SIZE)
        return store.read(np.arange(12)).tolist(), store.digests.tolist(), store.fingerprint

    monkeypatch.setattr(cache, "SETTLED_AFTER_SECONDS", 0)
    expected = read_store()
    (entry,) = image_cache.rglob(pattern)
    original_bytes = entry.read_bytes()
    damage(entry)
    assert read_store() == expected
    assert entry.read_bytes() == original_bytes


def test_large_entry_is_verified_once_per_boot(monkeypatch):
    def read():
        with cache.open_entry(path, 4, lambda write: write(memoryview(b"data"))) as file:
            return file.read(4)

    path = cache.get_entry_path("large")
    monkeypatch.setattr(cache, "ALWAYS_VERIFIED_BYTES", 0)
    monkeypatch.setattr(cache, "time", clock := SimpleNamespace(time=lambda: 900, monotonic=lambda: 800, time_ns=int))
    assert read() == b"data"
    zero_bytes(path, lambda size: slice(2))
    assert read() == b"\0\0ta"
    clock.monotonic = lambda: 5
    assert read() == b"data"


def test_abandoned_partial_file_is_removed(data, image_cache):
    open_store(load_catalog(data), SIZE)
    (pixels,) = image_cache.rglob("*.pixels")
    abandoned = pixels.rename(pixels.with_name(f".{pixels.name}.0.partial"))
    open_store(load_catalog(data), SIZE)
    assert pixels.exists()
    assert not abandoned.exists()


def test_least_recently_used_entry_is_evicted(data, image_cache, monkeypatch):
    monkeypatch.setenv("ADVSTYLE_CACHE_GB", "0.000042")  # two stores of about 15 kB, and the 8 kB scan
    catalog = load_catalog(data)
    for width in (20, 21):
        open_store(catalog, (20, width)).close()
    for age, file in enumerate(sorted(image_cache.rglob("*.pixels"))):
        os.utime(file, (age, age))
    for width in (20, 22):
        open_store(catalog, (20, width)).close()
    assert sorted(file.stem[-2:] for file in image_cache.rglob("*.pixels")) == ["20", "22"]


def test_eviction_skips_entries_in_use_and_removes_old_formats(data, image_cache, monkeypatch):
    monkeypatch.setenv("ADVSTYLE_CACHE_GB", "0")
    store = open_store(load_catalog(data), SIZE)
    in_use = [*image_cache.rglob("*.pixels"), *image_cache.rglob("*.scan")]
    (image_cache / "images-v1").mkdir()
    (older := image_cache / "images-v1/a.pixels").write_bytes(b"x")
    cache.open_entry(cache.get_entry_path("masks"), 1, lambda write: write(memoryview(b"m"))).close()
    assert [path.exists() for path in (*in_use, older)] == [True, True, False]
    store.close()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_cache_path_supports_tilde_and_non_utf8_names(data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ADVSTYLE_CACHE", name := os.fsdecode(b"~/caf\xe9"))
    assert np.array_equal(open_store(load_catalog(data), SIZE).read([0])[0], make_pixels("a/cat/0.png"))
    assert list((tmp_path / name[2:]).rglob("*.pixels"))


def test_cache_errors_name_environment_variable(data, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(InputError, match="larger disk"):
        open_store(load_catalog(data), SIZE)
    monkeypatch.setenv("ADVSTYLE_CACHE_GB", "lots")
    with pytest.raises(InputError, match="ADVSTYLE_CACHE_GB"):
        open_store(load_catalog(data), SIZE)
    monkeypatch.setenv("ADVSTYLE_CACHE", str(data / "a/cat/0.png"))
    with pytest.raises(InputError, match="writable directory"):
        open_store(load_catalog(data), SIZE)


@pytest.mark.slow
def test_concurrent_processes_decode_once(data):
    script = """
import sys, time
from advstyle.data import store
from advstyle.data_pipeline import load_catalog
real = store.Scanner
store.Scanner = lambda *args: (print("decoding"), time.sleep(0.5), real(*args))[-1]
print(store.open_store(load_catalog(sys.argv[1]), (6, 8)).read([11]).sum())
"""
    command = [sys.executable, "-c", script, str(data)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    lines = sorted(line for process in processes for line in process.communicate()[0].split())
    assert lines == [str(make_pixels("b/dog/2.png").sum())] * 2 + ["decoding"]
