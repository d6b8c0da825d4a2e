"""Chromium, for the playground's tests."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

_QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"


@contextmanager
def chromium():
    found = map(shutil.which, ("chromium", "chromium-browser"))
    if not (path := os.environ.get("CHROMIUM") or next(filter(None, found), None)):
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET.split())


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
