"""Writes the manual's code to a file for the compiler, but for excerpts of what it compiles anyway.

A line of three dots stands for any number of lines.
"""

import re
import sys
from pathlib import Path

from pages import LIBRARY, PAGES, sources

BLOCK = re.compile(r"^ *```(cpp|c|fortran)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
GAP = re.compile(r"^ *(?:// |! )?\.\.\.$", re.MULTILINE)


def squeezed(code):
    return " ".join(code.split())


def main():
    compiled = [squeezed(text) for text in sources(*LIBRARY, "examples", "tests", "bench")]
    output = ['#include "manual/context.h"']
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            language, code = block.groups()
            pieces = [squeezed(piece) for piece in GAP.split(code)]
            if any(all(piece in source for piece in pieces) for source in compiled):
                continue
            line = text.count("\n", 0, block.start(2)) + 1
            if language != "cpp":
                sys.exit(f"{page}:{line}: this code is in no file that the build compiles")
            body = GAP.sub("", code)
            output.append(f'void snippet_{len(output)}() {{\n#line {line} "{page.name}"\n{body}}}')
    Path(sys.argv[1]).write_text("\n".join(output) + "\n")


if __name__ == "__main__":
    main()
