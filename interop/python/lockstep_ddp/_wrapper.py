"""DistributedDataParallel on Lockstep's Reducer."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lockstep_ddp import _engine, _native, _world
from lockstep_ddp._backend import LockstepBackend
from lockstep_ddp._synchronizer import Synchronizer

# Arguments of PyTorch's wrapper that ask for what is always so here, or that only tune it.
NEEDLESS = {
    "check_reduction",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "init_sync",
    "skip_all_reduce_unused_params",
    "static_graph",
}


def members_of(process_group: dist.ProcessGroup | None) -> _native.Group:
    """A collective: a group of the same ranks, with an order of calls of its own."""
    if process_group is None or process_group is dist.group.WORLD:
        return _world.world().duplicate(jobs_are_awaited=False)
    backend = process_group._get_backend(torch.device("cpu"))
    if not isinstance(backend, LockstepBackend):
        raise _native.Error("DistributedDataParallel: a subgroup must have the backend lockstep")
    return backend.group.duplicate(jobs_are_awaited=False)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Keeps a module on the CPU the same on every rank. It takes the place of PyTorch's class.

    An outermost `loss.backward()` whose graph holds one of the module's parameters adds to `.grad`
    the mean over ranks of the passes since the last synchronisation. Which parameters a pass uses,
    and how often, may differ by rank and by step.

    It derives from PyTorch's class only because trainers test for that, and uses none of its code.
    """

    # Trainers read these.
    static_graph = find_unused_parameters = False

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        *,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        **needless: Any,
    ) -> None:
        nn.Module.__init__(self)
        if unknown := sorted(name for name in needless.keys() - NEEDLESS if needless[name]):
            raise TypeError(f"DistributedDataParallel: lockstep_ddp has no {', '.join(unknown)}")
        members = members_of(process_group)
        if dist.is_initialized() and members.size != dist.get_world_size(process_group):
            raise _native.Error(
                f"DistributedDataParallel: the group has {dist.get_world_size(process_group)} "
                f"ranks, but MPI has {members.size}; start the script with `lockstep run`"
            )
        self.module = module
        self.device_ids, self.output_device, self.dim = device_ids, output_device, dim
        self.broadcast_buffers = broadcast_buffers
        self.process_group = process_group or dist.group.WORLD
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self._synchronizer = Synchronizer(
            module,
            members,
            self.parameters_to_ignore,
            broadcast_buffers,
            int((bucket_cap_mb or 0) * 2**20),
        )
        _engine.install()

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.module(*inputs, **keywords)

    def backward(self, loss: Tensor | None, count: float, retain_graph: bool = False) -> None:
        """For uneven work: `loss` is a mean over `count` samples or tokens.

        The gradient is that of the mean over all of them, on all ranks and in all passes since the
        last synchronisation. With a count of 0 the loss is ignored, and may be None.
        """
        count = float(count)
        is_valid = math.isfinite(count) and count >= 0

        # After a mistake in the arguments this rank still takes part, to tell the others.
        def checked_backward() -> None:
            if not is_valid or (loss is None and count > 0):
                raise ValueError(f"backward: the loss is {loss}, and its count is {count}")
            if loss is not None and count > 0 and loss.requires_grad:
                loss.backward(retain_graph=retain_graph)

        _engine.Pass(count if is_valid else 0, self._synchronizer).run(checked_backward)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._synchronizer.synchronises

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._synchronizer.synchronises = value

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of a backward inside it stay local."""
        earlier, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = earlier

    def train(self, mode: bool = True) -> "DistributedDataParallel":
        nn.Module.train(self, mode)
        return self

    def join(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "join: a rank that has run out of data calls backward(None, 0) instead"
        )

    join_hook = join

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "register_comm_hook: use PyTorch's wrapper, over the backend lockstep"
        )

    def __getstate__(self) -> NoReturn:
        raise TypeError("DistributedDataParallel: save or copy its `module`, or its state_dict()")
