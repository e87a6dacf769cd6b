"""The elastic form on hosts made of namespaces, which can be killed, paused and cut off."""

import os
import signal
import time

import on_hosts
from launches import FOR_EVER, LOCKSTEP, SAVED, TINY, eventually, steps_in

TOKEN = {"LOCKSTEP_TOKEN": "the token of this test"}
# Long enough for a loaded machine.
IMPATIENT = {"LOCKSTEP_HEARTBEAT_TIMEOUT": "4"}
SHARDED = (TINY, "--shards", 6)


class Elastic(on_hosts.HostsTest):
    def setUp(self):
        super().setUp()
        self.states = self.scratch / "states"
        self.training = (*SHARDED, *FOR_EVER, "--checkpoint-every", 10)
        self.training += ("--checkpoint-dir", self.states)

    def agent(self, host, machines, *words, endpoint="10.77.0.1:29400", **variables):
        command = (LOCKSTEP, "run", "--nnodes", machines, "--rdzv-endpoint", endpoint, *words)
        return self.start(host, *command, env=os.environ | TOKEN | variables)

    def trains_on(self, coordinator, ranks, times=1):
        """Waits until that world has saved a step of its own."""
        coordinator.wait_for(f"starting {ranks} rank", times)
        before = max(steps_in(self.states), default=0)
        coordinator.wait_until(lambda: max(steps_in(self.states), default=0) > before)

    def expect(self, job, code, text=""):
        self.assertEqual(job.finish(), code, job.output())
        self.assertIn(text, job.output())

    def assert_ends_as_if_undisturbed(self):
        ending = ("--steps", steps_in(self.states)[-1] + 1, "--save")
        self.succeed(*SHARDED, *ending, self.scratch / "a", "--checkpoint-dir", self.states)
        self.succeed(*SHARDED, *ending, self.scratch / "b")
        self.assertTrue((self.scratch / "a").read_bytes() == (self.scratch / "b").read_bytes())

    def test_the_same_bits_after_losing_a_machine_and_regaining_it(self):
        hosts = self.network(3)
        jobs = [self.agent(host, "2:3", *self.training) for host in reversed(list(hosts))][::-1]
        self.trains_on(jobs[0], 3)
        worlds_of_two = jobs[0].output().count("starting 2 ranks")
        hosts[2].kill()
        lost = time.monotonic()
        self.trains_on(jobs[0], 2, worlds_of_two + 1)
        print(f"a state was saved again {time.monotonic() - lost:.1f} s after the loss")

        jobs[2] = self.agent(hosts[2], "2:3", *self.training)
        self.trains_on(jobs[0], 3, times=2)
        jobs[0].process.send_signal(signal.SIGINT)
        for host, job in zip(hosts, jobs, strict=True):
            self.expect(job, SAVED)
            self.assertEqual(host.pids(), [])
        self.assert_ends_as_if_undisturbed()

    def test_a_machine_that_is_cut_off_or_paused_ends_its_ranks_and_comes_back(self):
        hosts = self.network(2)
        words = ("--rdzv-conf", "last_call_timeout=90,rejoin_timeout=90", *self.training)
        first, second = (self.agent(host, "1:2", *words, **IMPATIENT) for host in hosts)
        self.trains_on(first, 2)
        hosts[1].cut_off()
        second.wait_for("This machine's ranks have been ended")
        self.assertEqual(hosts[1].pids("tiny"), [])
        self.trains_on(first, 1)
        hosts[1].reconnect()
        self.trains_on(first, 2, times=2)

        hosts[1].pause()
        self.trains_on(first, 1, times=2)
        hosts[1].resume()
        self.trains_on(first, 2, times=3)

        hosts[0].cut_off()
        hosts[0].kill()
        second.wait_for("This machine's ranks have been ended", times=3)
        hosts[0].reconnect()
        self.expect(second, 1, "has gone")
        self.assertEqual(hosts[1].pids(), [])
        self.assert_ends_as_if_undisturbed()

    def test_a_machine_that_stays_cut_off_gives_up(self):
        hosts = self.network(2)
        words = ("--rdzv-conf", "rejoin_timeout=0.5,join_timeout=90", TINY, *FOR_EVER)
        first, second = (self.agent(host, 2, *words, **IMPATIENT) for host in hosts)
        first.wait_for(" loss ")
        hosts[1].cut_off()
        self.expect(second, 1, "this machine is cut off")
        first.wait_for("lost the machine h1 at 10.77.0.2: it has been silent for 4")
        eventually(lambda: not hosts[0].pids("tiny"))

    def test_loopback_names_equal_names_a_bridge_and_a_proxy(self):
        hosts = self.network(3, names=["head", "twin", "twin"], loopback_names=True)
        for host in hosts:
            host.add_bridge()
        proxy = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], "http://10.77.0.9:1")
        script = 'echo "using $LOCKSTEP_INTERFACE"; exec "$@"'
        words = ("-n", 2, "sh", "-c", script, "sh", *SHARDED, "--steps", 20)
        words += ("--checkpoint-dir", self.states)
        for job in [self.agent(host, 3, *words, endpoint="head:1234", **proxy) for host in hosts]:
            self.expect(job, 0, "] using eth0")
        self.assert_ends_as_if_undisturbed()

    def test_a_wrong_and_a_missing_token(self):
        hosts = self.network(2)
        first = self.agent(hosts[0], 2, "echo", "started")
        for token, code, text in [("wrong", 1, "authentication failed"), ("", 2, "is not set")]:
            self.expect(self.agent(hosts[1], 2, "echo", "no", LOCKSTEP_TOKEN=token), code, text)
        self.assertNotIn("has joined", first.output())
        self.expect(self.agent(hosts[1], 2, "echo", "started"), 0, "[rank 1] started")
        self.expect(first, 0, "[rank 0] started")

    def test_sixteen_hosts(self):
        words = (TINY, "--shards", 16, "--batch-size", 16, "--steps", 3, "--save")
        patient = {"LOCKSTEP_HEARTBEAT_TIMEOUT": "90"}
        hosts = self.network(16)
        for job in [self.agent(host, 16, *words, self.scratch / "a", **patient) for host in hosts]:
            self.expect(job, 0, "starting 16 ranks on 16 machines")
        self.succeed(*words, self.scratch / "b")
        self.assertTrue((self.scratch / "a").read_bytes() == (self.scratch / "b").read_bytes())


if __name__ == "__main__":
    on_hosts.main()
