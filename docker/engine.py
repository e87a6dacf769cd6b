"""Docker or Podman, through the commands that the two have in common."""

import contextlib
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Failure(Exception):
    """Its message is for the user."""


def find_engine() -> str:
    for name in filter(shutil.which, ("docker", "podman")):
        if subprocess.run([name, "info"], capture_output=True).returncode == 0:
            return name
    raise Failure("neither `docker info` nor `podman info` succeeds")


class Engine(contextlib.ExitStack):
    """On exit, removes all that it has made."""

    def __init__(self, command: str) -> None:
        super().__init__()
        self.command = shlex.split(command)
        self.prefix = f"lockstep-test-{secrets.token_hex(4)}"
        self._containers = 0
        self._removed: set[str] = set()

    def attempt(self, *words: object) -> "subprocess.CompletedProcess[str]":
        # In a session of its own, so that Ctrl-C cannot leave a container half made.
        return subprocess.run(
            [*self.command, *map(str, words)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            start_new_session=True,
        )

    def __call__(self, *words: object) -> str:
        done = self.attempt(*words)
        if done.returncode != 0:
            raise Failure(f"{shlex.join(done.args)} failed:\n{done.stdout}{done.stderr}".rstrip())
        return done.stdout.strip()

    def start(self, *words: object) -> "subprocess.Popen[str]":
        """A command that goes on, with pipes to its input and from its output."""
        process = subprocess.Popen(
            [*self.command, *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def build(self, stage: str, arguments: list[str]) -> str:
        """Returns the image."""
        image = f"localhost/{self.prefix}:{stage}"
        self.callback(self.attempt, "rmi", image)
        command = [*self.command, "build", "--force-rm", "--target", stage, "--tag", image]
        command += [f"--build-arg={argument}" for argument in arguments]
        command += ["--file", str(ROOT / "docker/Dockerfile"), str(ROOT)]
        if subprocess.run(command, stdout=sys.stderr).returncode != 0:
            raise Failure("the image could not be built")
        return image

    def create(self, kind: str, *flags: str) -> str:
        """Makes a network or a volume, and returns its name."""
        self.callback(self.attempt, kind, "rm", self.prefix)
        self(kind, "create", *flags, self.prefix)
        return self.prefix

    def reserve_container(self) -> str:
        """A name for one. It is removed before the network and the volume that it uses."""
        self._containers += 1
        name = f"{self.prefix}-{self._containers}"
        self.callback(self.remove_container, name)
        return name

    def remove_container(self, name: str) -> None:
        if name in self._removed:
            return
        # Podman removes no paused container, and gives a running one ten seconds.
        for verb in (["unpause"], ["kill"], ["rm", "--force"]):
            self.attempt(*verb, name)
        self._removed.add(name)
