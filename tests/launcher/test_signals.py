"""However a job on one machine is stopped, it saves if it can and leaves nothing behind."""

import os
import signal
import subprocess
import time
import unittest
from pathlib import Path

from jobs import run
from launches import FOR_EVER, SAVED, TINY, LaunchTest, eventually, read_proc, steps_in


class Signals(LaunchTest):
    def start_training(self, *flags, through=(), every=10**9, **options):
        program = (TINY, *FOR_EVER, "--checkpoint-every", every)
        launch = self.start(*flags, *through, *program, "--checkpoint-dir", self.states, **options)
        launch.wait_for(" loss ")
        return launch

    def test_each_signal_saves_and_the_next_run_resumes(self):
        # The shell would die of SIGUSR1, and so would one with a trap.
        script = ("bash", "-c", 'trap "echo bye" EXIT; "$@"; exit $?', "script")
        for number, through in [(signal.SIGINT, ()), (signal.SIGTERM, script), (signal.SIGHUP, ())]:
            before = steps_in(self.states)
            launch = self.start_training("-n", 2, through=through)
            os.killpg(launch.process.pid, number)
            self.expect(launch, SAVED, *[f"resuming after step {step}" for step in before[-1:]])
            self.assertGreater(steps_in(self.states)[-1], max(before, default=0))
            self.assertEqual(launch.pids(), [])

    def test_it_saves_when_a_scheduler_signals_every_process(self):
        launch = self.start_training("-n", 2)
        launch.signal_all(signal.SIGTERM)
        self.expect(launch, SAVED)
        self.assertEqual(len(steps_in(self.states)), 1)

    def test_a_program_that_cannot_save_is_stopped_all_the_same(self):
        deaf = ("sh", "-c", "trap '' INT USR1; echo a loss of time; sleep 1000")
        for program in [(TINY, *FOR_EVER), deaf]:
            launch = self.start("-n", 2, "--max-restarts", 5, *program)
            launch.wait_for(" loss ")
            launch.process.send_signal(signal.SIGINT)
            self.expect(launch, 128 + signal.SIGINT, "stopped without saving")
            self.assertEqual(launch.pids(), [])

    def start_dawdler(self, *flags):
        script = "trap 'echo asked' USR1; echo ready; while :; do sleep 0.05; done"
        launch = self.start(*flags, "sh", "-c", script)
        launch.wait_for("ready")
        launch.process.send_signal(signal.SIGINT)
        launch.wait_for("] asked")
        return launch

    def test_a_second_ctrl_c_kills(self):
        launch = self.start_dawdler()
        time.sleep(0.1)  # Or the two would count as one.
        launch.process.send_signal(signal.SIGINT)
        self.expect(launch, 128 + signal.SIGINT, "killed the job")
        self.assertEqual((launch.pids(), launch.folders()), ([], []))

    def test_saving_has_a_deadline(self):
        self.expect(self.start_dawdler("--stop-timeout", 0.5), 1, "had not stopped 0.5 s after")

    def test_nothing_outlives_sigkill(self):
        script = 'setsid sleep 1000 & touch /dev/shm/$LOCKSTEP_SEGMENT_PREFIX-$RANK; exec "$@"'
        for victim in ["lockstep", "launch-worker"]:
            launch = self.start_training("-n", 2, through=("sh", "-c", script, "script"))
            (name,) = [name for name in launch.folders() if name.startswith("lockstep-run")]
            self.assertEqual(len(list(Path("/dev/shm").glob(f"{name}*"))), 3)
            os.kill(launch.pids("tiny")[0], signal.SIGSTOP)
            pid = launch.process.pid if victim == "lockstep" else launch.pids(victim)[0]
            os.kill(pid, signal.SIGKILL)
            eventually(lambda launch=launch: not launch.pids(), launch.output)
            self.assertNotIn(name, launch.folders())
            self.assertEqual(list(Path("/dev/shm").glob(f"{name}*")), [])

    def test_nothing_outlives_sigkill_while_nobody_reads_the_output(self):
        launch = self.start("-n", 2, "yes", stdout=subprocess.PIPE)
        with launch.process.stdout:
            launch.process.stdout.readline()
            launch.process.kill()
            eventually(lambda: not launch.pids())

    def test_ctrl_z_suspends_the_ranks(self):
        launch = self.start("sh", "-c", "echo ready; exec sleep 1000")
        launch.wait_until(lambda: launch.pids("sleep"))
        (rank,) = launch.pids("sleep")
        launch.process.send_signal(signal.SIGTSTP)
        launch.wait_until(lambda: b") T " in read_proc(launch.process.pid, "stat"))
        launch.wait_until(lambda: b") T " in read_proc(rank, "stat"))
        launch.process.send_signal(signal.SIGCONT)
        launch.wait_until(lambda: b") S " in read_proc(rank, "stat"))

    def test_a_killed_rank_is_named_and_the_job_resumes(self):
        launch = self.start_training("-n", 2, "--max-restarts", 1, every=20)
        launch.wait_until(lambda: steps_in(self.states))
        (rank_1,) = [pid for pid in launch.pids("tiny") if b"\0RANK=1" in read_proc(pid, "environ")]
        os.kill(rank_1, signal.SIGKILL)
        launch.wait_for("resuming after step")
        self.assertRegex(launch.output(), rf"rank 1 \(process {rank_1} .*killed by SIGKILL")

    def test_a_paused_job_loses_its_folder_and_cannot_write_to_it_again(self):
        old = self.start_training(every=5)
        old.wait_until(lambda: steps_in(self.states))
        (rank,) = old.pids("tiny")
        os.kill(rank, signal.SIGSTOP)
        last = steps_in(self.states)[-1] + 7
        impatient = os.environ | {"LOCKSTEP_HEARTBEAT_TIMEOUT": "1"}
        new = run(TINY, "--steps", last, "--checkpoint-dir", self.states, env=impatient)
        self.assertEqual(new.returncode, 0, new.stderr)
        self.assertIn("the job that holds this folder is silent", new.stderr)
        states = sorted(self.states.iterdir())

        os.kill(rank, signal.SIGCONT)
        self.expect(old, 1, "another job has taken this folder over")
        self.assertEqual(sorted(self.states.iterdir()), states)
        self.assertEqual(steps_in(self.states)[-1], last)


if __name__ == "__main__":
    unittest.main()
