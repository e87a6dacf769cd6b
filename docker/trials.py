"""What test-cluster does to a job, and what the job must do then.

The faults all strike one run, which has no end until the last trial gives it one. So they cannot
come too late, however fast the program is, and one comparison at the end covers them all. That run
makes no periodic saves, so only recovery can keep its steps.
"""

import re
from collections.abc import Callable, Sequence

from cluster import Cluster, Node
from engine import Failure

SIZE = 3
SHARDS = SIZE + 1
SHORT_RUN = 10
STEPS_BETWEEN_TRIALS = 5
NEVER = 10**9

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
        self.saving = ["--checkpoint-dir", "states", "--checkpoint-every", NEVER]
        self.losses_of_a_machine = 0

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
            ("Kill the coordinator", lambda: self.kill(0)),
            ("Cut off each that is left", self.cut_off_each),
            ("Stop, and count the cost", self.stop_and_count),
            ("Start again, and compare", self.restart_and_compare),
        ]

    def train(self) -> str:
        return self.run_to_the_end("plain", *self.plain, "--steps", SHORT_RUN)

    def compare(self) -> str:
        self.run_to_the_end("exact", *self.exact, "--steps", SHORT_RUN)
        return self.compare_with_one_process("exact", SHORT_RUN)

    def start_endless_run(self) -> str:
        elastic = ("--nnodes", f"2:{SIZE + 1}", "--rdzv-conf", "rejoin_timeout=3600")
        endless = ("--steps", NEVER, "--metrics", "metrics")
        self.cluster.start_job(SIZE, *elastic, *self.exact, *self.saving, *endless)
        return self.await_training(SIZE)

    def kill(self, index: int = -1) -> str:
        self.cluster.kill(self.cluster.nodes[index])
        self.losses_of_a_machine += 1
        return self.await_training(len(self.cluster.nodes))

    def add(self) -> str:
        self.cluster.add_node()
        return self.await_training(len(self.cluster.nodes))

    def lose_and_regain(
        self, harm: Callable[[Node], None], cure: Callable[[Node], None], index: int = 1
    ) -> str:
        victim, size = self.cluster.nodes[index], len(self.cluster.nodes)
        harm(victim)
        self.losses_of_a_machine += 1
        without = self.await_training(size - 1)
        cure(victim)
        return f"{without}, then {self.await_training(size)}"

    def slow(self) -> str:
        """A slow machine is not a lost one."""
        victim, size = self.cluster.nodes[1], len(self.cluster.nodes)
        worlds = victim.worlds()
        victim.slow_down(self.slow_rate)
        step = self.await_steps(3 * STEPS_BETWEEN_TRIALS)
        victim.mend_link()
        if victim.worlds() != worlds:
            raise Failure("the job has restarted")
        return f"all {size} ranks went on to step {step}"

    def cut_off_each(self) -> str:
        """One of them is the new coordinator."""
        for index in range(len(self.cluster.nodes)):
            result = self.lose_and_regain(Node.cut_off, Node.mend_link, index)
        return f"at last {result}"

    def stop_and_count(self) -> str:
        self.cluster.ask_to_stop()
        self.cluster.wait_until("the run to stop", lambda: None not in self.cluster.exit_codes())
        logs = "".join(node.log() for node in self.cluster.nodes)
        if not (found := re.search(r"steps redone: (\d+)", logs)):
            raise Failure("the run has not said what its restarts cost")
        cost = f"{self.losses_of_a_machine} lost machines cost {found[1]} steps"
        if int(found[1]) > self.losses_of_a_machine:
            raise Failure(cost)
        return cost

    def restart_and_compare(self) -> str:
        steps = self.cluster.saved_step() + STEPS_BETWEEN_TRIALS
        replicas = self.run_to_the_end("resumed", *self.exact, *self.saving, "--steps", steps)
        return f"{replicas}; {self.compare_with_one_process('resumed', steps)}"

    def await_training(self, ranks: int) -> str:
        def have_started() -> bool:
            self.require_running()
            return sum(node.worlds()[-1:] == [ranks] for node in self.cluster.nodes) >= ranks

        self.cluster.wait_until(f"{ranks} ranks to start", have_started)
        return f"{ranks} ranks reached step {self.await_steps(STEPS_BETWEEN_TRIALS)}"

    def await_steps(self, count: int) -> int:
        goal = self.cluster.finished_steps() + count

        def has_gone_on() -> bool:
            self.require_running()
            return self.cluster.finished_steps() >= goal

        self.cluster.wait_until(f"step {goal}", has_gone_on)
        return goal

    def require_running(self) -> None:
        for node in self.cluster.nodes:
            if node.exit_code() is not None:
                raise Failure(f"{node.host} exited with {node.exit_code()}")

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
