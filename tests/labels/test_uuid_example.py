import re
import runpy

import pytest
from making import ROOT


@pytest.mark.parametrize("on_redis", [False, True])
def test_old_classes_are_still_known_after_later_cycles(url, client, on_redis, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["uuid_classes.py", *[url] * on_redis])
    runpy.run_path(ROOT / "examples" / "uuid_classes.py")
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("cycle 3: 600 classes, ids up to 112,379,169")
    assert [float(figure) > 90 for figure in re.findall(r"([\d.]+)%", last)] == [True, True]
    assert client.dbsize() == on_redis
