"""UCX, MPI's own collectives, and what the doctor says where there is InfiniBand."""

import os
import unittest.mock

from jobs import AS_THE_PEER, JobTest
from mocks import LOCKSTEP, with_files

# Open MPI leaves UCX alone where it finds no adapter, unless it is told that any device will do.
OVER_UCX = {
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
}


class Fabric(JobTest):
    def losses(self, ranks, **variables):
        flags = ("--data", self.data, "--batch-size", 12, "--steps", 4, *AS_THE_PEER)
        with unittest.mock.patch.dict(os.environ, variables, LOCKSTEP_SHARED_MEMORY="0"):
            return self.train("mlp", ranks, *flags)["losses"]

    def test_a_job_runs_over_ucx_with_either_strategy(self):
        self.data = self.small_mnist(train=48)
        expected = self.losses(None)
        for strategy in ("tree", "mpi"):
            with self.subTest(strategy):
                losses = self.losses(3, LOCKSTEP_COLLECTIVES=strategy, **OVER_UCX)
                self.assert_close(losses, expected, 1e-4)

    def test_the_doctor_names_the_transport_that_is_really_selected(self):
        printed = self.succeed(LOCKSTEP, "doctor", env=os.environ | OVER_UCX).stdout
        self.assertRegex(printed, r"ok +transport +tcp between machines, through UCX")
        printed = self.succeed(LOCKSTEP, "doctor", env=os.environ | {"OMPI_MCA_pml": "^ucx"}).stdout
        self.assertRegex(printed, r"ok +transport +tcp between machines, through Open MPI's ob1")

    def test_tcp_beside_an_infiniband_adapter_is_a_warning(self):
        with_adapter = with_files("/sys/class", "mkdir -p infiniband/mlx5_0")
        printed = self.succeed(*with_adapter, LOCKSTEP, "doctor").stdout
        self.assertRegex(printed, r"warning +transport +tcp .*has InfiniBand\n.*OMPI_MCA_pml=ucx")


if __name__ == "__main__":
    unittest.main()
