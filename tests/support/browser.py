"""A real headless Chromium."""

import contextlib
import re
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.lab import missing

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def browser_page(root):
    """Fails on a script error, a refused inline script, a 500, and a request to another site."""
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if program is None:
        missing("the dashboard's tests need chromium on PATH")
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(base_url=root, ignore_https_errors=True)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", lambda it: it.url.startswith(root) or problems.append(it.url))
        page.on("response", lambda it: it.status == 500 and problems.append(it.url))
        yield page
        browser.close()
    assert not problems


def button(within, name):
    """A button's name goes on with what it acts on, as in "Pause mail"."""
    return within.get_by_role("button", name=re.compile(f"^{re.escape(name)}( |$)"))


def press(within, name):
    button(within, name).click()


def notice(page):
    return expect(page.get_by_role("status"))


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
