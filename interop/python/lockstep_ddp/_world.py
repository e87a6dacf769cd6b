"""Joining the job: the world's group, and what the library must know of the interpreter."""

import faulthandler
import functools
import os
import signal
import socket
import threading

import torch
from torch.utils.dlpack import to_dlpack

from lockstep_ddp import _native

STACK_SIGNAL = signal.SIGRTMIN + 4


@functools.cache
def world() -> _native.Group:
    """All ranks. The first call is a collective, which starts MPI and the watchdog."""
    group = _native.Group.world()
    # faulthandler needs no GIL, which a stuck rank may never give up.
    faulthandler.register(STACK_SIGNAL, file=2)
    main_thread = threading.main_thread().ident or 0
    _native.host_python(main_thread, group.rank, STACK_SIGNAL)
    return group


def set_variables_from_mpi() -> None:
    """A collective: sets what torchrun would, for a script under mpirun, srun or no launcher."""
    if "RANK" in os.environ:
        return
    group = world()
    host = "127.0.0.1" if group.local_size == group.size else socket.gethostname()
    with socket.socket() as probe:
        probe.bind(("", 0))
        endpoint = bytearray(f"{host} {probe.getsockname()[1]}".encode().ljust(512))
    group.broadcast(to_dlpack(torch.frombuffer(endpoint, dtype=torch.uint8)), 0)
    address, port = endpoint.decode().split()
    os.environ.setdefault("MASTER_ADDR", address)
    os.environ.setdefault("MASTER_PORT", port)
    os.environ.update(
        RANK=str(group.rank),
        WORLD_SIZE=str(group.size),
        LOCAL_RANK=str(group.local_rank),
        LOCAL_WORLD_SIZE=str(group.local_size),
    )
