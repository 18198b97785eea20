"""Pascal VOC, KITTI and COCO labels, each as a list of (image file, [(class name, box), ...])."""

import contextlib
import json
import math
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import PIL.Image

import runner

SPLITS = ("train", "val", "test")
IMAGES = (".jpg", ".jpeg", ".png")
WHERE = "Clone github.com/Shenggan/BCCD_Dataset and set params.data to its BCCD folder, or see the README for others."


def splits(folder):
    """VOC's own lists; or train/, val/ and test/ folders; or else every fifth image for validation."""
    folder = Path(folder)
    if (folder / "train").is_dir():
        found = {name: read(folder / name) for name in SPLITS if name != "test" or (folder / name).is_dir()}
        found["train"] += [each for more in sorted(folder.glob("train-*")) for each in read(more)]
    elif (lists := folder / "ImageSets" / "Main").is_dir():
        known, found = {image.stem: (image, objects) for image, objects in read(folder)}, {}
        for file in (file for name in SPLITS if (file := lists / f"{name}.txt").exists() or name != "test"):
            with _naming(file):
                found[file.stem] = [known[name] for name in file.read_text("utf-8-sig").split()]
    else:
        images = read(folder)
        found = {"train": [each for at, each in enumerate(images, 1) if at % 5], "val": images[4::5]}
    if empty := [name for name in found if not found[name]]:
        raise runner.ConfigError(f"{folder} has no images for '{empty[0]}'.")
    if twice := [
        image for image, count in Counter(image for each in found.values() for image, _ in each).items() if count > 1
    ]:
        raise runner.ConfigError(f"{folder} lists {twice[0].name} twice, in one split or in two.")
    names = {name for each in found.values() for _, objects in each for name, _ in objects}
    if alike := sorted((a, b) for a in names for b in names if a < b and a.lower() == b.lower()):
        warnings.warn(f"{folder}: '{alike[0][0]}' and '{alike[0][1]}' count as two classes.", stacklevel=1)
    return found


def read(folder):
    for name, reader in (("Annotations", _voc), ("labels", _kitti), ("annotations.json", _coco)):
        if (folder / name).exists():
            return reader(folder)
    raise runner.ConfigError(f"{folder} has no Annotations/ (VOC), labels/ (KITTI) or annotations.json (COCO). {WHERE}")


def pictures(folder):
    return _files(folder, *IMAGES)


def _files(folder, *suffixes):
    return sorted(file for file in Path(folder).glob("[!.]*") if file.suffix.lower() in suffixes)


def _voc(folder):
    found, images = [], {file.stem: file for file in pictures(folder / "JPEGImages")}
    for file in _files(folder / "Annotations", ".xml"):
        with _naming(file):
            objects = [
                (each.findtext("name"), [each.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")])
                for each in ElementTree.parse(file).findall("object")
            ]
            found.append((images[file.stem], _checked(file, images[file.stem], objects)))
    return found


def _kitti(folder):
    found, images = [], pictures(folder / "images")
    files = {file.stem: file for file in _files(folder / "labels", ".txt")}
    if orphans := files.keys() - {image.stem for image in images}:
        raise runner.ConfigError(f"{files[min(orphans)]} has no image.")
    for image in images:
        with _naming(file := files.get(image.stem, folder / "labels" / f"{image.stem}.txt")):
            rows = [line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
            if odd := [row for row in rows if len(row) not in (15, 16) or not list(map(float, row[1:]))]:
                raise ValueError(f"'{' '.join(odd[0])}' is not one name and 14 or 15 numbers")
            found.append(
                (image, _checked(file, image, [(row[0], row[4:8]) for row in rows if row[0].lower() != "dontcare"]))
            )
    return found


def _coco(folder):
    with _naming(file := folder / "annotations.json"):
        data = json.loads(file.read_bytes())
        names, objects = {each["id"]: each["name"] for each in data["categories"]}, defaultdict(list)
        images = {each["id"]: folder / "images" / each["file_name"] for each in data["images"]}
        for each in (each for each in data["annotations"] if not each.get("iscrowd")):
            x, y, width, height = map(float, each["bbox"])
            objects[images[each["image_id"]]].append((names[each["category_id"]], [x, y, x + width, y + height]))
        if outside := [
            each for each in images.values() if not each.resolve().is_relative_to((folder / "images").resolve())
        ]:
            raise ValueError(f"{outside[0]} is outside images/")
        return [(image, _checked(f"{file}, {image.name}", image, objects[image])) for image in images.values()]


def _checked(place, image, objects):
    with _naming(image), PIL.Image.open(image) as opened:
        kept, (width, height) = [], opened.size
    for number, (name, edges) in enumerate(objects, 1):
        try:
            x0, y0, x1, y1 = box = list(map(float, edges))
            if not name.strip() or not all(map(math.isfinite, box)) or x1 < x0 or y1 < y0:
                raise ValueError
        except (ValueError, TypeError, AttributeError):
            raise runner.ConfigError(
                f"{place}: object {number} needs a name and a box, and has {name!r}, {edges}."
            ) from None
        if x1 == x0 or y1 == y0:
            warnings.warn(f"{place}: object {number} has no area, and is left out.", stacklevel=1)
        elif x0 >= width or y0 >= height or max(x1, y1) <= 1:
            raise runner.ConfigError(
                f"{place}: object {number}, at {box}, is not in pixels of a {width} x {height} image."
            )
        else:
            kept.append((name.strip(), box))
    return kept


@contextlib.contextmanager
def _naming(file):
    try:
        yield
    except KeyError as error:
        raise runner.ConfigError(f"{file} needs {error}, which is missing.") from None
    except (OSError, ValueError, TypeError, ElementTree.ParseError) as error:
        raise runner.ConfigError(f"Cannot read {file}: {error}") from None
