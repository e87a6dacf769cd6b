"""What must hold with either MPI, and with one that offers only what the standard promises."""

import json
import math
import os
import signal
import subprocess
import unittest

from jobs import ON_MPICH, JobTest, example, launcher, run
from mocks import LOCKSTEP, MANY_GROUPS, TINY, preloading

STRICT = preloading("tests/site/libstrict_mpi.so", LOCKSTEP_SHARED_MEMORY=0)
COUNTING = preloading("bench/libcount_messages.so")


class AnyMpi(JobTest):
    def counts(self, ranks, *command):
        printed = self.succeed(*launcher(ranks), *COUNTING, *command).stdout
        return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]

    def test_tags_are_used_again_and_bring_no_old_message(self):
        printed = self.succeed(*launcher(3), *STRICT, MANY_GROUPS, "in_turn").stdout
        self.assertEqual(printed.count("all sums were right"), 3)

    def test_more_groups_than_tags_are_refused(self):
        done = run(*launcher(2), *STRICT, MANY_GROUPS, "at_once")
        self.assertIn("tags for only 14 groups at a time (MPI_TAG_UB is 15)", done.stdout)

    def test_gradients_overlap_with_backward_at_thread_level_serialized(self):
        mlp = (example("mlp"), "--data", self.small_mnist(train=64), "--steps", 8, "--no-eval")
        printed = self.succeed(*launcher(2), *STRICT, *mlp).stdout
        self.assertEqual(printed.count("finalized after overlap"), 2)

    def test_only_a_program_that_calls_mpi_itself_gets_thread_level_multiple(self):
        patient = LOCKSTEP.parents[1] / "tests/watchdog/patient"
        for program, expected in [
            ((MANY_GROUPS, "threads"), False),
            (("LOCKSTEP_MPI_THREADS=multiple", MANY_GROUPS, "threads"), True),
            ((patient,), True),
        ]:
            self.assertEqual(self.counts(1, *program)[0]["asked_for_multiple"], expected, program)

    def test_a_rank_of_many_talks_to_few_and_still_hears_of_an_abort(self):
        ranks = 8 if ON_MPICH else 36  # MPICH spins while it waits, so many ranks take minutes.
        done = self.succeed(*launcher(ranks), *COUNTING, MANY_GROUPS, "abort")
        self.assertEqual(done.stdout.count("rank 5 aborted: enough"), ranks - 1)
        counts = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        self.assertLessEqual(
            max(each["peers"] for each in counts), 2 * math.ceil(math.log2(ranks)) + 2
        )
        if ON_MPICH:  # UCX opens descriptors for each peer, which hide ours.
            return
        # Only the two relays of the watchdog have a connection to each rank.
        descriptors = sorted(each["descriptors"] for each in counts)
        self.assertLess(descriptors[-3], descriptors[-2] - (ranks - 2) / 2)

    def test_ranks_that_stop_on_request_finalize_mpi(self):
        saving = ("--steps", 10**9, "--checkpoint-dir", self.scratch / "states")
        words = [str(word) for word in (LOCKSTEP, "run", "-n", 2, *STRICT, TINY, *saving)]
        with subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as job:
            next(line for line in job.stdout if "step 1/" in line)
            job.send_signal(signal.SIGTERM)
            printed = job.stdout.read()
        self.assertEqual(job.returncode, 75, printed)
        self.assertEqual(printed.count("strict MPI: finalized"), 2, printed)

    def test_the_doctor_and_the_launcher_work(self):
        printed = self.succeed(LOCKSTEP, "doctor").stdout
        self.assertRegex(printed, rf"(?m)^ok +MPI +{'MPICH' if ON_MPICH else 'Open MPI'} ")
        self.assertRegex(printed, r"(?m)^ok +job ")
        self.assertRegex(printed, r"(?m)^ok +transport +tcp between machines")
        fragile = LOCKSTEP.parents[1] / "tests/launcher/fragile"
        dying = ("--faults", "1 3 backward kill", "--checkpoint-dir", self.scratch / "states")
        job = ("run", "-n", 2, "--max-restarts", 1, fragile, "--steps", 6, *dying)
        done = self.succeed(LOCKSTEP, *job, "--journal", self.scratch / "journal")
        self.assertIn("restarts: 1, steps redone: 1", done.stdout + done.stderr)

    @unittest.skipUnless(ON_MPICH, "Open MPI can")
    def test_a_job_on_several_machines_says_what_it_needs(self):
        meeting = ("--nnodes", 2, "--rdzv-endpoint", "127.0.0.1:1")
        done = run(LOCKSTEP, "run", *meeting, "true", env=os.environ | {"LOCKSTEP_TOKEN": "x"})
        self.assertEqual(done.returncode, 2)
        self.assertIn("needs Open MPI, but this Lockstep was built with MPICH", done.stderr)


if __name__ == "__main__":
    unittest.main()
