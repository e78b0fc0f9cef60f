"""Code that is right under a DataLoader is right here, whatever state it keeps."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from making import column, counting, run_python

import ladle

ROWS = 4000


class Seeking:
    def __init__(self, path, mode, is_lazy):
        self.path, self.file = path, None if is_lazy else open(path, mode)  # noqa: SIM115

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(512 * row)
        os.sched_yield()
        return int.from_bytes(self.file.read(512)[:8], "little")


@pytest.mark.parametrize(("mode", "is_lazy"), [("rb", True), ("rb", False), ("r+b", False)])
def test_each_worker_has_its_own_offset_in_a_file(tmp_path, mode, is_lazy):
    np.arange(ROWS).repeat(64).tofile(tmp_path / "rows")
    dataset = Seeking(tmp_path / "rows", mode, is_lazy)
    ds = ladle.wrap(dataset)
    assert dataset[7] == 7  # which opens it in this process, and fills its buffer
    with dataset.file as file:
        offset = os.lseek(file.fileno(), 0, os.SEEK_CUR)
        batches = list(ladle.Loader(ds, 50, shuffle=True, workers=3))
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == offset
    np.testing.assert_array_equal(column(batches, "data"), column(batches))


def test_workers_do_not_overwrite_one_anothers_lines_in_a_log(tmp_path):
    with open(tmp_path / "log", "w", buffering=1) as log:
        list(ladle.Loader(counting(60), 1, transform=lambda b: log.write("x\n") and b, workers=3))
    assert (tmp_path / "log").read_text() == "x\n" * 60


class Decoder:
    """Like a video decoder, it starts a thread on first use, which a forked child would lack."""

    threads = None

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return self.decode({"y": row % 2, "ids": [row] * (row + 1)})

    def decode(self, value):
        self.threads = self.threads or ThreadPoolExecutor(1)
        return self.threads.submit(lambda: value).result(timeout=5)


@pytest.mark.parametrize(
    "look",
    [
        lambda ds, folder: ds[0],
        lambda ds, folder: ds[:3],
        lambda ds, folder: next(iter(ds)),
        lambda ds, folder: ds["y"],
        lambda ds, folder: ds.balanced("y"),
        lambda ds, folder: ds.filter(lambda rows: rows["y"] > 0),
        lambda ds, folder: ds.save(folder / "saved"),
        lambda ds, folder: ladle.Loader(ds, 4, bucket_by="ids", weight_by="ids")[1],
        lambda ds, folder: ladle.Loader(ds, 4, collate_fn=list).state_dict(),
    ],
)
def test_a_wrapped_dataset_is_not_run_in_the_process_that_forks(look, tmp_path):
    ds = ladle.wrap(dataset := Decoder(), pad_value=-1)
    look(ds, tmp_path)
    assert dataset.threads is None
    assert column(ladle.Loader(ds, 4), "ids_length").tolist() == list(range(1, 13))


def test_packing_does_not_run_a_wrapped_dataset_in_the_process_that_forks():
    packs = ladle.wrap(dataset := Decoder(), "ids", pad_value=-1).pack(12)
    assert (column(ladle.Loader(packs, 2), "ids") >= 0).sum() == sum(range(13))
    assert dataset.threads is None


def test_rows_that_cannot_leave_a_child_are_read_in_this_process():
    class Functions(list):
        def __getitem__(self, row):
            return {"f": lambda: row}

    ds = ladle.wrap(Functions(range(3)))
    assert [row["f"]() for row in ds] == [f() for f in ds[:]["f"]] == [0, 1, 2]


@pytest.mark.parametrize("argument", ["transform", "collate_fn"])
def test_indexing_a_loader_does_not_run_its_functions_in_the_process_that_forks(argument):
    loader = ladle.Loader(counting(8), 4, **{argument: (decoder := Decoder()).decode})
    assert len(loader[1]) == 4
    assert decoder.threads is None


def test_a_dataset_that_works_only_in_its_own_process_can_be_read_there():
    class Local(list):
        pid = os.getpid()

        def __getitem__(self, row):
            assert os.getpid() == self.pid
            return row

    ds = ladle.wrap(Local(range(5)))
    assert ds["data"].tolist() == column(ladle.Loader(ds, 2, workers=0)).tolist() == [*range(5)]


def test_a_loop_over_single_rows_does_not_fork_for_each():
    class Pids(list):
        def __getitem__(self, row):
            return os.getpid()

    ds = ladle.wrap(Pids(range(100)))
    assert len({int(ds[row]["data"]) for row in range(100)}) < 40


class Overlaps:
    def __init__(self):
        self.running, self.most = 0, 0

    def __call__(self, batch):
        self.running += 1
        time.sleep(0.002)
        self.most, self.running = max(self.most, self.running), self.running - 1
        return {"most": [self.most], "pid": [os.getpid()]}


@pytest.mark.parametrize("argument", ["transform", "collate_fn"])
def test_a_function_runs_on_several_threads_only_if_it_is_declared_safe(argument):
    for executor in (None, "thread"):
        options = {argument: Overlaps(), "workers": 4, "executor": executor}
        batches = list(ladle.Loader(counting(60), 1, **options))
        assert (column(batches, "most").max() > 1) == (executor == "thread")
        assert (os.getpid() in column(batches, "pid")) == (executor == "thread")


def test_loaders_in_two_threads_take_turns_with_the_users_code():
    overlaps = Overlaps()
    loaders = [ladle.Loader(counting(30), 1, transform=overlaps, workers=0) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert [len(batches) for batches in pool.map(list, loaders)] == [30, 30]
    assert overlaps.most == 1


def test_a_wrapped_dataset_that_is_declared_safe_is_read_on_threads():
    class Threads(list):
        def __getitem__(self, row):
            return row, os.getpid(), threading.get_ident()

    batches = list(ladle.Loader(ladle.wrap(Threads(range(9))), 2, executor="thread"))
    assert column(batches, "item0").tolist() == list(range(9))
    assert set(column(batches, "item1")) == {os.getpid()}
    assert threading.get_ident() not in column(batches, "item2")


def rows_in_a_daemon(_):
    loader = ladle.Loader(ladle.wrap(Decoder(), "y"), 4, transform=lambda batch: batch)
    return column(loader, "y").tolist()


def test_a_process_that_may_have_no_children_runs_the_code_itself():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(rows_in_a_daemon, [0]) == [[0, 1] * 6]


offset = 0


class Scaled:
    scale = 1

    def __len__(self):
        return 6

    def __getitem__(self, row):
        return row * self.scale

    def __call__(self, batch):
        return {"data": batch["data"] * self.scale + offset}


@pytest.mark.parametrize("executor", [None, "process"])
def test_each_pass_sees_the_objects_as_they_are_when_it_starts(executor, monkeypatch):
    scaled = Scaled()
    loaders = [
        ladle.Loader(ladle.wrap(scaled), 2, executor=executor),
        ladle.Loader(counting(6), 2, transform=scaled, executor=executor),
    ]
    for scaled.scale in (1, 2, 3):
        monkeypatch.setitem(globals(), "offset", 10 * scaled.scale)
        wrapped, transformed = (column(loader, "data") for loader in loaders)
        assert wrapped.tolist() == [row * scaled.scale for row in range(6)]
        assert transformed.tolist() == [(row + 10) * scaled.scale for row in range(6)]
        assert loaders[0][0]["data"].tolist() == [0, scaled.scale]


def test_an_executors_workers_see_changed_attributes_too():
    with ProcessPoolExecutor(1) as pool:
        loader = ladle.Loader(ladle.wrap(scaled := Scaled()), 2, executor=pool)
        for scaled.scale in (1, 2):
            assert column(loader, "data").tolist() == [row * scaled.scale for row in range(6)]


def test_a_transformers_tokenizer_and_its_collators_work_with_the_defaults():
    code = """
        import ladle, numpy as np, tokenizers, torch, transformers
        words = ["[PAD]", "[MASK]", "[UNK]", *map(str, range(50))]
        model = tokenizers.models.WordLevel(dict(zip(words, range(99))), "[UNK]")
        inner = tokenizers.Tokenizer(model)
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]"
        )

        def twice(batch):
            options = {"truncation": True, "padding": "max_length"}
            texts = batch["data"].tolist()
            return {str(n): tokenizer(texts, max_length=n, **options).input_ids for n in (16, 128)}

        texts = ladle.open(np.array([" ".join(words[3:])] * 2000))
        loader = ladle.Loader(texts, 4, transform=twice, workers=8)
        print({(len(one["16"][0]), len(one["128"][0])) for one in loader})

        ids = ladle.open({"input_ids": np.tile(np.arange(3, 53), (40, 1))})
        for seed in (None, 5):
            collator = transformers.DataCollatorForLanguageModeling(tokenizer, seed=seed)
            state, runs = torch.get_rng_state(), []
            for workers in (3, 1, 0):
                loader = ladle.Loader(ids, 4, collate_fn=collator, workers=workers)
                runs.append([str(one["labels"].tolist()) for _ in range(2) for one in loader])
            is_untouched = torch.get_rng_state().equal(state)
            print(runs[0] == runs[1] == runs[2], len(set(runs[0])), is_untouched)
    """
    printed = run_python(code, HF_HUB_OFFLINE=1).stdout
    assert printed == "{(16, 128)}\n" + "True 20 True\n" * 2
