"""What test-cluster does to a job, and what the job must do then.

The faults all strike one run, which has no end until the last trial gives it one. So they cannot
come too late, however fast the program is, and one comparison at the end covers them all.
"""

from collections.abc import Callable, Sequence

from cluster import Cluster, Node
from engine import Failure

SIZE = 3
SHARDS = SIZE + 1
SHORT_RUN = 10
STEPS_BETWEEN_STATES = 5

# It returns what happened, or raises Failure.
Trial = Callable[[], str]


class Trials:
    def __init__(
        self, cluster: Cluster, program: Sequence[str], tolerance: float | None, slow_rate: str
    ) -> None:
        self.cluster = cluster
        self.tolerance = tolerance
        self.slow_rate = slow_rate
        self.plain = [*program, "--no-eval", "--schedule", "constant"]
        self.exact = [*self.plain, *(["--shards", str(SHARDS)] if tolerance is None else [])]
        self.saving = ["--checkpoint-dir", "states", "--checkpoint-every", STEPS_BETWEEN_STATES]

    def in_order(self) -> list[tuple[str, Trial]]:
        return [
            ("Train", self.train),
            ("Compare with one process", self.compare),
            ("Start an elastic run", self.start_endless_run),
            ("Kill a container", self.kill),
            ("Replace it", self.add),
            ("Pause one, then wake it", lambda: self.lose_and_regain(Node.pause, Node.resume)),
            ("Cut one off, then mend", lambda: self.lose_and_regain(Node.cut_off, Node.mend_link)),
            (f"Slow one to {self.slow_rate}", self.slow),
            ("Add a container", self.add),
            ("Kill the coordinator", self.kill_coordinator),
            ("Cut off each that is left", self.cut_off_each),
            ("Start again, and compare", self.restart_and_compare),
        ]

    def train(self) -> str:
        return self.run_to_the_end("plain", *self.plain, "--steps", SHORT_RUN)

    def compare(self) -> str:
        self.run_to_the_end("exact", *self.exact, "--steps", SHORT_RUN)
        return self.compare_with_one_process("exact", SHORT_RUN)

    def start_endless_run(self) -> str:
        elastic = ("--nnodes", f"2:{SIZE + 1}", "--rdzv-conf", "rejoin_timeout=3600")
        self.cluster.start_job(SIZE, *elastic, *self.exact, *self.saving, "--steps", 10**9)
        return self.await_state(SIZE)

    def kill(self) -> str:
        self.cluster.kill(self.cluster.nodes[-1])
        return self.await_state(len(self.cluster.nodes))

    def add(self) -> str:
        self.cluster.add_node()
        return self.await_state(len(self.cluster.nodes))

    def lose_and_regain(
        self, harm: Callable[[Node], None], cure: Callable[[Node], None], index: int = 1
    ) -> str:
        victim, size = self.cluster.nodes[index], len(self.cluster.nodes)
        harm(victim)
        without = self.await_state(size - 1)
        cure(victim)
        return f"{without}, then {self.await_state(size)}"

    def slow(self) -> str:
        """A slow machine is not a lost one."""
        victim, size = self.cluster.nodes[1], len(self.cluster.nodes)
        victim.slow_down(self.slow_rate)
        goal = self.cluster.state().step + 3 * STEPS_BETWEEN_STATES

        def has_gone_on() -> bool:
            state = self.cluster.state()
            if state.ranks != size:
                raise Failure(f"{state.ranks} ranks of {size} saved step {state.step}")
            return state.step >= goal

        self.cluster.wait_until(f"step {goal}", has_gone_on)
        victim.mend_link()
        return f"all {size} ranks went on to step {goal}"

    def kill_coordinator(self) -> str:
        self.cluster.kill(self.cluster.nodes[0])
        return self.await_state(len(self.cluster.nodes))

    def cut_off_each(self) -> str:
        """One of them is the new coordinator."""
        for index in range(len(self.cluster.nodes)):
            result = self.lose_and_regain(Node.cut_off, Node.mend_link, index)
        return f"at last {result}"

    def restart_and_compare(self) -> str:
        self.cluster.remove_nodes()
        steps = self.cluster.state().step + STEPS_BETWEEN_STATES
        replicas = self.run_to_the_end("resumed", *self.exact, *self.saving, "--steps", steps)
        return f"{replicas}; {self.compare_with_one_process('resumed', steps)}"

    def await_state(self, ranks: int) -> str:
        """Only training that has gone on can save a later step."""
        before = state = self.cluster.state()

        def has_gone_on() -> bool:
            nonlocal state
            for node in self.cluster.nodes:
                if node.exit_code() is not None:
                    raise Failure(f"{node.host} exited with {node.exit_code()}")
            state = self.cluster.state()
            return state.ranks == ranks and state.step > before.step

        self.cluster.wait_until(f"{ranks} ranks to save a step after {before.step}", has_gone_on)
        return f"{ranks} ranks saved step {state.step}"

    def run_to_the_end(self, name: str, *command: object) -> str:
        outputs = ("--report", f"{name}.json", "--save", f"{name}.safetensors")
        self.cluster.start_job(SIZE, "--nnodes", SIZE, "--max-restarts", 0, *command, *outputs)
        self.cluster.wait_until("the run to end", lambda: None not in self.cluster.exit_codes())
        if any(codes := self.cluster.exit_codes()):
            raise Failure(f"the exit codes are {codes}")
        checksums = self.cluster.read_json(f"{name}.json")["parameter_checksums"]
        if checksums != checksums[:1] * SIZE:
            raise Failure(f"expected {SIZE} equal checksums of the replicas, not {checksums}")
        return f"{SIZE} identical replicas"

    def compare_with_one_process(self, name: str, steps: int) -> str:
        outputs = ("--report", "alone.json", "--save", "alone.safetensors")
        self.cluster.run_alone(*self.exact, "--steps", steps, *outputs)
        ours, theirs = (self.cluster.read_json(f"{run}.json")["losses"] for run in (name, "alone"))
        if len(ours) != steps or len(theirs) != steps or None in ours + theirs:
            raise Failure(f"the reports do not hold {steps} finite losses")
        gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
        for step, gap in enumerate(gaps):
            if gap > (self.tolerance or 0):
                raise Failure(f"step {step + 1} has the loss {ours[step]}, not {theirs[step]}")
        if self.tolerance is not None:
            return f"losses within {max(gaps):.1g} of one process over {steps} steps"
        if self.cluster.digest(f"{name}.safetensors") != self.cluster.digest("alone.safetensors"):
            raise Failure("the weights differ from those of one process")
        return f"the bits of one process after {steps} steps"
