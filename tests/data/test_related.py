import itertools

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from advstyle import check
from advstyle.data import similarity
from advstyle.data.scan import scan_catalog
from advstyle.data.split import make_split
from advstyle.data_pipeline import load_catalog


def make_scene(rng):
    return Image.fromarray(rng.integers(40, 200, (7, 7, 3), np.uint8)).resize((48, 48), Image.Resampling.BICUBIC)


def add_noise(image, rng):
    return Image.fromarray((np.asarray(image) + rng.normal(0, 6, (48, 48, 3))).clip(0, 255).astype(np.uint8))


def load_images(directory, images):
    """Save `images`, a mapping from name to (scene, image). Return the catalog and each image's scene."""
    for name, (_, image) in images.items():
        (directory / name).parent.mkdir(exist_ok=True)
        image.save(directory / name)
    catalog = load_catalog(directory)
    return catalog, np.array([images[name][0] for name in catalog.names])


def load_unrelated_images(directory, pattern, scene_count, frame_count):
    rng = np.random.default_rng(0)
    images = {}
    for label, scene, frame in itertools.product(("cat", "dog"), range(scene_count), range(frame_count)):
        name = pattern.format(label=label, scene=scene, frame=frame, counter=scene * frame_count + frame)
        images[f"{label}/{name}"] = (f"{label}{scene}", make_scene(rng))
    return load_images(directory, images)


def load_videos(directory, video_count, frame_count):
    rng = np.random.default_rng(0)
    images = {}
    for label, video in itertools.product("ab", range(video_count)):
        scene = make_scene(rng)
        for _ in range(frame_count):
            images[f"{label}/{len(images)}.png"] = (f"{label}{video}", add_noise(scene, rng))
    return load_images(directory, images)


@pytest.mark.parametrize(
    "pattern",
    [
        "clip{scene}_{frame:04}.jpg",
        "{scene:05}_{frame:05}.jpg",
        "{label}{scene}_frame_{frame}.png",
        "IMG_{scene}_jpg.rf.{counter:032x}.jpg",
        "{label}_{scene}_aug{frame}.png",
        "aug_{frame}_{label}{scene}.png",
        "frame{frame:03}_{label}{scene}.png",
        "{label}{scene}_{frame}.50s.png",
        "{label}{scene}.mp4#t={frame}.5.png",
    ],
)
def test_shared_stems_stay_on_one_side(tmp_path, pattern):
    catalog, scenes = load_unrelated_images(tmp_path, pattern, 10, 4)
    split = make_split(scan_catalog(catalog), [])
    assert np.bincount(catalog.label[split.val]).tolist() == [4, 4]
    assert not set(scenes[split.train]) & set(scenes[split.val])


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [
        "IMG_{counter:04}.png",
        "{label}_{counter}.png",
        "{label} ({counter}).png",
        "n0208_{counter}.png",
        "cam{scene}_{frame}.png",
        "leaf_crop_{counter}.png",
        "crop_{counter}_{label}.png",
        "frame{counter}_cam{scene}.png",
    ],
)
def test_counters_are_not_groups(tmp_path, pattern):
    catalog, _ = load_unrelated_images(tmp_path, pattern, 2, 20)
    split = make_split(scan_catalog(catalog), [])
    assert len(split.val) == 8
    assert "related" not in split.description


@pytest.mark.slow
@pytest.mark.parametrize("video_count", [10, 2])
def test_frames_with_unrelated_names_stay_on_one_side(tmp_path, video_count):
    catalog, scenes = load_videos(tmp_path, video_count, 20)
    split = make_split(scan_catalog(catalog), [])
    assert np.bincount(catalog.label[split.val]).tolist() == [20, 20]
    assert not set(scenes[split.train]) & set(scenes[split.val])


def test_transformed_copies_stay_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    images = {}
    for label, index in itertools.product("ab", range(10)):
        scene = make_scene(rng)
        copies = [scene.rotate(15), scene.rotate(90), scene.crop((0, 2, 42, 44)), ImageOps.mirror(scene.rotate(-20))]
        for image in (scene, ImageEnhance.Brightness(scene).enhance(0.6), *copies):
            images[f"{label}/{len(images)}.png"] = (f"{label}{index}", image)
    catalog, scenes = load_images(tmp_path, images)
    split = make_split(scan_catalog(catalog), [])
    assert split.description["related"]["cluster_count"] == 20
    assert len(split.val) == 12
    assert not set(scenes[split.train]) & set(scenes[split.val])


def test_one_video_per_class_still_has_validation_images(tmp_path):
    catalog, _ = load_videos(tmp_path, 1, 30)
    assert np.bincount(catalog.label[make_split(scan_catalog(catalog), []).val]).tolist() == [3, 3]


def test_video_that_covers_its_class_is_recorded_as_separated(tmp_path):
    catalog, _ = load_unrelated_images(tmp_path, "video_{label}1_{frame}.png", 1, 20)
    split = make_split(scan_catalog(catalog), [])
    assert len(split.val) == 4
    assert split.description["related"]["separated_count"] == 40


def test_tree_search_finds_pairs_in_a_set_larger_than_a_leaf():
    rng = np.random.default_rng(0)
    scenes = [make_scene(rng) for _ in range(600)]
    thumbnails = np.stack([similarity.make_thumbnail(add_noise(scene, rng)) for scene in scenes * 2])
    pairs = similarity.find_similar_pairs(thumbnails, 0.97, transformed=False)
    assert (abs(pairs["first"] - pairs["second"]) == 600).all()
    assert len(set(pairs["first"] % 600)) >= 590


def test_restore_split_repeats_the_stored_draw(tmp_path):
    catalog, _ = load_videos(tmp_path, 10, 5)
    split = make_split(scan_catalog(catalog), [])
    stored = make_split(scan_catalog(catalog), [], seed=3)
    assert make_split(scan_catalog(catalog), [], 0, stored.description).val.tolist() == stored.val.tolist()
    assert stored.val.tolist() != split.val.tolist()


def test_constant_group_column_is_reported(tmp_path):
    catalog, _ = load_unrelated_images(tmp_path, "{counter}.png", 2, 2)
    rows = [f"{name},{name[:3]},7" for name in catalog.names]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,lot", *rows]))
    assert [finding.kind for finding in check(tmp_path / "list.csv", group="lot").findings] == ["unused-group-column"]
    assert not check(tmp_path / "list.csv").findings
