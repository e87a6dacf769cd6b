"""Runs patient.cpp as real jobs. They mostly sleep, so a test may run several at once."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from jobs import BUILD, ON_MPICH, JobTest, launcher, run
from on_hosts import Job

PATIENT = BUILD / "tests/watchdog/patient"
LOCKSTEP = BUILD / "bin/lockstep"
ENDLESS = 10**9
# MPICH's launcher kills all ranks the moment that one fails, where Open MPI's allows two seconds.
# This shell allows them, as the stand-in of `lockstep run` does.
WITH_GRACE = ("sh", "-c", '"$@" || { code=$?; sleep 2; exit $code; }', "sh") if ON_MPICH else ()


def crowding():
    return max(1, os.getloadavg()[0] / os.cpu_count())


# The shortest timeout that a healthy job is sure to meet.
LIMIT = 2 * round(min(crowding(), 4))


def descendants(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, task.read_text().split()):
                found += [child, *descendants(child)]
    return found


def signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class ThisMachine:
    @staticmethod
    def start(*command, **options):
        words = [str(word) for word in command]
        return subprocess.Popen(words, stdin=subprocess.DEVNULL, **options)


def environment_with(**variables):
    return os.environ | {name: str(value) for name, value in variables.items()}


def status(runtime_dir, *flags, **variables):
    environment = environment_with(LOCKSTEP_RUNTIME_DIR=runtime_dir, **variables)
    return run(LOCKSTEP, "status", *flags, env=environment)


def jobs_in(runtime_dir):
    return json.loads(status(runtime_dir, "--json").stdout)["jobs"]


class PatientTest(JobTest):
    @contextmanager
    def patient(self, ranks, wait=60, silence=60, runtime_dir=None, variables=None, **settings):
        home = Path(tempfile.mkdtemp(dir=self.scratch))
        session = tempfile.TemporaryDirectory()
        self.addCleanup(session.cleanup)
        environment = environment_with(
            LOCKSTEP_RUNTIME_DIR=runtime_dir or home / "jobs",
            LOCKSTEP_TIMEOUT=wait,
            LOCKSTEP_HEARTBEAT_TIMEOUT=silence,
            LOCKSTEP_VERDICT_FILE=home / "verdict",
            LOCKSTEP_FAILURE_FILE=home / "failures",
            # Probing for other fabrics takes most of the start, and mpiruns race for one folder.
            OMPI_MCA_pml="ob1",
            OMPI_MCA_btl="self,vader",
            UCX_TLS="self,sm",
            OMPI_MCA_orte_tmpdir_base=session.name,
            **(variables or {}),
        )
        words = [f"{name}={value}" for name, value in (settings | {"folder": home / "s"}).items()]
        ends_at_once = (
            settings.get("fault") in ("die", "throw") and settings.get("place") != "start"
        )
        command = (*launcher(ranks), *(WITH_GRACE if ends_at_once else ()), PATIENT, *words)
        job = Job(ThisMachine, home / "log", *command, env=environment)
        job.runtime_dir = runtime_dir or home / "jobs"
        job.verdict_file = home / "verdict"
        job.failure_file = home / "failures"
        try:
            yield job
        finally:
            if job.process.poll() is None:
                # The ranks first, so that mpirun clears up after them.
                signal_all(
                    descendants(job.process.pid) if ranks else [job.process.pid], signal.SIGKILL
                )
                job.finish()

    def side_by_side(self, *cases):
        """Each case is a function and its arguments."""
        with ThreadPoolExecutor(8) as pool:
            outcomes = [(case, pool.submit(*case)) for case in cases]
        for (check, *arguments), outcome in outcomes:
            with self.subTest(check.__name__, arguments=arguments):
                outcome.result()

    def struck(self, job):
        """The culprit's pid, and the time of its fault."""
        job.wait_for("struck pid")
        pid, when = re.search(r"struck pid (\d+) at (\S+)", job.output()).groups()
        return int(pid), float(when)

    def assert_fails_in_time(self, job, deadline):
        code = job.finish()
        taken = time.monotonic() - self.struck(job)[1]
        self.assertNotEqual(code, 0, job.output())
        self.assertGreater(taken, deadline, job.output())
        # The promise is for a machine that lets the job run.
        self.assertLess(taken, deadline + 5 * crowding(), job.output())

    def assert_healthy(self, job):
        self.assertEqual(job.finish(), 0, job.output())
        self.assertFalse(job.verdict_file.exists(), job.output())

    def the_verdict(self, job):
        """It is printed once, and it is the first cause."""
        verdicts = re.findall(r"^lockstep: (?!warning)(.*)$", job.output(), re.MULTILINE)
        self.assertEqual(len(verdicts), 1, job.output())
        self.assertEqual(job.verdict_file.read_text(), verdicts[0] + "\n")
        return verdicts[0]

    def status_when(self, job, condition):
        """Waits until the status of the only job meets the condition."""
        seen = []

        def look():
            seen[:] = jobs_in(job.runtime_dir)
            return len(seen) == 1 and seen[0]["ranks"] and condition(seen[0])

        job.wait_until(look)
        return seen[0]
