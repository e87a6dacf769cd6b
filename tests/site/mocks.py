"""The stand-ins for what a cluster has."""

import unittest

from jobs import BUILD, run

LOCKSTEP = BUILD / "bin/lockstep"
TINY = BUILD / "tests/examples/tiny"
MANY_GROUPS = BUILD / "tests/site/many_groups"


def preloading(library, **variables):
    """The words that go before a rank's program."""
    assignments = (f"{name}={value}" for name, value in variables.items())
    return ("env", f"LD_PRELOAD={BUILD / library}", *assignments)


def with_files(folder, script):
    """The words before a program that finds in `folder` only what `script` makes there."""
    words = ("unshare", "--mount", "sh", "-ec")
    if run(*words, f"mount -t tmpfs mock {folder}").returncode != 0:
        raise unittest.SkipTest(f"it takes root to mount another {folder}")
    return (*words, f'mount -t tmpfs mock {folder}; (cd {folder}; {script}); exec "$@"', "sh")
