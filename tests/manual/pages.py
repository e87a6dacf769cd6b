"""The manual's pages, and the sources that they speak of."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LIBRARY = ("base", "array", "autograd", "nn", "comm", "reducer", "train", "interop", "launcher")


def sources(*folders):
    suffixes = {".h", ".cpp", ".c", ".f90"}
    paths = (path for folder in folders for path in sorted((ROOT / folder).rglob("*")))
    return [path.read_text() for path in paths if path.suffix in suffixes]
