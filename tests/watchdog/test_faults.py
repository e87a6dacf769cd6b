"""Every fault ends the job in time, and is laid at the door of the right rank."""

import itertools
import json
import re
import signal
import socket
import unittest

from jobs import ON_MPICH
from patients import ENDLESS, LIMIT, PatientTest, descendants, signal_all

# The others may have begun to wait a little before the fault.
WAIT = LIMIT / 2
STALLED = 4  # JobFailure::Kind::stalled
HOST = re.escape(socket.gethostname())


def at_rank_0_and_elsewhere(check, *places):
    return itertools.product([check], places, [0, 2])


class Faults(PatientTest):
    def assert_blames(self, job, culprit, deed, deadline):
        self.assert_fails_in_time(job, deadline)
        verdict = self.the_verdict(job)
        where = rf"\(host {HOST}, pid {self.struck(job)[0]}, step \d+, .*collective"
        self.assertRegex(verdict, rf"rank {culprit} {deed}.* {where}")
        self.assertEqual(re.findall(r"rank \d+", verdict), [f"rank {culprit}"])
        self.assertNotIn("weights are changed", job.output())
        records = map(json.loads, job.failure_file.read_text().splitlines())
        self.assertIn((culprit, verdict), [(record["rank"], record["text"]) for record in records])
        return verdict

    def dies(self, place, culprit):
        with self.patient(3, fault="die", place=place, culprit=culprit) as job:
            self.assert_blames(job, culprit, "has died", 0)

    def freezes(self, place, culprit):
        with self.patient(3, silence=LIMIT, fault="freeze", place=place, culprit=culprit) as job:
            verdict = self.assert_blames(job, culprit, "is frozen", WAIT)
        self.assertIn("LOCKSTEP_HEARTBEAT_TIMEOUT", verdict)
        if place == "backward":
            self.assertIn("step 3", verdict)

    def does_not_join(self, place, culprit, mpi="library"):
        fault = {"fault": "stall", "place": place, "culprit": culprit, "mpi": mpi}
        with self.patient(3, wait=LIMIT, **fault) as job:
            verdict = self.assert_blames(job, culprit, ".*has not joined", WAIT)
        if place == "backward":
            self.assertRegex(job.output(), rf"warning: still waiting .*: rank {culprit} ")
            self.assertIn("step 3, in backward with no gradient yet for 'first.", verdict)
            self.assertGreaterEqual(job.output().count("the weights are unchanged"), 2)

    def leaves_early(self, place, culprit):
        with self.patient(3, fault="leave", place=place, culprit=culprit) as job:
            self.assert_blames(job, culprit, "has exited with status 0", 0)
        self.assertEqual(job.output().count(f"rank {culprit} has"), 1, job.output())

    def goes_before_mpi_starts(self, fault, culprit):
        with self.patient(3, wait=LIMIT, fault=fault, place="start", culprit=culprit) as job:
            self.assertNotEqual(job.finish(), 0)
        self.assertRegex(job.output(), rf"rank {culprit}\b")  # mpirun may be the first to say so.

    def goes_unnoticed_by_mpirun(self, fault, culprit):
        going = {"fault": fault, "place": "start", "culprit": culprit}
        # With this, mpirun ends no one and always returns 0.
        indifferent = {"OMPI_MCA_orte_enable_recovery": 1}
        with self.patient(3, wait=LIMIT, variables=indifferent, **going) as job:
            job.finish()
        self.assertIn(f"rank {culprit} has ended before start-up", self.the_verdict(job))

    def throws(self, place, culprit):
        with self.patient(3, fault="throw", place=place, culprit=culprit) as job:
            # MPICH's launcher mixes in the signal by which it ended the others.
            self.assertIn(job.finish(), (1, 9) if ON_MPICH else (1,), job.output())
        for text in [job.output(), job.verdict_file.read_text()]:
            self.assertIn(f"rank {culprit}: the sky has fallen\n", text)
            self.assertNotIn("has left the group", text)
        if place == "backward":
            self.assertEqual(job.output().count("the weights are unchanged"), 2)

    def catching_does_not_save_the_job(self, fault, caught):
        limits, deed, deadline = {
            "freeze": ({"silence": LIMIT}, "is frozen", WAIT),
            "stall": ({"wait": LIMIT}, "is alive", WAIT),
            "leave": ({}, "has exited", 0),
        }[fault]
        with self.patient(3, **limits, fault=fault, culprit=1, caught=caught) as job:
            self.assert_blames(job, 1, deed, deadline)
        thrown = re.findall(r"^caught .*rank 1 .*\(host .*, pid", job.output(), re.MULTILINE)
        # A frozen rank is woken to be ended, and may throw too.
        self.assertGreaterEqual(len(thrown), 2, job.output())

    def the_policy_decides_who_ends_the_process(self, policy):
        fault = {"fault": "stall", "culprit": 1, "caught": "linger", "policy": policy}
        with self.patient(3, wait=LIMIT, **fault) as job:
            job.finish()
        handled = re.findall(r"^handling (.*)$", job.output(), re.MULTILINE)
        if policy == "own":
            self.assertEqual(handled, [f"rank 1, kind {STALLED}: {self.the_verdict(job)}"] * 3)
            self.assertIn("exited in order", job.output())
        else:
            self.assertEqual(handled, [])
            self.assertIn("caught ", job.output())
            self.assertNotIn("exited in order", job.output())

    def a_deadlock_needs_no_timeout(self):
        with self.patient(3, wait=600, fault="barrier", culprit=1) as job:
            self.assert_fails_in_time(job, 9.5)
        order = r"disagree on the order .*: rank 1 waits for rank 0, rank 2 in barrier\(\)"
        self.assertRegex(
            self.the_verdict(job), order + r".*; rank 0 waits for rank 1 in all_reduce"
        )

    def rank_0_freezes_with_heartbeats_off(self):
        with self.patient(3, wait=LIMIT, silence=0, fault="freeze", culprit=0) as job:
            self.assert_blames(job, 0, "is silent and", WAIT)

    def both_coordinators_freeze(self):
        with self.patient(3, silence=LIMIT, steps=ENDLESS, drag=20) as job:
            ranks = self.status_when(job, lambda seen: True)["ranks"]
            signal_all([rank["pid"] for rank in ranks[:2]], signal.SIGSTOP)
            self.assertNotEqual(job.finish(), 0)
        self.assertIn("rank 0, rank 1 went silent", self.the_verdict(job))

    def befalls_a_rank_behind_the_relays(self, fault, deed, deadline):
        with self.patient(5, silence=LIMIT, fault=fault, culprit=3) as job:
            self.assert_blames(job, 3, deed, deadline)

    def returns_and_its_peers_catch_nothing(self):
        with self.patient(3, fault="return", culprit=1, caught="nothing") as job:
            self.assertNotEqual(job.finish(), 0)
        self.assertRegex(job.verdict_file.read_text(), "^rank 1 has exited with status 3, but")

    def mpirun_freezes(self):
        """A rank that prints to a frozen mpirun stalls once the pipe is full."""
        with self.patient(2, wait=600, silence=LIMIT, fault="stall") as job:
            self.struck(job)
            parent = descendants(job.process.pid)[0] if ON_MPICH else job.process.pid
            signal_all([parent], signal.SIGSTOP)
            try:
                job.wait_until(lambda: job.verdict_file.exists() and job.verdict_file.read_text())
            finally:
                signal_all([parent], signal.SIGCONT)
            job.finish()
        named = rf"^(mpi|prte|orte|hydra)\w+ is frozen.* \(host {HOST}, pid {parent}\)"
        self.assertRegex(job.verdict_file.read_text(), named)

    def test_blame_that_is_not_the_first_to_die(self):
        self.side_by_side(
            (self.returns_and_its_peers_catch_nothing,),
            (self.mpirun_freezes,),
        )

    def test_a_program_may_replace_the_failure_policy(self):
        check = self.the_policy_decides_who_ends_the_process
        self.side_by_side((check, "default"), (check, "own"))

    def test_faults(self):
        caught = itertools.product(["freeze", "stall", "leave"], ["hang", "succeed"])
        # Of a rank that dies before MPI starts, MPICH's launcher leaves nobody time to tell.
        early = ["leave"] if ON_MPICH else ["die", "leave"]
        self.side_by_side(
            (self.a_deadlock_needs_no_timeout,),
            (self.both_coordinators_freeze,),
            (self.befalls_a_rank_behind_the_relays, "freeze", "is frozen", WAIT),
            (self.befalls_a_rank_behind_the_relays, "leave", "has exited with status 0", 0),
            (self.rank_0_freezes_with_heartbeats_off,),
            *at_rank_0_and_elsewhere(self.freezes, "start", "backward", "saving", "shutdown"),
            *at_rank_0_and_elsewhere(self.does_not_join, "start", "backward", "before_saving"),
            (self.does_not_join, "start", 1, "program"),
            (self.does_not_join, "between", 1, "program"),
            *((self.catching_does_not_save_the_job, *case) for case in caught),
            *at_rank_0_and_elsewhere(self.throws, "start", "backward", "saving", "shutdown"),
            *at_rank_0_and_elsewhere(self.goes_before_mpi_starts, *early),
            *at_rank_0_and_elsewhere(self.goes_unnoticed_by_mpirun, *early),
            *at_rank_0_and_elsewhere(self.dies, "backward", "saving", "shutdown"),
            *at_rank_0_and_elsewhere(self.leaves_early, "between", "backward", "saving"),
        )


if __name__ == "__main__":
    unittest.main()
