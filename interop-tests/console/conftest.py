import shutil

import pytest
from console_lab import PATIENCE_S, Lab
from playwright.sync_api import expect, sync_playwright

REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) =>
    console.error(`violation: ${event.violatedDirective} ${event.blockedURI}`))"""


# Playwright runs an event loop, which must have ended before other folders' tests start theirs.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; interop-tests/run installs it"
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab.up(tmp_path_factory.mktemp("console") / "lab") as lab:
        yield lab


@pytest.fixture
def open_page(browser):
    """Opens an address in a new profile.

    Every test that uses it fails if the page throws, breaks the content security policy, asks
    another origin for anything, or puts a token in a URL.
    """
    contexts, faults = [], []

    def note(message):
        # The browser itself reports each request that fails, and some tests make them fail.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def open_page(address):
        origin = "/".join(address.split("/")[:3]) + "/"

        def check(request):
            if not request.url.startswith(origin) or "lf_" in request.url:
                faults.append(request.url)

        context = browser.new_context(viewport={"width": 1280, "height": 900})
        contexts.append(context)
        context.set_default_timeout(PATIENCE_S * 1000)
        context.add_init_script(REPORT_VIOLATIONS)
        context.on("request", check)
        context.on("console", note)
        context.on("weberror", lambda thrown: faults.append(str(thrown.error)))
        page = context.new_page()
        page.goto(address)
        return page

    open_page.faults = faults
    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def visit(lab, open_page):
    """Opens a page of the console, signed in as the operator or as `caller`."""

    def visit(path="", caller=None):
        page = open_page(f"{lab.url}/#token={(caller or lab.operator).token}")
        expect(page.get_by_role("region", name="Benches")).to_be_visible()
        page.goto(f"{lab.url}/#/{path}")
        return page

    return visit
