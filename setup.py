"""Builds the CPU kernels: a plain shared library, and the module that describes it to cffi.

Neither depends on Python's version, so one wheel suits every Python on a platform.
DLLAMA_PLATFORM names a wheel's platform, for which Zig's Clang then builds: see tools/wheels.py.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cffi
from cffi.recompiler import make_py_source
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

BACKEND = Path("dllama/backends/cpu")
NATIVE = BACKEND / "native"
INTERFACE = BACKEND / "_api.py"
HEADERS = ("format_ids.h", "api.h", "draw.h", "courier.h")
# No -march: each kernel set names its own target. No contraction: routing is the same to the bit.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-DNDEBUG"]
FLAGS += ["-fvisibility=hidden", "-fPIC"]
ZIG_TARGETS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_12_0_arm64": "aarch64-macos.12.0",
}
HOST = sysconfig.get_platform().replace("-", "_")
# Microsoft's compiler lacks the vector extensions, and few Windows machines have another.
PLATFORM = os.environ.get("DLLAMA_PLATFORM") or (HOST if sys.platform == "win32" else None)
IS_WINDOWS = PLATFORM is not None and PLATFORM.startswith("win")


def interface_module():
    """The headers, parsed for cffi's ABI mode: plain Python, which suits every version."""
    ffi, checksums, module = cffi.FFI(), {}, io.StringIO()
    for name in HEADERS:
        header = (NATIVE / name).read_bytes()
        checksums[name] = zlib.crc32(header)
        ffi.cdef(re.sub(r"^#.*|^EXPORT |\r", "", header.decode(), flags=re.MULTILINE))
    make_py_source(ffi, INTERFACE.stem, module)
    return f"# mypy: ignore-errors\n{module.getvalue()}HEADER_CHECKSUMS = {checksums}\n"


def own_compiler():
    command = shlex.split(os.environ.get("CC", "cc"))
    if not shutil.which(command[0]):
        raise PlatformError(f"there is no {command[0]}: install GCC or Clang, or use a wheel")
    return [*command, "-pthread", *shlex.split(os.environ.get("CFLAGS", ""))]


def zig_compiler():
    if PLATFORM not in ZIG_TARGETS:
        raise PlatformError(f"dllama builds for {', '.join(ZIG_TARGETS)}, not for {PLATFORM}")
    import ziglang

    zig = Path(ziglang.__file__).with_name("zig")
    return [zig, "cc", "-target", ZIG_TARGETS[PLATFORM], "-fno-stack-protector", "-Wno-psabi"]


def toolchain():
    """The commands that compile and that link."""
    if PLATFORM is None:
        return own_compiler(), [*own_compiler(), *shlex.split(os.environ.get("LDFLAGS", ""))]
    # The x86 kernels are tuned with GCC. Zig then only links, against an old glibc.
    is_tuned = (PLATFORM, HOST) == ("manylinux_2_28_x86_64", "linux_x86_64")
    return own_compiler() if is_tuned else zig_compiler(), [*zig_compiler(), "-s"]


def run(*command):
    if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise CompileError(f"this failed: {shlex.join(map(str, command))}")


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname):
        return str(Path(*fullname.split("."))) + (".dll" if IS_WINDOWS else ".so")

    def build_extensions(self):
        (extension,) = self.extensions
        library = Path(self.get_ext_fullpath(extension.name))
        inputs = [__file__, *extension.sources, *extension.depends]
        changed = max(Path(path).stat().st_mtime for path in inputs)
        library.parent.mkdir(parents=True, exist_ok=True)
        if self.force or not library.exists() or library.stat().st_mtime <= changed:
            shutil.copy(self.compile_and_link(extension.sources, library.name), library)
        Path(self.build_lib, INTERFACE).write_text(interface_module())

    def compile_and_link(self, sources, name):
        (compiler, linker), folder = toolchain(), Path(self.build_temp)

        def compile_one(source):
            result = folder / Path(source).relative_to(NATIVE).with_suffix(".o")
            result.parent.mkdir(parents=True, exist_ok=True)
            run(*compiler, *FLAGS, "-c", source, "-o", result)
            return result

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            objects = list(pool.map(compile_one, sources))
        run(
            *linker,
            "-O3",
            "-shared",
            *objects,
            "-lws2_32" if IS_WINDOWS else "-lm",
            "-o",
            folder / name,
        )
        return folder / name

    def copy_extensions_to_source(self):
        super().copy_extensions_to_source()
        self.copy_file(str(Path(self.build_lib, INTERFACE)), str(INTERFACE))

    def get_output_mapping(self):
        """What a strict editable install links to."""
        in_place = {str(Path(self.build_lib, INTERFACE)): str(INTERFACE)} if self.inplace else {}
        return super().get_output_mapping() | in_place

    def copy_file(self, infile, outfile, *args, **kwargs):
        """Replaces a file in one move, since a running process may have it mapped."""
        partial = Path(outfile).with_suffix(f".{os.getpid()}.so")
        super().copy_file(infile, str(partial), *args, **kwargs)
        partial.replace(outfile)
        return outfile, True


class PlatformWheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", PLATFORM or super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "dllama.backends.cpu.libdllama_cpu",
            sources=sorted(path.as_posix() for path in NATIVE.rglob("*.c")),
            depends=sorted(path.as_posix() for path in NATIVE.rglob("*.h")),
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": PlatformWheel},
)
