"""Starts `lockstep run` on this machine, and finds what it leaves behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from jobs import BUILD, JobTest

LOCKSTEP = BUILD / "bin/lockstep"
TINY = BUILD / "tests/examples/tiny"
PATIENT = BUILD / "tests/watchdog/patient"
FOR_EVER = ("--steps", 10**9)
SAVED = 75
PATIENCE = 90


def eventually(condition, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)


def read_proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def steps_in(folder):
    return sorted(int(state.name[5:14]) for state in folder.glob("step-*"))


class Launch:
    """One launcher. Its processes are known by a variable that they all inherit."""

    def __init__(self, scratch, words, variables, **options):
        self.log = Path(tempfile.mkdtemp(dir=scratch)) / "log"
        self.mark = uuid.uuid4().hex
        self.temporary = tempfile.TemporaryDirectory(dir="/tmp")
        ours = ("LOCKSTEP_", "OMP_", "OMPI_")
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
        environment = inherited | {"MARK": self.mark, "TMPDIR": self.temporary.name} | variables
        with self.log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(
                [str(word) for word in (LOCKSTEP, "run", *words)],
                env=environment,
                start_new_session=True,
                **streams | options,
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition):
        eventually(lambda: self.process.poll() is not None or condition(), self.output)
        assert condition(), self.output()

    def wait_for(self, text, times=1):
        self.wait_until(lambda: self.output().count(text) >= times)

    def finish(self):
        eventually(lambda: self.process.poll() is not None, self.output)
        return self.process.returncode

    def pids(self, name=None):
        everyone = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
        ours = [pid for pid in everyone if self.mark.encode() in read_proc(pid, "environ")]
        return [pid for pid in ours if not name or read_proc(pid, "comm").strip() == name.encode()]

    def signal_all(self, number):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def folders(self):
        return [path.name for path in Path(self.temporary.name).iterdir()]

    def close(self):
        self.process.kill()
        self.process.wait()
        self.signal_all(signal.SIGCONT)
        eventually(lambda: not self.pids(), lambda: f"{self.pids()} are left")
        left = self.folders()
        self.temporary.cleanup()
        assert not [name for name in left if name.startswith(("lockstep-run", "ompi", "prte"))]


class LaunchTest(JobTest):
    def setUp(self):
        super().setUp()
        self.states = self.scratch / "states"

    def start(self, *words, variables=None, **options):
        launch = Launch(self.scratch, words, variables or {}, **options)
        self.addCleanup(launch.close)
        return launch

    def expect(self, launch, code, *texts):
        """Waits for its end, and returns its output."""
        self.assertEqual(launch.finish(), code, launch.output())
        for text in texts:
            self.assertIn(text, launch.output())
        return launch.output()

    def lines(self, *words, **options):
        return sorted(self.expect(self.start(*words, **options), 0).splitlines())
