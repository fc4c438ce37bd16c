"""Writes the CUDA side of what Rust and the kernels share, from the Rust declarations.

A Rust file that says `share_with_cuda!("NAME")` shares its `#[repr]` structs and enums, the signatures in
its `kernels!`, and those of its top-level numeric constants that a kernel mentions. They become
kernels/generated/NAME.cuh. Beside it goes NAME.rs, which the macro includes. Both assert every size and
offset, and NAME.rs every type and value too, so each compiler confirms what this script has worked out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

# The CUDA name and the size in bytes of each Rust number.
SCALARS = {
    "u8": ("u8", 1),
    "i8": ("i8", 1),
    "u16": ("u16", 2),
    "i16": ("i16", 2),
    "u32": ("u32", 4),
    "i32": ("int", 4),
    "f32": ("float", 4),
    "u64": ("u64", 8),
    "i64": ("isize", 8),
    "usize": ("usize", 8),
    "f64": ("double", 8),
}
# A pointer to an array of two or four of these is a pointer to CUDA's vector, which loads at once.
VECTORS = {"u32": "uint", "i32": "int", "f32": "float"}
STD_CONSTANTS = {"u32::MAX": 2**32 - 1, "SQRT_2": math.sqrt(2), "LOG2_E": math.log2(math.e), "PI": math.pi}

VISIBILITY = r"(?:pub(?:\([^)]*\))? )?"
MARKER = re.compile(r'^[\w:]*share_with_cuda!\("(\w+)"\);', re.M)
CONSTANT = re.compile(rf"^{VISIBILITY}const (\w+): (\w+) =\s+([^;]+);", re.M)
ALIAS = re.compile(rf"^{VISIBILITY}type (\w+) = (.+);", re.M)
ITEM = re.compile(
    rf"^#\[repr\((.+)\)\]\s+(?:#\[.*\s+)*{VISIBILITY}(struct|enum) (\w+)(?:\((.*)\);| \{{([^}}]*)\}})", re.M
)
KERNELS = re.compile(r"^[\w:]*kernels! \{([^}]*)\}", re.M)
SIGNATURE = re.compile(r"([\w\s,]+):\s*fn\((.+?), (.+?)\)")


class DeclarationError(Exception):
    """A Rust declaration has no CUDA form."""


@dataclass(frozen=True)
class CudaType:
    """What stands before a field's name and after it, and the layout in bytes."""

    name: str
    size: int
    align: int
    dimensions: str = ""


@dataclass
class SharedFile:
    """A Rust file without its comments, and what has been generated from it so far."""

    name: str
    text: str
    includes: set[str] = field(default_factory=set)
    cuda: list[str] = field(default_factory=list)
    rust: list[str] = field(default_factory=list)

    def assert_in_rust(self, condition: str, subject: str) -> None:
        self.rust.append(f'assert!({condition}, "{subject} has changed; run `make ptx`");')


