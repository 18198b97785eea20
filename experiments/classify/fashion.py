"""Fashion-MNIST's IDX files, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch

import runner

WHERE = "Install Debian's dataset-fashion-mnist, or download github.com/zalandoresearch/fashion-mnist's four files."


def splits(folder, held_out):
    """Training, validation and test sets, each as (images, labels)."""
    (images, labels), test = (_pair(Path(folder), name) for name in ("train", "t10k"))
    if not 0 < held_out < len(labels):
        raise runner.ConfigError(f"params.held_out is {held_out}, and there are {len(labels)} training images.")
    return (images[:-held_out], labels[:-held_out]), (images[-held_out:], labels[-held_out:]), test


def _pair(folder, name):
    images, _ = _read(folder / f"{name}-images-idx3-ubyte", (28, 28))
    labels, file = _read(folder / f"{name}-labels-idx1-ubyte", ())
    if len(labels) != len(images):
        raise runner.ConfigError(f"{file} has {len(labels)} labels for {len(images)} images.")
    if labels.max() > 9:
        raise runner.ConfigError(f"{file}: label {labels.argmax()} is {labels.max()}, and the classes are 0 to 9.")
    return images, labels.long()


def _read(plain, shape):
    file = plain if plain.is_file() else plain.with_suffix(".gz")
    if not file.is_file():
        raise runner.ConfigError(f"There is no {file}. {WHERE} Then set params.data to their folder.")
    try:
        data = file.read_bytes() if file == plain else gzip.decompress(file.read_bytes())
        magic, count, *sizes = struct.unpack_from(f">{2 + len(shape)}I", data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise runner.ConfigError(f"{file} is damaged: {error}.") from None
    body = data[8 + 4 * len(shape) :]
    if (magic, tuple(sizes)) != (0x801 + len(shape), shape) or not count or len(body) != count * math.prod(shape):
        raise runner.ConfigError(
            f"{file} is cut short, or is not an IDX file of {'28x28 images' if shape else 'labels'}."
        )
    return torch.frombuffer(bytearray(body), dtype=torch.uint8).view(count, *shape), file
