import io
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

import advstyle
from advstyle import InputError
from advstyle.data_pipeline import load_catalog
from advstyle.tasks import TASKS
from advstyle.tasks.segmentation.mask_files import read_mask
from advstyle.tasks.segmentation.masks import open_masks, read_labels
from tests.tasks.synthetic import SEGMENTATION, save

pytestmark = pytest.mark.slow

Y, X = np.mgrid[:40, :48]
DISC = np.hypot(Y - 14, X - 15) < 10
BAR = (Y > 28) & (X > 20)
BINARY_MASK = DISC.astype(np.uint8)
CLASS_MASK = (DISC + 2 * BAR).astype(np.uint8)
LINE = (Y == X).astype(np.uint8)
COLORS = np.uint8([(0, 0, 0), (20, 90, 200), (230, 40, 10)])
VOC = np.uint8([(0, 0, 0), (128, 0, 0), (0, 128, 0), (224, 224, 192)])


def map_values(values, mask=CLASS_MASK):
    return np.uint8(values)[mask]


def add_isolated_pixel(mask, value):
    mask = mask.copy()
    mask[38, 2] = value
    return mask


def blur_mask(mask, radius=1.5):
    return np.asarray(Image.fromarray(mask).filter(ImageFilter.GaussianBlur(radius)))


def encode_jpeg(mask, quality):
    Image.fromarray(mask).save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def make_palette_image(mask, colors):
    image = Image.fromarray(mask)
    image.putpalette(np.uint8(colors).tobytes())
    return image


def make_rgba(color, opacity):
    return np.dstack([np.broadcast_to(np.uint8(color), (*BINARY_MASK.shape, 3)), opacity])


def write_dataset(root, masks, class_list=None):
    rng = np.random.default_rng(0)
    for number, mask in enumerate(masks):
        save(root / f"images/{number}.png", rng.integers(256, size=(*BINARY_MASK.shape, 3), dtype=np.uint8))
        suffix = "jpg" if getattr(mask, "format", "") == "JPEG" else "tif" if np.asarray(mask).dtype == "f4" else "png"
        save(root / f"masks/{number}.{suffix}", mask)
    if class_list:
        (root / ("classes.csv" if "name" in class_list else "classes.txt")).write_text(class_list)
    return root


def read_dataset(root):
    report = advstyle.check(root, task="segmentation")
    assert report.ok, report
    return report.catalog.classes, np.stack(list(read_labels(report.catalog, report.catalog.classes))), str(report)


PHOTO = np.random.default_rng(0).integers(256, size=(*BINARY_MASK.shape, 3), dtype=np.uint8)
SPECKLE = np.where(
    PHOTO[..., 0] < 8, np.abs(255 * BINARY_MASK.astype(int) - PHOTO[..., 1] % 3), 255 * BINARY_MASK
).astype(np.uint8)
BLACK_AND_WHITE = {
    "stray": add_isolated_pixel(255 * BINARY_MASK, 1),
    "speckle": SPECKLE,
    "grain": np.abs(255 * BINARY_MASK.astype(int) - PHOTO[..., 1] % 6).astype(np.uint8),
    "blurred": blur_mask(255 * BINARY_MASK),
    "wide blur": blur_mask(255 * BINARY_MASK, 2.5),
    "jpeg": encode_jpeg(255 * BINARY_MASK, 75),
    "poor jpeg": encode_jpeg(np.dstack([255 * BINARY_MASK] * 3), 20),
    "once jpeg": np.asarray(encode_jpeg(255 * BINARY_MASK, 50)),
    "0 and 1": BINARY_MASK,
    "1 bit": DISC,
    "16 bits": 65535 * BINARY_MASK.astype(np.uint16),
    "soft 16 bits": 257 * blur_mask(255 * BINARY_MASK).astype(np.uint16),
    "float": BINARY_MASK.astype(np.float32),
    "soft float": blur_mask(255 * BINARY_MASK).astype(np.float32) / 255,
    "palette": make_palette_image(1 - BINARY_MASK, [(255, 255, 255), (0, 0, 0)]),
    "black on clear": make_rgba(0, 255 * BINARY_MASK),
    "white on clear": make_rgba(255, blur_mask(255 * BINARY_MASK)),
    "cut-out": make_rgba(PHOTO, 255 * BINARY_MASK),
}


