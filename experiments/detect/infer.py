"""Draw a trained run's detections on a folder of images, and write them as KITTI labels."""

import argparse
import sys
from pathlib import Path

import images
import labels
import torch
from ssd import SSD

import runner


@torch.no_grad()
def infer(reference, folder, output, threshold):
    params, state = runner.read_checkpoint(reference, "net")
    net = SSD(state["_extra_state"], params["size"], params["anchors"], params["ratios"]).eval()
    net.load_state_dict(state)
    if not (files := labels.pictures(folder)):
        raise runner.ConfigError(f"{folder} has no {', '.join(labels.IMAGES)} files.")
    output.mkdir(parents=True, exist_ok=True)
    for file in files:
        pixels, scale = images.load(file, params["size"])
        found = net.detections(net(pixels[None])[0], **params["nms"] | {"threshold": threshold})
        found[:, :4] /= scale
        images.drawn(file, found, net.classes).save(output / f"{file.stem}.boxes.jpg")
        lines = [
            f"{net.classes[int(kind)].replace(' ', '_')} 0 0 0 {' '.join(f'{each:.1f}' for each in box)} 0 0 0 0 0 0 "
            f"0 {score:.3f}\n"
            for *box, kind, score in found.tolist()
        ]
        (output / f"{file.stem}.txt").write_text("".join(lines))
    print(f"Wrote the boxes of {len(files)} images to {output}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", metavar="RUN[@...]")
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--threshold", type=float, default=0.5)
    try:
        infer(**vars(parser.parse_args()))
    except runner.RunnerError as error:
        sys.exit(str(error))
