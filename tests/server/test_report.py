import csv
import html
import json
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

import synthetic
from fedcohort import examples
from fedcohort.examples import synthetic_covid
from fedcohort_client.sources import read_sites
from fedcohort_core.results.drawing import short_labels
from fedcohort_strategies.studies import read_study
from processes import cli

NAMES = ["<script>alert(1)</script>", "=1+1", "$x^2$ & Hôpital 病院", "W" * 60]
INSPECT = """<script>
const clipped = [];
for (const text of document.querySelectorAll("svg text")) {
  const box = text.getBoundingClientRect(), frame = text.ownerSVGElement.getBoundingClientRect();
  if (box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 1
      || box.bottom > frame.bottom + 1) clipped.push(text.textContent);
}
for (const box of document.querySelectorAll("html, .scroll"))
  if (box.scrollWidth > box.clientWidth + 1) clipped.push(box.textContent.trim().slice(0, 60));
document.title = JSON.stringify({
  clipped, scripts: document.scripts.length, figures: document.querySelectorAll("svg").length,
  requests: performance.getEntriesByType("resource").length,
});
</script>"""
# Chromium's window cannot be as narrow as a phone, but a frame can.
PHONE = """<title></title><script>onmessage = event => document.title = event.data</script>
<iframe src="page.html" scrolling="no" style="border: 0; width: 390px"></iframe>"""
ON_A_PHONE = r"""<script>
const sizes = [...document.querySelectorAll("figure svg")].map(
  svg => 9 * svg.getBoundingClientRect().width / svg.viewBox.baseVal.width);
const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (texts.nextNode()) {
  if (!texts.currentNode.parentElement.closest("table")) continue;
  for (const word of texts.currentNode.data.matchAll(/\b[a-z]{2,16}\b/gi)) {
    const range = new Range();
    range.setStart(texts.currentNode, word.index);
    range.setEnd(texts.currentNode, word.index + word[0].length);
    const isLong = texts.currentNode.parentElement.closest(".long");
    if (range.getClientRects().length > 1 && !isLong) broken.push(word[0]);
  }
}
let nameless = 0;
for (const box of document.querySelectorAll(".scroll")) {
  box.scrollLeft = 10000;
  nameless += box.querySelector("td").getBoundingClientRect().left < 0;
}
parent.postMessage(JSON.stringify({
  smallest_text: Math.min(...sizes), width: document.documentElement.scrollWidth, broken, nameless,
}), "*");
</script>"""
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


@pytest.fixture(scope="module", params=[2, 32])
def folder(request, tmp_path_factory):
    names = [*NAMES, *(f"site {index}" for index in range(28))][: request.param]
    frames = (synthetic.patients(120, seed) for seed in range(len(names)))
    sites = {
        name: frame.assign(**dict.fromkeys(NAMES, frame.lab**2 / 2 + frame.index % 2))
        for name, frame in zip(names, frames, strict=True)
    }
    table = synthetic.study(
        {"m": {"type": "logistic", "personalise": "recalibrate"}, "net": synthetic.QUICK_MLP},
        dict.fromkeys(NAMES, synthetic.number(0, 30)),
        compare=["local", "pooled"],
        leave_one_site_out=True,
        subgroups=["ward"],
    )
    out = tmp_path_factory.mktemp("run")
    synthetic.run(table | {"name": NAMES[0]}, sites, out=out)
    return out


def inspect_in_browser(folder, tmp_path, script, opened="page.html"):
    """What the script, added to the report, leaves in the title of the page that is opened."""
    page = (folder / "report.html").read_text()
    assert "default-src 'none'" in page
    inspected = page.replace("default-src 'none'", "default-src 'none'; script-src 'unsafe-inline'")
    (tmp_path / "page.html").write_text(inspected.replace("</body>", script + "</body>"))
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = ["chromium", "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1100,900"]
    command += ["--enable-logging=stderr", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    done = subprocess.run([*command, tmp_path / opened], capture_output=True, text=True, timeout=90)
    assert "CONSOLE" not in done.stderr
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout)[1]))


@needs_chromium
def test_a_browser_finds_no_error_no_request_and_no_clipped_label(folder, tmp_path):
    inspection = inspect_in_browser(folder, tmp_path, INSPECT)
    figures = len(list(folder.glob("figures/*.svg")))
    assert figures >= 6
    assert inspection == {"clipped": [], "scripts": 1, "figures": figures, "requests": 0}


@needs_chromium
def test_a_phone_shows_readable_figures_whole_words_and_each_rows_name(folder, tmp_path):
    (tmp_path / "phone.html").write_text(PHONE)
    inspection = inspect_in_browser(folder, tmp_path, ON_A_PHONE, "phone.html")
    assert inspection.pop("smallest_text") >= 9.5
    assert inspection == {"width": 390, "broken": [], "nameless": 0}


def test_long_names_that_differ_in_the_middle_keep_labels_of_their_own():
    parts = "North", "South", "South East"
    names = [f"{'University Hospital ' * 3}{part}{' NHS Foundation Trust' * 2}" for part in parts]
    labels = short_labels(names)
    assert len(set(labels)) == 3
    assert "North" in labels[0]


def test_names_stay_text_in_the_page_and_the_csv_files(folder):
    for path in [folder / "report.html", *folder.glob("figures/*.svg")]:
        assert "<script" not in path.read_text()
    assert "&lt;script&gt;" in (folder / "figures" / "m-sites.svg").read_text()
    cells = {
        cell
        for path in folder.glob("tables/*.csv")
        for row in csv.reader(path.read_text("utf-8-sig").splitlines())
        for cell in row
    }
    assert {"'=1+1", NAMES[0]} <= cells
    assert not [cell for cell in cells if re.match(r"[=@]|[+-](?!\d)", cell)]


def test_report_rebuilds_everything_from_the_results(folder):
    made = [folder / "report.html", *folder.glob("tables/*"), *folder.glob("figures/*")]
    before = {path: path.read_bytes() for path in made}
    for path in made:
        path.unlink()
    assert cli("report", folder).returncode == 0
    assert {path: path.read_bytes() for path in made} == before


def test_the_report_names_what_a_reviewer_would(tmp_path):
    sites = synthetic.hospitals((80, 60, 60), intercept=-2.5)
    sites["C"]["lab"] = None
    synthetic.run(synthetic.study(), sites, out=tmp_path)
    text = html.unescape((tmp_path / "report.html").read_text())
    for concern in ("Too few events", 'Absent at a whole site: "lab"', "ignore imputation"):
        assert concern in text
    assert re.search('<div class="answer">(.*?)</div>', text)[1].count("<p>") == 3


def test_a_run_with_nothing_to_show_still_has_a_report(tmp_path):
    sites = synthetic.with_split(synthetic.hospitals((21, 21)))
    table = synthetic.study(split=synthetic.FIXED, compare=["local"], subgroups=["ward"])
    synthetic.run(table, sites, out=tmp_path)
    assert "too few test patients" in (tmp_path / "report.html").read_text()


def test_the_covid_example_has_the_papers_sites(tmp_path):
    examples.write("covid-synthetic", tmp_path)
    sites = read_sites(read_study(tmp_path / "study.toml"), tmp_path / "data.csv", "hospital")
    rows_and_deaths = sorted((len(rows), rows.outcome.sum()) for rows in sites.values())
    assert rows_and_deaths == [(485, 27), (540, 124), (611, 148), (749, 93), (1644, 118)]
    pd.testing.assert_frame_equal(synthetic_covid.generate(), synthetic_covid.generate())
