"""Whole machines are lost, the coordinator's included, with periodic saves off."""

import os
import signal
import time

import on_hosts
from journal import FRAGILE, Journalled
from launches import LOCKSTEP, SAVED, eventually, steps_in

VARIABLES = {"LOCKSTEP_TOKEN": "the token of this test", "LOCKSTEP_HEARTBEAT_TIMEOUT": "4"}
SHARDS = ("--shards", 6)


class Takeover(Journalled, on_hosts.HostsTest):
    def agent(self, host, machines, *words, **variables):
        meeting = ("--rdzv-endpoint", "10.77.0.1:29400", "--rdzv-conf", "rejoin_timeout=90")
        command = (LOCKSTEP, "run", "--nnodes", machines, *meeting, *words)
        return self.start(host, *command, env=os.environ | VARIABLES | variables)

    def trains(self, witness, ranks):
        """Waits until the job's latest world has that many ranks, and has taken some steps."""
        before = max(self.steps_by_world(), default=-1)

        def has_gone_on():
            worlds = self.steps_by_world()
            latest = witness.output().rpartition("starting ")[2]
            is_new = max(worlds, default=-1) > before and len(worlds[max(worlds)]) > 3 * ranks
            return is_new and latest.startswith(f"{ranks} rank")

        witness.wait_until(has_gone_on)

    def stop_and_compare(self, jobs):
        for job in jobs:
            job.process.send_signal(signal.SIGINT)
        self.assertEqual([job.finish() for job in jobs], [SAVED] * len(jobs), jobs[0].output())
        self.assert_no_step_lost()
        steps = steps_in(self.scratch / "states")[-1] + 1
        self.succeed(*self.training(steps, *SHARDS))
        self.assert_ends_like(FRAGILE, "--steps", steps, *SHARDS)

    def test_each_machine_in_turn_is_killed_and_replaced(self):
        hosts, training = self.network(3), self.training(10**9, *SHARDS)
        jobs = [self.agent(host, "2:3", *training) for host in hosts]
        self.trains(jobs[0], 3)
        for index, host in enumerate(hosts):
            host.kill()
            self.trains(jobs[index - 1], 2)
            jobs[index] = self.agent(host, "2:3", *training)
            self.trains(jobs[index - 1], 3)
        self.stop_and_compare(jobs)

    def test_each_machine_in_turn_is_cut_off_and_never_trains_alone(self):
        hosts, training = self.network(3), self.training(10**9, *SHARDS)
        jobs = [self.agent(host, "1:3", *training) for host in hosts]
        self.trains(jobs[0], 3)
        for index, host in enumerate(hosts):
            waits = jobs[index].output().count("1 of the 3 machines that the job had")
            host.cut_off()
            self.trains(jobs[index - 1], 2)
            jobs[index].wait_for("1 of the 3 machines that the job had", waits + 1)
            self.assertEqual(host.pids("fragile"), [])
            host.reconnect()
            self.trains(jobs[index - 1], 3)
        self.assertNotIn("starting 1 rank", "".join(job.output() for job in jobs))
        self.stop_and_compare(jobs)

    def test_a_heartbeat_timeout_above_that_of_tcp_holds(self):
        hosts, go = self.network(2), self.scratch / "go"
        waiting = ("sh", "-c", 'echo begun; until [ -e "$0" ]; do sleep 0.2; done', go)
        jobs = [self.agent(host, 2, *waiting, LOCKSTEP_HEARTBEAT_TIMEOUT="70") for host in hosts]
        jobs[1].wait_for("begun")
        hosts[1].cut_off()
        time.sleep(30)  # A heartbeat leaves within 7 s, and gRPC would give it 20 to arrive.
        hosts[1].reconnect()
        go.touch()
        self.assertEqual([job.finish() for job in jobs], [0, 0], jobs[0].output())
        self.assertEqual(jobs[0].output().count("starting 2 ranks"), 1, jobs[0].output())

    def test_the_survivors_need_not_see_the_folder(self):
        hosts = self.network(3)
        # Each host has a /tmp of its own.
        private = (FRAGILE, *SHARDS, "--steps", 10**9, "--checkpoint-dir", "/tmp/states")
        words = ("-n", 2, *private, "--journal", self.scratch / "journal")
        jobs = [self.agent(host, "2:3", *words) for host in hosts]
        self.trains(jobs[1], 6)
        hosts[0].kill()
        self.trains(jobs[1], 4)
        self.assert_no_step_lost()

    def test_the_new_coordinator_refuses_a_stranger(self):
        hosts = self.network(3)
        jobs = [self.agent(host, "2:3", *self.training(10**9, *SHARDS)) for host in hosts]
        self.trains(jobs[1], 3)
        hosts[0].kill()
        self.trains(jobs[1], 2)
        for address in ("10.77.0.2", "10.77.0.3"):
            words = (LOCKSTEP, "run", "--nnodes", "2:3", "--rdzv-endpoint", address)
            brief = ("--rdzv-conf", "join_timeout=3", "true")
            other = self.start(hosts[0], *words, *brief, env=os.environ | {"LOCKSTEP_TOKEN": "no"})
            self.assertEqual(other.finish(), 1, other.output())
            if f"rank 0 on h{int(address[-1]) - 1}" in jobs[1].output().rpartition("starting ")[2]:
                self.assertIn("authentication failed", other.output())
        self.assertNotIn(" on h0", jobs[1].output().rpartition("starting 2 ranks")[2])

    def test_slices_that_are_gone_mean_the_last_save(self):
        hosts, training = self.network(3), self.training(10**9, *SHARDS, "--kind", "all-ranks")
        jobs = [self.agent(host, "2:3", *training) for host in hosts]
        self.trains(jobs[0], 3)
        hosts[2].kill()
        self.trains(jobs[0], 2)
        self.assertIn("the job goes back to its last save", jobs[0].output())
        self.assertEqual(min(self.steps_by_world()[1]), 0)

    def test_a_machine_that_fails_as_it_joins_is_turned_away(self):
        hosts, training = self.network(3), self.training(10**9, *SHARDS)
        jobs = [self.agent(host, "2:3", *training) for host in list(hosts)[:2]]
        self.trains(jobs[0], 2)
        for words, cause in [
            (("-n", 5, *training), "6 shards are too few for 7 ranks"),
            ((*training, "--init", "/no/such/file", "--checkpoint-skip-frozen"), "turned away"),
        ]:
            newcomer = self.agent(hosts[2], "2:3", *words)
            self.assertNotEqual(newcomer.finish(), 0)
            self.assertIn("this machine is turned away", newcomer.output())
            self.assertIn(cause, newcomer.output())
            self.trains(jobs[0], 2)
        self.stop_and_compare(jobs)

    def test_the_loss_of_open_mpis_connection_is_no_failure_of_the_program(self):
        hosts = self.network(2)
        jobs = [self.agent(host, 2, *self.training(10**9, *SHARDS)) for host in hosts]
        self.trains(jobs[0], 2)
        eventually(lambda: self.latest_step() > 50)
        os.kill(hosts[1].pids("orted")[0], signal.SIGKILL)
        self.trains(jobs[0], 2)
        self.stop_and_compare(jobs)


if __name__ == "__main__":
    on_hosts.main()
