#!/usr/bin/env python3
"""Compiles kernels/NAME.cu to kernels/ptx/NAME.ptx, which the binary embeds. Needs no GPU.

Run it as `make ptx` or `make check-ptx`, which install the compiler first.
"""

import argparse
import ctypes
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

KERNELS = Path(__file__).resolve().parent.parent / "kernels"
PACKAGE = "nvidia-cuda-nvrtc-cu12"
OPTIONS = [b"--gpu-architecture=compute_75", b"-std=c++17", b"-default-device"]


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

    def compile(self, source: Path, headers: Sequence[Path]) -> bytes:
        """The PTX of `source`. Files are named from kernels/, so no other path can leak into it."""
        program = ctypes.c_void_p()
        texts = c_strings([header.read_bytes() for header in headers])
        names = c_strings([header.relative_to(KERNELS).as_posix().encode() for header in headers])
        text, name = source.read_bytes(), source.name.encode()
        self._call("CreateProgram", ctypes.byref(program), text, name, len(headers), texts, names)
        try:
            self._call("CompileProgram", program, len(OPTIONS), c_strings(OPTIONS))
            return self._fetch("PTX", program)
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


def compile_all(kernels: Path) -> dict[Path, bytes]:
    """What each PTX file should hold."""
    nvrtc = Nvrtc()
    headers = sorted(kernels.rglob("*.cuh"))
    sources = sorted(kernels.glob("*.cu"))
    return {kernels / "ptx" / f"{source.stem}.ptx": nvrtc.compile(source, headers) for source in sources}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if the PTX is out of date")
    check = parser.parse_args().check
    try:
        wanted = compile_all(KERNELS)
    except BuildError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    stale = [path for path, ptx in wanted.items() if not path.exists() or path.read_bytes() != ptx]
    orphans = sorted(set(KERNELS.glob("ptx/*.ptx")) - set(wanted))
    if check:
        for path in stale + orphans:
            fault = (
                "has no kernel" if path in orphans else "is out of date" if path.exists() else "is missing"
            )
            print(f"error: kernels/ptx/{path.name} {fault}; run `make ptx`", file=sys.stderr)
        return 1 if stale or orphans else 0

    # Files that are up to date are left alone, so that cargo has no reason to rebuild.
    for path in stale:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(wanted[path])
        print(f"wrote kernels/ptx/{path.name}")
    for path in orphans:
        path.unlink()
        print(f"removed kernels/ptx/{path.name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
