"""Coverage-guided fuzzing of ladle's parsers: python fuzz/parsers.py SECONDS

Any file must either give a DataError, or open and agree with np.load wherever that reads it too.
"""

import io
import os
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["ladle"]):
    import ladle
    from ladle._storage import cache

NPY, NPZ, SIDECAR, MANIFEST, HEADER, MEMBER, SAFETENSORS, KINDS = range(8)


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def archive(member, method):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as out:
        out.writestr("x.npy", member)
    return stream.getvalue()


def seeds():
    values = np.arange(24).reshape(4, 3, 2)
    record = np.zeros((2, 2), [("a", ">i2", (2,)), ("b", [("c", "U2")])])
    for array in (values, np.asfortranarray(values, ">f4"), values.astype("M8[s]"), record):
        data = npy(array)
        yield from (
            (NPY, data),
            (NPY, data * 2),
            (MEMBER, data),
            (HEADER, data[10:].split(b"\n")[0]),
        )
        yield from ((NPZ, archive(data, m)) for m in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED))
    header = b'{"x": {"dtype": "I16", "shape": [4, 2], "data_offsets": [0, 16]}}'
    yield SAFETENSORS, len(header).to_bytes(8, "little") + header + bytes(range(16))
    yield SIDECAR, b'{"shape": [4, 6], "dtype": "<i8", "order": "F", "offset": 0}'
    fields = b'"fields": [{"name": "x", "file": "a.npy"}]'
    yield MANIFEST, b'{"format": "ladle dataset", "version": 1, "rows": 4, %s}' % fields


def files_for(kind, data):
    """HEADER and MEMBER mend the lengths and checksums that mutation would seldom get right."""
    if kind == HEADER:
        return {
            "a.npy": b"\x93NUMPY\1\0" + len(data).to_bytes(2, "little") + data + bytes(range(192))
        }
    return {
        NPY: {"a.npy": data},
        NPZ: {"a.npz": data},
        SAFETENSORS: {"a.safetensors": data},
        MEMBER: {"a.npz": archive(data, zipfile.ZIP_DEFLATED)},
        SIDECAR: {"a.bin": bytes(192), "a.bin.conf": data},
        MANIFEST: {"a.npy": npy(np.arange(4)), "ladle.json": data},
    }[kind]


def numpy_fields(path):
    try:
        with warnings.catch_warnings(), open(path, "rb") as stream:
            warnings.simplefilter("ignore")
            loaded = np.load(stream)
            if not isinstance(loaded, np.ndarray):
                return dict(loaded)
    except Exception:  # NumPy is stricter about some headers
        return {}
    return {name: loaded[name] for name in loaded.dtype.names or ()} or {"data": loaded}


def assert_agree(ours, theirs):
    assert ours.shape == theirs.shape
    for name in ours.dtype.names or ():
        assert_agree(ours[name], theirs[name])
    if ours.dtype.names is None:
        assert ours.tobytes() == theirs.astype(ours.dtype).tobytes()


def one_input(data):
    if not data:
        return
    files = files_for(data[0] % KINDS, data[1:])
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for name, contents in files.items():
            Path(folder, name).write_bytes(contents)
        try:
            ds = ladle.open(folder, row_per_file=data[0] > 200)
        except ladle.DataError:
            return
        rows = ds[:50]
        if len(files) == 1 and data[0] <= 200:
            for name, values in numpy_fields(Path(folder, *files)).items():
                if name in rows and values.nbytes:
                    assert_agree(rows[name][: len(values)], values[:50])
    del ds
    if len(cache.entries()) > 20:
        cache.clear()


if __name__ == "__main__":
    warnings.simplefilter("error")
    scratch = tempfile.mkdtemp(prefix="ladle-fuzz-")
    os.environ |= {"LADLE_CACHE_DIR": scratch, "LADLE_CACHE_MAX_GB": "0.1"}
    corpus = tempfile.mkdtemp(dir=scratch)
    for number, (kind, seed) in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(bytes([kind]) + seed)
    flags = [f"-max_total_time={sys.argv[1]}", "-timeout=10", f"-artifact_prefix={scratch}/"]
    atheris.Setup([sys.argv[0], corpus, *flags], one_input)
    atheris.Fuzz()
