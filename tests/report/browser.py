"""Looking at a page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_PROBE = """<!doctype html><pre id="answer"></pre><iframe src="%s" width="1300" height="900"></iframe><script>
const frame = document.querySelector("iframe");
frame.onload = async () => {
  const page = frame.contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).filter((e) => e.checkVisibility()).map((e) => e.textContent.trim());
  const probe = async () => { %s };
  document.getElementById("answer").textContent = JSON.stringify(await probe().catch(String));
};
</script>"""


def probe(page, script):
    """Load the page, and return what the script returns. It has `page`, `all(selector)` and `texts(selector)`."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("needs Chromium on the PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        harness = Path(folder, "probe.html")
        harness.write_text(_PROBE % (page.as_uri(), script))
        options = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={folder}/profile", *_QUIET]
        options += ["--allow-file-access-from-files", "--virtual-time-budget=5000", "--dump-dom"]
        options += ["--no-sandbox"] if os.geteuid() == 0 else []
        dom = subprocess.run([browser, *options, harness.as_uri()], capture_output=True, text=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r'<pre id="answer">(.*?)</pre>', dom, re.DOTALL).group(1)))