@pytest.mark.parametrize("class_list", [None, "ground\ncrack", "value,name\n0,ground\n255,crack"])
@pytest.mark.parametrize("encoding", BLACK_AND_WHITE)
def test_binary_mask_is_read_from_any_encoding(tmp_path, encoding, class_list):
    classes, labels, _ = read_dataset(
        write_dataset(tmp_path, [255 * BINARY_MASK, BLACK_AND_WHITE[encoding], 0 * BINARY_MASK], class_list)
    )
    assert classes == (["ground", "crack"] if class_list else ["0", "255"])
    assert (labels[0] == BINARY_MASK).all() and not labels[2].any() and (labels[1] != BINARY_MASK).mean() < 0.015


@pytest.mark.parametrize(
    ("masks", "class_list", "classes", "expected", "expected_message"),
    [
        ([map_values([0, 128, 255])], None, "0 128 255", CLASS_MASK, "255 is the class"),
        ([map_values([0, 128, 255])], "a\nb\nc", "a b c", CLASS_MASK, "128 is b"),
        (
            [add_isolated_pixel(map_values([0, 128, 255]), 1)],
            None,
            "0 128 255",
            add_isolated_pixel(CLASS_MASK, 255),
            "Ignored 1 pixel",
        ),
        ([map_values([0, 1, 255])], None, "0 1", map_values([0, 1, 255]), "is ignored"),
        ([map_values([0, 1, 255]), 255 * BINARY_MASK], "a\nb", "a b", map_values([0, 1, 255]), "is ignored"),
        ([map_values([0, 15, 255])], None, "0 15", map_values([0, 1, 255]), "is ignored"),
        ([np.where(BAR, 255, LINE).astype(np.uint8)] * 2, None, "0 1", np.where(BAR, 255, LINE), "is ignored"),
        (
            [add_isolated_pixel(BINARY_MASK, 255), BINARY_MASK],
            None,
            "0 1",
            add_isolated_pixel(BINARY_MASK, 255),
            "is ignored",
        ),
        ([np.uint16([0, 1, 65535])[CLASS_MASK]], None, "0 1", map_values([0, 1, 255]), "is ignored"),
        ([255 * BINARY_MASK, BINARY_MASK], "value,name\n0,a\n1,b\n255,void", "a b", 255 * BINARY_MASK, "No problems"),
        ([CLASS_MASK], "__ignore__\n_background_\nb\nc", "_background_ b c", CLASS_MASK, "No problems"),
        ([CLASS_MASK], "__ignore__\nb\nc", "b c", map_values([255, 0, 1]), "No problems"),
        ([map_values([0, 9, 255])], "0: a\n9: b\n255: c", "a b c", CLASS_MASK, "No problems"),
        (
            [make_rgba(0, 255 + 0 * BINARY_MASK), make_rgba(0, 255 * BINARY_MASK)],
            None,
            "0 255",
            1 + 0 * BINARY_MASK,
            "alpha",
        ),
        (
            [make_palette_image(CLASS_MASK, COLORS), make_palette_image(CLASS_MASK, [*VOC, *VOC + 1])],
            "a\nb\nc",
            "a b c",
            CLASS_MASK,
            "index, and not",
        ),
        (
            [make_palette_image(2 - CLASS_MASK, COLORS[::-1]), make_palette_image(BINARY_MASK, COLORS)],
            None,
            "#000000 #145ac8 #e6280a",
            CLASS_MASK,
            "palettes",
        ),
        (
            [make_palette_image(BINARY_MASK, COLORS[:2]), make_palette_image(BINARY_MASK, COLORS[::2])],
            None,
            "#000000 #145ac8 #e6280a",
            BINARY_MASK,
            "palettes",
        ),
        ([COLORS[CLASS_MASK], 0 * BINARY_MASK], None, "#000000 #145ac8 #e6280a", CLASS_MASK, "no classes.txt"),
        (
            [make_rgba(map_values([(9, 9, 9), *COLORS[1:]]), map_values([0, 255, 255]))],
            None,
            "#000000 #145ac8 #e6280a",
            CLASS_MASK,
            "",
        ),
        (
            [COLORS[CLASS_MASK]],
            "name,r,g,b\nc,230,40,10\nb,20,90,200\nVoid,0,0,0",
            "c b",
            map_values([255, 1, 0]),
            "No prob",
        ),
        ([COLORS[CLASS_MASK]], "name;color\na;black\nb;#145AC8\nc;(230, 40, 10)", "a b c", CLASS_MASK, "No problems"),
        (
            [COLORS[CLASS_MASK]],
            "# label:color_rgb:parts\na:0,0,0::\nb:20,90,200::\nc:230,40,10::",
            "a b c",
            CLASS_MASK,
            "No prob",
        ),
        ([CLASS_MASK], "name,r,g,b\na,0,0,0\nb,20,90,200\nc,230,40,10", "a b c", CLASS_MASK, "No problems"),
        ([VOC[[0, 2, 3]][CLASS_MASK]], "a\nb\nc", "a b c", map_values([0, 2, 255]), "VOC's colours"),
    ],
)
def test_label_map_is_inferred_from_all_masks(tmp_path, masks, class_list, classes, expected, expected_message):
    actual_classes, labels, report = read_dataset(write_dataset(tmp_path, masks, class_list))
    assert actual_classes == classes.split() and (labels[0] == expected).all() and expected_message in report


