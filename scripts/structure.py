"""Checks that the imports in src/ point one way, and that few type names are declared twice."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]
Graph = dict[Module, set[Module]]

# Each stage, source and command has its own.
CONVENTIONAL_NAMES = {"Config", "Args", "Cpu", "Cuda"}
MAX_REPEATED_NAMES = 15
MAX_FILES_IN_CYCLE = 2

NOT_CODE = re.compile(r"""//[^\n]*|r(#+)".*?"\1|\br"[^"]*"|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
INLINE_MODULE = re.compile(r"^(?:pub\S* )?mod (\w+) \{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"\buse ([^;]+);")
INNERMOST_GROUP = re.compile(r"([\w:]*)\{([^{}]*)\}")
QUALIFIED_NAME = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
TYPE = re.compile(
    r"^\s*(?:pub\S* )?(?:struct|enum|trait|union) ([A-Z]\w*)|^(?:pub\S* )?type (\w+)", re.MULTILINE
)


def read_modules(source: Path) -> dict[Module, str]:
    """The code of each file, without comments and strings."""
    modules = {}
    for path in sorted(source.rglob("*.rs")):
        parts = path.relative_to(source).with_suffix("").parts
        modules[parts[:-1] if parts[-1] == "mod" else parts] = NOT_CODE.sub("", path.read_text())
    return modules


def paths_in(code: str) -> Iterator[str]:
    for tree in USE.findall(code):
        tree = re.sub(r" as \w+|\s", "", tree)
        while "{" in tree:
            tree = INNERMOST_GROUP.sub(
                lambda group: ",".join(group[1] + item for item in group[2].split(",") if item), tree
            )
        yield from tree.split(",")
    yield from QUALIFIED_NAME.findall(USE.sub("", code))


def resolve(path: str, scope: Module, modules: dict[Module, str]) -> Module:
    """The file that `path` leads to from `scope`. Another crate's path leads to the file of `scope`."""
    for part in path.split("::"):
        if part == "crate":
            scope = ()
        elif part == "super":
            scope = scope[:-1]
        elif part != "self":
            scope += (part,)
    while scope and scope not in modules:
        scope = scope[:-1]
    return scope


def imports(modules: dict[Module, str]) -> Graph:
    graph: Graph = {}
    for module, code in modules.items():
        scopes = [((*module, name), body) for name, body in INLINE_MODULE.findall(code)]
        scopes.append((module, INLINE_MODULE.sub("", code)))
        targets = {resolve(path, scope, modules) for scope, body in scopes for path in paths_in(body)}
        graph[module] = targets - {module, ()}
    return graph


def between_folders(graph: Graph) -> Graph:
    """The imports from one folder to another beside it."""
    folders = {module[:-1] for module in graph}
    edges: Graph = defaultdict(set)
    for module, targets in graph.items():
        for target in targets:
            depth = next((at + 1 for at, (a, b) in enumerate(zip(module, target, strict=False)) if a != b), 0)
            if depth and {module[:depth], target[:depth]} <= folders:
                edges[module[:depth]].add(target[:depth])
    return dict(edges)


def cycles(graph: Graph) -> set[frozenset[Module]]:
    """The largest sets of modules that all import each other, directly or not."""
    reach: Graph = {}
    for start in graph:
        reach[start], pending = set(), [start]
        while pending:
            new = graph.get(pending.pop(), set()) - reach[start]
            reach[start] |= new
            pending += new
    found = {
        frozenset(other for other in reach[module] if module in reach.get(other, ())) for module in graph
    }
    return found - {frozenset()}


def repeated_names(modules: dict[Module, str]) -> dict[str, list[Module]]:
    places = defaultdict(list)
    for module, code in modules.items():
        for item, alias in TYPE.findall(code):
            places[item or alias].append(module)
    return {
        name: found for name, found in places.items() if len(found) > 1 and name not in CONVENTIONAL_NAMES
    }


def listed(modules: "frozenset[Module] | list[Module]") -> str:
    return ", ".join(sorted("::".join(module) for module in modules))


def main() -> int:
    modules = read_modules(Path("src"))
    graph = imports(modules)
    problems = [f"Folders import each other: {listed(cycle)}" for cycle in cycles(between_folders(graph))]
    problems += [
        f"{len(cycle)} files import each other: {listed(cycle)}"
        for cycle in cycles(graph)
        if len(cycle) > MAX_FILES_IN_CYCLE
    ]
    repeated = repeated_names(modules)
    if len(repeated) > MAX_REPEATED_NAMES:
        problems += [f"`{name}` is declared in {listed(found)}" for name, found in repeated.items()]
    print(
        "\n".join(sorted(problems))
        or f"No import cycles. Names declared twice: {', '.join(sorted(repeated))}"
    )
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
