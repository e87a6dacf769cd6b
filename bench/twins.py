"""Runs an example on a real model beside its twin in bench/peer, from the same weights."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from contenders import ROOT, Contenders, Layout, Report, output_of


@dataclass(frozen=True)
class Case:
    """The flags go to both sides. `published` only serves the example to make the first weights."""

    example: str
    flags: Sequence[object]
    published: Sequence[object] = ()
    is_by_hand: bool = False  # Then our side is that model of bench/by_hand.


class Twins:
    def __init__(self, build: Path, layout: Layout) -> None:
        self.run = Contenders(build)
        self.layout = layout

    @functools.cached_property
    def python(self) -> str:
        return output_of(ROOT / "bench/peer/install-libraries").strip()

    def program(self, case: Case) -> list[object]:
        if case.is_by_hand:
            return [self.run.program("bench/by_hand"), "--model", case.example]
        return [self.run.program(f"examples/{case.example}")]

    def start_of(self, case: Case) -> list[object]:
        """The flags that make both sides start from the example's own first weights."""
        is_adapter = "--lora-rank" in case.flags
        if case.example == "llama" and not is_adapter:
            return []
        saved = self.run.scratch / (
            f"{case.example}-adapter" if is_adapter else f"{case.example}.safetensors"
        )
        flags = [*case.flags, *case.published, "--steps", 0, "--no-eval", "--save", saved]
        output_of(*self.program(case), *flags)
        return ["--init", saved / "adapter_model.safetensors" if is_adapter else saved]

    def lockstep(self, case: Case, *flags: object) -> Report:
        return self.run.train(self.program(case), self.layout, *case.flags, *flags)

    def torchrun(self, script: str, *flags: object) -> str:
        """The last line that the script prints."""
        launcher = self.layout.torchrun(self.python)
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(self.layout.threads)}
        return output_of(
            *launcher, ROOT / "bench/peer" / script, *flags, variables=variables
        ).splitlines()[-1]

    def pytorch(self, case: Case, *flags: object) -> Report:
        line = self.torchrun(
            "real_ddp.py", case.example, "--threads", self.layout.threads, *case.flags, *flags
        )
        return Report.parse(line, began=0)

    def pinn_errors(self) -> tuple[float, float]:
        ours = output_of(*self.layout.mpirun(), self.run.program("examples/pinn"))
        return float(ours.split()[-1]), float(self.torchrun("pinn.py"))
