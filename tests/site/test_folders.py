"""A checkpoint folder on the file systems of clusters, which parallel_file_system.cpp mocks."""

import subprocess
import unittest

from jobs import JobTest, run
from mocks import TINY, preloading


class Folders(JobTest):
    def job(self, system, host, steps):
        mocked = preloading(
            "tests/site/libparallel_file_system.so", MOCK_SYSTEM=system, MOCK_HOST=host
        )
        saving = ("--checkpoint-dir", self.scratch / system, "--checkpoint-every", 10**9)
        return [str(word) for word in (*mocked, TINY, "--steps", steps, *saving)]

    def test_a_live_job_keeps_its_folder_and_a_dead_one_does_not(self):
        for system in ("gpfs", "localflock", "dvs", "lockless"):
            endless = self.job(system, "one", 10**9)
            with (
                self.subTest(system),
                subprocess.Popen(endless, stderr=subprocess.PIPE, stdout=subprocess.PIPE) as first,
            ):
                first.stdout.readline()
                second = run(*self.job(system, "another", 1))
                first.kill()
                self.assertIn("another job is using this folder", second.stderr)
                first.wait()
                self.succeed(*self.job(system, "another", 1))

    def test_a_bucket_that_cannot_rename_is_refused_before_the_first_step(self):
        done = run(*self.job("bucket", "one", 3))
        self.assertEqual(done.returncode, 1)
        self.assertIn("cannot rename a folder", done.stderr)
        self.assertNotIn("step 1/", done.stdout + done.stderr)


if __name__ == "__main__":
    unittest.main()
