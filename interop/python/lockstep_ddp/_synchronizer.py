"""Hands the gradients of one module to a GradientReducer, in each backward that reaches it."""

import gc
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from lockstep_ddp import _native
from lockstep_ddp._collectives import NATIVE_DTYPES
from lockstep_ddp._gradient import Gradient, Placement

# By the id() of a wrapped parameter.
HOOKS: "weakref.WeakValueDictionary[int, Hook]" = weakref.WeakValueDictionary()


class Hook:
    """Stays on a parameter through freezing and thawing, and goes with its Synchronizer."""

    def __init__(self, owner: "Synchronizer", index: int, parameter: Tensor) -> None:
        self.owner = weakref.ref(owner)
        self.index = index
        HOOKS[id(parameter)] = self
        key, was_trainable = id(parameter), parameter.requires_grad
        parameter.requires_grad_()  # PyTorch puts no hook on a frozen tensor.
        handle = parameter.register_post_accumulate_grad_hook(self)
        parameter.requires_grad_(was_trainable)
        weakref.finalize(owner, handle.remove)
        weakref.finalize(owner, HOOKS.pop, key, None)

    def __call__(self, _: Tensor) -> None:
        if owner := self.owner():
            owner.receive(self.index)


def problem_with(name: str, tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return f"'{name}' is not initialised; run the module once first"
    if tensor.device.type != "cpu":
        return f"'{name}' is on {tensor.device}; for GPUs, use PyTorch's wrapper with NCCL"
    if tensor.dtype not in NATIVE_DTYPES or tensor.layout != torch.strided:
        return f"'{name}' is {tensor.dtype} and {tensor.layout}, which is unsupported"
    if id(tensor) in HOOKS:
        gc.collect()  # The earlier wrapper may be garbage.
    if id(tensor) in HOOKS:
        return f"'{name}' is wrapped already"
    return None


def require_no_problem(group: _native.Group, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """A collective, so that a problem on one rank raises on all."""
    problem = next(filter(None, itertools.starmap(problem_with, tensors)), None)
    culprit = torch.tensor(group.rank if problem else group.size)
    group.all_reduce(to_dlpack(culprit), _native.ReduceOp.min)
    if culprit < group.size:
        reason = problem or f"rank {int(culprit)} cannot wrap its module"
        raise _native.Error(f"DistributedDataParallel: {reason}")


class Buffers:
    """The reducer has copies of the buffers, since a module may bind a name to a new tensor."""

    def __init__(self, module: nn.Module, named: dict[str, Tensor]) -> None:
        self._places = {name: module.get_submodule(name.rpartition(".")[0]) for name in named}
        self.copies = {
            name: each.detach().clone(memory_format=torch.contiguous_format)
            for name, each in named.items()
        }

    def copy_out(self) -> None:
        self._for_each(lambda buffer, copy: copy.copy_(buffer))

    def copy_back(self) -> None:
        self._for_each(lambda buffer, copy: torch.equal(buffer, copy) or buffer.copy_(copy))

    def _for_each(self, action: Callable[[Tensor, Tensor], object]) -> None:
        for name, copy in self.copies.items():
            buffer = getattr(self._places[name], name.rpartition(".")[2])
            # One that has changed its shape, such as a cache that has grown, stays local.
            if buffer is not None and buffer.shape == copy.shape:
                action(buffer.data, copy)  # A write to `.data` leaves a retained graph valid.


class Synchronizer:
    """A pass is begin(), the hooks, and end()."""

    # Construction is a collective, so ranks number the Synchronizers that they share in one order.
    _numbers = itertools.count()

    def __init__(
        self,
        module: nn.Module,
        group: _native.Group,
        local: Collection[str],
        shares_buffers: bool,
        bucket_bytes: int,
    ) -> None:
        parameters = {name: each for name, each in module.named_parameters() if name not in local}
        buffers = {
            name: each
            for name, each in module.named_buffers()
            if shares_buffers and name not in local
        }
        require_no_problem(group, [*parameters.items(), *buffers.items()])
        self.number = next(self._numbers)
        self.synchronises = True
        self._names = list(parameters)
        self._buffers = Buffers(module, buffers)
        self._reducer = _native.GradientReducer(
            group,
            [
                (Placement(each).label(name), Placement(each).array_of(each.detach()))
                for name, each in parameters.items()
            ],
            [(name, to_dlpack(copy)) for name, copy in self._buffers.copies.items()],
            bucket_bytes,
        )
        self._buffers.copy_back()
        self._gradients: list[Gradient] = []
        for index, parameter in enumerate(parameters.values()):
            self._gradients.append(Gradient(parameter, self._reducer, index))
            if parameter.is_floating_point():
                Hook(self, index, parameter)
        self._pass_sends: bool | None = None  # None between passes.

    def begin(self, count: float | None, coming: Iterable[int]) -> None:
        """`coming` lists the parameters that are known to get a gradient."""
        if self._pass_sends is not None:
            raise _native.Error(
                "backward: another thread's backward is using the same DistributedDataParallel"
            )
        changed = [
            name
            for name, each in zip(self._names, self._gradients, strict=True)
            if not each.withdraw()
        ]
        self._pass_sends = self.synchronises
        (self._reducer.begin if self._pass_sends else self._reducer.begin_local)(count)
        if changed:
            self._reducer.fail(
                f"the gradient of '{changed[0]}' was changed while only partly synchronised. "
                "Change it after the last backward, or clear it"
            )
        for index in coming:
            self._reducer.expect(index)

    def receive(self, index: int) -> None:
        if self._pass_sends is None:
            raise _native.Error(
                f"backward: '{self._names[index]}' got a gradient from a backward that "
                "DistributedDataParallel did not see begin"
            )
        # A mean has no history, and must not pass for a constant in a second derivative.
        if torch.is_grad_enabled():
            raise _native.Error(
                f"backward: the gradient of '{self._names[index]}' is averaged, so it cannot have "
                "create_graph; use torch.autograd.grad for that"
            )
        self._gradients[index].hand_over()

    def end(self, failure: str | None) -> None:
        sends, self._pass_sends = self._pass_sends, None
        try:
            if failure:
                self._reducer.fail(failure)
            if sends:
                self._synchronise()
            else:
                self._reducer.finish_local()
        finally:
            for gradient in self._gradients:
                gradient.show()

    def _synchronise(self) -> None:
        self._buffers.copy_out()
        for gradient, mean in zip(self._gradients, self._reducer.finish(), strict=True):
            if mean is not None:
                gradient.settle(mean)
        self._buffers.copy_back()