class Generator:
    """Translates declarations on demand, so that each comes after those that it uses."""

    def __init__(self, files: list[SharedFile]) -> None:
        self._files = files
        self._types: dict[str, tuple[SharedFile, CudaType]] = {}
        self.kernels: dict[str, str] = {}

    def translate(self, file: SharedFile) -> None:
        for item in ITEM.finditer(file.text):
            self._type(file, item[3])
        for names, *parameters in SIGNATURE.findall("".join(KERNELS.findall(file.text))):
            # The parameters' headers may include this one, so their structs are only named.
            kinds = [self._type(replace(file, includes=set()), parameter).name for parameter in parameters]
            declared = ", ".join(f"struct {kind}" if kind[0].isupper() else kind for kind in kinds)
            for name in re.findall(r"\w+", names):
                self.kernels[name] = file.name
                file.cuda.append(f"using signature_of_{name} = void({declared});")
                file.rust.append(
                    f"let _: crate::backend::cuda::Kernel<{', '.join(parameters)}> = kernel::{name};"
                )

    def translate_constants(self, file: SharedFile, wanted: set[str]) -> None:
        for name, kind, expression in CONSTANT.findall(file.text):
            if name in wanted and kind in SCALARS:
                is_float = kind.startswith("f")
                value = self._evaluate(file, expression, is_float)
                literal = repr(float(value) if is_float else value)
                # Kernels count in 32 bits, which is much faster.
                declared = "int" if kind == "usize" else SCALARS[kind][0]
                file.cuda.append(f"constexpr {declared} {name} = {literal}{'f' if kind == 'f32' else ''};")
                file.assert_in_rust(f"{name} == {literal}", name)

    def _find(
        self, user: SharedFile, pattern: re.Pattern[str], group: int, name: str
    ) -> list[tuple[SharedFile, re.Match[str]]]:
        """The declarations of a name: that in the file which uses it, or else all."""
        found = [
            (file, item)
            for file in self._files
            for item in pattern.finditer(file.text)
            if item[group] == name
        ]
        return [pair for pair in found if pair[0].name == user.name] or found

    def _evaluate(self, user: SharedFile, expression: str, is_float: bool = False) -> float:
        def value_of(match: re.Match[str]) -> str:
            name = match[0].split("::")[-1]
            if found := self._find(user, CONSTANT, 1, name):
                file, item = found[0]
                return f"({self._evaluate(file, item[3], item[2].startswith('f'))})"
            return str(STD_CONSTANTS.get(match[0], STD_CONSTANTS.get(name, name)))

        text = re.sub(r"\b(?:\w+::)*[A-Z][A-Z\d_]*\b", value_of, re.sub(r" as \w+", "", expression))
        if not re.fullmatch(r"(?:0[xb][\da-f_]+|[\d\s_.e()+\-*/%<>])+", text):
            raise DeclarationError(f"`{expression}` must be arithmetic on numbers and shared constants")
        value: float = eval(f"({text if is_float else text.replace('/', '//')})")
        return value

    def _type(self, user: SharedFile, rust: str) -> CudaType:
        if rust in SCALARS:
            name, size = SCALARS[rust]
            return CudaType(name, size, size)
        if array := re.fullmatch(r"\[(.+); (.+)\]", rust):
            element, length = self._type(user, array[1]), int(self._evaluate(user, array[2]))
            return replace(element, size=length * element.size, dimensions=f"[{length}]{element.dimensions}")
        if pointer := re.fullmatch(r"DevicePointer<(.+)>", rust):
            if (vector := re.fullmatch(r"\[(\w+); ([24])\]", pointer[1])) and vector[1] in VECTORS:
                return CudaType(f"{VECTORS[vector[1]]}{vector[2]}*", 8, 8)
            target = self._type(user, pointer[1])
            if target.dimensions:
                raise DeclarationError(f"{rust} must point to a number, a vector or a struct")
            return CudaType(f"{target.name}*", 8, 8)
        name = rust.split("::")[-1]
        if aliases := self._find(user, ALIAS, 1, name):
            return self._type(user, aliases[0][1][2])
        found = self._find(user, ITEM, 3, name)
        if len(found) != 1 or self._types.get(name, found[0])[0] is not found[0][0]:
            raise DeclarationError(f"{name} must have a #[repr] in exactly one file with `share_with_cuda!`")
        file, item = found[0]
        if name not in self._types:
            is_struct = item[2] == "struct" and item[1] != "transparent"
            self._types[name] = file, (self._struct if is_struct else self._enum)(file, item)
        user.includes.add(file.name)
        return self._types[name][1]

    def _struct(self, file: SharedFile, item: re.Match[str]) -> CudaType:
        representation, _, name, only_field, body = item.groups()
        if only_field:
            fields = [("0", only_field.removeprefix("pub "))]
        else:
            fields = re.findall(rf"^\s+{VISIBILITY}(\w+): (.+),", body, re.M)
        asked = re.search(r"align\((\d+)\)", representation)
        size, align = 0, int(asked[1]) if asked else 1
        members, offsets = [], []
        for member, rust in fields:
            kind, cuda_member = self._type(file, rust), "value" if only_field else member
            offset = size + -size % kind.align
            size, align = offset + kind.size, max(align, kind.align)
            members.append(f"    {kind.name} {cuda_member}{kind.dimensions};")
            offsets.append(f"static_assert(OFFSET_OF({name}, {cuda_member}) == {offset});")
            file.assert_in_rust(f"std::mem::offset_of!({name}, {member}) == {offset}", name)
            file.rust.append(f"let _: fn({name}) -> {rust} = |value| value.{member};")
        size += -size % align
        file.cuda += ["", f"struct {f'alignas({align}) ' if asked else ''}{name} {{", *members, "};"]
        file.cuda += [f"static_assert(sizeof({name}) == {size} && alignof({name}) == {align});", *offsets]
        file.assert_in_rust(f"size_of::<{name}>() == {size} && align_of::<{name}>() == {align}", name)
        # A pattern without `..` notices a field that was added in the padding.
        file.rust.append(f"let _ = |{name} {{ {', '.join(f'{member}: _' for member, _ in fields)} }}| ();")
        return CudaType(name, size, align)

    def _enum(self, file: SharedFile, item: re.Match[str]) -> CudaType:
        """An enum, or a transparent number whose values are associated constants."""
        representation, _, name, only_field, body = item.groups()
        base = self._type(file, only_field or representation)
        if only_field:
            variants = re.findall(r"const (\w+): Self = Self\((\d+)\);", file.text)
        else:
            variants = [(variant, n) for n, variant in enumerate(re.findall(r"^\s+(\w+),", body, re.M))]
            patterns = " | ".join(f"{name}::{variant}" for variant, _ in variants)
            file.rust.append(f"let _ = |({patterns}): {name}| ();")
        for variant, number in variants:
            file.assert_in_rust(f"{name}::{variant}{'.0' if only_field else ' as i64'} == {number}", name)
        file.assert_in_rust(f"size_of::<{name}>() == {base.size}", name)
        values = [f"    {variant} = {number}," for variant, number in variants]
        file.cuda += ["", f"enum class {name} : {base.name} {{", *values, "};"]
        return replace(base, name=name)


