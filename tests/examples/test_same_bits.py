"""The examples end with the same file, however the run was divided over time and over ranks."""

import unittest

from jobs import JobTest


class SameBits(JobTest):
    def setUp(self):
        super().setUp()
        self.images = self.small_mnist(train=29)
        self.text = self.scratch / "text"
        self.text.write_bytes(bytes(index * index % 251 for index in range(1000)))
        self.states = ("--checkpoint-dir", self.scratch / "states")

    def outcome(self, name, ranks, steps, *flags):
        """The weights and the losses. Batches divide unevenly, and the last is short."""
        weights = self.scratch / "weights"
        weights.unlink(missing_ok=True)
        data, batch = (self.text, 9) if name == "gpt" else (self.images, 11)
        common = ("--data", data, "--batch-size", batch, "--dropout", 0.2, "--no-eval")
        report = self.train(name, ranks, *common, "--steps", steps, "--save", weights, *flags)
        self.assertEqual(len(report["losses"]), steps)
        self.assertNotIn(None, report["losses"])
        return weights.read_bytes(), report["losses"]

    def assert_same(self, actual, expected):
        self.assertEqual(actual[1], expected[1])
        self.assertTrue(actual[0] == expected[0], "the weights differ")

    def check_restart(self, name):
        self.outcome(name, 3, 4, *self.states)
        resumed = self.outcome(name, 3, 7, *self.states, "--init", self.scratch / "not read")
        self.assert_same(resumed, self.outcome(name, 3, 7))

    def check_shards(self, name, steps):
        expected = self.outcome(name, None, steps, "--shards", 8)
        for ranks in (2, 3, 4, 8):
            with self.subTest(ranks=ranks):
                self.assert_same(self.outcome(name, ranks, steps, "--shards", 8), expected)
        self.outcome(name, 3, 1, "--shards", 8, *self.states)
        self.assert_same(self.outcome(name, 2, steps, "--shards", 8, *self.states), expected)

    def test_a_restart_in_mid_epoch_changes_nothing_for_mlp(self):
        self.check_restart("mlp")

    def test_a_restart_in_mid_epoch_changes_nothing_for_cnn(self):
        self.check_restart("cnn")

    def test_shards_of_mlp(self):
        self.check_shards("mlp", steps=4)

    def test_shards_of_cnn(self):
        self.check_shards("cnn", steps=4)

    def test_shards_of_gpt(self):
        self.check_shards("gpt", steps=2)

    def test_without_shards_the_number_of_ranks_shows_even_with_no_dropout(self):
        alone, shared = (self.outcome("mlp", ranks, 4, "--dropout", 0) for ranks in (None, 3))
        self.assertTrue(alone[0] != shared[0])


if __name__ == "__main__":
    unittest.main()
