"""How the wrapper learns that a backward begins, what it will reach, and that it ends or raises."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from lockstep_ddp import _native
from lockstep_ddp._synchronizer import HOOKS, Synchronizer

ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad


def node_of(root: Any) -> Any:
    """`root` is a tensor or a GradientEdge."""
    if not isinstance(root, Tensor):
        return root.node
    return torch.autograd.graph.get_gradient_edge(root).node if root.requires_grad else None


def find_parameters(roots: Sequence[Any], only: Sequence[Any]) -> dict[Synchronizer, list[int]]:
    """For each wrapper, its parameters under `roots` and, unless it is empty, in `only`."""
    wanted = {node_of(each) for each in only}
    seen = {node_of(root) for root in roots} | {None}
    unvisited = list(seen - {None})
    found = defaultdict(list)
    while unvisited:
        node: Any = unvisited.pop()
        if type(node) is ACCUMULATE_GRAD:
            hook = HOOKS.get(id(node.variable))
            if hook and (owner := hook.owner()) and (not wanted or node in wanted):
                found[owner].append(hook.index)
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                unvisited.append(child)
    return found


class ThisThread(threading.local):
    current: "Pass | None" = None


THIS_THREAD = ThisThread()


class Pass:
    """An outermost backward, with all that are nested in it."""

    def __init__(self, count: float | None = None, certain: Synchronizer | None = None) -> None:
        """`certain` takes part even if no parameter of its is reached."""
        self._count = count
        self._certain = certain
        self._members: list[Synchronizer] = []
        self._has_met = False
        self._failure: BaseException | None = None

    def run(self, backward: Callable[[], Any]) -> Any:
        """Ends every wrapper's pass, whatever happens. It raises the first failure."""
        if THIS_THREAD.current:
            raise _native.Error(
                "backward: a count belongs to a whole backward, so it cannot be given inside one"
            )
        THIS_THREAD.current = self
        result = self._attempt(backward)
        THIS_THREAD.current = None
        if self._certain:
            self._attempt(self._join, self._certain, [])
        reason = self._failure and f"{type(self._failure).__name__}: {self._failure}"
        for member in sorted(self._members, key=lambda each: each.number):
            self._attempt(member.end, reason)
        if self._failure:
            raise self._failure
        return result

    def meet(self, roots: Sequence[Any], only: Sequence[Any]) -> None:
        """Before a backward. A nested one comes too late to tell buckets what to wait for."""
        is_nested, self._has_met = self._has_met, True
        for synchronizer, coming in find_parameters(roots, only).items():
            self._join(synchronizer, [] if is_nested else coming)

    def _join(self, synchronizer: Synchronizer, coming: list[int]) -> None:
        if synchronizer not in self._members:
            with torch.no_grad():
                synchronizer.begin(self._count, coming)
            self._members.append(synchronizer)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except BaseException as error:
            self._failure = self._failure or error
            return None


class PassEngine:
    """Stands before PyTorch's engine, which still does all the work.

    Hooks alone would never hear of a backward that raises, and the other ranks would wait for it.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, roots: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
        backward = functools.partial(self._engine.run_backward, roots, *arguments, **keywords)
        if not HOOKS or not keywords.get("accumulate_grad"):
            return backward()
        only = arguments[3] if len(arguments) > 3 else keywords.get("inputs", ())

        def within(current: Pass) -> Any:
            current.meet(roots, only)
            return backward()

        if THIS_THREAD.current:
            return within(THIS_THREAD.current)
        outermost = Pass()
        return outermost.run(lambda: within(outermost))


@functools.cache
def install() -> None:
    Variable._execution_engine = PassEngine(Variable._execution_engine)
