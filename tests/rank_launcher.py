"""Imports the training frameworks once, and forks each job's ranks from itself.

Importing them takes each new process longer than most jobs run. ladle itself is not imported here,
so every rank still does that. Each line of input is a job, and is answered with its exit codes.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import torch

FRAMEWORKS = ("torch._dynamo", "accelerate", "transformers.trainer", "lightning")
SECONDS_PER_JOB = 200


def serve():
    """Returns only in a forked rank, with its description."""
    for line in sys.stdin:
        children = []
        for rank in json.loads(line):
            if (child := os.fork()) == 0:
                return rank
            children.append(child)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(codes), flush=True)
    os._exit(0)  # without the second that it would take to unload the frameworks


def become(argv, cwd, environment, stdout, stderr):
    """Makes this process as `python *argv` would have been."""
    signal.alarm(SECONDS_PER_JOB)  # which ends a rank that is stuck
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[0] = argv, str(Path(argv[0]).parent)
    # Ranks that began with equal generators would agree even where ladle failed to make them.
    np.random.seed()  # noqa: NPY002
    torch.seed()


if __name__ == "__main__":
    for name in FRAMEWORKS:
        importlib.import_module(name)
    gc.freeze()  # so that no rank's collector goes through their objects, and copies their pages
    become(**serve())
    runpy.run_path(sys.argv[0], run_name="__main__")
