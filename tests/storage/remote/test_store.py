"""Faults of the network and the store."""

import io
import itertools
import traceback

import numpy as np
import pytest
from making import assert_same, column, numbered
from s3_server import KEY, SECRET

import ladle
from ladle._storage import cache
from ladle._storage.remote import retrying

IMPATIENT = {"config_kwargs": {"read_timeout": 0.5}}


def over_both(bucket, proxy, key):
    return f"{bucket.url}/{key}", f"{proxy.endpoint}/{bucket.name}/{key}"


def test_each_kind_of_fault_is_retried_and_gives_no_wrong_byte(bucket, proxy):
    rows = bucket.put_shards(1, 2000)
    on_s3, on_web = over_both(bucket, proxy, "0.npy")
    faults = [500, 503, 429, "reset", "truncated", "short", "shifted", "whole"]
    for dataset, more in (
        (ladle.open(on_s3, storage_options=IMPATIENT), ["stall"]),
        (ladle.open(on_web), []),
    ):
        for fault in faults + more:
            cache.clear()
            waiting = [fault]
            proxy.fault = lambda request, waiting=waiting: waiting.pop() if waiting else None
            proxy.log.clear()
            copy = ladle.concat([dataset, ladle.open(rows)])  # which has mapped no piece yet
            assert_same(copy[:9], {"data": rows[:9]})
            assert len(proxy.log) >= 2, fault


def test_listings_and_headers_are_retried(bucket, proxy):
    rows = bucket.put_shards(1, 10)
    turns = itertools.cycle([503, "truncated", None])
    proxy.fault = lambda request: next(turns)
    assert_same(ladle.open(f"{bucket.url}/")[:], {"data": rows})


def test_a_lasting_fault_is_an_error_of_the_pass_and_not_of_the_next(bucket, proxy):
    rows = bucket.put_shards(1, 10)
    loader = ladle.Loader(ladle.open(bucket.url), 10)
    proxy.log.clear()
    proxy.fault = lambda request: request.span and "shifted"
    with pytest.raises(OSError, match=r"0\.npy could not be read in 8 attempts .*another range"):
        list(loader)
    assert sum(bool(request.span) for request in proxy.log) == retrying.ATTEMPTS
    proxy.fault = lambda request: None
    np.testing.assert_array_equal(column(loader, "data"), rows)


def test_a_failed_request_is_not_taken_for_a_damaged_archive(bucket, proxy):
    np.savez(archive := io.BytesIO(), x=numbered(9000), y=numbered(9000), z=numbered(9000))
    url = bucket.put("a.npz", archive.getvalue())
    proxy.fault = lambda request: 403 if request.span and 0 < request.span[0] < 50_000 else None
    with pytest.raises(PermissionError, match=r"a\.npz cannot be read: access was refused"):
        ladle.open(url, fields="x")


@pytest.mark.parametrize("way", [0, 1], ids=["s3", "http"])
def test_a_changed_object_is_an_error_until_it_is_opened_again(bucket, proxy, way):
    rows = bucket.put_shards(1, 3000)
    url = over_both(bucket, proxy, "0.npy")[way]
    dataset = ladle.open(url)
    assert_same(dataset[:5], {"data": rows[:5]})
    bucket.put("0.npy", -rows)
    with pytest.raises(ladle.DataError, match=r"0\.npy has been rewritten"):
        dataset[-1]
    assert_same(ladle.open(url)[:5], {"data": -rows[:5]})
    bucket.delete("0.npy")
    with pytest.raises(ladle.DataError, match=r"0\.npy has vanished"):
        dataset[-1]


def test_a_pass_notices_a_change_to_what_it_has_cached(bucket):
    rows = bucket.put_shards(2, 10)
    bucket.put("2.npy", np.asfortranarray(rows))
    loader = ladle.Loader(ladle.open(bucket.url), 4, workers=0)
    list(loader)
    batches = iter(loader)
    next(batches)
    bucket.put("2.npy", np.asfortranarray(-rows))
    with pytest.raises(ladle.DataError, match=r"2\.npy has been rewritten"):
        list(batches)
    bucket.delete("0.npy")
    with pytest.raises(ladle.DataError, match=r"0\.npy has vanished"):
        list(loader)


def everything_said_by(error):
    said = "".join(traceback.format_exception(error)) + repr(error)
    inner = error.__cause__ or error.__context__
    return said + (everything_said_by(inner) if inner else "")


@pytest.mark.parametrize("way", ["options", "login", "signed"])
def test_no_credential_is_shown_or_stored(bucket, proxy, cache_dir, way):
    bucket.put_shards(1, 3000)
    host = proxy.endpoint.removeprefix("http://")
    url, options = {
        "options": (bucket.url, {"key": KEY, "secret": SECRET, "token": SECRET}),
        "login": (f"s3://{KEY}:{SECRET}@{bucket.name}/*.npy", None),
        "signed": (f"http://{KEY}:{SECRET}@{host}/{bucket.name}/0.npy?sig={SECRET}%2F", None),
    }[way]
    dataset = ladle.open(url, storage_options=options)
    loader = ladle.Loader(dataset, 2)
    loader[0]
    said = [dataset, dataset.files, loader, loader.state_dict(), vars(dataset._source.files)]
    said += [(path, path.read_bytes()) for path in cache_dir.rglob("*") if path.is_file()]
    for status in (400, 403):
        proxy.fault = lambda request, status=status: status
        with pytest.raises(OSError, match=f"{bucket.name}.*HTTP {status}") as caught:
            dataset[-1]
        said.append(everything_said_by(caught.value))
    with pytest.raises(PermissionError) as caught:
        ladle.open(url, storage_options=options)
    said.append(everything_said_by(caught.value))
    assert KEY not in repr(said)
    assert SECRET not in repr(said)


def test_wrong_options_and_protocols_are_named(bucket):
    with pytest.raises(TypeError, match="storage_options has 'endpoint'"):
        ladle.open(bucket.url, storage_options={"endpoint": "x"})
    with pytest.raises(ValueError, match="protocol that fsspec does not know"):
        ladle.open("s4://bucket/a.npy")
    with pytest.raises(ValueError, match="chained"):
        ladle.open(f"simplecache::{bucket.url}")


def test_every_request_says_who_pays_without_help_from_s3fs(bucket, monkeypatch):
    """Older releases of s3fs add that to their own calls only."""
    import s3fs

    rows, asked, call = bucket.put_shards(1, 10), set(), s3fs.S3FileSystem.call_s3

    def noted(fs, method, **arguments):
        asked.add((method, arguments.get("RequestPayer")))
        return call(fs, method, **arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", noted)
    for url in (f"{bucket.url}/", f"{bucket.url}/0.npy"):
        assert_same(ladle.open(url, storage_options={"requester_pays": True})[:], {"data": rows})
    assert asked == {(one, "requester") for one in ("list_objects_v2", "head_object", "get_object")}
