"""`lockstep doctor`, on a sound machine and on ones with something wrong."""

import os
import shutil
import unittest

from jobs import BUILD, JobTest, run

DOCTOR = [BUILD / "bin/lockstep", "doctor"]


class Doctor(JobTest):
    def test_a_sound_machine_passes_every_check(self):
        printed = self.succeed(*DOCTOR).stdout
        for subject in ["MPI", "job", "thread level"]:
            self.assertRegex(printed, rf"(?m)^ok +{subject} ")
        for subject in ["shared memory", "GPUs", "NCCL", "interfaces"]:
            self.assertRegex(printed, rf"(?m)^(ok|warning) +{subject} ")

    def test_a_missing_mpirun_and_a_wrong_interface_come_with_cures(self):
        done = run(*DOCTOR, env={"PATH": self.scratch, "LOCKSTEP_INTERFACE": "nowhere0"})
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stdout, r"PROBLEM +MPI .*no mpirun.*\n +Install Open MPI")
        self.assertRegex(done.stdout, r"PROBLEM +interfaces .*nowhere0.*\n +Unset it")

    def test_a_job_that_cannot_start_shows_what_it_said(self):
        done = run(*DOCTOR, env=os.environ | {"OMPI_MCA_pml": "imaginary"})
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stdout, r"(?s)PROBLEM +job .*imaginary")
        self.assertRegex(done.stdout, r"\| lockstep: the job failed")

    def test_the_cause_is_shown_even_if_mpirun_loses_it(self):
        printed = self.examine_with_a_mute_mpirun({"OMPI_MCA_pml": "imaginary"})
        self.assertRegex(printed, r"(?s)PROBLEM +MPI alone .*Component: imaginary")

    def test_mpi_itself_is_not_blamed_for_a_fault_of_mpirun(self):
        printed = self.examine_with_a_mute_mpirun({"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"})
        self.assertNotIn("MPI alone", printed)

    def examine_with_a_mute_mpirun(self, variables):
        mpirun = self.scratch / "mpirun"
        mpirun.write_text("#!/bin/sh\nexit 1\n")
        mpirun.chmod(0o755)
        path = {"PATH": f"{self.scratch}:{os.environ['PATH']}"}
        done = run(*DOCTOR, env=os.environ | path | variables)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stdout, r"PROBLEM +job ")
        return done.stdout

    def test_a_small_dev_shm_is_a_warning(self):
        small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m x /dev/shm && "$@"']
        if not shutil.which("unshare") or run(*small, "sh", "true").returncode != 0:
            self.skipTest("it takes root to mount another /dev/shm")
        printed = self.succeed(*small, "sh", *DOCTOR).stdout
        self.assertRegex(printed, r"warning +shared memory .*64 MiB.*\n.*--shm-size")


if __name__ == "__main__":
    unittest.main()
