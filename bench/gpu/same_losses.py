"""Fails unless the first losses in two reports agree: same_losses.py OURS THEIRS TOLERANCE."""

import json
import sys
from pathlib import Path

STEPS = 5  # Later ones drift apart by rounding alone.


def first_losses(report: str) -> list[float]:
    last_line = Path(report).read_text().strip().splitlines()[-1]
    return [float(loss) for loss in json.loads(last_line)["losses"][:STEPS]]


def main() -> None:
    ours, theirs = first_losses(sys.argv[1]), first_losses(sys.argv[2])
    print(f"Lockstep: {ours}\nPyTorch:  {theirs}")
    limit = float(sys.argv[3])
    agree = all(abs(a - b) <= limit * abs(b) for a, b in zip(ours, theirs, strict=True))
    sys.exit(0 if ours and agree else 1)


if __name__ == "__main__":
    main()
