"""Builds the native module. It is host C++ alone and links neither torch nor CUDA, so it needs neither."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from ninja import ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
KERNELS = CSRC / "cpu" / "kernels.cpp"
# The kernels are compiled once for each level; cpu/levels.cpp picks one at run time.
X86_LEVELS = {
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c",
    "avx2": "-mavx2 -mfma -mf16c",
    "baseline": "",
}
LEVELS = X86_LEVELS if platform.machine() == "x86_64" else {"neon": ""}
FLAGS = "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-math-errno -DNDEBUG -Wall -Wextra"


class BuildWithNinja(build_ext):
    """setuptools can neither give one source several sets of flags nor compile in parallel."""

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        module = Path(self.get_ext_fullpath(ext.name))
        includes = [
            f"-I{CSRC}",
            "-isystem",
            pybind11.get_include(),
            "-isystem",
            sysconfig.get_path("include"),
        ]
        # Outside the kernels nothing is fused, so that host and device round the verdict alike.
        objects = {
            str(folder / Path(source).with_suffix(".o")): (source, "-O2 -ffp-contract=off")
            for source in ext.sources
            if Path(source) != KERNELS
        }
        for level, flags in LEVELS.items():
            flags = f"-O3 -ffp-contract=fast -DGRADSAN_LEVEL={level} {flags}"
            objects[str(folder / f"kernels_{level}.o")] = (str(KERNELS), flags)
        linking = "-bundle -undefined dynamic_lookup" if sys.platform == "darwin" else "-shared -ldl"

        with open(folder / "build.ninja", "w", encoding="utf-8") as file:
            rules = ninja_syntax.Writer(file)
            rules.variable("builddir", ninja_syntax.escape(str(folder)))
            rules.variable("cxx", ninja_syntax.escape(os.environ.get("CXX", "c++")))
            rules.variable("includes", ninja_syntax.escape(shlex.join(includes)))
            rules.variable("extra", ninja_syntax.escape(os.environ.get("CXXFLAGS", "")))
            command = f"$cxx {FLAGS} $includes $flags $extra -MMD -MF $out.d -c $in -o $out"
            rules.rule("compile", command, depfile="$out.d", deps="gcc", description="compile $out")
            rules.rule("link", f"$cxx $extra $in -o $out -pthread {linking}", description="link $out")
            for target, (source, flags) in objects.items():
                rules.build(target, "compile", source, variables={"flags": flags})
            rules.build(str(module), "link", list(objects))
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-f", folder / "build.ninja"], check=True)

        # NVRTC compiles these on the user's machine.
        shipped = module.parent / "csrc"
        shutil.rmtree(shipped, ignore_errors=True)
        for part in ("core", "cuda/kernels", "guard"):
            shutil.copytree(CSRC / part, shipped / part)


setup(
    ext_modules=[Extension("gradsan._native", sorted(map(str, CSRC.rglob("*.cpp"))))],
    cmdclass={"build_ext": BuildWithNinja},
)
