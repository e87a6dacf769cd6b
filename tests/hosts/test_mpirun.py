"""Plain mpirun trains across hosts over ssh, as docs/clusters.md has it."""

import json

import on_hosts
from jobs import example

SERVER = """
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
AuthenticationMethods publickey
PermitUserRC no
StrictModes no
PidFile none
SetEnv HOME={folder}
"""
CLIENT = """
IdentityFile {folder}/user_key
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
GlobalKnownHostsFile none
StrictHostKeyChecking yes
BatchMode yes
"""


class MpirunOverSsh(on_hosts.HostsTest):
    def setUp(self):
        super().setUp()
        self.hosts = self.network(3)
        self.start_ssh(self.hosts.folder)
        self.flags = ("--data", self.small_mnist(train=29), "--batch-size", 11, "--no-eval")

    def start_ssh(self, folder):
        for key in ("host_key", "user_key"):
            self.succeed("ssh-keygen", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        (folder / "sshd_config").write_text(SERVER.format(folder=folder))
        (folder / "ssh_config").write_text(CLIENT.format(folder=folder))
        self.servers = []
        for host in self.hosts:
            host.add_bridge()
            host.check("sh", "-c", "mount -t tmpfs run /run && mkdir /run/sshd")
            server = self.start(host, "/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config")
            self.servers.append(server)
        for server in self.servers:
            server.wait_for("Server listening on 0.0.0.0")

    def start_mlp(self, slots, *flags, export=(), ssh=""):
        hostfile = self.scratch / "hostfile"
        hostfile.write_text("".join(f"h{index} slots={n}\n" for index, n in enumerate(slots)))
        return self.start(
            self.hosts[0],
            *("mpirun", "--hostfile", hostfile, "--bind-to", "none", "--allow-run-as-root"),
            "--leave-session-attached",
            *("--mca", "oob_tcp_if_include", "eth0", "--mca", "btl_tcp_if_include", "eth0"),
            *("--mca", "btl_vader_single_copy_mechanism", "none"),
            *("--mca", "plm_rsh_args", f"-F {self.hosts.folder}/ssh_config {ssh}".strip()),
            *(word for variable in export for word in ("-x", variable)),
            *(example("mlp"), "--threads", 1, *self.flags, *flags),
        )

    def train_across(self, slots, *flags):
        """Returns the report, once it has shown that the replicas are identical."""
        path = self.scratch / "across.json"
        job = self.start_mlp(slots, *flags, "--report", path)
        self.assertEqual(job.finish(), 0, job.output())
        for server in self.servers[1:]:
            self.assertIn("Accepted publickey", server.output())
        report = json.loads(path.read_text())
        checksums = report["parameter_checksums"]
        self.assertEqual(checksums, checksums[:1] * sum(slots))
        return report

    def test_uneven_hosts_follow_one_process(self):
        across = self.train_across([1, 2, 1], "--steps", 6)
        alone = self.train("mlp", None, *self.flags, "--steps", 6)
        self.assert_close(across["losses"], alone["losses"], 1e-5)

    def test_with_shards_the_bits_are_those_of_one_process(self):
        flags = ("--steps", 4, "--shards", 4, "--dropout", 0.2, "--save")
        self.train_across([1, 1, 1], *flags, self.scratch / "across")
        self.train("mlp", None, *self.flags, *flags, self.scratch / "alone")
        across, alone = ((self.scratch / name).read_bytes() for name in ("across", "alone"))
        self.assertTrue(across == alone, "the weights differ")

    def start_endless_run(self, **options):
        metrics = self.scratch / "metrics/metrics.jsonl"
        job = self.start_mlp([1, 1, 1], "--steps", 10**9, "--metrics", metrics.parent, **options)
        job.wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
        return job

    def await_the_end_of_ranks(self, *hosts):
        self.servers[0].wait_until(lambda: not any(host.pids("mlp") for host in hosts))

    def test_the_watchdog_names_a_frozen_host_and_ends_the_others(self):
        job = self.start_endless_run(export=["LOCKSTEP_HEARTBEAT_TIMEOUT=2"])
        self.hosts[2].pause()
        job.wait_for("rank 2 is frozen or cut off")
        self.assertIn("host h2", job.output())
        self.await_the_end_of_ranks(self.hosts[0], self.hosts[1])
        # Until then mpirun waits for its daemon.
        self.hosts[2].resume()
        self.assertNotEqual(job.finish(), 0)
        self.await_the_end_of_ranks(self.hosts[2])

    def test_the_keepalives_of_ssh_end_mpirun_when_a_host_is_cut_off(self):
        job = self.start_endless_run(ssh="-o ServerAliveInterval=1")
        self.hosts[2].cut_off()
        self.assertNotEqual(job.finish(), 0)
        self.assertIn("server h2 not responding", job.output())
        self.await_the_end_of_ranks(self.hosts[0], self.hosts[1])


if __name__ == "__main__":
    on_hosts.main()
