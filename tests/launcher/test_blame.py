"""The launcher's summary names the process at fault, whichever one ends first."""

import os
import signal
import unittest

from launches import PATIENT, LaunchTest

ABORTED = 128 + signal.SIGABRT


class Blame(LaunchTest):
    def first_cause(self, code, *settings, ranks=2):
        launch = self.start("-n", ranks, PATIENT, "caught=nothing", *settings)
        self.assertIn(launch.finish(), code, launch.output())
        return launch.output().partition("First cause: ")[2]

    def test_a_rank_returns_and_its_peers_catch_nothing(self):
        for ranks, culprit in [(2, 0), (3, 1)]:
            cause = self.first_cause([3], "fault=return", f"culprit={culprit}", ranks=ranks)
            self.assertRegex(cause, rf"^rank {culprit} has exited with status 3, but is still")

    def test_the_rank_is_still_on_its_way_out_when_its_peer_dies(self):
        cause = self.first_cause([1, ABORTED], "fault=return", "culprit=1", "seconds=60")
        self.assertRegex(cause, r"^rank 1 has left its group, but is still needed")

    def test_an_uncaught_exception_is_quoted(self):
        # In backward the error reaches every rank, and they all die at once.
        for place in ["between", "backward"]:
            cause = self.first_cause([ABORTED], "fault=throw", "culprit=1", f"place={place}")
            self.assertRegex(cause, r"^rank 1 ")
            self.assertRegex(cause, r"SIGABRT after an uncaught exception: the sky has fallen\n$")

    def test_an_abort_is_quoted_without_the_backtrace_of_open_mpi(self):
        cause = self.first_cause([ABORTED], "fault=abort", "culprit=1")
        self.assertRegex(cause, r"rank 1 .* SIGABRT: an assertion has failed\n$")

    def test_a_recorded_failure_is_not_searched_for_a_rank(self):
        script = """
            touch $RANK; until [ -e 0 ] && [ -e 1 ]; do sleep 0.05; done
            if [ $RANK = 0 ]; then
                echo '{"rank": 1, "kind": 0, "text": "not rank 0"}' > $LOCKSTEP_FAILURE_FILE
                echo not rank 0 > $LOCKSTEP_VERDICT_FILE; exit 9
            fi
            until [ -s $LOCKSTEP_VERDICT_FILE ]; do sleep 0.05; done; sleep 0.1; exit 4
        """
        launch = self.start("-n", 2, "sh", "-c", script, cwd=self.scratch)
        self.expect(launch, 4, "First cause: not rank 0\nlockstep: rank 1 ")

    def test_mpirun_freezes_in_mid_run(self):
        go = self.scratch / "go"
        words = ("-n", 2, PATIENT, "fault=await", f"command={go}")
        launch = self.start(*words, variables={"LOCKSTEP_HEARTBEAT_TIMEOUT": "3"})
        launch.wait_for("struck pid")
        launch.wait_until(lambda: launch.pids("mpirun") + launch.pids("prterun"))
        [mpirun] = launch.pids("mpirun") + launch.pids("prterun")
        os.kill(mpirun, signal.SIGSTOP)
        go.touch()
        output = self.expect(launch, 1)
        self.assertRegex(output, rf"First cause: \w+ is frozen.* pid {mpirun}\)")

    def test_mpirun_freezes_before_it_starts_the_ranks(self):
        stand_in = self.scratch / "mpirun"
        stand_in.write_text('#!/bin/sh\n[ "$1" = --version ] && echo 4.1.4 || kill -STOP $$\n')
        stand_in.chmod(0o755)
        variables = {"PATH": f"{self.scratch}:{os.environ['PATH']}"}
        launch = self.start("true", variables=variables | {"LOCKSTEP_HEARTBEAT_TIMEOUT": "1"})
        self.expect(launch, 1, "mpirun is frozen")


if __name__ == "__main__":
    unittest.main()
