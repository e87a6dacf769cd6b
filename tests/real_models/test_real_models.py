"""The examples on real models follow their twins in PyTorch, at tiny sizes."""

import json
import shutil
import unittest

from jobs import AS_THE_PEER, JobTest, example, run
from tiny_cases import ANSWERS, CASES, STEPS, TINY

LOSSES = json.loads(ANSWERS.read_text())
TOLERANCE = 1e-4


class RealModels(JobTest):
    def losses(self, name, ranks, *more):
        program, flags = CASES[name]
        return self.train(program, ranks, *flags, *AS_THE_PEER, "--steps", STEPS, *more)["losses"]

    def assert_refused(self, name, message, *more):
        program, flags = CASES[name]
        done = run(example(program), *flags, *more)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn(message, done.stderr)

    def test_two_ranks_follow_the_twin(self):
        for name in CASES:
            with self.subTest(name):
                self.assert_close(self.losses(name, 2), LOSSES[name], TOLERANCE)

    def test_micro_batches_and_empty_parts_change_no_loss(self):
        for name in ["llama", "unet", "fno", "meshnet", "lstm"]:
            with self.subTest(name):
                losses = self.losses(name, 3, "--micro-batch-size", 1, "--loader-threads", 2)
                self.assert_close(losses, LOSSES[name], TOLERANCE)

    def test_mixed_precision_stays_near(self):
        for name in CASES:
            with self.subTest(name):
                losses = self.losses(
                    name, None if name != "resnet" else 2, "--precision", "bfloat16"
                )
                self.assertNotEqual(losses[0], LOSSES[name][0])
                self.assert_close(losses[:2], LOSSES[name][:2], 0.05 * LOSSES[name][0])

    def test_a_surrogate_reports_its_error_on_what_was_held_out(self):
        flags = CASES["fno"][1]
        before, after = (
            self.train("fno", 2, *flags, "--steps", steps, "--schedule", "constant")
            for steps in (0, 300)
        )
        self.assertLess(after["test_relative_error"], before["test_relative_error"] / 2)
        self.assertIsNone(after["test_accuracy"])

    def test_what_llama_saves_goes_on_where_it_ended(self):
        for name, start in [
            ("llama", ["--model", self.scratch / "llama"]),
            ("lora", ["--init", self.scratch / "lora/adapter_model.safetensors"]),
        ]:
            with self.subTest(name):
                whole = ["--batch-size", 100]  # So that every step has the same samples.
                expected = self.losses(name, None, *whole)[-1]
                self.losses(name, 2, *whole, "--steps", STEPS - 1, "--save", self.scratch / name)
                self.assert_close(
                    self.losses(name, None, *whole, *start)[:1], [expected], TOLERANCE
                )
        adapter = json.loads((self.scratch / "lora/adapter_config.json").read_text())
        self.assertEqual((adapter["r"], adapter["lora_alpha"]), (2, 4))

    def test_an_adapter_resumes_from_a_state_without_the_model(self):
        states = ["--checkpoint-dir", self.scratch / "states"]
        self.losses("lora", 2, *states, "--steps", 2)
        self.assertIn(
            b"__frozen__.model.norm.weight",
            (self.scratch / "states/step-000000002/model.safetensors").read_bytes(),
        )
        self.assert_close(self.losses("lora", 3, *states), LOSSES["lora"], TOLERANCE)

    def test_resnet_takes_a_published_backbone_for_other_classes(self):
        published, images = self.scratch / "model.safetensors", self.scratch / "images"
        shutil.copytree(TINY / "images/train", images)
        shutil.copytree(images / "a", images / "c")
        self.losses("resnet", None, "--data", images, "--steps", 0, "--save", published)
        self.assertEqual(self.losses("resnet", 2, "--model", published), self.losses("resnet", 2))
        self.assertNotEqual(
            self.losses("resnet", 2, "--model", published, "--seed", 1),
            self.losses("resnet", 2, "--seed", 1),
        )
        self.assert_refused(
            "resnet", "model.safetensors: load_state_dict", "--model", published, "--width", 4
        )

    def test_inputs_that_do_not_fit_are_refused(self):
        self.assert_refused(
            "unet", "planes.npz, 'inputs': its shape is [5, 1, 7, 7]", "--data", TINY / "planes.npz"
        )
        self.assert_refused("llama", "from 1 to 64 tokens", "--context", 65)
        model = shutil.copytree(TINY / "llama", self.scratch / "model")
        config = json.loads((model / "config.json").read_text())
        for settings, message in [
            ({"model_type": "gemma"}, "'model_type' is"),
            ({"hidden_act": "gelu"}, "'hidden_act' is"),
            ({"rope_scaling": {"type": "yarn"}}, "'type' is"),
            ({"model_type": "mistral", "sliding_window": 4}, "from 1 to 4 tokens"),
            ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ]:
            (model / "config.json").write_text(json.dumps(config | settings))
            self.assert_refused("llama", message, "--model", model)


if __name__ == "__main__":
    unittest.main()
