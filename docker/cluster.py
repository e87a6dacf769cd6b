"""Containers that run `lockstep run`, on a network with no route out, with a volume in common."""

import json
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from engine import Engine, Failure

COORDINATOR = "node0"


class Node:
    def __init__(self, engine: Engine, image: str, host: str, container: str) -> None:
        self._engine = engine
        self._image = image
        self.host = host
        self.container = container
        self._waiter = engine.start("wait", container)
        self._exit_code: int | None = None

    def exit_code(self) -> int | None:
        if self._exit_code is None and self._waiter.poll() is not None:
            self._exit_code = int(self._waiter.communicate()[0] or -1)
        return self._exit_code

    def address(self) -> str:
        template = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
        return self._engine("inspect", "--format", template, self.container)

    def log(self) -> str:
        done = self._engine.attempt("logs", self.container)
        return done.stdout + done.stderr

    def worlds(self) -> list[int]:
        """The number of ranks at each start and restart that this node has heard of."""
        return [int(ranks) for ranks in re.findall(r"starting (\d+) rank", self.log())]

    def pause(self) -> None:
        self._engine("pause", self.container)

    def resume(self) -> None:
        self._engine("unpause", self.container)

    def cut_off(self) -> None:
        """All that it sends vanishes, and nobody is told."""
        self._tc("replace", "pfifo", "limit", "0")

    def slow_down(self, rate: str) -> None:
        self._tc("replace", "tbf", "rate", rate, "burst", "64kb", "latency", "100ms")

    def mend_link(self) -> None:
        self._tc("delete")

    def _tc(self, verb: str, *queue: str) -> None:
        # From a second container, so that the node itself needs no privilege.
        self._engine(
            *("run", "--rm", "--network", f"container:{self.container}"),
            *("--user", "0", "--cap-add", "NET_ADMIN", self._image),
            *("tc", "qdisc", verb, "dev", "eth0", "root", *queue),
        )


class Cluster:
    def __init__(self, engine: Engine, image: str, mounts: Sequence[str], patience: float) -> None:
        self._engine = engine
        self._image = image
        self._patience = patience
        self._network = engine.create("network", "--internal")
        self._mounts = ["--volume", engine.create("volume") + ":/job", "--workdir", "/job", *mounts]
        self._command: list[object] = []
        self._started = 0
        self.nodes: list[Node] = []
        # Containers get it by name, so that it is in no command line.
        os.environ["LOCKSTEP_TOKEN"] = secrets.token_hex(32)
        self._observer = engine.start(*self._offline(), "--interactive", image, "sh")
        self._ask("true")

    def run_alone(self, *command: object, image: str = "", flags: Sequence[str] = ()) -> None:
        self._engine(*self._offline(), *flags, image or self._image, *command)

    def start_job(self, size: int, *launch: object) -> None:
        """`launch` is the rest of the command line of `lockstep run`."""
        self.remove_nodes()
        endpoint = ("--rdzv-endpoint", f"{COORDINATOR}:29400")
        self._command = ["lockstep", "run", "--nproc-per-node", 1, *endpoint, *launch]
        self._started = 0
        for _ in range(size):
            self.add_node()

    def add_node(self) -> Node:
        host, container = f"node{self._started}", self._engine.reserve_container()
        flags = ["--name", container, "--hostname", host, "--network", self._network]
        flags += [f"--env={name}" for name in os.environ if name.startswith("LOCKSTEP_")]
        if host != COORDINATOR:
            flags += ["--add-host", f"{COORDINATOR}:{self._coordinator_address}"]
        self._engine("run", "--detach", *flags, *self._mounts, self._image, *self._command)
        self._started += 1
        self.nodes.append(Node(self._engine, self._image, host, container))
        if host == COORDINATOR:
            self._coordinator_address: str = self.nodes[-1].address()
        return self.nodes[-1]

    def kill(self, node: Node) -> None:
        self._engine.remove_container(node.container)
        self.nodes.remove(node)

    def ask_to_stop(self) -> None:
        self._engine("kill", "--signal", "TERM", *(node.container for node in self.nodes))

    def remove_nodes(self) -> None:
        for node in list(self.nodes):
            self.kill(node)

    def read_json(self, name: str) -> Any:
        text = self._ask(f"cat {name}")
        if not text:
            raise Failure(f"the program did not write {name}")
        return json.loads(text)

    def digest(self, name: str) -> str:
        return self._ask(f"sha256sum <{name}") or f"no {name}"

    def finished_steps(self) -> int:
        """By the last line of the metrics. It is 0 while that line is being written."""
        found = re.match(r'{"step":(\d+),', self._ask("tail -n 1 metrics/metrics.jsonl"))
        return int(found[1]) + 1 if found else 0

    def saved_step(self) -> int:
        text = self._ask('cat "$(ls -d states/step-* | tail -n 1)/manifest.json"')
        return int(json.loads(text)["step"]) if text else 0

    def wait_until(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._patience
        while not condition():
            if time.monotonic() > deadline:
                raise Failure(f"waited {self._patience:g} s for {what}")
            time.sleep(0.1)

    def exit_codes(self) -> list[int | None]:
        return [node.exit_code() for node in self.nodes]

    def _offline(self) -> list[str]:
        return ["run", "--name", self._engine.reserve_container(), "--network=none", *self._mounts]

    def _ask(self, command: str) -> str:
        """The output of a shell command on the volume, without its line ends."""
        questions, answers = self._observer.stdin, self._observer.stdout
        assert questions and answers
        print(f"{{ {command}; }} 2>/dev/null | tr -d '\\n'; echo", file=questions, flush=True)
        if not (line := answers.readline()):
            raise Failure(f"a shell could not run in {self._image}")
        return line.strip()
