"""Ranks of one machine die or freeze, with periodic saves off.

LOCKSTEP_TEST_KILLS sets the number of kills at random moments.
"""

import contextlib
import os
import random
import signal
import time
import unittest

from jobs import launcher, run
from journal import FRAGILE, Journalled
from launches import SAVED, LaunchTest, read_proc, steps_in

SHARDS = ("--shards", 6)


class Recovery(Journalled, LaunchTest):
    def survive(self, faults, *flags, ranks=2, steps=20, **variables):
        words = ("-n", ranks, "--max-restarts", len(faults))
        training = self.training(steps, "--faults", " ".join(faults), *flags)
        return self.expect(self.start(*words, *training, variables=variables), 0)

    def test_a_death_at_each_place_in_a_step(self):
        places = ["forward", "backward", "before-step", "update", "after-step"]
        faults = [f"{n % 2} {3 * n + 2} {place} kill" for n, place in enumerate(places)]
        output = self.survive(faults, *SHARDS)
        self.assert_no_step_lost()
        self.assert_ends_like(FRAGILE, "--steps", 20, *SHARDS)
        report = self.report()
        self.assertEqual((report["restarts"], report["steps_redone"]), (5, 4))
        self.assertTrue(0 < report["useful_share"] < 1)
        self.assertIn("restarts: 5, steps redone: 4, useful time: ", output)

    def test_each_rank_keeps_its_own_random_numbers_and_values(self):
        for kind in ("plain", "own-values"):
            with self.subTest(kind):
                self.setUp()
                faults = ["0 4 backward kill", "1 9 forward throw"]
                faults += ["1 14 after-step kill"] * (kind == "plain")
                self.survive(faults, "--kind", kind)
                self.assert_no_step_lost()
                self.assert_ends_like(*launcher(2), FRAGILE, "--steps", 20, "--kind", kind)

    def test_a_value_that_died_with_its_rank_means_the_last_save(self):
        output = self.survive(["1 6 after-step kill"], "--kind", "own-values")
        self.assertIn("the job goes back to its last save", output)
        self.assertEqual(min(self.steps_by_world()[1]), 0)
        self.assert_ends_like(*launcher(2), FRAGILE, "--steps", 20, "--kind", "own-values")

    def test_a_death_under_full_sharding_means_the_last_save(self):
        flags = ("--fully-sharded", "--checkpoint-every", 3)
        output = self.survive(["1 8 backward kill"], *flags, steps=12)
        self.assertIn("goes back to its last save, since the model is fully sharded", output)
        self.assertIn(min(self.steps_by_world()[1]), (3, 6))  # The later one may be in writing.
        self.assert_ends_like(*launcher(2), FRAGILE, "--steps", 12, "--fully-sharded")

    def test_an_accumulation_begins_again(self):
        self.survive(["1 8 forward kill"], "--kind", "accumulating", steps=12)
        self.assertEqual(min(self.steps_by_world()[1]), 6)
        self.assert_ends_like(*launcher(2), FRAGILE, "--steps", 12, "--kind", "accumulating")

    def test_a_frozen_rank(self):
        self.survive(["0 7 update freeze"], *SHARDS, ranks=3, LOCKSTEP_HEARTBEAT_TIMEOUT="4")
        self.assert_no_step_lost()
        self.assert_ends_like(FRAGILE, "--steps", 20, *SHARDS)

    def test_replicas_that_differ_or_are_not_finite_are_not_saved(self):
        for place in ("drift", "nan"):
            with self.subTest(place):
                self.setUp()
                self.survive([f"1 5 {place} kill"], *SHARDS, "--kind", "plain", steps=40)
                self.assertEqual(min(self.steps_by_world()[1]), 0)
                self.assert_ends_like(FRAGILE, "--steps", 40, *SHARDS)

    def test_with_no_restart_the_state_goes_to_the_folder(self):
        failing = self.training(20, "--faults", "0 7 backward kill")
        self.expect(self.start("-n", 2, *failing), 128 + signal.SIGKILL)
        self.assertEqual(steps_in(self.states), [7])
        ended = run(*launcher(2), *self.training(20, "--faults", "1 12 update kill"))
        self.assertIn("rank 0 has saved the state after step 12", ended.stderr)
        self.succeed(*launcher(2), *self.training(20))
        self.assert_ends_like(*launcher(2), FRAGILE, "--steps", 20)

    def test_it_can_be_switched_off(self):
        self.survive(["1 6 forward kill"], *SHARDS, LOCKSTEP_RECOVERY="0")
        self.assertEqual(min(self.steps_by_world()[1]), 0)
        self.assertEqual(self.report()["steps_redone"], 7)

    def test_kills_at_random_moments(self):
        kills = int(os.environ.get("LOCKSTEP_TEST_KILLS", 6))
        launch = self.start("-n", 3, "--max-restarts", kills, *self.training(10**9, *SHARDS))
        for world in range(kills):
            mark = f"\0LOCKSTEP_RESTART_COUNT={world}\0".encode()

            def ranks(mark=mark):
                pids = launch.pids("fragile")
                return [pid for pid in pids if mark in b"\0" + read_proc(pid, "environ")]

            launch.wait_until(lambda: len(ranks()) == 3)
            victims = random.sample(ranks(), random.choice([1, 1, 2]))
            # Some die as they start or resume, and some in the save that follows a resume.
            if random.random() < 0.7:
                launch.wait_until(lambda world=world: world in self.steps_by_world())
            time.sleep(random.uniform(0, random.choice([0.03, 0.5])))
            for victim in victims:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGKILL)
                time.sleep(random.uniform(0, 0.1))  # The second dies in the emergency save.
        launch.wait_until(lambda: kills in self.steps_by_world())
        launch.process.send_signal(signal.SIGINT)
        self.expect(launch, SAVED)
        self.assert_no_step_lost()
        steps = steps_in(self.states)[-1] + 1
        self.succeed(*self.training(steps, *SHARDS))
        self.assert_ends_like(FRAGILE, "--steps", steps, *SHARDS)


if __name__ == "__main__":
    unittest.main()
