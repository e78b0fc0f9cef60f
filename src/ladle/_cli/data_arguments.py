"""The arguments that say which data a command is about."""

import argparse
import os
import re
from typing import NamedTuple

import numpy as np

from ladle._arrays import DType, Shape
from ladle._columns.column_set import ColumnSet
from ladle._dataset.dataset import Dataset
from ladle._formats.format import OpenOptions
from ladle._opening import checked_options, describe


class DataArguments(NamedTuple):
    source: list[str] | dict[str, str]
    wanted: dict[str, str] | None
    open_options: OpenOptions
    pad_value: float | dict[str, float] | None

    def describe(self) -> ColumnSet:
        return describe(*self)

    def open(self) -> Dataset:
        return Dataset(self.describe().opened())


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a file, folder, glob or URL; or NAME=PATH for each separately stored field",
    )
    parser.add_argument("--fields", metavar="A,B", help="only these fields")
    parser.add_argument("--dtype", type=dtype, help="of headerless files, such as uint16")
    parser.add_argument("--shape", type=shape, help="of one row of headerless files: 3,32,32")
    parser.add_argument("--row-per-file", action="store_true", help="take each file as one row")
    parser.add_argument(
        "--pad-value",
        type=pad_value,
        metavar="V",
        help="with --row-per-file, pads variable-length rows; or NAME=V,NAME=V for some fields",
    )


def data_arguments(arguments: argparse.Namespace) -> DataArguments:
    paths = arguments.paths
    source: list[str] | dict[str, str] = paths
    if all(re.match(r"\w+=", path) and not os.path.exists(path.split(os.sep)[0]) for path in paths):
        source = dict(path.split("=", 1) for path in paths)
        if len(source) < len(paths):
            raise ValueError("Give each NAME=PATH once. Quote a glob, so that the shell leaves it.")
    wanted = {name: name for name in arguments.fields.split(",")} if arguments.fields else None
    open_options = checked_options(arguments.dtype, arguments.shape, arguments.row_per_file)
    if (padded := arguments.pad_value is not None) and not open_options.row_per_file:
        raise ValueError("--pad-value is for files that are one row each. Add --row-per-file.")
    return DataArguments(source, wanted, open_options._replace(padded=padded), arguments.pad_value)


# argparse names these functions in its messages.


def dtype(text: str) -> DType:
    return np.dtype(text)


def shape(text: str) -> Shape:
    return tuple(int(size) for size in re.split(r"[\s,x()\[\]]+", text) if size)


def pad_value(text: str) -> float | dict[str, float]:
    if "=" not in text:
        return _number(text)
    return {name: _number(value) for name, value in (one.split("=") for one in text.split(","))}


def _number(text: str) -> float:
    return int(text) if text.lstrip("+-").isdecimal() else float(text)  # a float rounds an int64


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)
