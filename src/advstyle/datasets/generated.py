"""Data sets that the package builds from public sources.

Three have a real domain shift, and are built from their makers' files. The demo's are the UCI handwritten digits
(Alpaydin and Kaynak) that scikit-learn ships, rendered in five styles.
"""

import csv
import hashlib
import io
import logging
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from advstyle.errors import InputError
from advstyle.files import atomic_write_path

logger = logging.getLogger(__name__)

_MAX_IMAGES_PER_CLASS = 150
_MAX_SHORT_SIDE = 256

Checkout = Callable[..., Path]
"""A function from a GitHub repository, a commit and paths to a directory that contains those paths."""

_LEAVES = (  # our class, its directory in PlantVillage, and its number in the copy of PlantDoc
    ("pepper_bacterial_spot", "Pepper__bell___Bacterial_spot", 4),
    ("pepper_healthy", "Pepper__bell___healthy", 3),
    ("potato_early_blight", "Potato___Early_blight", 12),
    ("potato_late_blight", "Potato___Late_blight", 13),
    ("tomato_bacterial_spot", "Tomato_Bacterial_spot", 21),
    ("tomato_early_blight", "Tomato_Early_blight", 18),
    ("tomato_healthy", "Tomato_healthy", 20),
    ("tomato_late_blight", "Tomato_Late_blight", 22),
    ("tomato_leaf_mold", "Tomato_Leaf_Mold", 25),
    ("tomato_mosaic_virus", "Tomato__Tomato_mosaic_virus", 23),
    ("tomato_septoria", "Tomato_Septoria_leaf_spot", 19),
    ("tomato_yellow_virus", "Tomato__Tomato_YellowLeaf__Curl_Virus", 24),
)

DIGITS_SOURCE = "ink"
DIGITS_SIZE = 32
DIGIT_STYLES = {  # the stroke color and the background color
    "ink": ((30, 30, 60), (235, 230, 220)),
    "fog": ((150, 155, 160), (205, 210, 215)),
    "night": ((5, 10, 30), (50, 65, 110)),
    "rust": ((90, 20, 10), (215, 115, 50)),
    "moss": ((30, 70, 50), (110, 170, 80)),
}

DigitStyles = dict[str, tuple[np.ndarray, np.ndarray]]


class Sample(NamedTuple):
    domain: str
    label: str
    name: str
    image: Image.Image


def _sample_names(names: Iterable[str]) -> list[str]:
    """Select a sample by hash, which is the same on every machine."""
    return sorted(names, key=lambda name: hashlib.sha256(b"0" + name.encode()).digest())[:_MAX_IMAGES_PER_CLASS]


def _list_distinct_files(root: Path, directory: str, suffix: str) -> list[str]:
    """List the files below `directory`, relative to `root`, keeping the first of any identical files."""
    names = sorted(
        path.relative_to(root).as_posix() for path in (root / directory).rglob("*") if path.suffix.lower() == suffix
    )
    first = {hashlib.sha256((root / name).read_bytes()).digest(): name for name in reversed(names)}
    return sorted(first.values())


