import contextlib
import shutil
from pathlib import Path

import pytest
from console_lab import PATIENCE_S, Lab
from playwright.sync_api import expect, sync_playwright

REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) =>
    console.error(`violation: ${event.violatedDirective} ${event.blockedURI}`))"""


#: The browser and the groups' facilities, by name, and what ends them.
shared, endings = {}, contextlib.ExitStack()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """Playwright runs an event loop, which must end before other folders' tests start theirs."""
    if nextitem is None or nextitem.path.parent != Path(__file__).parent:
        shared.clear()
        endings.close()


def pytest_unconfigure():
    endings.close()


@pytest.fixture(scope="module")
def browser():
    if "browser" not in shared:
        chromium = shutil.which("chromium")
        assert chromium, "chromium is not on PATH; interop-tests/run installs it"
        expect.set_options(timeout=PATIENCE_S * 1000)
        playwright = endings.enter_context(sync_playwright())
        shared["browser"] = playwright.chromium.launch(executable_path=chromium)
    return shared["browser"]


@pytest.fixture(scope="module")
def lab(request, tmp_path_factory):
    """A new facility, unless the file names a `GROUP`, whose files share one."""
    start = Lab.up(tmp_path_factory.mktemp("console") / "lab")
    if group := getattr(request.module, "GROUP", None):
        if group not in shared:
            shared[group] = endings.enter_context(start)
        yield shared[group]
    else:
        with start as lab:
            yield lab


@pytest.fixture
def open_page(browser):
    """Opens an address in a new profile.

    Every test that uses it fails if the page throws, breaks the content security policy, asks
    an origin other than its own and the `members` for anything, or puts a token in a URL.
    Unless it is `pushed` to, its WebSocket is refused, and it polls where `route` can see that.
    """
    contexts, faults = [], []

    def note(message):
        # The browser itself reports each request that fails, and some tests make them fail.
        is_lost = message.text.startswith(("Failed to load resource", "WebSocket connection to"))
        if message.type == "error" and not is_lost:
            faults.append(message.text)

    def open_page(address, members=(), pushed=True, **options):
        origins = tuple(f"{url}/" for url in ["/".join(address.split("/")[:3]), *members])

        def check(request):
            if not request.url.startswith(origins) or "lf_" in request.url:
                faults.append(request.url)

        context = browser.new_context(**{"viewport": {"width": 1280, "height": 900}} | options)
        contexts.append(context)
        context.set_default_timeout(PATIENCE_S * 1000)
        context.add_init_script(REPORT_VIOLATIONS)
        context.on("request", check)
        context.on("console", note)
        context.on("weberror", lambda thrown: faults.append(str(thrown.error)))
        if not pushed:
            context.route_web_socket("**/watch", lambda socket: socket.close())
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

    def visit(path="", caller=None, **options):
        page = open_page(f"{lab.url}/#token={(caller or lab.operator).token}", **options)
        expect(page.get_by_role("region", name="Benches")).to_be_visible()
        page.goto(f"{lab.url}/#/{path}")
        return page

    return visit
