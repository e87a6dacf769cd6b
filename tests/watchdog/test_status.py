"""`lockstep status`, and who may ask for it."""

import json
import os
import signal
import socket
import ssl
import stat
import subprocess
import unittest
from contextlib import suppress
from pathlib import Path

from patients import (
    ENDLESS,
    LOCKSTEP,
    PatientTest,
    descendants,
    environment_with,
    jobs_in,
    signal_all,
    status,
)


def open_files(pid):
    files = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            files.add(str(descriptor.readlink()))
    return files


def listening_hosts(pid, launcher):
    """As /proc spells them. MPICH's launcher leaves its own socket open in the ranks."""
    own = open_files(pid) - open_files(launcher)
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ["tcp", "tcp6"]]
    lines = [line for table in tables if table.exists() for line in table.read_text().splitlines()]
    rows = [line.split() for line in lines]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


class Status(PatientTest):
    def test_a_job_that_is_stuck_in_backward(self):
        with self.patient(3, fault="stall", place="backward", culprit=1) as job:
            # A wait that has only just begun to show may be missing from the next answer.
            self.status_when(job, lambda s: (s["ranks"][2]["waited_seconds"] or 0) > 2)
            waiting = [[1], [], [1]]
            seen = self.status_when(job, lambda s: [r["waits_for"] for r in s["ranks"]] == waiting)
            table = status(job.runtime_dir).stdout
        self.assertEqual(
            (seen["program"], seen["slowest"], seen["held_up_by"]), ("patient", 1, [1])
        )
        healthy, stuck = seen["ranks"][:2]
        self.assertEqual((stuck["pid"], stuck["step"]), (self.struck(job)[0], 3))
        self.assertEqual((healthy["phase"], stuck["phase"]), ("synchronising", "backward"))
        self.assertEqual(healthy["buckets_sent"], healthy["buckets"])
        self.assertIn(stuck["buckets_sent"], range(1, stuck["buckets"]))
        self.assertEqual({name.split(".")[0] for name in stuck["awaited_parameters"]}, {"first"})
        self.assertRegex(table, r"\n  1 .* running +3 +backward .* gradients of 'first\.")
        self.assertRegex(table, r"\n  2 .* rank 1 in all_reduce")
        self.assertIn("held up by rank 1", table)

    def test_rank_0_is_frozen(self):
        with self.patient(3, fault="freeze", culprit=0) as job:
            seen = self.status_when(job, lambda seen: seen["ranks"][0]["state"] == "silent")
        self.assertEqual(seen["held_up_by"], [0])

    def test_the_slowest_rank_and_watching(self):
        with self.patient(3, steps=ENDLESS, drag=50, culprit=2) as job:
            self.status_when(job, lambda seen: seen["slowest"] == 2 and not seen["held_up_by"])
            command = [LOCKSTEP, "status", "--watch", "--interval", "0.1", "--json"]
            environment = environment_with(LOCKSTEP_RUNTIME_DIR=job.runtime_dir)
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as watch:
                steps = (json.loads(line)["jobs"][0]["ranks"][0]["step"] for line in watch.stdout)
                first = next(steps)
                self.assertTrue(any(step > first for step in steps))
                watch.terminate()

    def test_a_lone_process_in_a_section_with_an_odd_name(self):
        name = 'a "b"\\\n\x1b[2Jé' + os.fsdecode(b"\xff")
        with self.patient(None, fault="section", section=name, seconds=600) as job:
            seen = self.status_when(job, lambda seen: True)
            table = status(job.runtime_dir).stdout
        self.assertEqual(seen["ranks"][0]["section"], name[:-1] + "\ufffd")
        self.assertNotIn("\x1b", table)
        self.assertEqual(len(table.splitlines()), 3)

        # It was killed, and so has left its file behind.
        self.assertTrue(any(job.runtime_dir.iterdir()))
        self.assertIn("no job", status(job.runtime_dir).stdout)
        self.assertFalse(any(job.runtime_dir.iterdir()))

    def test_two_jobs_do_not_meet(self):
        folder = self.scratch / "jobs"
        endless = {"runtime_dir": folder, "steps": ENDLESS, "drag": 20}
        with self.patient(2, **endless) as doomed, self.patient(3, **endless) as healthy:
            doomed.wait_until(lambda: len(jobs_in(folder)) == 2)
            small, large = sorted(jobs_in(folder), key=lambda seen: len(seen["ranks"]))
            self.assertEqual((len(small["ranks"]), len(large["ranks"])), (2, 3))
            for address in large["addresses"]:
                done = status(folder, address, "--secret-file", small["secret_file"])
                self.assertEqual((done.returncode, done.stdout), (1, ""))
                self.assertIn("the secret is not its own", done.stderr)

            signal_all(descendants(doomed.process.pid)[-1:], signal.SIGKILL)
            self.assertNotEqual(doomed.finish(), 0)
            step = self.status_when(healthy, lambda seen: True)["ranks"][0]["step"]
            self.status_when(healthy, lambda seen: seen["ranks"][0]["step"] > step)
            self.assertNotIn("lockstep:", healthy.output())

    def test_only_the_holder_of_the_secret_is_heard(self):
        with self.patient(2, steps=ENDLESS, drag=20) as job:
            seen = self.status_when(job, lambda seen: True)
            address, secret_file = seen["addresses"][0], Path(seen["secret_file"])
            self.assertEqual(stat.S_IMODE(job.runtime_dir.stat().st_mode), 0o700)
            self.assertEqual(stat.S_IMODE(secret_file.stat().st_mode), 0o600)
            loopback = {"0100007F", "0000000000000000FFFF00000100007F"}
            for rank in seen["ranks"]:
                hosts = listening_hosts(rank["pid"], job.process.pid)
                self.assertTrue(hosts and hosts <= loopback, hosts)

            self.assert_strangers_are_refused(address)
            elsewhere = self.scratch / "elsewhere"
            self.assertIn("needs the job's secret", status(elsewhere, address).stderr)
            short = status(elsewhere, address, LOCKSTEP_STATUS_SECRET="12")
            self.assertIn("64 hexadecimal digits", short.stderr)
            secret = secret_file.read_text().split()[0]
            for done in [
                status(elsewhere, address, LOCKSTEP_STATUS_SECRET=secret),
                status(elsewhere, address, "--secret-file", secret_file),
            ]:
                self.assertIn(f"job {seen['id']}: patient, 2 ranks", done.stdout)
                self.assertNotIn(secret, done.stdout)
            self.assertIsNone(job.process.poll())
            self.assertNotIn("lockstep:", job.output())

    def assert_strangers_are_refused(self, address):
        host, port = address.rsplit(":", 1)
        preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        for request in [preface, b"GET / HTTP/1.1\r\n\r\n", bytes(range(256))]:
            with socket.create_connection((host, port), timeout=5) as stranger:
                stranger.sendall(request)
                with suppress(ConnectionResetError):
                    self.assertLess(len(stranger.makefile("rb").read()), 10)  # At most an alert.

        no_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        no_certificate.check_hostname = False
        no_certificate.verify_mode = ssl.CERT_NONE
        no_certificate.set_alpn_protocols(["h2"])
        with (
            suppress(ssl.SSLError, ConnectionError),
            no_certificate.wrap_socket(
                socket.create_connection((host, port), timeout=5)
            ) as stranger,
        ):
            stranger.sendall(preface)
            self.assertEqual(stranger.recv(1), b"")

    def test_a_folder_that_others_can_read_is_not_used(self):
        folder = self.scratch / "open"
        folder.mkdir()
        folder.chmod(0o755)
        with self.patient(2, runtime_dir=folder) as job:
            self.assert_healthy(job)
        self.assertEqual(job.output().count("`lockstep status` will not find this job"), 1)
        done = status(folder)
        self.assertEqual(done.returncode, 1)
        self.assertIn("mode 700", done.stderr)


if __name__ == "__main__":
    unittest.main()
