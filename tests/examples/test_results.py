"""The examples compute what PyTorch does, however the work is divided."""

import json
import unittest

from jobs import AS_THE_PEER, PYTORCH_LOSSES, WORKLOADS, JobTest


class Results(JobTest):
    def test_losses_follow_pytorch_and_replicas_keep_the_same_bits(self):
        start = self.scratch / "start.safetensors"
        for workload in WORKLOADS:
            expected = json.loads(PYTORCH_LOSSES.read_text())[workload.name]
            self.train(workload.name, None, "--steps", 0, "--no-eval", "--save", start)
            # Another seed, so that only --init can give the right weights.
            flags = ["--init", start, "--seed", 1, "--steps", workload.steps, *AS_THE_PEER]
            for ranks in [workload.pytorch_ranks()] if workload.depends_on_ranks else [1, 2, 3]:
                with self.subTest(workload.name, ranks=ranks):
                    report = self.train(workload.name, ranks, *flags)
                    self.assert_close(report["losses"], expected, workload.tolerance)
                    checksums = report["parameter_checksums"]
                    self.assertEqual(checksums, [checksums[0]] * ranks)

    def test_two_devices_in_a_process_match_one(self):
        for workload in WORKLOADS:
            flags = ["--steps", 5, *AS_THE_PEER]
            for ranks in [1, 2]:
                with self.subTest(workload.name, ranks=ranks):
                    # BatchNorm works on each replica, so it matches as many ranks as replicas.
                    plain_ranks = 2 * ranks if workload.depends_on_ranks else 1
                    plain = self.train(workload.name, plain_ranks, *flags)
                    report = self.train(workload.name, ranks, *flags, "--device", "cpu:0,cpu:1")
                    self.assert_close(report["losses"], plain["losses"], 1e-4)
                    self.assertEqual(len(set(report["parameter_checksums"])), 1)

    def test_uneven_and_empty_parts_equal_one_process(self):
        data = self.small_mnist(train=9, test=5)
        for batch_size, steps in [(4, 6), (2, 10)]:
            with self.subTest(batch_size=batch_size):
                flags = ["--data", data, "--epochs", 2, "--batch-size", batch_size]
                alone, spread = (self.train("mlp", ranks, *flags) for ranks in (None, 3))
                self.assertEqual(len(alone["losses"]), steps)
                self.assert_close(spread["losses"], alone["losses"], 1e-5)
                self.assertAlmostEqual(spread["test_loss"], alone["test_loss"], delta=1e-5)
                self.assertEqual(spread["test_accuracy"], alone["test_accuracy"])

    def test_saved_weights_are_the_trained_ones(self):
        data, end = self.small_mnist(), self.scratch / "end.safetensors"
        trained = self.train(
            "mlp", 2, "--data", data, "--steps", 3, "--dropout", 0.5, "--save", end
        )
        untrained = self.train("mlp", 2, "--data", data, "--steps", 0)
        loaded = self.train("mlp", 2, "--data", data, "--steps", 0, "--init", end)
        self.assertEqual(len(trained["losses"]), 3)
        for field in ["parameter_checksums", "test_loss"]:
            self.assertEqual(loaded[field], trained[field])
            self.assertNotEqual(untrained[field], trained[field])


if __name__ == "__main__":
    unittest.main()
