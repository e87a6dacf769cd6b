"""examples/gpt2 follows transformers on a tiny model, in each form that models are published."""

import json
import os
import shutil
import struct
import unittest
from pathlib import Path

from jobs import AS_THE_PEER, JobTest, example, run

TINY = Path(__file__).parent / "tiny"
ANSWERS = json.loads((TINY / "answers.json").read_text())
FLAGS = [word for name, value in ANSWERS["flags"].items() for word in (f"--{name}", value)]
FLAGS += [*AS_THE_PEER, "--data", TINY / "tokens.npy"]
TOLERANCE = 1e-5
EMBEDDING = "transformer.wte.weight"


def read_weights(path):
    """From a name to the shape and the bytes of a float32 array."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:start])
    entries.pop("__metadata__", None)
    data = content[start:]
    return {name: (of["shape"], data[slice(*of["data_offsets"])]) for name, of in entries.items()}


def write_weights(path, weights):
    entries, data = {}, b""
    for name, (shape, values) in weights.items():
        offsets = [len(data), len(data) + len(values)]
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    header = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


WEIGHTS = read_weights(TINY / "model.safetensors")


class Gpt2(JobTest):
    def variant(self, weights=WEIGHTS, **settings):
        folder = self.scratch / "variant"
        shutil.copytree(TINY, folder, dirs_exist_ok=True)
        write_weights(folder / "model.safetensors", weights)
        config = json.loads((TINY / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    def assert_first_loss(self, expected, *flags):
        report = self.train("gpt2", None, *FLAGS, "--steps", 1, *flags)
        self.assert_close(report["losses"], [expected], TOLERANCE)

    def assert_refused(self, folder, message, *flags):
        done = run(example("gpt2"), *FLAGS, "--model", folder, *flags)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn(message, done.stderr)

    def test_three_ranks_follow_transformers_and_save_a_folder_like_its_own(self):
        original, tuned = self.variant(dtype="float16"), self.scratch / "new/tuned"
        (original / "tokenizer.json").write_text("{}")
        report = self.train("gpt2", 3, *FLAGS, "--model", original, "--save", tuned)
        self.assert_close(report["losses"], ANSWERS["losses"], TOLERANCE)

        self.assertCountEqual(
            [path.name for path in tuned.iterdir()],
            ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"],
        )
        saved, given = (json.loads((of / "config.json").read_text()) for of in (tuned, TINY))
        self.assertEqual(saved, given)  # Its dtype is float32 again, as the weights are.
        self.assertCountEqual(read_weights(tuned / "model.safetensors"), WEIGHTS)
        header = (tuned / "model.safetensors").read_bytes()[8:]
        self.assertTrue(header.startswith(b'{"__metadata__":{"format":"pt"},'))
        self.assert_first_loss(ANSWERS["first_loss_when_tuned"], "--model", tuned)

    def test_no_output_overwrites_the_model_or_another_output(self):
        model, out = self.variant(), self.scratch / "out"
        before = {path: path.read_bytes() for path in model.iterdir()}
        linked = shutil.copytree(model, self.scratch / "linked", copy_function=os.link)
        start = shutil.copytree(model, self.scratch / "start")
        for owner, *flags in [
            ("--model", "--save", model),
            ("--model", "--save", linked),
            ("--model", "--save", model / "model.safetensors"),
            ("--model", "--report", model / "config.json"),
            ("--init", "--save", start, "--init", start / "model.safetensors"),
            ("--report", "--save", out, "--report", out / "config.json"),
        ]:
            self.assert_refused(model, f"of {owner}", *flags)
        self.assertEqual({path: path.read_bytes() for path in model.iterdir()}, before)

        tuned = model / "tuned"
        flags = ["--model", model, "--save", tuned, "--metrics", tuned, "--report", tuned / "run"]
        for _ in range(2):
            self.succeed(example("gpt2"), *FLAGS, "--steps", 1, *flags)

    def test_a_config_beyond_the_limits_is_refused(self):
        model = self.variant()
        (model / "config.json").write_text('{"more":' + "[" * 20_000 + "]" * 20_000 + "}")
        self.assert_refused(model, "config.json: its JSON is nested deeper than 64 levels")
        self.assert_refused(self.variant(more="x" * 2**20), "config.json: it is larger than")

    def test_a_file_of_weights_is_saved_and_started_from(self):
        file = self.scratch / "tuned.safetensors"
        self.train("gpt2", None, *FLAGS, "--model", TINY, "--save", file)
        self.assert_first_loss(ANSWERS["first_loss_when_tuned"], "--model", TINY, "--init", file)

    def test_names_without_the_prefix_masks_and_a_stored_output_layer_change_nothing(self):
        bare = {name.removeprefix("transformer."): array for name, array in WEIGHTS.items()}
        masks = {"h.0.attn.bias": ([1, 1, 2, 2], bytes(16)), "h.1.attn.masked_bias": ([], bytes(4))}
        both = WEIGHTS | {"lm_head.weight": WEIGHTS[EMBEDDING]}
        output_only = {name: array for name, array in both.items() if name != EMBEDDING}
        for weights in [bare | masks, both, output_only]:
            self.assert_first_loss(ANSWERS["losses"][0], "--model", self.variant(weights))

    def test_the_config_chooses_the_gelu(self):
        exact = ANSWERS["first_loss_with_exact_gelu"]
        self.assertGreater(abs(exact - ANSWERS["losses"][0]), 2 * TOLERANCE)
        self.assert_first_loss(exact, "--model", self.variant(activation_function="gelu"))

    def test_a_config_that_cannot_be_honoured_is_refused(self):
        for key, value in [
            ("model_type", "llama"),
            ("activation_function", "relu"),
            ("tie_word_embeddings", False),
            ("scale_attn_by_inverse_layer_idx", True),
            ("n_layer", 10**9),
            ("layer_norm_epsilon", "small"),
        ]:
            message = f"config.json: '{key}' is {json.dumps(value)}, but"
            self.assert_refused(self.variant(**{key: value}), message)
        self.assert_refused(self.variant(num_attention_heads=5), "12 does not divide into 5 heads")
        self.assert_refused(self.scratch, "config.json: No such file")
        self.assert_refused(TINY, "from 1 to 10 tokens, not 11", "--context", 11)

    def test_weights_that_do_not_fit_are_refused(self):
        self.assert_refused(self.variant(n_layer=3), "h.2.attn.c_attn.bias' is missing")
        shape, values = WEIGHTS[EMBEDDING]
        untied = WEIGHTS | {"lm_head.weight": (shape, values[:-4] + bytes(4))}
        self.assert_refused(self.variant(untied), "lm_head.weight differs")


if __name__ == "__main__":
    unittest.main()
