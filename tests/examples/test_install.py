"""A project outside the tree builds against the installed library."""

import os
import re
import shutil
import unittest
from pathlib import Path

from jobs import BUILD, ROOT, JobTest, launcher

CMAKE = os.environ.get("CMAKE_COMMAND", "cmake")


class Install(JobTest):
    def test_hello_builds_with_find_package_and_learns_its_line(self):
        prefix, source, build = (self.scratch / name for name in ["prefix", "source", "build"])
        shutil.copytree(Path(__file__).parent / "consumer", source)
        shutil.copy(ROOT / "examples/hello.cpp", source)
        self.succeed(CMAKE, "--install", BUILD, "--prefix", prefix)
        self.succeed(CMAKE, "-GNinja", "-S", source, "-B", build, f"-Dlockstep_ROOT={prefix}")
        self.succeed(CMAKE, "--build", build)
        printed = self.succeed(*launcher(2), build / "hello").stdout

        line = re.fullmatch(r"y = (\S+)x \+ (\S+)\n", printed)
        self.assertIsNotNone(line, printed)
        self.assert_close([float(number) for number in line.groups()], [3, 2], 1e-3)


if __name__ == "__main__":
    unittest.main()
