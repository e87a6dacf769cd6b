"""The hosts do what the tests that use them rely on."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import on_hosts
from jobs import ROOT

ECHO = """
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 7))
print("listening", flush=True)
while True:
    server.sendto(*server.recvfrom(9))
"""
ASK = """
import socket, sys
client = socket.socket(type=socket.SOCK_DGRAM)
client.settimeout(float(sys.argv[1]))
client.sendto(b"?", ("h1", 7))
client.recv(9)
"""


def is_alive(pid):
    return Path(f"/proc/{pid}/ns/net").exists()


class Fixture(on_hosts.HostsTest):
    def test_each_host_has_its_own_name_and_files(self):
        hosts = self.network(2, names=["a", "b"], loopback_names=True)
        hosts[0].check("touch", "/tmp/mine", "/dev/shm/mine", self.scratch / "ours")
        self.assertEqual([host.check("hostname") for host in hosts], ["a\n", "b\n"])
        found = hosts[1].run("ls", "/tmp/mine", "/dev/shm/mine", self.scratch / "ours").stdout
        self.assertEqual(found, f"{self.scratch}/ours\n")
        resolved = hosts[1].check("getent", "hosts", "a", "b").split()
        self.assertEqual(resolved, ["10.77.0.1", "a", "127.0.1.1", "b"])

    def test_a_host_is_silent_while_cut_off_paused_or_killed(self):
        first, second = self.network(2)
        second.add_bridge()
        self.start(second, sys.executable, "-c", ECHO).wait_for("listening")

        def answers(seconds):
            return first.run(sys.executable, "-c", ASK, seconds).returncode == 0

        for harm, cure in [(second.cut_off, second.reconnect), (second.pause, second.resume)]:
            self.assertTrue(answers(60))
            harm()
            self.assertFalse(answers(0.1))
            cure()
        self.assertTrue(answers(60))
        second.kill()
        self.assertFalse(answers(0.1))

    def test_a_rate_can_be_set_and_lifted(self):
        (host,) = self.network(1, rate="8mbit")
        self.assertIn("rate 8Mbit", host.check("tc", "qdisc", "show", "dev", "eth0"))
        host.shape()
        self.assertNotIn("rate", host.check("tc", "qdisc", "show", "dev", "eth0"))

    def test_processes_vanish_with_an_owner_that_is_killed(self):
        sleeper = "echo $$; exec sleep 600"
        command = [sys.executable, "-B", ROOT / "scripts/hosts", "each", "1", "sh", "-c", sleeper]
        with subprocess.Popen(
            ["env", f"TMPDIR={self.scratch}", *command], stdout=subprocess.PIPE
        ) as owner:
            pid = int(owner.stdout.readline())
            self.assertTrue(is_alive(pid))
            owner.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + 60
        while is_alive(pid):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def test_mpirun_reaches_every_host(self):
        done = self.succeed(sys.executable, "-B", ROOT / "scripts/hosts", "mpirun", 3, "hostname")
        self.assertEqual(sorted(done.stdout.split()), ["h0", "h1", "h2"])


if __name__ == "__main__":
    on_hosts.main()
