"""What is slow or odd, but no fault, raises no alarm. LOCKSTEP_SOAK_STEPS makes the soak longer."""

import os
import re
import signal
import subprocess
import sys
import time
import unittest

from patients import LIMIT, PatientTest, descendants, signal_all

LONG = 2 * LIMIT
SOAK_STEPS = int(os.environ.get("LOCKSTEP_SOAK_STEPS", 500))


class Patience(PatientTest):
    def a_section_outlasts_the_deadline(self, place, culprit):
        section = {"fault": "section", "seconds": LONG, "place": place, "culprit": culprit}
        with self.patient(3, wait=LIMIT, silence=LIMIT, **section) as job:
            self.assert_healthy(job)
        self.assertRegex(job.output(), rf"warning: still waiting .*: rank {culprit} ")

    def a_save_is_a_section(self):
        nap = {"fault": "nap", "seconds": LONG, "place": "saving", "culprit": 1}
        with self.patient(2, wait=LIMIT, silence=LIMIT, **nap) as job:
            self.assert_healthy(job)
        self.assertIn("in section 'saving'", job.output())

    def a_busy_rank_is_not_lost(self):
        with self.patient(2, wait=0, silence=LIMIT, fault="nap", seconds=LONG) as job:
            self.assert_healthy(job)

    def a_rank_may_go_on_alone(self, culprit, mpi):
        nap = {"fault": "nap", "seconds": LONG, "place": "shutdown", "culprit": culprit}
        with self.patient(3, wait=LIMIT, silence=LIMIT, mpi=mpi, **nap) as job:
            self.assert_healthy(job)
        self.assertNotIn("lockstep:", job.output())

    def a_rank_may_be_stopped_briefly(self):
        with self.patient(2, wait=0, silence=30, fault="freeze") as job:
            pid = self.struck(job)[0]
            self.status_when(job, lambda seen: seen["ranks"][0]["state"] == "silent")
            os.kill(pid, signal.SIGCONT)
            self.assert_healthy(job)

    def a_whole_job_may_be_paused(self):
        with self.patient(3, wait=LIMIT, silence=LIMIT, steps=60, drag=20) as job:
            job.wait_until(lambda: job.output().count("peaks at") >= 3)
            ranks = descendants(job.process.pid)
            signal_all(ranks, signal.SIGSTOP)
            time.sleep(LONG)
            self.assertEqual(job.output().count("peaks at"), 3, "the pause came too late")
            signal_all(ranks, signal.SIGCONT)
            self.assert_healthy(job)

    def a_forked_child_does_no_harm(self):
        with self.patient(2, fault="fork", steps=20) as job:
            self.assert_healthy(job)
        self.assertIn("the child's status is 7", job.output())

    def test_no_false_alarm(self):
        self.side_by_side(
            (self.a_section_outlasts_the_deadline, "between", 0),
            (self.a_section_outlasts_the_deadline, "backward", 2),
            (self.a_section_outlasts_the_deadline, "start", 1),
            (self.a_save_is_a_section,),
            (self.a_busy_rank_is_not_lost,),
            (self.a_rank_may_go_on_alone, 0, "library"),
            (self.a_rank_may_go_on_alone, 2, "program"),
            (self.a_rank_may_be_stopped_briefly,),
            (self.a_whole_job_may_be_paused,),
            (self.a_forked_child_does_no_harm,),
        )

    def test_soak_beside_a_hog(self):
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
            try:
                with self.patient(4, wait=3 * LIMIT, silence=LIMIT, steps=SOAK_STEPS) as job:
                    job.process.wait(timeout=SOAK_STEPS / 2)
                    self.assert_healthy(job)
            finally:
                hog.kill()
        for rank in range(4):
            early, late = map(int, re.findall(rf"rank {rank} peaks at (\d+)", job.output()))
            print(f"rank {rank}: {early} KiB after a fifth, {late} at the end", file=sys.stderr)
            self.assertLess(late - early, 1024)


if __name__ == "__main__":
    unittest.main()
