"""The same examples on the stand-in for CUDA, with NCCL's between two ranks."""

import json
import os
import unittest
from unittest import mock

from jobs import AS_THE_PEER, BUILD, JobTest
from tiny_cases import ANSWERS, CASES

LOSSES = json.loads(ANSWERS.read_text())
STEPS = 2


class RealModelsOnGpus(JobTest):
    def losses(self, name, ranks, *more):
        plugins = self.scratch / "plugins"
        if not plugins.exists():
            plugins.mkdir()
            readers = [BUILD / f"liblockstep_{kind}.so" for kind in ["hdf5", "images", "zip"]]
            for plugin in [*readers, *(BUILD / "tests/host-plugins").glob("*.so")]:
                (plugins / plugin.name).symlink_to(plugin)
        program, flags = CASES[name]
        flags = [*flags, *AS_THE_PEER, "--steps", STEPS, "--device", "cuda", *more]
        with mock.patch.dict(os.environ, LOCKSTEP_PLUGIN_PATH=str(plugins)):
            return self.train(program, ranks, *flags)["losses"]

    def test_float32_follows_the_twin(self):
        for name in CASES:
            with self.subTest(name):
                self.assert_close(self.losses(name, 2), LOSSES[name][:STEPS], 1e-4)

    def test_bfloat16_stays_near(self):
        for name in CASES:
            with self.subTest(name):
                losses = self.losses(name, 2, "--precision", "bfloat16")
                self.assertNotEqual(losses[0], LOSSES[name][0])
                self.assert_close(losses, LOSSES[name][:STEPS], 0.05 * LOSSES[name][0])


if __name__ == "__main__":
    unittest.main()
