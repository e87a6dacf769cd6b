"""Projects outside the tree build against Lockstep, in each of the ways that the manual gives."""

import json
import os
import re
import shlex
import shutil
import unittest
from pathlib import Path

from jobs import BUILD, ROOT, JobTest, example, launcher

CMAKE = os.environ.get("CMAKE_COMMAND", "cmake")
CONSUMER = Path(__file__).parent / "consumer"


class Install(JobTest):
    def moved_prefix(self):
        first, prefix = self.scratch / "first", self.scratch / "prefix"
        self.succeed(CMAKE, "--install", BUILD, "--prefix", first)
        return first.rename(prefix)

    def configure(self, *options):
        """Returns the build folder of a copy of the consumer."""
        # The prefix lies inside it, since CMake cannot name a Fortran object after a path with '.
        source, build = self.scratch, self.scratch / "build"
        shutil.copytree(CONSUMER, source, dirs_exist_ok=True)
        for program in ["hello.cpp", "interop/fit.c", "interop/fit.f90"]:
            shutil.copy(ROOT / "examples" / program, source)
        self.succeed(CMAKE, "-GNinja", "-S", source, "-B", build, *options)
        return build

    def test_hello_builds_with_find_package_and_learns_its_line(self):
        prefix = self.moved_prefix()
        build = self.configure(f"-Dlockstep_ROOT={prefix}")
        self.succeed(CMAKE, "--build", build)
        printed = self.succeed(prefix / "bin/lockstep", "run", "-n", 2, build / "hello").stdout

        line = re.fullmatch(r"\[rank 0\] y = (\S+)x \+ (\S+)\n", printed)
        self.assertIsNotNone(line, printed)
        self.assert_close([float(number) for number in line.groups()], [3, 2], 1e-3)

    def assert_fits_without_cxx(self, language):
        build = self.configure(f"-Dlockstep_ROOT={self.moved_prefix()}", f"-DLANGUAGE={language}")
        self.succeed(CMAKE, "--build", build)
        in_tree = example(f"interop/fit_{language.lower()}")
        printed = [self.succeed(*launcher(2), fit).stdout for fit in (build / "fit", in_tree)]
        self.assertRegex(printed[0], r"\d")
        self.assertEqual(*printed)

    def test_a_project_in_c_alone_links_the_library(self):
        self.assert_fits_without_cxx("C")

    @unittest.skipUnless(example("interop/fit_fortran").exists(), "there is no Fortran compiler")
    def test_a_project_in_fortran_alone_gets_the_module(self):
        self.assert_fits_without_cxx("Fortran")

    def test_the_command_and_the_plugins_find_the_library_that_moved_with_them(self):
        prefix = self.moved_prefix()
        plugins = list(prefix.rglob("liblockstep_*.so"))
        self.assertEqual(len(plugins), len(list(BUILD.glob("liblockstep_*.so"))))
        for binary in [prefix / "bin/lockstep", *plugins]:
            libraries = self.succeed("ldd", binary).stdout
            self.assertRegex(libraries, rf"liblockstep\.so\.\d+\.\d+ => {re.escape(str(prefix))}")
            self.assertNotIn("not found", libraries)

    def test_pkg_config_leads_to_the_moved_library_and_knows_its_version(self):
        # pkg-config has no way to quote some of the characters in the scratch folder's name.
        folder = next(self.moved_prefix().rglob("pkgconfig")).relative_to(self.scratch)
        here = {"cwd": self.scratch, "env": os.environ | {"PKG_CONFIG_PATH": str(folder)}}

        def ask(*words):
            return shlex.split(self.succeed("pkg-config", *words, "lockstep", **here).stdout)

        flags = [*ask("--cflags", "--libs"), f"-Wl,-rpath,{ask('--variable=libdir')[0]}"]
        (self.scratch / "version.cpp").write_text(
            "#include <cstdio>\n#include <lockstep/array/version.h>\n"
            "int main() { std::puts(lockstep::version()); }\n"
        )
        self.succeed(os.environ.get("CXX", "c++"), "version.cpp", *flags, **here)
        version = self.succeed("./a.out", **here).stdout
        self.assertEqual(version.split(), ask("--modversion"))
        command = self.succeed("prefix/bin/lockstep", "--version", **here).stdout
        self.assertEqual(command, f"lockstep {version}")

    def test_fetch_content_adds_an_optimised_library_and_imposes_nothing(self):
        build = self.configure(
            "-DLOCKSTEP_URL=unused",
            f"-DFETCHCONTENT_SOURCE_DIR_LOCKSTEP={ROOT}",
            "-DLOCKSTEP_CUDA=OFF",
            "-DBUILD_TESTING=ON",
            "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        )
        for entry in json.loads((build / "compile_commands.json").read_text()):
            self.assertNotRegex(entry["command"], r"-Werror|lockstep-build/(tests|examples|bench)")
            is_ours = not entry["file"].endswith("hello.cpp")
            for flag in [" -O3 ", " -Wall "]:
                self.assertEqual(flag in entry["command"], is_ours, entry)


if __name__ == "__main__":
    unittest.main()
