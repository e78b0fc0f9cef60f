"""Builds the sdist and wheels, and runs ladle's main job from every way of installing it.

Each way gets a fresh venv outside the checkout. The git URL installs the last commit, and the
others the working tree.
"""

import argparse
import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
JOB = ROOT / "scripts" / "installed_job.py"
REPOSITORY_ONLY = re.compile(r"\..*")
GENERATED = re.compile(r"PKG-INFO|setup\.cfg|src/ladle\.egg-info/.*")


@dataclass(frozen=True)
class Way:
    name: str
    python: str
    requirements: list[str | Path]
    has_compiler: bool = True


def run(*command: str | Path, cwd: Path, **changes: str) -> str:
    # PYTHONPATH, for one, would let the checkout stand in for what is installed.
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "LADLE_"))}
    done = subprocess.run(command, cwd=cwd, env=kept | changes, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"Failed: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def new_venv(python: str, folder: Path) -> Path:
    run(python, "-m", "venv", "--clear", folder, cwd=folder.parent)
    return folder / "bin" / "python"


def minor_versions(pythons: list[str]) -> dict[int, str]:
    """The interpreters that start, oldest first. A pyenv shim on PATH may not."""
    found = {}
    for python in filter(None, map(shutil.which, pythons)):
        asked = [python, "-c", "import sys; print(sys.version_info[1], sys.executable)"]
        if answer := subprocess.run(asked, text=True, capture_output=True).stdout:
            minor, path = answer.strip().split(" ", 1)
            found[int(minor)] = path
    return dict(sorted(found.items()))


def build_sdist(python: str, work: Path) -> Path:
    builder = new_venv(python, work / "venv")
    run(builder, "-m", "pip", "install", "build", cwd=work)
    # setuptools would add whatever an earlier build listed here.
    (ROOT / "src/ladle.egg-info/SOURCES.txt").unlink(missing_ok=True)
    run(builder, "-m", "build", "--sdist", "--outdir", work, ROOT, cwd=work)
    return next(work.glob("*.tar.gz"))


def check_contents(sdist: Path) -> None:
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    held = {name for name in names if not GENERATED.fullmatch(name)}
    tracked = run("git", "ls-files", cwd=ROOT).splitlines()
    wanted = {name for name in tracked if not REPOSITORY_ONLY.fullmatch(name)}
    if held != wanted:
        sys.exit(
            f"The sdist lacks {sorted(wanted - held)} and has the stray {sorted(held - wanted)}. "
            "Change MANIFEST.in, or what git tracks."
        )
    print(f"{sdist.name}: {len(held)} tracked files, {sdist.stat().st_size / 1e3:.0f} kB")


def oldest_dependencies(sdist: Path) -> list[str]:
    with tarfile.open(sdist) as archive:
        info = archive.extractfile(sdist.name.replace(".tar.gz", "/PKG-INFO"))
        declared = email.message_from_bytes(info.read()).get_all("Requires-Dist")
    return [one.replace(">=", "==") for one in declared if "extra ==" not in one]


def build_wheel(python: str, sdist: Path, work: Path) -> Path:
    builder, folder = new_venv(python, work / "venv"), Path(tempfile.mkdtemp(dir=work))
    run(builder, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


def ways(pythons: dict[int, str], sdist: Path, work: Path) -> Iterator[Way]:
    stable_wheel = None
    for minor, python in pythons.items():
        # As in a release, one wheel for the stable ABI serves every later interpreter.
        wheel = stable_wheel or build_wheel(python, sdist, work)
        stable_wheel = wheel if "-abi3-" in wheel.name else None
        yield Way(f"3.{minor}, {wheel.name}", python, [wheel])
        if minor == min(pythons):
            pins = oldest_dependencies(sdist)
            yield Way(f"3.{minor}, oldest dependencies", python, [wheel, *pins])
        yield Way(f"3.{minor}, sdist", python, [sdist])
        yield Way(f"3.{minor}, git URL", python, [f"git+{ROOT.as_uri()}"])
        yield Way(f"3.{minor}, sdist with no compiler", python, [sdist], has_compiler=False)


def check(way: Way, work: Path) -> None:
    python = new_venv(way.python, work / "venv")
    hidden = {} if way.has_compiler else {"PATH": str(python.parent), "CC": "no-compiler"}
    # A cached wheel would hide that something has to be compiled.
    run(python, "-m", "pip", "install", "--no-cache-dir", *way.requirements, cwd=work, **hidden)
    kernel = "native" if way.has_compiler else "numpy"
    print(f"{way.name}: {run(python, '-I', JOB, kernel, cwd=work, **hidden)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pythons",
        nargs="*",
        help="interpreters, by default every python3.N on PATH. The oldest gets the oldest "
        "dependencies, so include 3.10",
    )
    named = parser.parse_args().pythons
    if unusable := [python for python in named if not minor_versions([python])]:
        parser.error(f"{unusable[0]} does not start")
    pythons = minor_versions(named or [sys.executable, *(f"python3.{n}" for n in range(10, 20))])
    with tempfile.TemporaryDirectory(prefix="ladle-dist-") as folder:
        work = Path(folder)
        sdist = build_sdist(pythons[min(pythons)], work)
        check_contents(sdist)
        for way in ways(pythons, sdist, work):
            check(way, work)


if __name__ == "__main__":
    main()
