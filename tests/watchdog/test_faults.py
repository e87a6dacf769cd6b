"""Every fault ends the job in time, and is laid at the door of the right rank."""

import itertools
import re
import signal
import socket
import unittest

from patients import ENDLESS, PatientTest, signal_all

LIMIT = 2
CULPRITS = [0, 2]
HOST = re.escape(socket.gethostname())


class Faults(PatientTest):
    def assert_blames(self, job, culprit, deed, deadline):
        self.assert_fails_in_time(job, deadline)
        verdict = self.the_verdict(job)
        pid = self.struck(job)[0]
        where = rf"\(host {HOST}, pid {pid}, step \d+, .*collective"
        self.assertRegex(verdict, rf"rank {culprit} {deed}.* {where}")
        self.assertEqual(re.findall(r"rank \d+", verdict), [f"rank {culprit}"])
        self.assertNotIn("weights are changed", job.output())
        return verdict

    def test_a_dead_rank(self):
        def check(place, culprit):
            with self.patient(3, fault="die", place=place, culprit=culprit) as job:
                self.assert_blames(job, culprit, "has died", 0)

        self.side_by_side(check, itertools.product(["backward", "saving", "shutdown"], CULPRITS))

    def test_a_frozen_rank(self):
        def check(place, culprit):
            with self.patient(3, silence=LIMIT, fault="freeze", place=place, culprit=culprit) as job:
                verdict = self.assert_blames(job, culprit, "is frozen", LIMIT)
                self.assertIn("LOCKSTEP_HEARTBEAT_TIMEOUT", verdict)

        places = ["start", "backward", "saving", "shutdown"]
        self.side_by_side(check, itertools.product(places, CULPRITS))

    def test_a_rank_that_does_not_join(self):
        def check(place, culprit, mpi="library"):
            fault = {"fault": "stall", "place": place, "culprit": culprit, "mpi": mpi}
            with self.patient(3, wait=LIMIT, **fault) as job:
                # The others may have begun to wait a little before the fault.
                verdict = self.assert_blames(job, culprit, ".*has not joined", LIMIT / 2)
                self.assertRegex(job.output(), rf"warning: still waiting .*: rank {culprit} ")
                if place == "backward":
                    self.assertIn("step 3, in backward with no gradient yet for 'first.", verdict)
                    self.assertEqual(job.output().count("the weights are unchanged"), 2)

        cases = itertools.product(["start", "backward", "before_saving"], CULPRITS)
        self.side_by_side(check, [*cases, ("start", 1, "program"), ("between", 1, "program")])

    def test_a_rank_that_leaves_early(self):
        def check(place, culprit):
            with self.patient(3, fault="leave", place=place, culprit=culprit) as job:
                self.assert_blames(job, culprit, "has exited with status 0", 0)
                self.assertEqual(job.output().count(f"rank {culprit} has"), 1, job.output())

        self.side_by_side(check, itertools.product(["between", "backward", "saving"], CULPRITS))

    def test_a_rank_that_goes_before_mpi_starts(self):
        def check(fault, culprit):
            with self.patient(3, wait=LIMIT, fault=fault, place="start", culprit=culprit) as job:
                self.assertNotEqual(job.finish(), 0)
                # mpirun may be the first to notice.
                self.assertRegex(job.output(), rf"rank {culprit}\b")

        self.side_by_side(check, itertools.product(["die", "leave"], CULPRITS))

    def test_a_rank_that_throws_is_the_first_cause(self):
        def check(place, culprit):
            with self.patient(3, fault="throw", place=place, culprit=culprit) as job:
                self.assertEqual(job.finish(), 1, job.output())
                self.assertIn(f"rank {culprit}: the sky has fallen\n", job.output())
                self.assertIn(f"rank {culprit}: the sky has fallen\n", job.verdict_file.read_text())
                self.assertNotIn("has left the group", job.output())
                if place == "backward":
                    self.assertEqual(job.output().count("the weights are unchanged"), 2)

        places = ["start", "backward", "saving", "shutdown"]
        self.side_by_side(check, itertools.product(places, CULPRITS))

    def test_catching_the_error_does_not_save_the_job(self):
        def check(fault, deed, caught):
            limits = {"wait": LIMIT} if fault == "stall" else {"silence": LIMIT}
            with self.patient(3, **limits, fault=fault, culprit=1, caught=caught) as job:
                self.assert_blames(job, 1, deed, 0 if fault == "leave" else LIMIT / 2)
                thrown = re.findall(r"^caught .*rank 1 .*\(host .*, pid", job.output(), re.MULTILINE)
                # A frozen rank is woken to be ended, and may throw too.
                self.assertGreaterEqual(len(thrown), 2, job.output())

        faults = [("freeze", "is frozen"), ("stall", "is alive"), ("leave", "has exited")]
        self.side_by_side(check, [(*f, caught) for f in faults for caught in ["hang", "succeed"]])

    def test_rarer_faults(self):
        def a_barrier_against_a_backward():
            with self.patient(3, wait=LIMIT, fault="barrier", culprit=1) as job:
                self.assert_fails_in_time(job, LIMIT / 2)
                verdict = self.the_verdict(job)
            self.assertIn("disagree on the order", verdict)
            self.assertIn("rank 1 waits for rank 0, rank 2 in barrier()", verdict)
            self.assertIn("rank 0 waits for rank 1 in all_reduce(", verdict)

        def a_deadlock_needs_no_timeout():
            with self.patient(2, wait=600, fault="barrier") as job:
                self.assert_fails_in_time(job, 9.5)
                self.assertIn("disagree on the order", self.the_verdict(job))

        def rank_0_is_frozen_and_heartbeats_are_off():
            with self.patient(3, wait=LIMIT, silence=0, fault="freeze", culprit=0) as job:
                self.assert_blames(job, 0, "is silent and has not joined", LIMIT / 2)

        def both_coordinators_are_frozen():
            with self.patient(3, silence=LIMIT, steps=ENDLESS, drag=20) as job:
                ranks = self.status_when(job, lambda seen: True)["ranks"]
                signal_all([rank["pid"] for rank in ranks[:2]], signal.SIGSTOP)
                self.assertNotEqual(job.finish(), 0)
                self.assertIn("rank 0, rank 1 went silent", self.the_verdict(job))

        checks = [
            a_deadlock_needs_no_timeout,
            a_barrier_against_a_backward,
            rank_0_is_frozen_and_heartbeats_are_off,
            both_coordinators_are_frozen,
        ]
        self.side_by_side(lambda check: check(), [(check,) for check in checks])


if __name__ == "__main__":
    unittest.main()
