"""A real headless Chromium."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.lab import missing

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def browser_page(root):
    """Fails on a script error, on a refused inline script, and on a request to another site."""
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if program is None:
        missing("the dashboard's tests need chromium on PATH")
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(base_url=root)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", lambda it: it.url.startswith(root) or problems.append(it.url))
        yield page
        browser.close()
    assert not problems
