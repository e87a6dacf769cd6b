"""Processors with vectors of different widths train alike, also in one job."""

import json
import os
import unittest

from jobs import JobTest, example, launcher, run

MIXED = 'LOCKSTEP_VECTORS=avx$((OMPI_COMM_WORLD_RANK == 0 ? 2 : 512)) exec "$@"'


class Vectors(JobTest):
    def setUp(self):
        super().setUp()
        text = self.scratch / "text"
        text.write_bytes(bytes(index * index % 251 for index in range(1000)))
        self.data = {"mlp": self.small_mnist(), "cnn": self.small_mnist(), "gpt": text}

    def report_of(self, name, *wrapper):
        report = self.scratch / "report.json"
        flags = ("--data", self.data[name], "--batch-size", 10, "--steps", 4, "--no-eval")
        self.succeed(*launcher(2), *wrapper, example(name), *flags, "--report", report)
        return json.loads(report.read_text())

    def test_replicas_stay_identical_between_avx2_and_avx512_and_follow_the_baseline(self):
        for name in self.data:
            with self.subTest(name):
                mixed = self.report_of(name, "sh", "-c", MIXED, "sh")
                self.assertEqual(*mixed["parameter_checksums"])
                baseline = self.report_of(name, "env", "LOCKSTEP_VECTORS=baseline")
                self.assert_close(mixed["losses"], baseline["losses"], 2e-3)

    def test_an_unknown_width_is_refused(self):
        environment = os.environ | {"LOCKSTEP_VECTORS": "sse9"}
        done = run(example("mlp"), "--data", self.data["mlp"], env=environment)
        self.assertEqual(done.returncode, 1)
        self.assertIn("LOCKSTEP_VECTORS: 'sse9' is not baseline, avx2 or avx512", done.stderr)


if __name__ == "__main__":
    unittest.main()
