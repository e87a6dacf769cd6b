#!/usr/bin/env python3
"""Simulates the Allen-Cahn equation from random fields, and saves each start and each end.

The equation is du/dt = D laplace(u) + u - u^3, on a periodic unit square or cube. It needs numpy,
and h5py for a file that does not end in .npz.
"""

import argparse
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

DIFFUSION = 1e-3
DURATION = 2.0
STEPS = 20

Field: TypeAlias = NDArray[np.float64]


def simulate(rng: np.random.Generator, size: int, dims: int) -> tuple[Field, Field]:
    """A smooth random field and what becomes of it, by a semi-implicit spectral method."""
    waves = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(size, 1 / size)] * dims, indexing="ij")
    squares = np.sum(np.square(waves), axis=0)
    start = np.fft.ifftn(
        np.fft.fftn(rng.standard_normal([size] * dims)) / (squares + 200) ** 2
    ).real
    start *= 0.3 / start.std()
    end, dt = start, DURATION / STEPS
    for _ in range(STEPS):
        reacted = np.fft.fftn(end + dt * (end - end * end * end))
        end = np.fft.ifftn(reacted / (1 + dt * DIFFUSION * squares)).real
    return start, end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--dims", type=int, choices=[2, 3], required=True, help="fno takes 2, and unet 3"
    )
    parser.add_argument("--size", type=int, default=32, help="points along each side; default: 32")
    parser.add_argument("--samples", type=int, default=200, help="default: 200")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    pairs = np.array([simulate(rng, args.size, args.dims) for _ in range(args.samples)], np.float32)
    inputs, targets = pairs[:, :1], pairs[:, 1:]
    if args.file.suffix == ".npz":
        np.savez(args.file, inputs=inputs, targets=targets)
        return
    import h5py

    with h5py.File(args.file, "w") as file:
        for name, values in {"inputs": inputs, "targets": targets}.items():
            file.create_dataset(
                name, data=values, chunks=(1, *values.shape[1:]), compression="gzip"
            )


if __name__ == "__main__":
    main()
