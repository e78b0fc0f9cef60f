"""The ladle command. It exits with 0 if all is well, 1 for a fault in the data, 2 for misuse."""

import argparse
import importlib.metadata
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence

from ladle._cli import bench, cache, check, inspect, preview, save, tokenize
from ladle._cli.terminal import echo
from ladle._errors import DataError, naming_flags

_COMMANDS = {
    "inspect": inspect,
    "check": check,
    "bench": bench,
    "preview": preview,
    "tokenize": tokenize,
    "save": save,
    "cache": cache,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ladle",
        description="Inspect, check, time and save your training data.",
        epilog="Exit codes: 0 all is well, 1 a fault in the data, 2 wrong usage, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ladle"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with naming_flags(), warnings.catch_warnings():
            warnings.simplefilter("default")
            warnings.showwarning = lambda text, *_, **__: echo(
                f"ladle: warning: {text}", sys.stderr
            )
            code: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `ladle inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DataError, OSError, ImportError, ValueError) as error:
        if getattr(arguments, "json", False):
            print(json.dumps({"ok": False, "error": str(error)}, indent=1))
        echo(f"ladle: {error}", sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
    return code
