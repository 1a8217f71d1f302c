"""Headless Chromium, for pages on loopback and on disk."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

LAPTOP, PHONE = 1366, 390
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def browser_page(width):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        page = browser.new_page(viewport={"width": width, "height": 850})
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def fits(page):
    """Nothing makes the page scroll sideways, and every image that is shown has loaded at a legible size."""
    return page.evaluate(
        """document.documentElement.scrollWidth <= innerWidth && [...document.images].every(image =>
            !image.checkVisibility() || (image.naturalWidth > 0 && image.width >= 0.38 * image.naturalWidth))"""
    )
