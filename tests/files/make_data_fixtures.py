"""Writes data/: HDF5, NetCDF-4, npz and image files, each by the library that users save it with.

"$(bench/peer/install-libraries)" tests/files/make_data_fixtures.py
"""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
from PIL import Image

DATA = Path(__file__).parent / "data"
DATA.mkdir(exist_ok=True)
counting = np.arange(24).reshape(4, 3, 2)

with h5py.File(DATA / "fields.h5", "w", userblock_size=512, libver="v110") as file:
    file["plain"] = counting.astype("f8")
    file["group/big_endian"] = counting.astype(">i2")
    file["half"] = counting.astype("f2")
    file["flags"] = counting % 2 == 1
    file["number"] = 7.5
    file["text"] = ["a", "b"]
    file["complex"] = counting * 1j
    file.create_dataset(
        "gzip",
        data=counting.astype("f4"),
        chunks=(3, 2, 2),
        compression="gzip",
        shuffle=True,
        fletcher32=True,
    )
    file.create_dataset("lzf", data=counting, compression="lzf")
    file.create_dataset("vast", (2**20, 2**20, 2**10), "f4", chunks=(1, 16, 16))

with netCDF4.Dataset(DATA / "packed.nc", "w") as file:
    file.createDimension("time", None)
    file.createDimension("x", 2)
    variable = file.createVariable("t", "i2", ("time", "x"), zlib=True, fill_value=-32767)
    variable.scale_factor, variable.add_offset = 0.5, 270.0
    variable[:] = np.ma.masked_equal([[271.5, 0], [269, 280]], 0)

arrays = {"a": counting.astype("f4"), "b": np.asfortranarray(counting.astype(">i4"))}
np.savez(DATA / "stored.npz", **arrays, notes=np.array(["text"]))
np.savez_compressed(DATA / "compressed.npz", **arrays)

rows, columns = np.mgrid[:12, :16]
colours = Image.fromarray(np.dstack([20 * rows, 15 * columns, rows * columns]).astype(np.uint8))
translucent = colours.copy()
translucent.putalpha(100)
images = {
    "rgb.jpg": (colours, {}),
    "progressive.jpg": (colours, {"progressive": True}),
    "grey.jpg": (colours.convert("L"), {}),
    "cmyk.jpg": (colours.convert("CMYK"), {}),
    "rgb.png": (colours, {}),
    "alpha.png": (translucent, {}),
    "palette.png": (colours.quantize(16), {}),
    "bits.png": (colours.convert("1"), {}),
}
for name, (image, options) in images.items():
    image.save(DATA / name, **options)
decoded = {
    name: np.array(Image.open(DATA / name).convert("RGB")).transpose(2, 0, 1) for name in images
}
np.savez_compressed(DATA / "pixels.npz", **decoded)
