"""Writes fixtures/ with the reference writers. Needs PyTorch, NumPy and safetensors."""

import gzip
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "fixtures"
COUNTING = np.arange(6).reshape(2, 3)


def extremes(dtype):
    return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)


def write_safetensors():
    counting = torch.from_numpy(COUNTING)
    names = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    native = {name: counting.to(getattr(torch, name), copy=True) for name in names}
    native |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), 'é "\n': torch.ones(1)}
    save_file(native, FOLDER / "native.safetensors", {"format": "pt"})

    narrow = ["int8", "int16", "uint16", "uint32"]
    widened = {name: torch.from_numpy(extremes(name)) for name in narrow}
    save_file(widened, FOLDER / "widened.safetensors")
    save_file({"weight": counting.to(torch.float8_e4m3fn)}, FOLDER / "float8.safetensors")


def write_npy():
    for name in ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]:
        np.save(FOLDER / f"{name}.npy", COUNTING.astype(name))
    for name in ["int8", "int16", "uint16", "uint32", "uint64"]:
        np.save(FOLDER / f"{name}.npy", extremes(name))
    np.save(FOLDER / "scalar.npy", np.float32(2.5))
    np.save(FOLDER / "empty.npy", np.zeros(0, np.float32))
    np.save(FOLDER / "big_endian.npy", COUNTING.astype(">f8"))
    np.save(FOLDER / "fortran.npy", np.asfortranarray(np.arange(24, dtype=">i2").reshape(2, 3, 4)))
    np.save(FOLDER / "object.npy", np.array([{}]))
    np.save(FOLDER / "complex.npy", np.ones(1, np.complex64))
    np.save(FOLDER / "structured.npy", np.zeros(1, [("x", "f4")]))
    for major in [2, 3]:
        with (FOLDER / f"version{major}.npy").open("wb") as file:
            np.lib.format.write_array(file, COUNTING.astype("f4"), (major, 0))


def write_idx():
    """IDX has no reference writer, so this follows its description."""
    for name, code in {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}.items():
        values = COUNTING if name == "u1" else COUNTING - 2
        header = struct.pack(">xxBBII", code, 2, *values.shape)
        (FOLDER / f"{name}.idx").write_bytes(header + values.astype(f">{name}").tobytes())
    (FOLDER / "u1.idx.gz").write_bytes(gzip.compress((FOLDER / "u1.idx").read_bytes(), mtime=0))


write_safetensors()
write_npy()
write_idx()
