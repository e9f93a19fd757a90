"""Debian's Chromium, for the tests of the pages."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

# Playwright's own flags stop the browser's background traffic. With these, no name resolves.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need Chromium on the PATH. On Debian: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)
