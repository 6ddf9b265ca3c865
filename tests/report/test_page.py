"""The HTML page, as a real browser lays it out."""

import json
import os
import re
import shutil
import subprocess

import pytest

from placement.cli import main

MARKUP = "<img src=x onerror=alert(1)> & </title>"
PROBE = """<script>
const box = e => e.getBoundingClientRect();
const over = [...document.querySelectorAll('.bar')].filter(bar =>
  box(bar.querySelector('.allowance')).right > box(bar.querySelector('.budget')).left + 1);
document.body.textContent = encodeURIComponent(JSON.stringify({
  heading: document.querySelector('h1').textContent,
  injected: document.images.length,
  fetched: performance.getEntriesByType('resource').length,
  over: over.map(bar => bar.closest('tr').firstChild.textContent),
  sections: [...document.querySelectorAll('h2')].map(h => h.textContent),
  drawn: [...document.querySelectorAll('.lanes path')].filter(path => box(path).width > 100)
    .map(path => path.getAttribute('class')),
  lanes: document.querySelectorAll('.lanes svg').length,
  sideways: document.documentElement.scrollWidth > innerWidth,
}));
</script></body>"""


@pytest.mark.parametrize("width", [500, 1100])
def test_the_page_in_a_browser(tmp_path, width):
    from urllib.parse import unquote

    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if browser is None:
        assert not os.environ.get("CI"), "CI must have a browser"
        pytest.skip("needs chromium")
    page = tmp_path / "plan.html"
    description = f"description={json.dumps(MARKUP)}"
    options = ["--card=3070", "--set=phases.train.unet.stream_blocks=9", "--set", description]
    assert main(["plan", "sdxl-lora", *options, f"--html={page}"]) == 1
    page.write_text(page.read_text().replace("</body>", PROBE))
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
        --disable-background-networking --disable-component-update""".split()
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += [f"--user-data-dir={tmp_path / 'profile'}", f"--window-size={width},900"]
    dom = subprocess.run(
        [browser, *flags, page.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert json.loads(unquote(re.search(r"<body>(\S+)", dom.stdout)[1].partition("<")[0])) == {
        "heading": MARKUP,
        "injected": 0,
        "fetched": 0,
        "over": ["sample"],
        "sections": ["Memory", "Time", "Placement", "Components", "Largest tensors"],
        "drawn": ["up", "compute"],
        "lanes": 3,
        "sideways": False,
    }
