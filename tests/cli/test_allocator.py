import os
import platform
import subprocess
import sys

import pytest

from hf_dwm.cli import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SCRIPT = """
import runpy, sys, psutil

runpy.run_path(sys.argv[1])["configure_allocator"]()
block = b"x" * (100 << 20)
del block
print(psutil.Process().memory_info().rss >> 20)
"""


def measure_retained_megabytes(**environment):
    command = [sys.executable, "-B", "-c", SCRIPT, allocator.__file__]
    return int(subprocess.check_output(command, env={"PATH": os.environ["PATH"], **environment}))


def test_allocator_retains_freed_memory():
    assert measure_retained_megabytes() >= 100


def test_allocator_environment_variables_take_precedence():
    assert measure_retained_megabytes(MALLOC_ARENA_MAX="2") < 50
