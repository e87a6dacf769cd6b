"""Runs `fragile`, and checks by its journal that no finished step was lost."""

import json

from jobs import BUILD

FRAGILE = BUILD / "tests/launcher/fragile"


class Journalled:
    """For a JobTest."""

    def training(self, steps, *flags):
        outputs = ("--save", self.scratch / "weights", "--report", self.scratch / "report")
        saving = ("--checkpoint-dir", self.scratch / "states", "--checkpoint-every", 10**9)
        journal = ("--journal", self.scratch / "journal")
        return (FRAGILE, "--steps", steps, *outputs, *saving, *journal, *flags)

    def steps_by_world(self):
        worlds = {}
        journal = self.scratch / "journal"
        for line in journal.read_text().splitlines(keepends=True) if journal.exists() else []:
            if line.endswith("\n"):
                world, step = map(int, line.split())
                worlds.setdefault(world, []).append(step)
        return dict(sorted(worlds.items()))

    def latest_step(self):
        return max(map(max, self.steps_by_world().values()), default=-1)

    def assert_no_step_lost(self):
        begun = 0
        for world, steps in self.steps_by_world().items():
            self.assertGreaterEqual(min(steps), begun, f"world {world} went back")
            begun = max(steps)

    def report(self):
        return json.loads((self.scratch / "report").read_text())

    def assert_ends_like(self, *undisturbed):
        """`undisturbed` is a whole command, but for its outputs."""
        weights, report = self.scratch / "expected", self.scratch / "expected.json"
        self.succeed(*undisturbed, "--save", weights, "--report", report)
        self.assertTrue(weights.read_bytes() == (self.scratch / "weights").read_bytes())
        self.assertEqual(self.report()["losses"], json.loads(report.read_text())["losses"])
