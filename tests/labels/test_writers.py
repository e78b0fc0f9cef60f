"""Threads, processes and ranks that add at the same time."""

import multiprocessing
import pickle
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from labels.stores import uuids
from making import python_command

KEYS = uuids(600)

RACER = """
    import pickle, random, sys, ladle, ladle._labels.embedded as embedded
    embedded._STALE_LABELS = 8
    print(flush=True)
    keys = pickle.load(sys.stdin.buffer)
    random.Random(sys.argv[2]).shuffle(keys)
    vocab = ladle.Vocab(sys.argv[1])
    ids = [id_ for at in range(0, 600, 20) for id_ in vocab.add(keys[at : at + 20]).tolist()]
    pickle.dump(dict(zip(keys, ids)), sys.stdout.buffer)
"""


def add_shuffled(vocab, seed):
    keys = random.Random(seed).sample(KEYS, len(KEYS))
    ids = [id_ for at in range(0, 600, 20) for id_ in vocab.add(keys[at : at + 20]).tolist()]
    return dict(zip(keys, ids, strict=True))


def assert_agree(vocab, results):
    stored = {key: id_ for id_, key in enumerate(vocab.decode(range(len(vocab))))}
    assert len(vocab) == len(stored) == len(KEYS)
    assert all(result == stored for result in results)


def test_threads_agree(store, vocab, early_index):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(add_shuffled, [vocab, vocab, vocab, store.open()], range(4)))
    assert_agree(vocab, results)


def test_processes_that_race_to_create_it_agree(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen(python_command(RACER, store.location, n), **pipes) for n in range(4)]
    for racer in racers:
        racer.stdout.readline()
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(lambda racer: racer.communicate(pickle.dumps(KEYS))[0], racers)
    assert_agree(store.open(), list(map(pickle.loads, outputs)))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.posix
def test_children_forked_while_a_thread_is_reading_agree(vocab, early_index):
    context, stop = multiprocessing.get_context("fork"), threading.Event()
    results = context.Queue()
    vocab.add(KEYS[:5])

    def read():
        while not stop.is_set():
            assert vocab.encode(KEYS, unknown=-1)[4] == 4

    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(read)
        try:
            children = [
                context.Process(target=lambda n=n: results.put(add_shuffled(vocab, n)), daemon=True)
                for n in range(3)
            ]
            for child in children:
                child.start()
            found = [add_shuffled(vocab, 9)] + [results.get(timeout=60) for _ in children]
        finally:
            stop.set()
    reading.result()
    for child in children:
        child.join()
    assert_agree(vocab, found)


def test_a_killed_writer_loses_no_id_that_it_was_given_and_leaves_no_gap(store, vocab):
    code = """
        import itertools, sys, ladle, ladle._labels.embedded as embedded
        embedded._STALE_LABELS = 8
        vocab = ladle.Vocab(sys.argv[1])
        for first in itertools.count(int(sys.argv[2]), 300):
            print(first, vocab.add(range(first, first + 300))[0], flush=True)
    """
    given = {}
    for attempt in range(3):
        command = python_command(code, store.location, attempt * 10**9)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
            lines = [writer.stdout.readline()]
            time.sleep(0.013 * (attempt + 1))
            writer.kill()
            lines += [line for line in writer.stdout if line.endswith("\n")]
        given |= dict(map(int, line.split()) for line in lines)
    assert vocab.encode(list(given)).tolist() == list(given.values())
    ids = list(range(len(vocab)))
    assert vocab.add([*vocab.decode(ids), "next"]).tolist() == [*ids, len(ids)]
