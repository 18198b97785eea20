"""Middlebury's stereo sets as (image, depth, whether that depth is metric). Unknown depth is 0."""

import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytorch_lightning as pl
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import runner

WHERE = (
    "From vision.middlebury.edu/stereo, unpack the quarter-size 2014 training sets and their ground truth into "
    "2014/, and optionally the 2005 and 2006 sets into 2005-2006/. Then set params.data to the folder above them."
)


def scene(folder):
    """MotorcycleE is Motorcycle under another exposure, and ArtL is 2005's Art."""
    return re.sub(r"(?<=[a-z])[ELP]$", "", folder.name)


def read(folder):
    is_metric = folder.parent.name == "2014"
    image, disparity = (
        _pixels(folder / name) for name in (("im0.png", "disp0GT.pfm") if is_metric else ("view1.png", "disp1.png"))
    )
    if image.ndim != 3 or image.shape[:2] != disparity.shape:
        raise runner.ConfigError(
            f"{folder}: the image has shape {tuple(image.shape)}, and its disparity {tuple(disparity.shape)}."
        )
    scale, offset = _calibration(folder / "calib.txt") if is_metric else (1, 0)
    known = disparity.isfinite() & (disparity > 0)
    if not known.any():
        raise runner.ConfigError(f"{folder}: no pixel has a known disparity.")
    return image[..., :3].permute(2, 0, 1) / 255, torch.where(known, scale / (disparity + offset), 0), is_metric


def _pixels(file):
    try:
        return torch.from_numpy(np.array(PIL.Image.open(file), np.float32))  # Pillow turns a PFM's rows upright
    except (OSError, ValueError) as error:
        raise runner.ConfigError(f"Cannot read {file}: {error}") from None


def _calibration(file):
    """The focal length times the baseline in metres, and the offset between the cameras' centres."""
    try:
        pairs = (line.partition("=") for line in file.read_text("utf-8-sig").splitlines())
        values = {key.strip(): value.strip(" [") for key, _, value in pairs}
        return float(values["cam0"].split()[0]) * float(values["baseline"]) / 1000, float(values["doffs"])
    except (OSError, KeyError, ValueError, IndexError) as error:
        raise runner.ConfigError(f"Cannot read cam0, baseline and doffs from {file}: {error!r}.") from None


class Scenes(Dataset):
    def __init__(self, folders, size, augment):
        distinct = {
            each[0].numpy().tobytes(): each for each in map(read, folders)
        }  # some differ only in their right view
        self.samples, self.size, self.augment = list(distinct.values()), size, augment
        # The few metric scenes count for more than the others.
        self.samples += [each for each in self.samples if each[2]] * 2 * augment

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        image, depth, is_metric = self.samples[index]
        if self.augment:
            part, flip = 0.7 + 0.3 * torch.rand(()).item(), [-1] * (torch.rand(()).item() < 0.5)
            starts = [(side - int(side * part), int(side * part)) for side in depth.shape]
            window = [slice(start := int(torch.randint(room + 1, ())), start + length) for room, length in starts]
            image, depth = image[:, *window].flip(flip) * (0.8 + 0.4 * torch.rand(3, 1, 1)), depth[*window].flip(flip)
        image = F.interpolate(image[None], self.size, mode="bilinear", antialias=True)[0]
        return image, F.interpolate(depth[None, None], self.size, mode="nearest-exact")[0, 0], is_metric


class Middlebury(pl.LightningDataModule):
    def __init__(self, root, size, val, test, loaders):
        super().__init__()
        folders = sorted(each for each in Path(root).glob("20*/*") if each.is_dir())
        metric = [each for each in folders if each.parent.name == "2014"]
        if missing := sorted({*val, *test} - set(map(scene, metric))):
            raise runner.ConfigError(f"{root}/2014 has no scene {', '.join(missing)}. {WHERE}")
        if both := sorted({*val} & {*test}):
            raise runner.ConfigError(f"{both[0]} is both a validation and a test scene.")
        self.loaders = loaders
        self.train_set = Scenes([each for each in folders if scene(each) not in (*val, *test)], size, augment=True)
        self.val_set, self.test_set = (
            Scenes([each for each in metric if scene(each) in names], size, augment=False) for names in (val, test)
        )

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=8, shuffle=True, drop_last=True, num_workers=self.loaders)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=4)

    def test_dataloader(self):
        return DataLoader(self.test_set, batch_size=4)
