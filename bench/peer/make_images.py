"""Writes Fashion-MNIST as folders of JPEG files, which stand in for photographs.

They get grain, as photographs have. In a flat background one rounding error turns thousands of
equal activations on or off together, and two runs of PyTorch itself then part by 0.005 in 5 steps.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from workloads import fashion_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--count", type=int, default=640, help="for training; default: 640")
args = parser.parse_args()
rng = np.random.default_rng(0)
for name, split, count in [("train", "train", args.count), ("val", "t10k", args.count // 4)]:
    images, labels = fashion_mnist(None, split)
    for number in range(count):
        folder = args.folder / name / f"class {labels[number]}"
        folder.mkdir(parents=True, exist_ok=True)
        grey = Image.fromarray((255 * images[number, 0]).byte().numpy()).resize((300, 260))
        pixels = np.array(ImageOps.colorize(grey, "navy", "ivory"))
        grain = rng.integers(0, 64, pixels.shape)
        Image.fromarray((0.75 * pixels + grain).astype(np.uint8)).save(folder / f"{number}.jpg")
