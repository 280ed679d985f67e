"""Compiles and runs C++ for the tests of generated headers."""

import re
import subprocess

from tests.samples import ROOT

STRICT = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-pedantic-errors")


def compile_and_run(folder, *sources, given=""):
    """Each source is a translation unit. Returns the lines that the program prints."""
    names = [f"unit{number}.cpp" for number in range(len(sources))]
    for name, source in zip(names, sources, strict=True):
        (folder / name).write_text(source)
    built = subprocess.run(["g++", *STRICT, *names, "-o", "program"], cwd=folder, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return subprocess.run(
        [folder / "program"], input=given, capture_output=True, text=True, check=True
    ).stdout.splitlines()


def documented(page):
    """The blocks of C++ on a page of the docs."""
    return re.findall(r"```cpp\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
