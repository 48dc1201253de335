import html
import json
import os
import re
import shutil
import subprocess

import pytest

from durabench.records.schema import Wanted
from durabench.report.render.html import html_page
from tests.report.canned import DISK, awkward, crashed, crowded, loaded, typical

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files"
)
# The report runs no script, so a page around it looks in.
OBSERVER = """<body onload="look()"><pre></pre>%s<script>
function look() {
  const frames = [...document.querySelectorAll("iframe")];
  document.querySelector("pre").textContent = JSON.stringify(frames.map(frame => {
    const page = frame.contentDocument, link = page.querySelector(".grid td > a");
    const panel = page.getElementById(link.hash.slice(1)), closed = panel.offsetHeight;
    const answersEnd = page.querySelector(".answers").getBoundingClientRect().bottom;
    link.click();
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      answersEnd, closed, opened: panel.offsetHeight, failure: panel.innerText,
      window: panel.querySelectorAll("li i.unsafe").length,
      rows: page.querySelectorAll(".grid th[scope=row]").length,
      images: [...page.images].map(image => image.naturalWidth),
      text: page.querySelector(".answer").innerText,
    };
  }));
}</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What Chromium made of each page, at the widths of a desktop and of a phone."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed.")
    folder = tmp_path_factory.mktemp("pages")
    two = [record for record in typical() if getattr(record, "strategy", "") != "durable+async"]
    pages = {"two": two, "sixty": crowded(), "awkward": awkward()}
    for name, records in pages.items():
        (folder / f"{name}.html").write_text(html_page(loaded(folder, records)), encoding="utf-8")
    views = [(name, width) for name in pages for width in (1280, 375)]
    frames = "".join(f'<iframe src="{n}.html" width="{w}" height="800"></iframe>' for n, w in views)
    (folder / "observer.html").write_text(OBSERVER % frames)
    command = [CHROMIUM, *QUIET.split(), f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append((folder / "observer.html").as_uri())
    dom = subprocess.run(
        command, capture_output=True, encoding="utf-8", check=True, timeout=120
    ).stdout
    return dict(
        zip(views, json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1])), strict=True)
    )


def test_the_page_in_chromium(seen):
    for view, page in seen.items():
        assert page["overflow"] == 0, view
        assert len(page["images"]) >= 3, view
        assert all(page["images"]), view
        assert page["closed"] == 0 < page["opened"], view
        assert "overwritten in place" in page["failure"], view
        assert page["window"] == 2, view
    for name, rows in (("two", 2), ("sixty", 60)):
        assert seen[name, 1280]["rows"] == rows
        assert seen[name, 1280]["answersEnd"] < 800
    assert "durabench.save(state, path)" in seen["two", 375]["text"]
    assert "=<img src=x>" in seen["awkward", 1280]["text"]


def test_the_page_needs_nothing_from_elsewhere(tmp_path):
    page = html_page(loaded(tmp_path, awkward(), status=None))
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:", "#cell"}
    assert not re.search(r"<script|<img src=x|url\(|@import|\x1b", page)
    assert page.index("Incomplete.") < page.index("What to use")


def test_a_cell_that_was_wanted_and_never_ran_opens_to_its_reason(tmp_path):
    wanted = [Wanted(target="disk", strategy="x", format="torch", fault="kill")]
    records = [DISK, *crashed("x", kill=None), *crashed("y", kill=None)]
    page = html_page(loaded(tmp_path, records, wanted=wanted))
    (anchor,) = re.findall(r'<td class="unknown"><a href="#([^"]*)"', page)
    panel = re.search(rf'id="{anchor}">(.*?)</tr>', page, re.DOTALL)[1]
    assert "It was wanted, and never ran." in panel
    assert "durabench crash disk=DIR --strategy x --fault kill" in panel
    # Nobody asked for the kills of y, so that cell has no reason to give.
    assert page.count("<small>not run</small>") == 1
