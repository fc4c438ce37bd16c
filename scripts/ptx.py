#!/usr/bin/env python3
"""Generates kernels/generated/ from the Rust declarations, and compiles kernels/NAME.cu to
kernels/ptx/TARGET/NAME.ptx, which the binary embeds. It compiles the examples' kernels too. Needs no GPU.

Run it as `make ptx` or `make check-ptx`, which install the compiler first.
"""

import argparse
import ctypes
import importlib.metadata
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from cuda_headers import DeclarationError, generate

KERNELS = Path(__file__).resolve().parent.parent / "kernels"
EXAMPLES = KERNELS.parent / "pipelines" / "examples"
PACKAGE = "nvidia-cuda-nvrtc-cu12"
OPTIONS = [b"-std=c++17", b"-default-device"]
# The first runs on every GPU from Turing on. In the second, for Hopper and later, a kernel may start early.
TARGETS = ["sm_75", "sm_90"]
# A branch, or an instruction that may touch global memory.
NOT_BEFORE_WAIT = re.compile(r"\b(?:bra|call|ret|(?:ld|st|atom|red|cp|prefetch)\.(?!param|local|shared))")
# This follows the source, for each kernel. A prototype would have to repeat hints like `__grid_constant__`.
SIGNATURE_CHECK = """
#include "generated/{header}.cuh"
static_assert(IsSame<decltype({kernel}), signature_of_{kernel}>::YES, "{kernel} differs from Rust");
"""


class BuildError(Exception):
    """The compiler is missing or refused a kernel."""


def c_strings(items: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(items))(*items)


class Nvrtc:
    """NVIDIA's run-time compiler, from its Python package."""

    def __init__(self) -> None:
        try:
            folder = Path(str(importlib.metadata.distribution(PACKAGE).locate_file("nvidia/cuda_nvrtc/lib")))
        except importlib.metadata.PackageNotFoundError as error:
            raise BuildError(f"{PACKAGE} is not installed; `make ptx` installs it") from error
        # NVRTC opens its built-ins by bare name, which works only if they are loaded already.
        ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
        self._library = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p

    def compile(self, name: str, source: str, headers: dict[Path, str], target: str) -> str:
        """The PTX of `source`. Files are named from kernels/, so no other path can leak into it."""
        program = ctypes.c_void_p()
        texts = c_strings([text.encode() for text in headers.values()])
        names = c_strings([header.relative_to(KERNELS).as_posix().encode() for header in headers])
        text, file = source.encode(), name.encode()
        self._call("CreateProgram", ctypes.byref(program), text, file, len(headers), texts, names)
        options = [f"--gpu-architecture={target.replace('sm', 'compute')}".encode(), *OPTIONS]
        try:
            self._call("CompileProgram", program, len(options), c_strings(options))
            return self._fetch("PTX", program).decode()
        finally:
            sys.stderr.write(self._fetch("ProgramLog", program).decode(errors="replace"))
            self._call("DestroyProgram", ctypes.byref(program))

    def _fetch(self, what: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.value

    def _call(self, function: str, *arguments: object) -> None:
        status = self._library[f"nvrtc{function}"](*arguments)
        if status != 0:
            raise BuildError(f"nvrtc{function}: {self._library.nvrtcGetErrorString(status).decode()}")


def entries(ptx: str) -> dict[str, str]:
    """The text of each kernel, by name."""
    return dict(re.findall(r"^\.visible \.entry (\w+)\((.*?)^\}$", ptx, re.M | re.S))


def check_waits(name: str, ptx: str) -> None:
    """Refuses Hopper code that could read what the kernel before it has not written yet."""
    if re.search(r"\bld\.global\S*\.nc\b|\bldu\.", ptx):
        raise BuildError(f"{name} has a non-coherent load; use `load_read_only`, and no `__restrict__`")
    for kernel, text in entries(ptx).items():
        before, wait, _ = text.partition("griddepcontrol.wait;")
        if not wait or NOT_BEFORE_WAIT.search(before):
            raise BuildError(f"{kernel} must begin with `wait_for_previous_kernel()`")


def build(modules: Sequence[str]) -> dict[Path, str]:
    """What each generated file should hold: the PTX of these modules, or of all if none is named."""
    wanted, declared = generate(KERNELS.parent)
    headers = {path: path.read_text() for path in KERNELS.rglob("*.cuh") if path.parent.name != "generated"}
    headers |= {path: text for path, text in wanted.items() if path.suffix == ".cuh"}
    nvrtc = Nvrtc()
    unchecked = set(declared)
    for module in modules or sorted(source.stem for source in KERNELS.glob("*.cu")):
        name = f"{module}.cu"
        own = [kernel for kernel in declared if f"{kernel}_".startswith(f"{module}_")]
        source = (KERNELS / name).read_text()
        source += "".join(SIGNATURE_CHECK.format(kernel=kernel, header=declared[kernel]) for kernel in own)
        for target in TARGETS:
            ptx = nvrtc.compile(name, source, headers, target)
            if undeclared := set(entries(ptx)) - set(own):
                raise BuildError(
                    f"{name} defines {min(undeclared)}, which is not among its `kernels!` in Rust"
                )
            if target == "sm_90":
                check_waits(name, ptx)
            wanted[KERNELS / "ptx" / target / f"{module}.ptx"] = ptx
        unchecked.difference_update(own)
    for example in EXAMPLES.glob("*.cu"):
        wanted[example.with_suffix(".ptx")] = nvrtc.compile(example.name, example.read_text(), {}, TARGETS[0])
    if unchecked and not modules:
        raise BuildError(f"the name of the kernel {min(unchecked)} must begin with that of its .cu file")
    return wanted


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if a file is out of date")
    parser.add_argument("modules", nargs="*", metavar="NAME", help="compile only kernels/NAME.cu")
    arguments = parser.parse_args()
    try:
        wanted = build(arguments.modules)
    except (BuildError, DeclarationError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    # Files that are up to date are left alone, so that cargo has no reason to rebuild.
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text() != text]
    present = [*KERNELS.glob("generated/*"), *([] if arguments.modules else KERNELS.rglob("*.ptx"))]
    orphans = sorted(set(present) - set(wanted))
    for path in stale + orphans:
        name = path.relative_to(KERNELS.parent)
        if arguments.check:
            fault = (
                "has no source" if path in orphans else "is out of date" if path.exists() else "is missing"
            )
            print(f"error: {name} {fault}; run `make ptx`", file=sys.stderr)
        elif path in orphans:
            path.unlink()
            print(f"removed {name}")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(wanted[path])
            print(f"wrote {name}")
    return 1 if arguments.check and (stale or orphans) else 0


if __name__ == "__main__":
    sys.exit(main())
