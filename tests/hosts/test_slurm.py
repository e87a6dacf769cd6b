"""examples/slurm.sh and srun, on a Slurm cluster of three hosts.

ctest does not run it, since it needs Debian's slurmctld, slurmd, slurm-client and munge:
PYTHONPATH=tests/examples python3 tests/hosts/test_slurm.py
"""

import json
import os

import on_hosts
from jobs import ROOT, example

CONFIGURATION = """
ClusterName=test
SlurmctldHost=h0
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation=/tmp/slurmctld
SlurmdSpoolDir=/tmp/slurmd
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdPidFile=/tmp/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=h[0-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm(on_hosts.HostsTest):
    def setUp(self):
        super().setUp()
        self.hosts = self.network(3)
        self.folder = folder = self.hosts.folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        self.options = {"env": {**os.environ, "SLURM_CONF": folder / "slurm.conf"}, "cwd": folder}

        self.succeed("mungekey", "--keyfile", folder / "key")
        files = (f"--{name}-file={folder / name}" for name in ("key", "pid", "seed"))
        munge = ("munged", "--foreground", "--force", "--socket", folder / "munge", *files)
        self.start(self.hosts[0], *munge).wait_until((folder / "munge").exists)
        self.controller = self.start(self.hosts[0], "slurmctld", "-D", **self.options)
        for host in self.hosts:
            self.start(host, "slurmd", "-D", **self.options)
        self.controller.wait_until(lambda: self.slurm("sinfo", "-ho%D%t").stdout == "3idle\n")

        self.flags = ("--data", self.small_mnist(train=29), "--batch-size", 11, "--no-eval")
        self.flags += ("--shards", 4)
        self.outputs = ("--save", folder / "weights", "--report", folder / "report")

    def slurm(self, *command):
        return self.hosts[0].run(*command, **self.options)

    def assert_as_one_process(self, ranks, steps):
        checksums = json.loads((self.folder / "report").read_text())["parameter_checksums"]
        self.assertEqual(checksums, checksums[:1] * ranks)
        self.train("mlp", None, *self.flags, "--steps", steps, "--save", self.folder / "alone")
        across, alone = ((self.folder / name).read_bytes() for name in ("weights", "alone"))
        self.assertTrue(across == alone, "the weights differ")

    def test_srun_with_pmix(self):
        mlp = (example("mlp"), *self.flags, "--threads", 1, "--steps", 5, *self.outputs)
        done = self.slurm("srun", "--mpi=pmix", "--nodes", 3, *mlp)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assert_as_one_process(ranks=3, steps=5)

    def test_srun_without_pmi_is_refused(self):
        done = self.slurm("srun", "--nodes", 3, example("mlp"), *self.flags, *self.outputs)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn("start it with lockstep run, srun --mpi=pmix", done.stderr)
        self.assertFalse((self.folder / "report").exists())

    def test_the_script_saves_on_its_signal_and_queues_itself_again(self):
        log = self.folder / "log"
        mlp = (example("mlp"), *self.flags, "--steps", 150, "--checkpoint-every", 5, *self.outputs)
        script = ("--cpus-per-task=1", f"--output={log}", ROOT / "examples/slurm.sh")
        job = self.slurm("sbatch", "--parsable", *script, *mlp).stdout.strip()
        self.controller.wait_until(lambda: any(self.folder.glob(f"states-{job}/step-*")))
        self.slurm("scancel", "--signal=USR1", job)
        self.controller.wait_until(
            lambda: "JobState=COMPLETED" in self.slurm("scontrol", "show", "job", job).stdout
        )
        self.assertIn("stopped on request", log.read_text())
        self.assertIn("resuming after step", log.read_text())
        self.assert_as_one_process(ranks=4, steps=150)


if __name__ == "__main__":
    on_hosts.main()
