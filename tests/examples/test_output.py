"""What the examples print, and what their report holds."""

import contextlib
import os
import pty
import subprocess
import unittest

from jobs import WORKLOADS, JobTest, example, launcher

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

    def test_a_run_that_diverges_still_reports_valid_json(self):
        report = self.train("mlp", 2, "--data", self.small_mnist(), "--steps", 4, "--lr", 1e30)
        self.assertGreater(report["losses"][0], 0)
        self.assertIsNone(report["losses"][-1])
        self.assertGreater(report["step_ms"], 0)
        self.assertGreater(report["peak_rss_mb"], 0)


if __name__ == "__main__":
    unittest.main()
