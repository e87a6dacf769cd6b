"""What the ranks of a job on one machine are given, and what comes back from them."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import unittest

from launches import LOCKSTEP, PATIENT, SAVED, TINY, LaunchTest

SHOW = "import json, os, sys; print(json.dumps({}))"


class Starting(LaunchTest):
    def ask_ranks(self, ranks, expression, *flags, arguments=(), **options):
        program = (sys.executable, "-S", "-c", SHOW.format(expression), *arguments)
        lines = self.lines("-n", ranks, *flags, *program, **options)
        return [json.loads(line.removeprefix(f"[rank {n}] ")) for n, line in enumerate(lines)]

    def test_arguments_arrive_unchanged(self):
        words = ["--help", "-n", "3", ":", "", "a b", "'\"", "$HOME", "[x,y]", "--", "status", "\n"]
        words += ["--mca", "x", "y", "++", "\udcff"]
        self.assertEqual(self.ask_ranks(2, "sys.argv[1:]", arguments=words), [words] * 2)

    def test_a_program_may_have_the_name_of_a_subcommand(self):
        (self.scratch / "status").write_text('echo "ran $*"')
        (self.scratch / "status").chmod(0o755)
        for start in [("status",), ("--", "status")]:
            self.assertEqual(self.lines(*start, "-h", cwd=self.scratch), ["[rank 0] ran -h"])

    def test_variables(self):
        given = {"LOCKSTEP_TOKEN": "hush", "LOCKSTEP_X": "a b", "OMPI_MCA_btl": "self,tcp"}
        given |= {"OMPI_MCA_btl_tcp_if_exclude": "eth9", "odd.name": "1", "TMPDIR": "/no such"}
        for rank, seen in enumerate(self.ask_ranks(3, "dict(os.environ)", variables=given)):
            names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCKSTEP_INTERFACE")
            self.assertEqual([seen[name] for name in names], [*[str(rank)] * 2, "3", "3", "lo"])
            self.assertEqual(
                {name: seen.get(name) for name in given}, given | {"LOCKSTEP_TOKEN": None}
            )
            self.assertNotIn("OMPI_MCA_btl_tcp_if_include", seen)

    def test_the_ranks_share_out_the_cores(self):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            self.skipTest("needs two cores")
        ask = "[sorted(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS']]"
        first, second = self.ask_ranks(2, ask)
        self.assertEqual(sorted(first[0] + second[0]), cores)
        self.assertEqual(first[1], str(len(cores) // 2))
        threads = str(len(cores))
        unbound = self.ask_ranks(2, ask, variables={"OMP_NUM_THREADS": threads})
        self.assertEqual(unbound, [[cores, threads]] * 2)
        self.assertEqual(self.ask_ranks(2, ask, "--bind-to", "none")[1][0], cores)

    def test_it_needs_no_ssh(self):
        (self.scratch / "mpirun").symlink_to(shutil.which("mpirun"))
        program = ("-n", 3, TINY, "--steps", 3)
        self.expect(self.start(*program, variables={"PATH": str(self.scratch)}), 0, "step 3/3")

    def test_a_lone_rank_trains_under_one_of_several_slurm_tasks(self):
        task = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "3"}
        self.expect(self.start(TINY, "--steps", 3, variables=task), 0, "step 3/3")

    def test_a_launcher_that_is_one_of_several_does_not_train_alone(self):
        for text, variables in [
            ("--nnodes 2 needs --rdzv-endpoint", {"PET_NNODES": "2"}),
            ("LOCKSTEP_TOKEN is not set", {"PET_NNODES": "2", "PET_MASTER_ADDR": "localhost"}),
            ("PET_MAX_RESTARTS: ", {"PET_MAX_RESTARTS": "often"}),
            ("WORLD_SIZE=4 says that this launcher is one of several", {"WORLD_SIZE": "4"}),
            ("WORLD_SIZE=2 says", {"WORLD_SIZE": "2", "RANK": "0"}),
        ]:
            with self.subTest(text):
                self.expect(self.start("-n", 2, "true", variables=variables), 2, text)

    def test_flags_overrule_the_inherited_place(self):
        place = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "WORLD_SIZE": "4", "PALS_RANKID": "1"}
        for flag in ["--standalone", "--nnodes=1"]:
            self.expect(self.start(flag, TINY, "--steps", 3, variables=place), 0, "step 3/3")
        one_machine = {
            "PET_NNODES": "1",
            "PET_NPROC_PER_NODE": "3",
            "PET_RDZV_ENDPOINT": "localhost",
        }
        self.assertEqual(len(self.lines("echo", "ran", variables=one_machine)), 3)
        self.assertEqual(len(self.lines("-n", 2, "echo", "ran", variables=one_machine)), 2)
        self.assertEqual(len(self.lines("-n", 2, "echo", "ran", variables={"WORLD_SIZE": "2"})), 2)

    def test_a_rank_starts_a_program_and_a_job_of_their_own(self):
        alone = shlex.join([str(TINY), "--steps", "3"])
        job = shlex.join([str(LOCKSTEP), "run", "-n", "3", str(PATIENT)])
        launch = self.start("-n", 2, PATIENT, "fault=system", f"command={alone} && {job}")
        self.expect(
            launch,
            0,
            "step 3/3",
            "[rank 0] [rank 2] rank 2 peaks",
            "command's status is 0",
        )

    def test_bad_commands_are_refused(self):
        for code, text, *words in [
            (127, "'no-such-program' was not found", "no-such-program"),
            (126, "is not an executable file", self.scratch),
            (2, "name a program", "-n", 2),
            (2, "there is no flag --np", "--np", 2, "true"),
            (2, "'0' is not a number from 1", "-n", 0, "true"),
            (2, "'2' is not a number from 3", "--nnodes", "3:2", "true"),
            (2, "needs --rdzv-endpoint", "--nnodes", 2, "true"),
            (2, "is not a number from 0 to 65535", "--rdzv_endpoint=localhost:http", "true"),
            (2, "has no 'eth99'", "--interface", "eth99", "true"),
            (2, "--log-dir: cannot make", "--log-dir", "/dev/null/logs", "true"),
        ]:
            with self.subTest(text):
                self.expect(self.start(*words), code, text)
        self.expect(self.start("/bin/true", variables={"PATH": "/no"}), 1, "no mpirun on the PATH")


class Output(LaunchTest):
    def test_lines_stay_whole_and_in_their_stream(self):
        script = "seq 20000; printf 'no '; printf end; echo $RANK > /dev/stderr"
        logs = self.scratch / "logs"
        with (self.scratch / "errors").open("w+") as errors:
            launch = self.start("-n", 2, "--log_dir", logs, "sh", "-c", script, stderr=errors)
            lines = self.expect(launch, 0).splitlines()
        self.assertEqual(len(lines), 2 * 20001)
        for rank in range(2):
            label = f"[rank {rank}] "
            own = [line.removeprefix(label) for line in lines if line.startswith(label)]
            self.assertEqual(own, [*map(str, range(1, 20001)), "no end"])
            self.assertIn(f"{label}{rank}\n", (self.scratch / "errors").read_text())
            self.assertEqual((logs / f"rank-{rank}.log").read_text().count("\n"), 20001)

    def test_input_goes_to_rank_0(self):
        command = [LOCKSTEP, "run", "-n", "2", "--no-labels", "cat"]
        self.assertEqual(subprocess.check_output(command, input=b"one\n", timeout=60), b"one\n")

    def test_a_reader_that_leaves_ends_the_job(self):
        launch = self.start("-n", 2, "yes", stdout=subprocess.PIPE)
        launch.process.stdout.readline()
        launch.process.stdout.close()
        self.expect(launch, 128 + signal.SIGPIPE)


class Failures(LaunchTest):
    def test_the_first_cause_is_told_from_its_echoes(self):
        script = """
            if [ $RANK = 2 ]; then echo out of tea >&2; echo $$ > first; exit 3; fi
            if [ $RANK = 1 ]; then exec sleep 1000; fi
            until [ -s first ] && [ ! -e /proc/$(cat first) ]; do sleep 0.05; done
            sleep 0.3; exit 9
        """
        output = self.expect(self.start("-n", 3, "sh", "-c", script, cwd=self.scratch), 3)
        self.assertRegex(output, r"First cause: rank 2 \(.*\) exited with code 3: out of tea\n$")

    def test_a_verdict_overrules_the_order_of_the_endings(self):
        script = """
            touch $RANK; until [ -e 0 ] && [ -e 1 ]; do sleep 0.05; done
            if [ $RANK = 0 ]; then echo rank 1 broke > $LOCKSTEP_VERDICT_FILE; exit 9; fi
            until [ -s $LOCKSTEP_VERDICT_FILE ]; do sleep 0.05; done; sleep 0.1; exit 4
        """
        launch = self.start("-n", 2, "sh", "-c", script, cwd=self.scratch)
        self.expect(launch, 4, "First cause: rank 1 broke")

    def test_a_rank_that_dies_of_a_signal(self):
        launch = self.start("-n", 2, "sh", "-c", "[ $RANK = 0 ] || kill -SEGV $$")
        self.expect(launch, 128 + signal.SIGSEGV, "rank 1", "killed by SIGSEGV")

    def test_restarts(self):
        script = "echo try $LOCKSTEP_RESTART_COUNT; [ $LOCKSTEP_RESTART_COUNT = 2 ] || exit 5"
        self.expect(self.start("--max-restarts", 2, "sh", "-c", script), 0, "restart 2 of 2")
        output = self.expect(self.start("--max_restarts=1", "sh", "-c", script), 5, "try 1")
        self.assertNotIn("try 2", output)

    def test_a_restart_that_finds_none_of_the_saved_states_is_an_error(self):
        train = shlex.join([str(TINY), "--steps", "4", "--checkpoint-dir", str(self.states)])
        forget = f"[ $RANK = 1 ] && exec sleep 1000; rm -r {shlex.quote(str(self.states))}"
        error = f"{self.states}: this job had saved step 4 there before it restarted"
        for resumes in [False, True]:
            if resumes:
                self.expect(self.start("sh", "-c", train), 0)
            script = f"{train} || exit; {forget}; exit 5"
            self.expect(self.start("-n", 2, "--max-restarts", 1, "sh", "-c", script), 1, error)

    def test_a_restart_may_begin_afresh_if_nothing_was_saved(self):
        train = shlex.join([str(TINY), "--steps", "4", "--checkpoint-dir", str(self.states)])
        script = f"[ $LOCKSTEP_RESTART_COUNT = 0 ] && exit 5; exec {train}"
        self.expect(self.start("--max-restarts", 1, "sh", "-c", script), 0, "step 4/4")

    def test_a_stop_on_request_is_not_restarted(self):
        launch = self.start("-n", 2, "--max-restarts", 3, "sh", "-c", f"echo ran; exit {SAVED}")
        self.assertEqual(self.expect(launch, SAVED).count("] ran"), 2)


if __name__ == "__main__":
    unittest.main()
