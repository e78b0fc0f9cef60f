import re

import pytest
from making import ROOT, run_python
from redis_server import redis_server

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_without_warnings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with redis_server() as url:
        assert run_python(code_in(page), REDIS_URL=url).stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = [line.lower().replace(" ", "-") for line in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in headings, (path, anchor)
