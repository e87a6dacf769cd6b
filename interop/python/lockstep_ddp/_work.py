"""The Work objects that the backend returns, each with a future."""

import datetime
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work
from torch.futures import Future

from lockstep_ddp import _native


class Outcome:
    """A result that some thread computes once. Its future holds the result or the error."""

    def __init__(self, action: Callable[[], None], result: list[Tensor]) -> None:
        self._action: Callable[[], None] | None = action
        self._result = result
        self._settled = Future()
        self.error: Exception | None = None
        # C++ would take the exception of set_exception() for a value. One from then() is an error.
        self.future = self._settled.then(lambda settled: settled.wait())

    def compute(self) -> None:
        action, self._action = self._action, None
        try:
            # Inference mode may write to any tensor, be it a parameter or an inference tensor.
            with torch.inference_mode():
                if action:
                    action()
        except Exception as error:
            self.error = error
            self._settled.set_exception(error)
        else:
            self._settled.set_result(self._result)


def await_with_timeout(future: Future, timeout: datetime.timedelta | None) -> None:
    """PyTorch gives a timeout of zero for none."""
    if not timeout:
        return
    deadline = time.monotonic() + timeout.total_seconds()
    while not future.done():
        if time.monotonic() > deadline:
            raise _native.Error(f"wait: the work is not done after {timeout.total_seconds()} s")
        time.sleep(0.001)


class CollectiveWork(Work):
    """`job` computes the outcome on the group's thread. With none, it has been computed."""

    def __init__(self, outcome: Outcome, job: _native.Job | None) -> None:
        super().__init__()
        self._outcome = outcome
        self._job = job

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        future = self._outcome.future
        await_with_timeout(future, timeout)
        if self._job and not future.done():
            self._job.wait()
        if self._outcome.error:
            raise self._outcome.error
        return True

    def get_future(self) -> Future:
        return self._outcome.future


class TransferWork(Work):
    """A send or a receive. The future's last tensor is the peer."""

    def __init__(
        self, transfer: _native.Transfer, tensor: Tensor, deliver: Callable[[], None]
    ) -> None:
        super().__init__()
        self._transfer = transfer
        self._tensor = tensor
        self._deliver = deliver
        self._lock = threading.Lock()
        self._future: Future | None = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout:
            await_with_timeout(self.get_future(), timeout)
        self._transfer.wait()
        with self._lock, torch.inference_mode():
            deliver, self._deliver = self._deliver, lambda: None
            deliver()
        return True

    def get_future(self) -> Future:
        if self._future is None:
            peer = torch.zeros((), dtype=torch.int64)

            def finish() -> None:
                self.wait()
                peer.fill_(self._transfer.wait())

            outcome = Outcome(finish, [self._tensor, peer])
            self._future = outcome.future
            threading.Thread(target=outcome.compute, daemon=True).start()
        return self._future


@functools.cache
def forward_queries_to_futures() -> None:
    """PyTorch wraps a Python backend's Work in one that passes on only wait() and get_future().

    A loop on is_completed() would never end, and a receive from any rank could not name the sender.
    """
    unknown_op = Work()._get_op_type()

    def forward(name: str, answer: Callable[[Future], Any]) -> None:
        original = getattr(Work, name)

        def query(work: Work) -> Any:
            try:
                future = work.get_future() if work._get_op_type() == unknown_op else None
            except RuntimeError:  # It is another backend's, and has no future.
                future = None
            return original(work) if future is None else answer(future)

        setattr(Work, name, query)

    forward("is_completed", lambda future: future.done())
    forward("_source_rank", lambda future: int(future.wait()[-1]))
