"""Bad input gives one clear message and a non-zero exit on every rank."""

import gzip
import json
import os
import struct
import unittest

from jobs import JobTest, example, launcher, run, write_idx

# mpirun ends a job when one rank fails. So that every rank gets to exit by itself, a shell around
# it prints its code in place of returning it, and mpirun is told not to miss MPI_Finalize.
PATIENT_MPIRUN = os.environ | {"OMPI_MCA_orte_allowed_exit_without_sync": "1"}
SHOW_CODE = ["sh", "-c", '"$@"; echo "exit code $?"', "sh"]


class Failures(JobTest):
    def setUp(self):
        super().setUp()
        self.data = self.small_mnist()

    def assert_refused(self, flags, *fragments, code=1):
        command = [example("mlp"), "--data", self.data, *flags]
        done = self.succeed(*launcher(2), *SHOW_CODE, *command, env=PATIENT_MPIRUN)
        self.assertEqual(done.stdout.splitlines(), [f"exit code {code}"] * 2, done.stderr)
        for fragment in fragments:
            self.assertEqual(done.stderr.count(str(fragment)), 1, f"{fragment} in {done.stderr}")

    def test_the_job_fails_alone_and_under_mpirun(self):
        for ranks in [None, 3]:
            done = run(*launcher(ranks), example("mlp"), "--data", self.scratch / "absent")
            self.assertEqual(done.returncode, 1)
            self.assertEqual(done.stderr.count("absent: cannot read the data folder"), 1)

    def test_missing_data_file(self):
        (self.data / "t10k-labels-idx1-ubyte").unlink()
        self.assert_refused([], self.data, "no t10k-labels-idx1-ubyte")

    def test_cut_off_data_file(self):
        plain = self.data / "train-images-idx3-ubyte"
        packed = plain.with_suffix(".gz")
        packed.write_bytes(gzip.compress(plain.read_bytes())[:100])
        plain.unlink()
        self.assert_refused([], packed, "cut off")

    def test_images_and_labels_of_different_counts(self):
        write_idx(self.data / "train-labels-idx1-ubyte", [9], [0] * 9)
        self.assert_refused([], "10 images", "9 labels")

    def test_bad_flags(self):
        self.assert_refused(["--epoch", 1], "--epoch", code=2)
        self.assert_refused(["--batch-size", 0], "--batch-size: '0'", code=2)

    def test_weights_of_the_wrong_shape(self):
        weights = self.scratch / "wrong.safetensors"
        entry = {"dtype": "F32", "shape": [7], "data_offsets": [0, 28]}
        header = json.dumps({"fc3.bias": entry}).encode()
        weights.write_bytes(struct.pack("<Q", len(header)) + header + bytes(28))
        self.assert_refused(["--init", weights], weights, "fc3.bias", "[7]", "[10]")

    def test_unwritable_output_is_refused_before_training(self):
        path = self.scratch / "absent" / "file"
        for flag in ["--save", "--report"]:
            self.assert_refused([flag, path], path, "cannot write")

    def test_a_report_cannot_replace_the_weights(self):
        path = self.scratch / "file"
        self.assert_refused(["--save", path, "--report", path], path, "overwrite")


if __name__ == "__main__":
    unittest.main()
