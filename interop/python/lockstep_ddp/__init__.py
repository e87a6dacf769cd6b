"""Lockstep for PyTorch scripts: the backend "lockstep", and a wrapper on Lockstep's Reducer."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lockstep_ddp._native import Error, GroupError
    from lockstep_ddp._world import set_variables_from_mpi
    from lockstep_ddp._wrapper import DistributedDataParallel

__all__ = ["DistributedDataParallel", "Error", "GroupError", "set_variables_from_mpi"]

_MODULES = {
    "DistributedDataParallel": "_wrapper",
    "Error": "_native",
    "GroupError": "_native",
    "set_variables_from_mpi": "_world",
}


def __getattr__(name: str) -> object:
    """Imports on first use, since the `lockstep` command must not wait for PyTorch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
