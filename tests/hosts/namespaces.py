"""A set of Linux namespaces, and the processes in it."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, TypeVar

KINDS = ("--net", "--mount", "--uts", "--ipc")

# Its input closes when its owner does, even by SIGKILL. It then ends whatever was started inside.
HOLDER = """
echo ready
read -r _
for process in /proc/[0-9]*; do
  pid=${process#/proc/}
  if [ "$pid" != $$ ] && [ "$process/ns/net" -ef /proc/$$/ns/net ]; then kill -KILL "$pid"; fi
done
"""

Self = TypeVar("Self", bound="Namespaces")


class Namespaces:
    def __init__(self) -> None:
        self._holder = subprocess.Popen(
            ["unshare", *KINDS, "sh", "-c", HOLDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if not (self._holder.stdout and self._holder.stdout.readline()):
            self._holder.communicate()
            raise RuntimeError("unshare could not make the namespaces of a host")
        self.holder = self._holder.pid
        self._identity = Path(f"/proc/{self.holder}/ns/net").readlink()
        self._started: list[subprocess.Popen[str]] = []

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for process in self._started:
            with process:  # Closes its pipes.
                process.kill()
        self._holder.communicate()

    def command(self, *words: object, cwd: Path | None = None) -> list[str]:
        """A command line that becomes `words` inside, with the same pid."""
        enter = ["nsenter", f"--target={self.holder}", *KINDS]
        return [*enter, "env", f"--chdir={cwd or Path.cwd()}", *map(str, words)]

    def start(self, *words: object, **options: Any) -> "subprocess.Popen[str]":
        """Takes the options of Popen."""
        options = {"stdin": subprocess.DEVNULL, "text": True, **options}
        command = self.command(*words, cwd=options.pop("cwd", None))
        self._started.append(subprocess.Popen(command, **options))
        return self._started[-1]

    def run(self, *words: object, **options: Any) -> "subprocess.CompletedProcess[str]":
        """Takes the options of subprocess.run, and captures the output."""
        options = {"stdin": subprocess.DEVNULL, "timeout": 120, **options}
        command = self.command(*words, cwd=options.pop("cwd", None))
        return subprocess.run(command, capture_output=True, text=True, **options)

    def check(self, *words: object, **options: Any) -> str:
        """Returns the output of a command that must succeed."""
        done = self.run(*words, **options)
        if done.returncode != 0:
            raise RuntimeError(f"{shlex.join(map(str, words))}: {done.stdout}{done.stderr}")
        return done.stdout

    def ip(self, *commands: str) -> None:
        self.check("ip", "-batch", "-", stdin=None, input="\n".join([*commands, ""]))

    def pids(self, name: str | None = None) -> list[int]:
        """The live processes inside, or those whose program has this name."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # It has ended, or belongs to someone else.
                inside = (process / "ns/net").readlink() == self._identity
                if inside and name in (None, (process / "exe").readlink().name):
                    found.append(int(process.name))
        return sorted(pid for pid in found if pid != self.holder)

    def signal_all(self, number: signal.Signals) -> None:
        signalled: set[int] = set()
        while pids := set(self.pids()) - signalled:  # One may have forked meanwhile.
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            signalled |= pids

    def kill(self) -> None:
        """Ends every process, before any can react to the end of another. New ones may start."""
        self.signal_all(signal.SIGSTOP)
        while self.pids():
            self.signal_all(signal.SIGKILL)
            time.sleep(0.005)
