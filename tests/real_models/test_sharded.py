"""`llama --fully-sharded`, on random models that are large enough to be divided."""

import array
import contextlib
import json
import os
import random
import signal
import struct
import subprocess
import time
import unittest
from pathlib import Path

from jobs import AS_THE_PEER, JobTest, example, launcher
from tiny_cases import CASES, TINY

SHARDED = "--fully-sharded"
TOLERANCE = 1e-4


def shapes_of(width, layers):
    shapes = {"model.embed_tokens.weight": [512, width], "model.norm.weight": [width]}
    for layer in range(layers):
        own = {"input_layernorm": [width], "post_attention_layernorm": [width]}
        own |= {f"self_attn.{name}_proj": [width, width] for name in "qkvo"}
        own |= {f"mlp.{name}_proj": [2 * width, width] for name in ("gate", "up")}
        own["mlp.down_proj"] = [width, 2 * width]
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return shapes


def write_llama(folder, width, layers):
    """Returns the number of parameters."""
    folder.mkdir()
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    heads = {"head_dim": width // 4, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = json.loads((TINY / "llama/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | sizes | heads | {"vocab_size": 512}))

    header, end = {}, 0
    for name, shape in shapes_of(width, layers).items():
        begin, end = end, end + 4 * shape[0] * (shape[-1] if len(shape) > 1 else 1)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    draws = random.Random(0)
    noise = array.array("f", (draws.gauss(0, 0.1) for _ in range(10007))).tobytes()
    data = (noise * (end // len(noise) + 1))[:end]
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return end // 4


def ranks_below(pid):
    below = [pid]
    for parent in below:
        for children in Path(f"/proc/{parent}/task").glob("*/children"):
            below += map(int, children.read_text().split())
    return [each for each in below if Path(f"/proc/{each}/exe").resolve() == example("llama")]


class FullySharded(JobTest):
    def use_model(self, width, layers):
        self.states = self.scratch / "states"
        self.flags = [*CASES["llama"][1], *AS_THE_PEER, "--model", self.scratch / "model"]
        return write_llama(self.scratch / "model", width, layers)

    def llama(self, ranks, steps, *more):
        return self.train("llama", ranks, *self.flags, "--steps", steps, *more)

    def test_the_losses_are_those_of_replicas(self):
        self.use_model(128, 4)
        expected = self.llama(None, 5)["losses"]
        self.assertGreater(expected[0] - expected[-1], 100 * TOLERANCE)
        for ranks, *flags in [
            (2, SHARDED),
            (3, SHARDED, "--micro-batch-size", 1),
            (4, SHARDED),
            (2, "--sharding", "gradients"),
        ]:
            with self.subTest(ranks=ranks, flags=flags):
                self.assert_close(self.llama(ranks, 5, *flags)["losses"], expected, TOLERANCE)

    def test_evaluation_and_export_see_the_whole_model(self):
        self.use_model(128, 2)
        self.flags.remove("--no-eval")
        trained = self.llama(3, 3, SHARDED, "--save", self.scratch / "tuned")
        reloaded = self.llama(None, 0, "--model", self.scratch / "tuned")
        self.assertAlmostEqual(trained["test_loss"], reloaded["test_loss"], delta=TOLERANCE)
        self.assertEqual(trained["parameter_checksums"], reloaded["parameter_checksums"] * 3)

    def test_an_adapter_resumes_beside_frozen_slices(self):
        self.use_model(128, 2)
        lora = ("--lora-rank", 32)
        self.llama(2, 2, *lora, SHARDED, "--checkpoint-dir", self.states)
        resumed = self.llama(3, 4, *lora, SHARDED, "--checkpoint-dir", self.states)
        self.assert_close(resumed["losses"], self.llama(None, 4, *lora)["losses"], TOLERANCE)

    def test_a_state_of_three_times_a_ranks_memory_resumes_on_other_ranks(self):
        # A weight, its gradient and two moments, in float32.
        state_mib = self.use_model(512, 24) * 16 / 2**20
        saving = (SHARDED, "--checkpoint-dir", self.states, "--save", self.scratch / "tuned")
        first, second = self.llama(7, 1, *saving), self.llama(6, 2, *saving)
        self.assertLess(max(first["peak_rss_mb"], second["peak_rss_mb"]), state_mib / 3)
        self.assert_close(second["losses"], self.llama(None, 2)["losses"], TOLERANCE)

    def kill_a_rank_in_a_save(self, command, victim):
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        with job:
            earlier = set(self.states.glob("step-*")), set(self.states.glob(".lockstep-*"))

            def is_writing():
                files = self.states.glob(".lockstep-*/state/optimizer.safetensors")
                own = [file for file in files if file.parents[1] not in earlier[1]]
                return bool(own) and set(self.states.glob("step-*")) != earlier[0]

            deadline = time.monotonic() + 60
            while job.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError):  # A folder may be renamed under the search.
                    if is_writing():
                        break
            for rank in ranks_below(job.pid)[victim]:
                os.kill(rank, signal.SIGKILL)
        self.assertLess(time.monotonic(), deadline)

    def test_kills_in_a_save_leave_a_whole_state(self):
        self.use_model(256, 12)
        saving = (SHARDED, "--checkpoint-dir", self.states, "--checkpoint-every", 1)
        words = (*launcher(2), example("llama"), *self.flags, *saving, "--steps", 1000)
        for victim in (slice(0, 1), slice(1, 2), slice(0, 2)):
            self.kill_a_rank_in_a_save([str(word) for word in words], victim)
        steps = max(int(state.name[-9:]) for state in self.states.glob("step-*")) + 1
        resumed, unbroken = self.llama(2, steps, *saving), self.llama(2, steps, SHARDED)
        self.assertEqual(resumed["parameter_checksums"], unbroken["parameter_checksums"])


if __name__ == "__main__":
    unittest.main()
