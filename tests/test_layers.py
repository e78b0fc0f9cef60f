"""Holds the source to the table of parts in docs/architecture.md."""

import ast
import collections
import graphlib
import re

import pytest
from making import ROOT

SOURCE = ROOT / "src" / "ladle"
FRONT = "__init__"


def imported_names(path):
    """With those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_by_part():
    """A part is a package or a module directly in ladle/."""
    parts = {path.stem for path in SOURCE.iterdir()}
    found = collections.defaultdict(set)
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for package, inner, *_ in (f"{name}.".split(".") for name in imported_names(path)):
            if package == "ladle":
                found[part] |= {inner if inner in parts else FRONT} - {part}
    return found


def imports_by_module(root):
    paths = {}
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        paths[module.removesuffix(".__init__")] = path
    found = collections.defaultdict(set)
    for module, path in paths.items():
        for name in imported_names(path):
            imported = name if name in paths else name.rpartition(".")[0]
            if imported in paths and imported != module:
                found[module].add(imported)
    return found


def cycle_in(root):
    try:
        graphlib.TopologicalSorter(imports_by_module(root)).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_module_imports_itself_by_way_of_others():
    cycle = cycle_in(ROOT / "src")
    assert not cycle, " imports ".join(cycle)


@pytest.mark.parametrize(
    "code",
    ["if TYPE_CHECKING:\n    from p.a import A", "def f():\n    import p.a", "from p import a"],
)
def test_a_cycle_is_found_wherever_its_import_is(tmp_path, code):
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / "a.py").write_text("from p.b import B")
    (tmp_path / "p" / "b.py").write_text(code)
    assert set(cycle_in(tmp_path)) == {"p.a", "p.b"}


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
