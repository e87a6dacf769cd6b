"""What tests on several hosts share. Such a file ends with on_hosts.main()."""

import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from jobs import BUILD, JobTest
from network import Network, obstacle

SKIPPED = 77
PATIENCE = 90


class Job:
    """A process on a host, whose output can be read while it runs."""

    def __init__(self, host, log, *command, **options):
        self.log = log
        with log.open("a") as file:
            self.process = host.start(*command, stdout=file, stderr=subprocess.STDOUT, **options)

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition):
        """Fails with the output if the process ends first."""
        deadline = time.monotonic() + PATIENCE
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if condition():
                return
            if over:
                raise AssertionError(f"exit code {self.process.poll()}:\n{self.output()}")
            time.sleep(0.01)

    def wait_for(self, text, times=1):
        self.wait_until(lambda: self.output().count(text) >= times)

    def finish(self):
        """Returns the exit code."""
        self.wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode


class HostsTest(JobTest):
    def network(self, count, **options):
        """Hosts that last as long as the test, and all see self.scratch."""
        hosts = Network(count, shared=[self.scratch, BUILD], **options)
        self.addCleanup(hosts.close)
        return hosts

    def start(self, host, *command, **options):
        return Job(host, Path(tempfile.mkdtemp(dir=self.scratch)) / "log", *command, **options)


def main():
    if reason := obstacle():
        bar = "!" * 100
        print(f"{bar}\nSKIPPED: {sys.argv[0]} cannot make hosts: {reason}\n{bar}", file=sys.stderr)
        sys.exit(SKIPPED)
    unittest.main()
