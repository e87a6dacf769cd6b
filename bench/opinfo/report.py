"""Counts the outcomes, and prints them."""

import re
from collections import Counter, defaultdict

from .tracing import Trace

# Any other kind of outcome is a fault.
ACCEPTED = ("agree", "both refuse", "documented", "not expressible")


def listing(trace: Trace) -> str:
    """The steps, with #n for register n."""
    lines, inputs = [], iter(trace.inputs.items())
    for step in trace.steps:
        if step["op"] == "input":
            (number, x), spec = next(inputs), step["args"]
            shown = x.tolist() if 0 < x.numel() <= 6 else f"strides {list(spec['strides'])}"
            lines.append(f"#{number} = {spec['dtype']}{list(x.shape)} {shown}")
        else:
            text = ", ".join(f"{k}={v}" for k, v in step["args"].items() if v is not None)
            text = re.sub(r"\{'register': (\d+)\}", r"#\1", text)
            lines.append(f"{'' if step['records'] else 'NoGrad '}{step['op']}({text})")
    return "; ".join(lines)


class Tally:
    def __init__(self) -> None:
        self.kinds: dict[str, Counter[str]] = defaultdict(Counter)  # By suite.
        self.reasons: dict[str, Counter[str]] = defaultdict(Counter)  # By kind.
        self.failures: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)

    def add(self, suite: str, op: str, kind: str, detail: str, trace: Trace | None = None) -> None:
        self.kinds[suite][kind] += 1
        if kind in ("not expressible", "documented"):
            self.reasons[kind][detail] += 1
        elif trace and kind not in ACCEPTED:
            size = len(trace.steps) * 100 + sum(x.numel() or 5 for x in trace.inputs.values())
            self.failures[kind, f"{suite} {op}"].append((size, f"{listing(trace)}\n      {detail}"))

    def report(self, examples: int) -> int:
        """Prints the smallest `examples` of each fault, then the totals. Returns the faults."""
        for (kind, op), all_of_them in sorted(self.failures.items()):
            print(f"{kind}: {op}: {len(all_of_them)}")
            for _, text in sorted(all_of_them)[:examples]:
                print("   ", text)
        for kind in ("not expressible", "documented") if examples > 1 else ("documented",):
            print(f"{kind}:")
            for reason, count in self.reasons[kind].most_common():
                print(f"{count:8} {reason}")
        for suite, kinds in self.kinds.items():
            print(f"{suite}:", ", ".join(f"{n} {kind}" for kind, n in kinds.most_common()))
        total = sum(self.kinds.values(), Counter[str]())
        faults = total.total() - sum(total[kind] for kind in ACCEPTED)
        print(
            f"{total['agree'] + total['both refuse']} samples agree, "
            f"{total['documented']} differ as documented, {faults} differ otherwise, "
            f"and {total['not expressible']} need what Lockstep lacks"
        )
        return faults