@pytest.mark.parametrize("mask", [COLORS[CLASS_MASK], map_values([0, 128, 255])])
def test_label_map_ignores_blended_values(tmp_path, mask):
    classes, [labels], _ = read_dataset(write_dataset(tmp_path, [blur_mask(mask, 0.6)]))
    assert (
        len(classes) == 3
        and (labels == CLASS_MASK).mean() > 0.7
        and ((labels == CLASS_MASK) | (labels == 255)).mean() > 0.995
    )


@pytest.mark.parametrize(
    ("masks", "class_list", "message"),
    [
        (
            [np.where((Y > 35) & (X < 4), 1, 255 * BINARY_MASK).astype(np.uint8), *[255 * BINARY_MASK] * 9],
            None,
            "Cannot tell whether",
        ),
        ([255 * BINARY_MASK], "a\nb\nc", "which class is 255"),
        ([COLORS[CLASS_MASK]], "a\nb\nc", "list of classes gives none"),
        ([COLORS[CLASS_MASK]], "name,r,g,b\na,0,0,0\nb,20,90,200", "no class.*\n.*#e6280a"),
        ([encode_jpeg(map_values([0, 128, 255]), 90)], None, "JPEG"),
        ([encode_jpeg(CLASS_MASK, 90)], None, "JPEG"),
        ([encode_jpeg(COLORS[CLASS_MASK], 90)], None, "JPEG"),
    ],
)
def test_train_rejects_ambiguous_masks(tmp_path, masks, class_list, message):
    with pytest.raises(InputError, match=message):
        advstyle.train(write_dataset(tmp_path / "data", masks, class_list), out=tmp_path / "run", **SEGMENTATION)


@pytest.mark.parametrize("as_stored", [True, False])
@pytest.mark.parametrize(("orientation", "quarter_turns", "width"), [(6, -1, 48), (8, 1, 40), (3, 2, 48)])
def test_mask_follows_exif_orientation(tmp_path, orientation, quarter_turns, width, as_stored):
    exif = Image.Exif()
    stored = CLASS_MASK[:, :width]
    exif[274] = orientation
    save(tmp_path / "images/a.jpg", COLORS[stored], exif=exif)
    save(tmp_path / "masks/a.png", stored if as_stored else np.rot90(stored, quarter_turns))
    _, [labels], report = read_dataset(tmp_path)
    catalog = load_catalog(tmp_path, "segmentation")
    assert (labels == np.rot90(stored, quarter_turns)).all() and ("EXIF" in report) == as_stored
    assert (open_masks(catalog, catalog.classes, labels.shape).read([0]) == labels).all()


