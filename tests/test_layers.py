"""Holds the source to the table of parts in docs/architecture.md."""

import ast
import collections
import graphlib
import re

from making import ROOT

SOURCE = ROOT / "src" / "ladle"
FRONT = "__init__"


def imports_by_part():
    """A part is a package or a module directly in ladle/."""
    parts = {path.stem for path in SOURCE.iterdir()}
    found = collections.defaultdict(set)
    for path in SOURCE.rglob("*.py"):
        part, names = path.relative_to(SOURCE).parts[0].removesuffix(".py"), []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names += [f"{node.module}.{alias.name}" for alias in node.names]
        for package, inner, *_ in (f"{name}.".split(".") for name in names):
            if package == "ladle":
                found[part] |= {inner if inner in parts else FRONT} - {part}
    return found


def test_a_part_imports_only_from_those_before_it_in_the_manual():
    table = (ROOT / "docs" / "architecture.md").read_text().split("| Part |")[1].split("\n\n")[0]
    cells = [line.split("|")[1] for line in table.splitlines()[2:]]
    layers = re.findall(r"`(\w+)`", " ".join(cells))
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} <= {*layers, "_platform"}
    imports = imports_by_part()
    graphlib.TopologicalSorter(imports).prepare()  # raises for a cycle

    def reached(part):  # also by way of the small modules, which the table leaves out
        return imports[part].union(*(reached(one) for one in imports[part] - set(layers)))

    for place, part in enumerate(layers):
        assert not reached(part) & set(layers[place + 1 :]), part


def test_only_the_platform_modules_depend_on_the_operating_system():
    calls = "O_NO|pread|pwrite|writev|getuid|sysconf|sched_|posix_|register_at_fork"
    python = rf"fcntl|msvcrt|import resource$|/proc/|sys\.platform|os\.({calls})"
    c = r"#include <(windows|unistd|fcntl|pthread|signal|sys/\w+)\.h>"
    sources = [*SOURCE.rglob("*.py"), *SOURCE.rglob("*.[ch]")]
    found = {
        "_platform" if "_platform" in path.parts else path.name
        for path in sources
        if re.search(f"{python}|{c}", path.read_text(), re.M)
    }
    assert found == {"_platform", "linux.c", "posix.c", "windows.c"}
