"""Builds the CPU kernels: a plain shared library, so one wheel suits every Python on a platform."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

NATIVE = Path("dllama/backends/cpu/native")
# No -march: each kernel set names its own target. No contraction: routing is the same to the bit.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname):
        return str(Path(*fullname.split("."))) + ".so"

    def get_export_symbols(self, ext):
        return []

    def build_extensions(self):
        if self.compiler.compiler_type != "unix":
            raise PlatformError("dllama needs GCC or Clang on a POSIX system; on Windows, use WSL")
        compile_all = self.compiler.compile

        def compile_in_parallel(sources, **settings):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
                objects = pool.map(lambda source: compile_all([source], **settings), sources)
                return [path for (path,) in objects]

        self.compiler.compile = compile_in_parallel
        super().build_extensions()

    def copy_file(self, infile, outfile, *args, **kwargs):
        """Replaces the library in one move, since a running process may have it mapped."""
        partial = Path(outfile).with_suffix(f".{os.getpid()}.so")
        super().copy_file(infile, str(partial), *args, **kwargs)
        partial.replace(outfile)
        return outfile, True


class PlatformWheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "dllama.backends.cpu.libdllama_cpu",
            sources=sorted(path.as_posix() for path in NATIVE.rglob("*.c")),
            depends=sorted(path.as_posix() for path in NATIVE.rglob("*.h")),
            extra_compile_args=[*FLAGS, "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": PlatformWheel},
)
