"""The elastic form over loopback, where each launcher stands for a machine."""

import contextlib
import os
import shutil
import signal
import socket
import unittest

from launches import FOR_EVER, PATIENT, SAVED, TINY, LaunchTest, eventually, read_proc, steps_in

TOKEN = "the token of this test"
IDLE = ("sh", "-c", "echo one of $WORLD_SIZE; exec sleep 1000")


class Agents(LaunchTest):
    def setUp(self):
        super().setUp()
        # While it is bound no other test is given the port, and the coordinator may still listen.
        self.port = socket.socket()
        self.addCleanup(self.port.close)
        self.port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port.bind(("127.0.0.1", 0))
        self.number = self.port.getsockname()[1]

    def agent(self, machines, *words, **variables):
        flags = ("--nnodes", machines, "--rdzv-endpoint", f"127.0.0.1:{self.number}")
        return self.start(*flags, *words, variables={"LOCKSTEP_TOKEN": TOKEN} | variables)

    def coordinator(self, *words, **variables):
        agent = self.agent(*words, **variables)
        agent.wait_for("this machine coordinates")
        return agent

    def test_torchruns_static_flags_in_any_order(self):
        show = "echo $RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE $WORLD_SIZE $LOCKSTEP_X $WHO"
        flags = ("--nnodes=3", "--master_addr", "localhost", "--master_port", self.number)
        agents = {}
        for node, ranks, own in [(2, 1, {}), (1, 2, {}), (0, 1, {"LOCKSTEP_X": "x"})]:
            words = (*flags, "--node_rank", node, "--nproc_per_node", ranks, "sh", "-c", show)
            variables = {"LOCKSTEP_TOKEN": TOKEN, "WHO": f"m{node}"} | own
            agents[node] = self.start(*words, variables=variables)
            agents[node].wait_for("waiting up to" if node else "starting 4 ranks")
        self.expect(agents[0], 0, "[rank 0] 0 0/1 4 x m0")
        self.expect(agents[1], 0, "[rank 1] 1 0/2 4 x m1", "[rank 2] 2 1/2 4 x m1")
        self.expect(agents[2], 0, "[rank 3] 3 0/1 4 x m2")

    def test_torchruns_variables_stand_for_its_flags(self):
        shared = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "LOCKSTEP_TOKEN": TOKEN}
        shared |= {"PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": str(self.number)}
        agents = [
            self.start("sh", "-c", "echo $RANK of $WORLD_SIZE", variables=shared | place)
            for place in [{"PET_NODE_RANK": node, "WORLD_SIZE": "2", "RANK": node} for node in "01"]
        ]
        self.expect(agents[0], 0, "0 of 4", "1 of 4")
        self.expect(agents[1], 0, "2 of 4", "3 of 4")

    def test_a_frozen_daemon_is_named(self):
        go = self.scratch / "go"
        program = (PATIENT, "fault=await", "culprit=1", f"command={go}")
        first = self.coordinator(2, *program, LOCKSTEP_HEARTBEAT_TIMEOUT="5")
        second = self.agent(2, *program)
        second.wait_for("struck pid")
        [daemon] = second.pids("orted") + second.pids("prted")
        os.kill(daemon, signal.SIGSTOP)
        go.touch()
        for agent in [first, second]:
            self.assertRegex(self.expect(agent, 1), rf"First cause: \w+ is frozen.* pid {daemon}\)")

    def test_every_agent_exits_with_the_jobs_code(self):
        program = ("--max-restarts", 1, "sh", "-c", "[ $RANK = 0 ] || exit 7")
        for agent in [self.agent(2, *program) for _ in range(2)]:
            self.expect(agent, 7, "First cause: rank 1", "restart 1 of 1")

    def test_a_machine_leaves_and_then_the_job_stops_with_no_step_lost(self):
        program = (
            "-n",
            2,
            TINY,
            *FOR_EVER,
            "--checkpoint-every",
            10**9,
            "--checkpoint-dir",
            self.states,
        )
        first = self.coordinator("2:3", *program)
        second, third = (self.agent("2:3", *program) for _ in range(2))
        first.wait_until(lambda: " loss " in first.output().partition("starting 6 ranks")[2])
        third.process.terminate()
        self.expect(third, SAVED, "this machine has left the job")
        step = steps_in(self.states)[-1]
        first.wait_until(
            lambda: " loss " in first.output().partition(f"resuming after step {step}")[2]
        )
        first.process.send_signal(signal.SIGINT)
        self.expect(first, SAVED)
        self.expect(second, SAVED)
        self.assertGreater(steps_in(self.states)[-1], step)

    def test_a_spare_steps_in_and_then_too_few_are_left(self):
        first = self.coordinator(2, *IDLE)
        second = self.agent(2, *IDLE)
        second.wait_for("one of 2")
        spare = self.agent(2, *IDLE)
        spare.wait_for("as a spare")
        second.process.kill()
        spare.wait_for("[rank 1] one of 2")
        spare.process.kill()
        first.wait_for("waiting up to 600 s for machines: 1 of the 2", times=2)
        self.assertEqual(first.pids("sleep"), [])

    def test_waiting_ends(self):
        hurried = ("--rdzv-conf", "join_timeout=0.5", "true")
        self.expect(self.agent(2, *hurried), 1, "only 1 of the 2 machines needed")
        guest = self.agent(2, "--rdzv_conf=is_host=false", *hurried)
        self.expect(guest, 1, "no coordinator has answered")

    def test_losing_the_coordinator_ends_the_job(self):
        first = self.coordinator(2, *IDLE)
        second = self.agent(2, *IDLE)
        second.wait_for("one of 2")
        first.process.kill()
        self.expect(second, 1, "lost the coordinator", "has gone")
        self.assertEqual(second.pids(), [])

    def test_strangers_are_refused_and_change_nothing(self):
        shell = shutil.copy(shutil.which("sh"), self.scratch / "sh")
        with shell.open("ab") as file:
            file.write(b"\0")
        first = self.coordinator(2, *IDLE)
        guest = ("--rdzv-conf", "is_host=0", *IDLE)
        refused = [
            (self.agent(2, *IDLE, LOCKSTEP_TOKEN=""), 2, "LOCKSTEP_TOKEN is not set"),
            (self.agent(2, *guest, LOCKSTEP_TOKEN="wrong"), 1, "authentication failed"),
            (self.agent(2, *IDLE, LOCKSTEP_TOKEN="wrong"), 1, "job with another LOCKSTEP_TOKEN"),
            (self.agent(2, "--rdzv-id", "other", *IDLE), 1, "--rdzv-id is 'other'"),
            (self.agent("2:4", *IDLE), 1, "--nnodes is '2:4'"),
            (self.agent(2, shell, *IDLE[1:]), 1, "different build: its program"),
        ]
        with socket.create_connection(("127.0.0.1", self.number)) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        for agent, code, text in refused:
            self.assertNotIn("one of", self.expect(agent, code, text))
        self.assertNotIn("starting", first.output())

        second = self.agent(2, *IDLE)
        for agent in (first, second):
            agent.wait_for("one of 2")
            launchers = [agent.process.pid, *agent.pids("launch-worker")]
            for pid in agent.pids():
                self.assertNotIn(TOKEN.encode(), read_proc(pid, "cmdline"))
                self.assertTrue(pid in launchers or TOKEN.encode() not in read_proc(pid, "environ"))
            self.assertNotIn(TOKEN, agent.output())

    def test_a_port_in_use_is_an_error_and_its_owner_is_not_told_the_token(self):
        self.port.listen()
        self.port.settimeout(0.05)
        agent = self.agent(2, "true")
        heard = []

        def has_ended():
            with contextlib.suppress(OSError), self.port.accept()[0] as connection:
                heard.append(connection.recv(1 << 16))
                connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            return agent.process.poll() is not None

        eventually(has_ended, agent.output)
        self.expect(agent, 1, "the port is in use")
        self.assertTrue(heard)
        self.assertNotIn(TOKEN.encode(), b"".join(heard))


if __name__ == "__main__":
    unittest.main()