def without_comments(path: Path) -> str:
    return re.sub(r" *//.*", "", path.read_text())


def shared_files(source: Path) -> Iterator[SharedFile]:
    for path in sorted(source.rglob("*.rs")):
        text = without_comments(path)
        if marker := MARKER.search(text):
            yield SharedFile(marker[1], text)


def generate(root: Path) -> tuple[dict[Path, str], dict[str, str]]:
    """What each file in kernels/generated/ should hold, and which header declares each kernel."""
    folder = root / "kernels" / "generated"
    sources = [path for path in folder.parent.rglob("*.cu*") if path.parent != folder]
    mentioned = {word for path in sources for word in re.findall(r"\w+", without_comments(path))}
    files = list(shared_files(root / "src"))
    generator = Generator(files)
    for file in files:
        generator.translate_constants(file, mentioned)
    for file in files:
        generator.translate(file)

    generated = {}
    for file in files:
        header = folder / f"{file.name}.cuh"
        if header in generated:
            raise DeclarationError(f'two files say `share_with_cuda!("{file.name}")`')
        notice = f'// Generated by `make ptx` from the Rust file that says `share_with_cuda!("{file.name}")`.'
        includes = [f'#include "generated/{name}.cuh"' for name in sorted(file.includes - {file.name})]
        cuda = [notice, "#pragma once", '#include "prelude.cuh"', *includes, "", *file.cuda, ""]
        rust = [
            notice,
            "#[allow(clippy::all)]",
            "const _: () = {",
            *(f"    {line}" for line in file.rust),
            "};",
            "",
        ]
        generated[header] = "\n".join(cuda).replace("\n\n\n", "\n\n")
        generated[header.with_suffix(".rs")] = "\n".join(rust)
    return generated, generator.kernels
