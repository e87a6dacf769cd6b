"""The `lockstep` command, which lies in the package beside its library."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and an ignored signal stays so through exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin/lockstep", ["lockstep", *sys.argv[1:]])