def test_ambiguous_orientation_is_reported(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    save(write_dataset(tmp_path, [BINARY_MASK]) / "images/0.png", PHOTO, exif=exif)
    _, [labels], report = read_dataset(tmp_path)
    assert (labels == BINARY_MASK).all() and "Cannot tell whether 1 mask" in report


@pytest.mark.parametrize(
    ("trained_on", "class_list", "mask", "expected"),
    [
        (map_values([0, 1, 255]), None, 255 * BINARY_MASK, 255 * BINARY_MASK),
        (map_values([0, 1, 255]), "a\nb", 255 * BINARY_MASK, 255 * BINARY_MASK),
        (BINARY_MASK, None, 255 * BINARY_MASK, BINARY_MASK),
        (BINARY_MASK, "a\nb", blur_mask(255 * BINARY_MASK, 0.3), BINARY_MASK),
        (255 * BINARY_MASK, None, BINARY_MASK, BINARY_MASK),
        (255 * BINARY_MASK, "a\nb", BINARY_MASK, BINARY_MASK),
        (map_values([0, 128, 255]), "a\nb\nc", 255 * BINARY_MASK, 2 * BINARY_MASK),
        (map_values([0, 128, 255]), "a\nb\nc", 128 * BINARY_MASK, BINARY_MASK),
        (map_values([0, 128, 255]), "a\nb\nc", CLASS_MASK, CLASS_MASK),
        (CLASS_MASK, "a\nb\nc", 255 * BINARY_MASK, 255 * BINARY_MASK),
        (map_values([(0, 0, 0), (255, 255, 255), (255, 0, 0)]), None, 255 * BINARY_MASK, BINARY_MASK),
        (COLORS[CLASS_MASK], None, make_palette_image(BINARY_MASK, COLORS[::2]), 2 * BINARY_MASK),
    ],
)
def test_apply_stored_labels_reuses_label_map(tmp_path, trained_on, class_list, mask, expected):
    task_class = TASKS["segmentation"]
    source_catalog = load_catalog(write_dataset(tmp_path / "own", [trained_on], class_list), "segmentation")
    metadata = json.loads(
        json.dumps({"data": task_class.get_data_record(source_catalog), "classes": source_catalog.classes})
    )
    other = task_class.apply_stored_labels(
        load_catalog(write_dataset(tmp_path / "other", [mask], class_list), "segmentation"), metadata
    )
    assert (next(read_labels(other, source_catalog.classes)) == expected).all()
    assert (255 in expected) == any("is ignored" in note for note in other.warnings)


@pytest.mark.parametrize("stored", [True, False])
def test_evaluate_keeps_stored_ignore_value(scenes, segmentation_run, tmp_path, stored):
    run = shutil.copytree(segmentation_run[0], tmp_path / "run")
    metadata = json.loads((run / "run.json").read_text())
    assert metadata["data"].pop("label_map") == {"0": "ground", "1": "leaf", "2": "brick", "255": None}
    if not stored:  # as in format 1
        (run / "run.json").write_text(json.dumps(metadata))
    result = advstyle.evaluate(
        run, write_dataset(tmp_path / "data", [255 * BINARY_MASK], "ground\nleaf\nbrick"), device="cpu"
    )
    assert sum(result["scores"]["data"]["pixels"][1]) >= (~DISC).sum() >= result["scores"]["data"]["pixels"][1][0]
    assert any("is ignored" in warning for warning in result["warnings"])


def test_single_class_list_gains_background(tmp_path):
    catalog = load_catalog(write_dataset(tmp_path, [255 * BINARY_MASK] * 2, "crack\n"), "segmentation")
    assert catalog.classes == ["background", "crack"]
    assert all((labels == BINARY_MASK).all() for labels in read_labels(catalog, catalog.classes))


def test_read_mask_ignores_negative_values_and_rejects_stacks(tmp_path):
    tifffile.imwrite(tmp_path / "signed.tif", np.where(LINE, -1, CLASS_MASK.astype(np.int16)))
    assert (read_mask(tmp_path / "signed.tif").values == np.where(LINE, 255, CLASS_MASK)).all()
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([BINARY_MASK, 1 - BINARY_MASK]))
    with pytest.raises(InputError, match="several pages"):
        read_mask(tmp_path / "stack.tif")
