"""Runs the suites in PyTorch and in Lockstep. Exits with 1 on an undocumented difference."""

import argparse
import gc
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from .case import Case
from .database_cases import module_cases, opinfo_cases, ops_present_and_absent, optimizer_cases
from .differences import missing_from_docs
from .edge_cases import form_cases, pointwise_cases, row_cases, tuned_cases
from .judging import judge
from .program_cases import program_cases
from .reference import expect
from .replay import drive, write_calls
from .report import ACCEPTED, Tally
from .timing import compare_times
from .tracing import Inexpressible

VECTORS = ("avx512", "avx2", "baseline")  # The driver runs with each as LOCKSTEP_VECTORS.


def compare(suite: str, cases: Iterator[Case], driver: Path, folder: Path, tally: Tally) -> None:
    while True:
        batch, elements = [], 0
        for given in cases:
            try:
                batch.append(expect(given))
            except Inexpressible as why:
                tally.add(suite, given.op, "not expressible", str(why))
                continue
            elements += 2000 + sum(x.numel() for x in batch[-1].trace.registers)
            if elements > 10_000_000:
                break
        if not batch:
            return
        write_calls(batch, folder)
        runs = [drive(driver, folder, len(batch), vectors) for vectors in VECTORS]
        for expected, *answers in zip(batch, *runs, strict=True):
            verdicts = {answer: judge(expected, answer) for answer in set(answers)}
            outcomes = {name: verdicts[a] for name, a in zip(VECTORS, answers, strict=True)}
            bad = [name for name in VECTORS if outcomes[name][0] not in ACCEPTED]
            kind, detail = outcomes[bad[0] if bad else VECTORS[0]]
            detail += f", with {' and '.join(bad)} only" if 0 < len(bad) < len(VECTORS) else ""
            tally.add(suite, expected.case.op, kind, detail, expected.trace)


def main() -> int:
    parser = argparse.ArgumentParser("bench/opinfo/run", description=__doc__)
    parser.add_argument("--driver", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help='matches "SUITE OP"'
    )
    parser.add_argument(
        "--examples",
        type=int,
        default=1,
        metavar="N",
        help="to print of each fault. Above 1, what Lockstep lacks is listed too",
    )
    parser.add_argument("--time", action="store_true", help="compare speed, not results")
    options = parser.parse_args()
    if missing := missing_from_docs():
        sys.exit(f"docs/pytorch.md does not state these differences: {missing}")
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(100_000)  # Or else collecting takes much of the run.
    warnings.simplefilter("ignore")
    if options.time:
        with tempfile.TemporaryDirectory() as folder:
            return 1 if compare_times(options.only, options.driver.resolve(), Path(folder)) else 0
    suites = {
        "op_db": opinfo_cases(options.only),
        "module_db": module_cases(),
        "optim_db": optimizer_cases(),
        "pointwise": pointwise_cases(),
        "rows": row_cases(),
        "forms": form_cases(),
        "tuned": tuned_cases(),
        "programs": program_cases(),
    }
    tally = Tally()
    with tempfile.TemporaryDirectory() as folder:
        for suite, cases in suites.items():
            torch.manual_seed(0)
            chosen = (given for given in cases if options.only.search(f"{suite} {given.op}"))
            compare(suite, chosen, options.driver.resolve(), Path(folder), tally)
    if not tally.kinds:
        sys.exit(f"--only {options.only.pattern!r} matches no sample. The suites are {[*suites]}")
    present, absent = ops_present_and_absent()
    if options.examples > 1:
        print("absent:", *sorted(absent))
    print(f"Lockstep has {len(present)} of the {len(present | absent)} ops in op_db")
    return 1 if tally.report(options.examples) else 0


if __name__ == "__main__":
    sys.exit(main())
