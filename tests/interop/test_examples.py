"""The examples of docs/interop.md give one process's answer."""

import math
import re
import unittest

from jobs import JobTest, example, launcher


def parabola():
    xs = [point / 25 - 1 for point in range(50)]
    w = [0.0, 0.0, 0.0]
    for _ in range(60):
        errors = {x: w[0] + w[1] * x + w[2] * x * x - math.sin(x + 1) for x in xs}
        w = [w[i] - sum(error * x**i for x, error in errors.items()) / 50 for i in range(3)]
    return w


class Examples(JobTest):
    def assert_fits(self, program):
        printed = self.succeed(*launcher(3), program).stdout  # 50 points do not divide by 3.
        self.assert_close([float(word) for word in printed.split()], parabola(), 1e-12)

    def test_c_fits_the_parabola(self):
        self.assert_fits(example("interop/fit_c"))

    @unittest.skipUnless(example("interop/fit_fortran").exists(), "there is no Fortran compiler")
    def test_fortran_fits_the_parabola(self):
        self.assert_fits(example("interop/fit_fortran"))

    def test_the_surrogate_learns_the_heat_equation(self):
        printed = self.succeed(*launcher(3), example("heat")).stdout
        errors = [float(error) for error in re.findall(r"error (\S+)", printed)]
        self.assertEqual(len(errors), 6)
        self.assertEqual(errors, sorted(errors, reverse=True))
        self.assertLess(errors[-1], 1e-4 * errors[0])


if __name__ == "__main__":
    unittest.main()
