"""Blocking collectives on PyTorch's tensors, of any dtype and layout."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.utils.dlpack import from_dlpack, to_dlpack

from lockstep_ddp import _native

NATIVE_DTYPES = {
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
}
NATIVE_OPS = {
    ReduceOp.SUM: _native.ReduceOp.sum,
    ReduceOp.AVG: _native.ReduceOp.mean,
    ReduceOp.MIN: _native.ReduceOp.min,
    ReduceOp.MAX: _native.ReduceOp.max,
}
# What the library lacks is gathered, and then combined here in the order of the ranks.
COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def flat(tensor: Tensor) -> Tensor:
    """The values in a row, as bytes if the library lacks their dtype. It is a view if it can be."""
    row = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return row if row.dtype in NATIVE_DTYPES else row.view(torch.uint8)


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return flat(tensors[0]) if len(tensors) == 1 else torch.cat([flat(each) for each in tensors])


def length_of(tensor: Tensor) -> int:
    """The length of `flat(tensor)`."""
    return int(tensor.numel() if tensor.dtype in NATIVE_DTYPES else tensor.nbytes)


def unpack(op: str, row: Tensor, outputs: Sequence[Tensor]) -> None:
    """The inverse of `joined`."""
    lengths = [length_of(each) for each in outputs]
    dtypes = {each.dtype if each.dtype in NATIVE_DTYPES else torch.uint8 for each in outputs}
    if sum(lengths) != len(row) or dtypes != {row.dtype}:
        wanted = ", ".join(f"{each.dtype} {list(each.shape)}" for each in outputs)
        raise _native.Error(
            f"{op}: {len(row)} values of {row.dtype} came, which do not fit {wanted}"
        )
    for output, part in zip(outputs, row.split(lengths), strict=True):
        if output.numel() > 0 and part.data_ptr() != output.data_ptr():
            output.copy_(part.view(output.dtype).view(output.shape))


class Collectives:
    def __init__(self, group: _native.Group) -> None:
        self.group = group

    def barrier(self) -> None:
        self.group.barrier()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        row = flat(tensor)
        self.group.broadcast(to_dlpack(row), root)
        unpack("broadcast", row, [tensor])

    def all_reduce(self, tensor: Tensor, op: ReduceOp.RedOpType) -> None:
        if tensor.is_sparse:
            dense = tensor.to_dense()
            self.all_reduce(dense, op)
            tensor.copy_(dense.to_sparse(tensor.sparse_dim()))
        elif op not in NATIVE_OPS or tensor.dtype not in NATIVE_DTYPES:
            tensor.copy_(self._combine(tensor, op))
        elif tensor.dim() == 1:
            self.group.all_reduce(to_dlpack(tensor), NATIVE_OPS[op])
        else:
            row = flat(tensor)
            self.group.all_reduce(to_dlpack(row), NATIVE_OPS[op])
            unpack("all_reduce", row, [tensor])

    def reduce(self, tensor: Tensor, root: int, op: ReduceOp.RedOpType) -> None:
        if op in NATIVE_OPS and tensor.dtype in NATIVE_DTYPES:
            row = flat(tensor)
            self.group.reduce(to_dlpack(row), root, NATIVE_OPS[op])
        else:
            row = flat(self._combine(tensor, op))
        if self.group.rank == root:
            unpack("reduce", row, [tensor])

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp.RedOpType
    ) -> None:
        sizes = self._sizes_of_parts("reduce_scatter", inputs)
        if op in NATIVE_OPS and inputs[0].dtype in NATIVE_DTYPES:
            whole = to_dlpack(joined(inputs))
            own = from_dlpack(self.group.reduce_scatter(whole, NATIVE_OPS[op], 0, sizes))
        else:
            combined = self._combine(joined(inputs).view(inputs[0].dtype), op)
            own = flat(combined).split(sizes)[self.group.rank]
        unpack("reduce_scatter", own, [output])

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        unpack(
            "all_gather", from_dlpack(self.group.all_gather(to_dlpack(flat(tensor)), 0)), outputs
        )

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        whole = self.group.gather(to_dlpack(flat(tensor)), root, 0)
        if whole is not None:
            unpack("gather", from_dlpack(whole), outputs)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        whole = to_dlpack(joined(inputs)) if self.group.rank == root else None
        own = self.group.scatter(whole, root, 0, [length_of(each) for each in inputs])
        unpack("scatter", from_dlpack(own), [output])

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        sizes = self._sizes_of_parts("all_to_all", inputs)
        arrived = self.group.all_to_all(to_dlpack(joined(inputs)), 0, sizes)
        unpack("all_to_all", from_dlpack(arrived), outputs)

    def _sizes_of_parts(self, op: str, inputs: Sequence[Tensor]) -> list[int]:
        """There is a tensor for each rank, or one that they divide evenly."""
        ranks = self.group.size
        if len(inputs) == ranks:
            return [length_of(each) for each in inputs]
        if len(inputs) == 1 and inputs[0].numel() % ranks == 0:
            return [length_of(inputs[0]) // ranks] * ranks
        shapes = [list(each.shape) for each in inputs]
        raise _native.Error(f"{op}: tensors of shapes {shapes} do not divide over {ranks} ranks")

    def _combine(self, tensor: Tensor, op: ReduceOp.RedOpType) -> Tensor:
        if op not in COMBINE:
            raise _native.Error(f"the backend lockstep has no {op.name} of {tensor.dtype}")
        terms = [torch.empty_like(tensor) for _ in range(self.group.size)]
        self.all_gather(terms, tensor)
        return functools.reduce(COMBINE[op], terms)
