"""One parameter's `.grad`, between PyTorch and the GradientReducer."""

import weakref

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from lockstep_ddp import _native


class Placement:
    """The order of a tensor's dimensions in memory, so that channels-last is never rearranged."""

    def __init__(self, tensor: Tensor) -> None:
        dims = range(tensor.dim())
        self._order = (
            None if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True)
        )
        self._inverse = self._order and [self._order.index(dim) for dim in dims]

    def label(self, name: str) -> str:
        """The name, and whatever else the ranks must agree on that the array does not show."""
        return f"{name}, in order {self._order}" if self._order else name

    def array_of(self, tensor: Tensor) -> "_native.Capsule":
        return to_dlpack(tensor.permute(self._order) if self._order else tensor)

    def tensor_of(self, array: "_native.Capsule") -> Tensor:
        tensor = from_dlpack(array)
        return tensor.permute(self._inverse) if self._order else tensor


class Gradient:
    """It has two parts: the settled one, which earlier synchronisations gave all ranks, and this
    rank's local gradient since, which the GradientReducer accumulates.

    Between passes `.grad` shows both. During one it is None, so that PyTorch puts each new gradient
    there as it is, with no copy and no addition.
    """

    def __init__(self, parameter: Tensor, reducer: _native.GradientReducer, index: int) -> None:
        self.parameter = parameter
        self._placement = Placement(parameter)
        self._reducer = reducer
        self._index = index
        self._settled: Tensor | None = None
        self._shown: Tensor | None = None  # `.grad`, while it includes a local gradient.
        self._shown_version = 0
        self._borrowed: weakref.ref[torch.UntypedStorage] | None = None
        if parameter.grad is not None:  # That was never synchronised.
            self._set_local(self._take())
            self.show()

    def withdraw(self) -> bool:
        """Before a pass: empties `.grad`, and passes on what the user has done to it.

        Returns False for a change to both parts, since the settled one must not be averaged again.
        """
        is_understood = self._absorb(self._take())
        storage = self._borrowed() if self._borrowed else None
        if storage is not None:  # The reducer will reuse this memory, so its users move to a copy.
            storage._swap_data_ptr_(storage.clone())
        self._borrowed = None
        return is_understood

    def hand_over(self) -> None:
        """Moves what PyTorch has just put in `.grad` to the reducer."""
        grad = self._take()
        if grad is not None:
            self._reducer.add(self._index, self._placement.array_of(grad))

    def settle(self, mean: "_native.Capsule") -> None:
        if self._settled is None:
            self._settled = self._borrow(mean)
        else:
            self._settled.add_(self._placement.tensor_of(mean))

    def show(self) -> None:
        """After a pass: fills `.grad` again."""
        local = self._reducer.local_gradient(self._index)
        if local is None:
            self.parameter.grad, self._settled = self._settled, None
            return
        total = (
            self._borrow(local) if self._settled is None else self._settled + self._borrow(local)
        )
        shown: Tensor = total.to(self.parameter.dtype)
        self.parameter.grad = self._shown = shown
        self._shown_version = shown._version

    def _absorb(self, grad: Tensor | None) -> bool:
        shown, self._shown = self._shown, None
        if shown is None:
            self._settled = grad
        elif shown._version == self._shown_version and grad is shown:
            pass
        elif grad is None or not grad.any():  # This is zero_grad(), with set_to_none or without.
            self._settled = grad
            self._set_local(None)
        elif self._settled is None or not self._settled.any():
            self._set_local(grad)
        else:
            return False
        return True

    def _take(self) -> Tensor | None:
        grad, self.parameter.grad = self.parameter.grad, None
        return grad if grad is None or grad.layout == torch.strided else grad.to_dense()

    def _set_local(self, grad: Tensor | None) -> None:
        array = None if grad is None else self._placement.array_of(grad)
        self._reducer.set_local_gradient(self._index, array)

    def _borrow(self, array: "_native.Capsule") -> Tensor:
        tensor = self._placement.tensor_of(array)
        self._borrowed = weakref.ref(tensor.untyped_storage())
        return tensor
