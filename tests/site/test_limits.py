"""The limits of a container or a scheduler."""

import os
import re
import unittest

from jobs import ROOT, JobTest, launcher, run
from mocks import LOCKSTEP, MANY_GROUPS, TINY, with_files

ONE_CORE = {
    "version 2": "echo 100000 100000 >cpu.max",
    "version 1": "mkdir cpu; echo 50000 >cpu/cpu.cfs_quota_us; echo 100000 >cpu/cpu.cfs_period_us",
}


def under(limit):
    return ("sh", "-c", f'ulimit {limit} && exec "$@"', "sh")


class Limits(JobTest):
    def threads(self, *words):
        unchosen = {name: text for name, text in os.environ.items() if name != "OMP_NUM_THREADS"}
        printed = self.succeed(*words, MANY_GROUPS, "threads", env=unchosen).stdout
        return int(printed.split()[-2])

    def test_threads_follow_the_quota_of_the_cgroup(self):
        cores = len(os.sched_getaffinity(0))
        self.assertEqual(
            self.threads(*with_files("/sys/fs/cgroup", "echo max 100000 >cpu.max")), cores
        )
        both = with_files("/sys/fs/cgroup", "; ".join(ONE_CORE.values()))
        for starter in ((), launcher(1), (LOCKSTEP, "run")):
            self.assertEqual(self.threads(*both, *starter), 1, starter)

    def test_too_little_address_space_is_named_and_a_little_more_is_enough(self):
        for mib in (150, 250, 350, 450, 600, 800):
            done = run(*launcher(3), *under(f"-v {mib << 10}"), TINY, "--steps", 2)
            printed = done.stdout + done.stderr
            self.assertNotIn("watchdog", printed)
            if mib >= 600 or done.returncode == 0:
                self.assertEqual(done.returncode, 0, printed)
            else:
                self.assertIn(f"out of memory: `ulimit -v` allows {mib} MiB", printed)

    def test_a_low_soft_limit_of_descriptors_is_raised(self):
        done = self.succeed(
            *under("-Sn 40"), LOCKSTEP, "run", "-n", 24, *under("-Sn 40"), TINY, "--steps", 1
        )
        self.assertNotIn("watchdog", done.stdout + done.stderr)

    def test_the_kubernetes_job_succeeds_on_as_few_pods_as_may_train(self):
        manifest = (ROOT / "examples/kubernetes.yaml").read_text()
        fewest = int(re.search(r'--nnodes, "(\d+):', manifest)[1])
        needed = re.search(r"(?m)^  successPolicy:\n +rules:\n +- succeededCount: (\d+)", manifest)
        self.assertLessEqual(int(needed[1]), fewest)


if __name__ == "__main__":
    unittest.main()
