"""Shows Lockstep's tensors, arrays and shapes in gdb: `source lockstep_gdb.py`.

It only reads memory, so it works on a core file, and needs no debug information in the library.
For that it relies on the first members of TensorImpl and of Storage.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import gdb

VALUES_SHOWN = 16
# In the order of Dtype, each with its code for the struct module.
DTYPES = [
    ("boolean", "?"),
    ("uint8", "B"),
    ("int32", "i"),
    ("int64", "q"),
    ("float16", "e"),
    ("bfloat16", "H"),
    ("float32", "f"),
    ("float64", "d"),
]


def read(address: int, layout: str) -> tuple[int, ...]:
    memory = gdb.selected_inferior().read_memory(address, struct.calcsize(layout))
    return struct.unpack(layout, memory)


def sizes_of(shape: gdb.Value) -> list[int]:
    return [int(shape["sizes_"]["_M_elems"][dim]) for dim in range(int(shape["size_"]))]


def offsets_of(shape: list[int], strides: list[int]) -> Iterator[int]:
    """Of the elements, in row-major order."""
    for place in range(math.prod(shape)):
        offset, rest = 0, place
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            rest, index = divmod(rest, size)
            offset += index * stride
        yield offset


def element_text(address: int, dtype: str, code: str) -> str:
    (value,) = read(address, code)
    if dtype == "bfloat16":
        (value,) = struct.unpack("f", struct.pack("I", value << 16))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def array_text(array: gdb.Value) -> str:
    storage = int(array["storage_"]["_M_ptr"])
    if storage == 0:
        return "undefined"
    data, _, kind, index = read(storage, "PNii")
    device = ("cpu", "cuda")[kind] + (f":{index}" if index >= 0 else "")
    dtype, code = DTYPES[int(array["dtype_"])]
    shape = sizes_of(array["shape_"])
    heading = f"{dtype} {shape} {device}"
    if kind != 0:
        return heading

    offsets = itertools.islice(offsets_of(shape, sizes_of(array["strides_"])), VALUES_SHOWN)
    first = int(array["offset_"])
    size = struct.calcsize(code)
    values = [element_text(data + (first + offset) * size, dtype, code) for offset in offsets]
    if math.prod(shape) > VALUES_SHOWN:
        values.append("...")
    return f"{heading}: {', '.join(values)}"


def tensor_text(tensor: gdb.Value) -> str:
    impl = tensor["impl_"]["_M_ptr"]
    if int(impl) == 0:
        return "undefined"
    return array_text(impl.cast(gdb.lookup_type("lockstep::Array").pointer()).dereference())


TEXTS: dict[str, Callable[[gdb.Value], str]] = {
    "lockstep::Shape": lambda shape: str(sizes_of(shape)),
    "lockstep::Array": lambda array: "Array " + array_text(array),
    "lockstep::Tensor": lambda tensor: "Tensor " + tensor_text(tensor),
}


@dataclass
class Printer:
    text: Callable[[gdb.Value], str]
    value: gdb.Value

    def to_string(self) -> str:
        return self.text(self.value)


def find_printer(value: gdb.Value) -> Printer | None:
    if value.type.code == gdb.TYPE_CODE_REF:
        value = value.referenced_value()
    text = TEXTS.get(str(value.type.strip_typedefs().unqualified()))
    return Printer(text, value) if text else None


gdb.pretty_printers.append(find_printer)
