"""What the examples print, and what their report holds."""

import contextlib
import json
import os
import pty
import re
import subprocess
import unittest

from jobs import WORKLOADS, JobTest, example, launcher, run

TERMINAL = os.environ | {"TERM": "xterm"}
ERASE_LINE = "\x1b[K"


def output_on_a_terminal(*command):
    screen, device = pty.openpty()
    words = [str(word) for word in command]
    output = b""
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=device, env=TERMINAL):
        os.close(device)
        with contextlib.suppress(OSError):  # How a terminal says that all writers have gone.
            while chunk := os.read(screen, 4096):
                output += chunk
    os.close(screen)
    return output.decode()


class Output(JobTest):
    def test_help_is_printed_once(self):
        for workload in WORKLOADS:
            done = self.succeed(*launcher(2), example(workload.name), "--help")
            self.assertEqual(done.stdout.count("--batch-size"), 1)

    def test_progress_is_redrawn_only_on_a_terminal(self):
        for ranks in [None, 2]:
            with self.subTest(ranks=ranks):
                flags = ["--data", self.small_mnist(), "--epochs", 2, "--batch-size", 5]
                command = [*launcher(ranks), example("mlp"), *flags]
                self.assertIn(ERASE_LINE, output_on_a_terminal(*command))
                plain = self.succeed(*command, env=TERMINAL).stdout
                self.assertNotIn(ERASE_LINE, plain)
                for line in ["epoch 2/2  step 4/4", "after epoch 1 ", "after epoch 2 "]:
                    self.assertEqual(plain.count(line), 1, plain)

    def test_the_trace_shows_every_ranks_ops_buckets_and_waits(self):
        path = self.scratch / "trace.json"
        self.train("mlp", 2, "--data", self.small_mnist(), "--steps", 3, "--trace", path)
        events = json.loads(path.read_text())["traceEvents"]
        ranks = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
        self.assertEqual(sorted(ranks), ["rank 0", "rank 1"])
        last_buckets = []
        for process in ranks.values():
            spans = [e for e in events if e["ph"] == "X" and e["pid"] == process]
            kinds = {"step", "forward", "backward", "optimizer", "bucket", "collective", "wait"}
            self.assertEqual({span["cat"] for span in spans}, kinds)
            steps = [span for span in spans if span["cat"] == "step"]
            self.assertEqual([step["name"] for step in steps], ["step 0", "step 1", "step 2"])
            last_buckets.append([span for span in spans if span["cat"] == "bucket"][-1])
            self.assertGreater(last_buckets[-1]["ts"], steps[-1]["ts"])
            self.assertLess(last_buckets[-1]["ts"], steps[-1]["ts"] + steps[-1]["dur"])
        # No rank can end an exchange before the other has begun it, so the clocks agree.
        self.assertLess(
            max(span["ts"] for span in last_buckets),
            min(span["ts"] + span["dur"] for span in last_buckets),
        )

    def test_a_run_ends_by_saying_where_the_time_went(self):
        command = [*launcher(2), example("mlp"), "--data", self.small_mnist(), "--steps", 3]
        line = r"(\d+)% compute, (\d+)% exposed communication, (\d+)% waiting for the slowest"
        [shares] = re.findall(line, self.succeed(*command).stdout)
        self.assertAlmostEqual(sum(map(int, shares)), 100, delta=2)

    def test_a_run_that_diverges_fails_and_saves_no_weights(self):
        weights = self.scratch / "weights.safetensors"
        flags = ["--data", self.small_mnist(), "--steps", 4, "--lr", 1e30, "--save", weights]
        done = run(*launcher(2), example("mlp"), *flags)
        self.assertEqual(done.returncode, 1)
        self.assertEqual(done.stderr.count("'fc1.weight' is not finite after step 1"), 1)
        self.assertFalse(weights.exists())


if __name__ == "__main__":
    unittest.main()
