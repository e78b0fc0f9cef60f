import re

import pytest
from making import ROOT, assert_succeeded, run_ranks


@pytest.mark.parametrize(("world_size", "on_redis"), [(1, True), (3, False)])
def test_old_classes_are_still_known_after_later_cycles(url, client, world_size, on_redis):
    ranks = run_ranks(world_size, ROOT / "examples" / "uuid_classes.py", *[url] * on_redis)
    assert_succeeded(ranks)
    last = ranks[0].stdout.splitlines()[-1]
    assert last.startswith("cycle 3: 600 classes, ids up to 112,379,169, 2000 images")
    assert [float(figure) > 80 for figure in re.findall(r"([\d.]+)%", last)] == [True, True]
    assert client.dbsize() == on_redis
