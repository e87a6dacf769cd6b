"""--wire and `lockstep bench allreduce`, as a user meets them."""

import json
import os
import unittest
from unittest import mock

from jobs import BUILD, JobTest, example, launcher

AS_IF_APART = {"LOCKSTEP_SHARED_MEMORY": "0"}


class Wire(JobTest):
    def setUp(self):
        super().setUp()
        data = self.small_mnist(train=64)
        self.flags = ("--data", data, "--batch-size", 16, "--no-eval", "--schedule", "constant")

    @mock.patch.dict(os.environ, AS_IF_APART)
    def test_powersgd_resumes_exactly_and_on_other_ranks(self):
        flags = (*self.flags, "--wire", "powersgd")
        saving = (*flags, "--checkpoint-dir", self.scratch / "state")
        whole = self.train("mlp", 2, *flags, "--steps", 8)["losses"]
        exact = self.train("mlp", 2, *self.flags, "--steps", 2)["losses"]
        self.assertEqual(whole[0], exact[0])
        self.assertNotEqual(whole[1], exact[1])

        self.train("mlp", 2, *saving, "--steps", 3)
        self.assertEqual(self.train("mlp", 2, *saving, "--steps", 6)["losses"], whole[:6])
        self.assert_close(self.train("mlp", 3, *saving, "--steps", 8)["losses"], whole, 0.05)

    def test_one_machine_says_once_that_it_has_no_wire(self):
        flags = (*self.flags, "--wire", "bfloat16", "--steps", 1)
        done = self.succeed(*launcher(2), example("mlp"), *flags)
        self.assertEqual(done.stderr.count("has no effect"), 1, done.stderr)
        self.assertIn("LOCKSTEP_SHARED_MEMORY=0", done.stderr)


class Bench(JobTest):
    def test_allreduce_starts_its_own_ranks(self):
        sizes = ("--min-bytes", 1024, "--max-bytes", 2048)
        command = (BUILD / "bin/lockstep", "bench", "allreduce", *sizes)
        figures = json.loads(self.succeed(*command, "--json").stdout)
        self.assertEqual((figures["ranks"], figures["nodes"]), (2, 1))
        self.assertEqual([row.pop("bytes") for row in figures["sizes"]], [1024, 2048])
        for row in figures["sizes"]:
            self.assertEqual(set(row), {"shared_us", "ordinary_us", "mpi_us"})
            self.assertGreater(min(row.values()), 0)

        table = self.succeed(*launcher(2), *command).stdout
        self.assertEqual(table.count("2 KiB"), 1, table)


if __name__ == "__main__":
    unittest.main()
