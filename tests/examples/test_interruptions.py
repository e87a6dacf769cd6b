"""Kills, signals and a full disk lose nothing. LOCKSTEP_KILLS sets the number of kills."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
import unittest
import zlib
from pathlib import Path

from jobs import BUILD, JobTest, launcher, run

TINY = BUILD / "tests/examples/tiny"
KILLS = int(os.environ.get("LOCKSTEP_KILLS", "4"))
STOPPED = 75


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


class Interruptions(JobTest):
    def setUp(self):
        super().setUp()
        self.states = self.scratch / "states"

    def steps(self):
        return sorted(int(state.name[5:]) for state in self.states.glob("step-*"))

    def newest(self):
        return max(self.steps(), default=0)

    def wait_until(self, condition, job):
        deadline = time.monotonic() + 60
        while not condition():
            if job.poll() is not None:
                self.fail(job.communicate()[0])
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.005)

    @contextlib.contextmanager
    def endless_job(self, ranks, *flags):
        endless = ("--steps", 10**9, "--checkpoint-dir", self.states)
        command = [*launcher(ranks), TINY, *endless, *flags]
        with subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as job:
            try:
                yield job
            finally:
                if job.poll() is None:
                    for pid in [*children(job.pid), job.pid]:
                        os.kill(pid, signal.SIGKILL)

    def assert_states_are_whole(self):
        """Reads them by docs/resuming.md alone."""
        for state in self.states.glob("step-*"):
            text = (state / "manifest.json").read_bytes()
            manifest = json.loads(text)
            self.assertEqual(int(manifest["crc32"], 16), zlib.crc32(text.split(b"\n", 1)[1]))
            for name, entry in manifest["files"].items():
                data = (state / name).read_bytes()
                self.assertEqual(entry, {"bytes": len(data), "crc32": f"{zlib.crc32(data):08x}"})

    def assert_ends_as_if_undisturbed(self, ranks):
        weights, report = self.scratch / "weights", self.scratch / "report"
        outputs = ("--steps", self.newest() + 3, "--save", weights, "--report", report)
        outcomes = []
        for flags in [("--checkpoint-dir", self.states), ()]:
            done = self.succeed(*launcher(ranks), TINY, *outputs, *flags)
            self.assertEqual("resuming after step" in done.stdout, bool(flags))
            outcomes.append((weights.read_bytes(), json.loads(report.read_text())["losses"]))
        self.assertTrue(outcomes[0] == outcomes[1])

    def check_kills(self, ranks, kills):
        in_mid_save = 0
        for _ in range(kills):
            before = self.newest()
            with self.endless_job(ranks, "--checkpoint-every", 1, "--checkpoint-keep", 1) as job:
                self.wait_until(lambda before=before: self.newest() > before, job)
                time.sleep(random.uniform(0, 0.03))
                seen = self.newest()
                # The others go too, since mpirun would give them time to stop in good order.
                for pid in children(job.pid) if ranks else [job.pid]:
                    os.kill(pid, signal.SIGKILL)
                self.assertNotIn("warning", job.communicate(timeout=60)[0])
            self.assertGreaterEqual(self.newest(), max(seen, before + 1))
            self.assert_states_are_whole()
            in_mid_save += any(self.states.glob(".lockstep-unfinished-*/state"))
        print(f"{in_mid_save} of {kills} kills fell in the middle of a save", file=sys.stderr)
        self.assert_ends_as_if_undisturbed(ranks)

    def test_kills_of_a_lone_process(self):
        self.check_kills(None, KILLS)

    def test_kills_of_two_ranks(self):
        self.check_kills(2, max(1, KILLS // 20))

    def check_stop(self, ranks, stop):
        """Returns the exit code."""
        metrics = self.scratch / "metrics/metrics.jsonl"
        flags = ("--checkpoint-every", 10**9, "--metrics", metrics.parent)
        with self.endless_job(ranks, *flags) as job:
            self.wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0, job)
            stop(job)
            output = job.communicate(timeout=60)[0]
        self.assertEqual(len(self.steps()), 1, output)
        self.assertEqual(metrics.read_text().count('"loss"'), self.newest())
        self.assert_ends_as_if_undisturbed(ranks)
        return job.returncode

    def test_sigterm_saves_and_stops(self):
        self.assertEqual(self.check_stop(None, lambda job: job.terminate()), STOPPED)

    def test_sigusr1_to_mpirun_saves_and_stops(self):
        self.assertEqual(self.check_stop(2, lambda job: job.send_signal(signal.SIGUSR1)), STOPPED)

    def test_sigterm_to_one_rank_stops_all(self):
        code = self.check_stop(3, lambda job: os.kill(children(job.pid)[-1], signal.SIGTERM))
        self.assertEqual(code, STOPPED)

    def test_a_second_job_is_refused(self):
        with self.endless_job(None, "--checkpoint-every", 10**9) as job:
            self.wait_until((self.states / "lock").exists, job)
            second = run(TINY, "--checkpoint-dir", self.states)
        self.assertEqual(second.returncode, 1)
        self.assertIn("another job is using this folder", second.stderr)

    def test_a_full_disk_is_reported_and_leaves_the_earlier_states(self):
        disk = self.scratch / "disk"
        disk.mkdir()
        mount = 'mount -t tmpfs -o size=256k tmpfs "$1"'
        if run("unshare", "--mount", "sh", "-c", mount, "sh", disk).returncode != 0:
            print("SKIPPED: a full disk needs the privilege to mount a tmpfs", file=sys.stderr)
            self.skipTest("cannot mount")
        script = f"""{mount} && "$2" --checkpoint-dir "$1" --checkpoint-every 1 \
                     --checkpoint-keep 1000 --steps 1000; code=$?; cp -a "$1" "$3"; exit $code"""
        done = run("unshare", "--mount", "sh", "-c", script, "sh", disk, TINY, self.states)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn("No space left", done.stderr)
        self.assertIn(f"step {self.newest() + 1} was not saved", done.stderr)
        self.assertEqual(self.steps(), list(range(1, self.newest() + 1)))
        self.assert_states_are_whole()
        self.assert_ends_as_if_undisturbed(None)


if __name__ == "__main__":
    unittest.main()
