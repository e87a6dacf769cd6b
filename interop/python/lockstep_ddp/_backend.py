"""The backend "lockstep" of torch.distributed. PyTorch chooses the names of its methods."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend, Work
from torch.utils.dlpack import to_dlpack

from lockstep_ddp import _native, _world
from lockstep_ddp._collectives import Collectives, flat, unpack
from lockstep_ddp._work import CollectiveWork, Outcome, TransferWork, forward_queries_to_futures

NAME = "lockstep"

Tensors = list[Tensor]
Options = Any  # One of PyTorch's classes, such as AllreduceOptions.


class LockstepBackend(Backend):
    def __init__(self, members: _native.Group) -> None:
        super().__init__(members.rank, members.size)
        self.group = members.duplicate(jobs_are_awaited=True)
        self._messages = _native.PointToPoint.of(members)
        self._call = Collectives(self.group)
        self._last_job: _native.Job | None = None
        self._job_thread: int | None = None
        self._process = os.getpid()
        atexit.register(self._at_exit)

    def getBackendName(self) -> str:
        return NAME

    def barrier(self, opts: Options) -> Work:
        return self._start(opts, [], self._call.barrier)

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        self._call.barrier()

    def broadcast(self, tensors: Tensors, opts: Options) -> Work:
        return self._each(
            opts, tensors, self._call.broadcast, tensors, [opts.rootRank] * len(tensors)
        )

    def allreduce(self, tensors: Tensors, opts: Options) -> Work:
        return self._each(
            opts, tensors, self._call.all_reduce, tensors, [opts.reduceOp.op] * len(tensors)
        )

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        return self._start(
            opts, tensors, self._call.reduce, *tensors, opts.rootRank, opts.reduceOp.op
        )

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        return self._each(opts, outputs[0], self._call.all_gather, outputs, inputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options) -> Work:
        return self._start(opts, [output], self._call.all_gather, [output], tensor)

    def allgather_coalesced(self, by_rank: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        return self._each(opts, [], self._call.all_gather, list(zip(*by_rank, strict=True)), inputs)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        return self._each(
            opts, outputs, self._call.all_gather, [[each] for each in outputs], inputs
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        parts = outputs[0] if outputs else []
        return self._start(opts, parts, self._call.gather, parts, *inputs, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        parts = inputs[0] if inputs else []
        return self._start(opts, outputs, self._call.scatter, *outputs, parts, opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        ops = [opts.reduceOp.op] * len(outputs)
        return self._each(opts, outputs, self._call.reduce_scatter, outputs, inputs, ops)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Options) -> Work:
        return self.reduce_scatter([output], [[tensor]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options
    ) -> Work:
        return self.reduce_scatter(outputs, [[each] for each in inputs], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        return self._start(opts, outputs, self._call.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, _: list[int], sizes: list[int], opts: Options
    ) -> Work:
        parts = tensor.detach().split(sizes) if sizes else [tensor]
        return self._start(opts, [output], self._call.all_to_all, [output], parts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        (tensor,) = tensors
        transfer = self._messages.send(to_dlpack(flat(tensor.detach())), peer, tag)
        return TransferWork(transfer, tensor, lambda: None)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        (tensor,) = tensors
        row = flat(tensor.detach())
        transfer = self._messages.receive(to_dlpack(row), peer, tag)
        return TransferWork(transfer, tensor, lambda: unpack("recv", row, [tensor]))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def abort(self, reason: str = "its process group was aborted") -> None:
        self.group.abort(reason)
        self._messages.abort(reason)

    def shutdown(self) -> None:
        """Lets the work in flight end."""
        atexit.unregister(self._at_exit)
        if self._last_job:
            self._last_job.wait()

    def _at_exit(self) -> None:
        """No job may outlive the interpreter."""
        if os.getpid() != self._process or not self._last_job:
            return
        if hasattr(sys, "last_value") and not self._last_job.done():
            self.abort(f"it raised {sys.last_value!r}")
        self._last_job.wait()

    def _each(
        self, opts: Options, result: Tensors, call: Callable[..., None], *lists: Sequence[Any]
    ) -> Work:
        """Makes one call for each position in the lists."""

        def calls() -> None:
            for arguments in zip(*lists, strict=True):
                call(*arguments)

        return self._start(opts, result, calls)

    def _start(
        self, opts: Options, result: Tensors, call: Callable[..., None], *arguments: Any
    ) -> Work:
        outcome = Outcome(functools.partial(call, *arguments), result)
        # A future's callback runs inside a job, and so cannot wait for a later one.
        if not opts.asyncOp or self._job_thread == threading.get_ident():
            outcome.compute()
            work = CollectiveWork(outcome, None)
            work.wait()
            return work

        def job() -> None:
            self._job_thread = threading.get_ident()
            outcome.compute()

        self._last_job = self.group.submit(job)
        return CollectiveWork(outcome, self._last_job)


def create(options: Any, _: Any) -> LockstepBackend:
    if options.timeout != dist.default_pg_timeout:
        os.environ.setdefault("LOCKSTEP_TIMEOUT", str(options.timeout.total_seconds()))
    world = _world.world()
    rank, size, store = options.group_rank, options.group_size, options.store
    if dist.is_initialized():

        def exchange(own: str) -> list[str]:
            # A group may have the name, and so the keys, of one that was destroyed.
            key = f"address {store.add(f'groups of {rank}', 1)} of"
            store.set(f"{key} {rank}", own)
            return [store.get(f"{key} {member}").decode() for member in range(size)]

        return LockstepBackend(_native.Group.subgroup(exchange))
    if (rank, size) != (world.rank, world.size):
        raise _native.Error(
            f"init_process_group: this is to be rank {rank} of {size}, but MPI has it as rank "
            f"{world.rank} of {world.size}; start the script with `lockstep run -n {size}`"
        )
    return LockstepBackend(world.duplicate(jobs_are_awaited=False))


def register() -> None:
    """PyTorch calls this, through the package's entry point, when it first meets the name."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices="cpu")
    forward_queries_to_futures()
