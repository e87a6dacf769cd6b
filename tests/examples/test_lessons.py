"""The short examples print what the manual says that they do."""

import re
import unittest

from jobs import JobTest, example, launcher


class Lessons(JobTest):
    def printed_by(self, name):
        return self.succeed(example(name)).stdout

    def test_the_cube_has_its_three_derivatives(self):
        printed = self.printed_by("autograd_function")
        self.assertEqual(re.findall(r": (\S+)", printed), ["12", "12", "6"])

    def test_backward_inside_backward(self):
        printed = self.printed_by("autograd_reentrant")
        self.assertEqual(re.findall(r": (\S+)", printed), ["12", "9"])

    def test_the_graph_is_shown(self):
        printed = self.printed_by("autograd_graph")
        for line in ["output 1 of split", "linear, saved [4, 3]", "digraph", "running tanh"]:
            self.assertIn(line, printed)

    def test_checkpoints_halve_the_peak_memory_of_gpt(self):
        printed = self.printed_by("autograd_checkpoint")
        plain, checkpointed = map(float, re.findall(r"peak is (\S+) MB", printed))
        self.assertLess(checkpointed, plain / 2)
        self.assertIn("identical", printed)

    def test_the_physics_informed_network_finds_the_solution(self):
        printed = self.succeed(*launcher(2), example("pinn")).stdout
        self.assertLess(float(printed.split()[-1]), 1e-3)

    def test_the_tutorial_learns_as_much_on_three_ranks_as_alone(self):
        runs = [self.succeed(*launcher(n), example("tutorial"), cwd=self.scratch) for n in (0, 3)]
        alone, together = (float(done.stdout.split()[-1]) for done in runs)
        self.assertGreater(alone, 0.8)
        self.assertAlmostEqual(together, alone, delta=0.005)
        self.assertTrue((self.scratch / "net.safetensors").exists())

    def test_gpt_prints_a_sample_and_takes_empty_parts(self):
        text = self.scratch / "text"
        text.write_text("ab" * 200)
        flags = ["--data", text, "--steps", 30, "--batch-size", 2, "--schedule", "constant"]
        printed = self.succeed(*launcher(3), example("gpt"), "--threads", 1, *flags).stdout
        self.assertIn("abababab", printed)

    def test_cnn_takes_empty_parts(self):
        report = self.train(
            "cnn", 3, "--data", self.small_mnist(), "--batch-size", 2, "--epochs", 1
        )
        self.assertEqual(len(set(report["parameter_checksums"])), 1)
        self.assertNotIn(None, [*report["losses"], report["test_loss"]])


if __name__ == "__main__":
    unittest.main()