def _read_rgb(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


def _iter_wbc_samples(checkout: Checkout) -> Iterator[Sample]:
    cell_types = ("neutrophil", "lymphocyte", "monocyte", "eosinophil")
    root = checkout("zxaoyou/segmentation_WBC", "fa9c01622f52bccb9aeb8a6f2628f564e377767d", "*Dataset*")
    for number, domain in enumerate(("jiangxi", "cellavision"), 1):
        rows = list(csv.reader((root / f"Class Labels of Dataset {number}.csv").read_text().splitlines()))
        for code, cell_type in enumerate(cell_types, 1):
            for name in _sample_names(row[0].zfill(3) for row in rows if row[1:2] == [str(code)]):
                yield Sample(domain, cell_type, name, _read_rgb(root / f"Dataset {number}/{name}.bmp"))

    root = checkout("Shenggan/BCCD_Dataset", "d272fb14cdff6e473fafeeeba32aba5f560e9e43", "BCCD")
    labels_root = checkout("dhruvp/wbc-classification", "0b22eb2084b1004d464fb5ab87adc85ab94b2079", "labels.csv")
    label_rows = csv.DictReader((labels_root / "labels.csv").read_text().splitlines())
    cell_type_by_name = {f"BloodImage_{row['Image'].zfill(5)}": row["Category"].lower() for row in label_rows}
    centers: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for file in map(root.joinpath, _list_distinct_files(root, "BCCD/Annotations", ".xml")):
        cells = [element for element in ElementTree.parse(file).iterfind("object") if element.findtext("name") == "WBC"]
        if len(cells) == 1 and cell_type_by_name.get(file.stem) in cell_types:
            corners = [[int(cells[0].findtext(f"bndbox/{axis}{end}", "")) for axis in "xy"] for end in ("min", "max")]
            centers[cell_type_by_name[file.stem]][file.stem] = np.sum(corners, axis=0) // 2
    for cell_type, by_name in centers.items():
        for name in _sample_names(by_name):
            smear = _read_rgb(root / f"BCCD/JPEGImages/{name}.jpg")
            left, top = np.clip(by_name[name] - 160, 0, np.subtract(smear.size, 320)).tolist()
            yield Sample(
                "bccd", cell_type, name, smear.crop((left, top, left + 320, top + 320))
            )  # keeps the cells' sizes


def _iter_plants_samples(checkout: Checkout) -> Iterator[Sample]:
    """A field image is the largest leaf of a photo. Duplicate photos, including mirrored ones, are dropped."""
    directories = [f"Test Data/{directory}" for _, directory, _ in _LEAVES]
    root = checkout("PasinduPramudithaJ/PlantVillage", "ce5fa21c2108f3e441c48badfa46e0fb78baf171", *directories)
    for (label, _, _), directory in zip(_LEAVES, directories, strict=True):
        for name in _sample_names(_list_distinct_files(root, directory, ".jpg")):
            yield Sample("lab", label, Path(name).name[:36], _read_rgb(root / name))

    directory = "PlantsDiseaseDetection/datasets/PlantsDisease"
    label_by_number = {number: label for label, _, number in _LEAVES}
    repository = "wuyiwen20020102/EdenScope-AI-Driven-Plant-Health-Monitor"
    root = checkout(repository, "4fe92565d66643dd52db30d26304a9ec8dcf2a41", directory)
    previous_thumbnails = np.zeros((0, 8, 8), int)
    for name in _list_distinct_files(root, directory, ".jpg"):
        box_text = (root / name.replace("/images/", "/labels/")).with_suffix(".txt").read_text()
        if not len(boxes := np.array([line.split()[:5] for line in box_text.splitlines()], float)):
            continue
        number, center, sides = np.split(boxes[boxes[:, 3:].prod(1).argmax()], [1, 3])
        if number[0] not in label_by_number or sides.min() < 0.08:
            continue
        photo = _read_rgb(root / name)
        small = np.asarray(photo.convert("L").resize((8, 8), Image.Resampling.BOX), int)
        if not any((np.abs(previous_thumbnails - view).mean((1, 2)) < 5).any() for view in (small, small[:, ::-1])):
            previous_thumbnails = np.concatenate([previous_thumbnails, small[None]])
            left, top, right, bottom = np.rint(photo.size * np.array([center - sides / 2, center + sides / 2])).flat
            yield Sample(
                "field", label_by_number[number[0]], Path(name).stem[-6:], photo.crop((left, top, right, bottom))
            )


def _iter_solar_samples(checkout: Checkout) -> Iterator[Sample]:
    """Use only the cells that ELPV's rater labeled with certainty."""
    directory = "src/elpv_dataset/data"
    root = checkout("zae-bayern/elpv-dataset", "411fd729dad19511883306aa85e52f1962cba581", directory) / directory
    cells = defaultdict(list)
    for name, rating, domain in map(str.split, (root / "labels.csv").read_text().splitlines()):
        if label := {"0.0": "functional", "1.0": "defective"}.get(rating):
            cells[domain, label].append(name)
    for (domain, label), names in cells.items():
        yield from (Sample(domain, label, Path(name).stem, _read_rgb(root / name)) for name in _sample_names(names))


def build_dataset(name: str, out: Path) -> None:
    """Download the set `name` with git, and write it atomically as the new directory `out`."""
    iter_samples, makers = BUILDERS[name]
    logger.info(f"Building {out} from {makers}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".building-", dir=out.parent) as temporary_directory:

        def fetch_checkout(repository: str, commit: str, *paths: str) -> Path:
            (directory := Path(temporary_directory, commit)).mkdir()
            url = f"https://github.com/{repository}"
            steps = (
                ["init"],
                ["remote", "add", "origin", url],
                ["sparse-checkout", "set", "--no-cone", *(f"/{path}" for path in paths)],
                ["fetch", "--depth=1", "--filter=blob:none", "origin", commit],
                ["checkout", commit],
            )
            try:
                for step in steps:
                    subprocess.run(["git", *step], cwd=directory, check=True, capture_output=True, text=True)
            except (OSError, subprocess.CalledProcessError) as error:
                cause = " ".join(str(getattr(error, "stderr", error)).split())[:300]
                raise InputError(f"Cannot fetch {url} with git: {cause}. Build {out} on another machine.") from None
            return directory

        for domain, label, stem, image in iter_samples(fetch_checkout):
            scale = min(1, _MAX_SHORT_SIDE / min(image.size))
            small = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
            (directory := Path(temporary_directory, "set", domain, label)).mkdir(parents=True, exist_ok=True)
            small.save(directory / f"{stem}.jpg", quality=92)
        Path(temporary_directory, "set").rename(out)


def render_digits() -> DigitStyles:
    """Return each style's `(N, SIZE, SIZE, 3)` images and labels. The source's digits appear in no other style."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    rng = np.random.default_rng(0)
    enlarged = [
        Image.fromarray(digit.astype("f4") / 16).resize((DIGITS_SIZE, DIGITS_SIZE), Image.Resampling.BICUBIC)
        for digit in digits.images
    ]
    strokes = np.clip(np.array(enlarged), 0, 1)[..., None]
    source_indices, target_indices = np.split(rng.permutation(len(strokes)), [1200])
    styles = {}
    for name, colors in DIGIT_STYLES.items():
        indices = source_indices if name == DIGITS_SOURCE else target_indices
        stroke, background = np.array(colors)[:, None, None, None] + rng.normal(0, 6, (2, len(indices), 1, 1, 3))
        images = (
            background
            + strokes[indices] * (stroke - background)
            + rng.normal(0, 3, (len(indices), DIGITS_SIZE, DIGITS_SIZE, 3))
        )
        styles[name] = images.clip(0, 255).astype(np.uint8), digits.target[indices]
    return styles


def write_digits(styles: DigitStyles, path: Path) -> None:
    """Write the result of `render_digits` as a parquet file."""
    rows = []
    for name, (images, labels) in styles.items():
        for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            buffer = io.BytesIO()
            Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
            rows.append(
                {"image": {"bytes": buffer.getvalue(), "path": f"{index}.png"}, "domain": name, "label": str(label)}
            )
    with atomic_write_path(path) as temporary_path:
        pq.write_table(pa.Table.from_pylist(rows), temporary_path)


BUILDERS = {
    "wbc": (_iter_wbc_samples, "Zheng et al. (GPL-3) and BCCD (MIT)"),
    "plants": (_iter_plants_samples, "PlantVillage (Hughes and Salathé) and PlantDoc (Singh et al.)"),
    "solar": (_iter_solar_samples, "ELPV, by ZAE Bayern (CC BY-NC-SA: no commercial use)"),
}
