"""The installed wheel, as a user runs it. The files of ranks/ run as jobs."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

RANKS = Path(__file__).parent / "ranks"
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "HF_HUB_OFFLINE": "1",
}


def start(*words, **variables):
    return subprocess.Popen(
        [str(word) for word in words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=ENVIRONMENT | variables,
    )


def finish(job):
    with job:
        try:
            printed = job.communicate(timeout=240)[0]
        finally:
            job.kill()
    return job.returncode, printed


def fault(name, **variables):
    return start("lockstep", "run", "-n", 2, RANKS / "faults.py", name, **variables)


def read_until(job, text):
    printed = ""
    while text not in printed and (line := job.stdout.readline()):
        printed += line
    return printed


class PackageTest(unittest.TestCase):
    def succeed(self, *words, **variables):
        code, printed = finish(start(*words, **variables))
        self.assertEqual(code, 0, printed)
        return printed

    def passes(self, ranks, script, *words, **variables):
        printed = self.succeed("lockstep", "run", "-n", ranks, RANKS / script, *words, **variables)
        self.assertEqual(len(re.findall(r"(?m)\] OK\b", printed)), ranks, printed)


class Training(PackageTest):
    def test_every_collective_gives_what_gloos_does(self):
        self.passes(3, "collectives.py")
        self.passes(2, "collectives.py", LOCKSTEP_SHARED_MEMORY="0")

    def test_the_wrapper_gives_the_gradients_of_one_process(self):
        self.passes(3, "wrapper.py")

    def test_the_wrapper_leaves_the_cores_to_pytorch(self):
        self.succeed("lockstep", "run", "-n", 2, RANKS / "threads.py", OMP_NUM_THREADS="24")

    def test_pytorchs_own_wrappers_and_checkpoints(self):
        self.passes(2, "trainers.py", "PyTorch")

    @unittest.skipUnless(all(map(importlib.util.find_spec, ("accelerate", "lightning"))), "absent")
    def test_transformers_and_lightning(self):
        for trainer in ("transformers", "lightning", "lightning_with_our_wrapper"):
            self.passes(2, "trainers.py", f"Others.test_{trainer}")

    def test_mpirun_and_a_world_of_one_need_no_variables(self):
        printed = self.succeed("mpirun", "-n", 2, "python", RANKS / "faults.py", "none")
        self.assertEqual(printed.count("sum 2.0"), 2, printed)
        self.assertIn("sum 1.0", self.succeed("python", RANKS / "faults.py", "none"))


class Installation(PackageTest):
    def test_importing_starts_nothing_and_loads_only_mpi_from_the_system(self):
        script = "import os, lockstep_ddp._native; print(os.listdir('/proc/self/task'), end=' ')"
        script += "; print(open('/proc/self/maps').read())"
        printed = self.succeed("python", "-c", script)
        self.assertRegex(printed, r"^\['\d+'\] ")
        clashing = set(re.findall(r"/\S*lib(?:grpc|protobuf|gomp|dnnl|absl)\S*", printed))
        self.assertTrue(clashing)
        self.assertEqual([path for path in clashing if not path.startswith(sys.prefix)], [])

    def test_torchrun_is_told_what_to_use(self):
        torchrun = (
            "python",
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        )
        code, printed = finish(start(*torchrun, "--nproc-per-node=2", RANKS / "faults.py", "none"))
        self.assertNotEqual(code, 0)
        self.assertIn("start it with lockstep run", printed)


class Faults(PackageTest):
    def assert_unwinds(self, job, *patterns):
        code, printed = finish(job)
        self.assertNotEqual(code, 0, printed)
        for pattern in (*patterns, r"rank 0\] finally has ended"):
            self.assertRegex(printed, pattern)

    def test_a_frozen_rank_is_named_in_an_exception_through_either_wrapper(self):
        names = ("freeze", "freeze_in_ours")
        for job in [fault(name, LOCKSTEP_HEARTBEAT_TIMEOUT="6") for name in names]:
            self.assert_unwinds(job, r"rank 0\] caught .*rank 1 is frozen")

    def test_a_stuck_rank_shows_in_status_and_prints_its_stack(self):
        with tempfile.TemporaryDirectory() as folder:
            job = fault("stall", LOCKSTEP_TIMEOUT="6", LOCKSTEP_RUNTIME_DIR=folder)
            read_until(job, "still waiting")
            self.assertIn(
                "all_reduce", finish(start("lockstep", "status", LOCKSTEP_RUNTIME_DIR=folder))[1]
            )
            self.assert_unwinds(job, r"caught .*rank 1 .*has not joined", r"rank 1\] .* in stall")

    def test_a_rank_that_dies_or_leaves_is_named(self):
        self.assert_unwinds(fault("die"), r"caught .*rank 1 has died")
        self.assert_unwinds(fault("leave_a_receiver"), r"caught .*recv: rank 1 has")

    def test_ctrl_c_ends_a_wait(self):
        for job in [fault(name) for name in ("interrupt", "interrupt_async", "interrupt_ours")]:
            self.assert_unwinds(job, r"rank 0\] caught KeyboardInterrupt")


class Launcher(PackageTest):
    def test_a_script_that_saves_on_sigterm_has_time_while_the_others_end(self):
        job = fault("save_on_sigterm")
        read_until(job, "ready")
        job.send_signal(signal.SIGTERM)
        self.assertIn("saved slowly", finish(job)[1])

    def test_the_stop_timeout_ends_one_that_takes_longer(self):
        job = start(
            "lockstep", "run", "-n", 2, "--stop-timeout", 1, RANKS / "faults.py", "save_on_sigterm"
        )
        read_until(job, "ready")
        job.send_signal(signal.SIGTERM)
        self.assertNotIn("saved slowly", finish(job)[1])

    def test_a_module_gets_the_variables_of_torchrun_and_restarts_over_gloo(self):
        flags = ("--nproc_per_node=2", "--role", "trainer", "--local-ranks-filter", "1", "-r", "0")
        printed = self.succeed(
            "lockstep",
            "run",
            *flags,
            "-m",
            "faults",
            "restart",
            PYTHONPATH=str(RANKS),
            PET_MAX_RESTARTS="1",
        )
        self.assertIn("[rank 1] trainer 1 2 1 1 sum 2.0", printed)
        self.assertNotIn("[rank 0]", printed)

    def test_a_missing_script_is_named(self):
        code, printed = finish(start("lockstep", "run", "absent.py"))
        self.assertEqual(
            (code, printed), (127, "lockstep: run: the script 'absent.py' was not found\n")
        )
