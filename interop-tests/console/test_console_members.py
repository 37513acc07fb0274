"""The console and three members: failing over, a lost quorum, and TLS."""

import contextlib
import http.server
import re
import subprocess
import threading
from pathlib import Path

import pytest
from console_lab import TRUSTED, Caller, Lab, eventually
from console_pages import apply, button, card, field, form, go, group, headline, tile
from playwright.sync_api import expect

GROUP = "console_duty"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab.up(tmp_path_factory.mktemp("members") / "lab", controls=3, benches=1) as lab:
        yield lab


@pytest.fixture
def visit(lab, open_page):
    def visit(**options):
        def published():
            members = lab.operator.call("x-fabric.status")["controls"]
            urls = [url for member in members for url in member["urls"]]
            is_whole = all(it["online"] for it in members)
            return is_whole and all(it["url"] in urls for it in lab.layout["controls"]) and urls

        page = open_page(f"{lab.url}/#token={lab.operator.token}", eventually(published), **options)
        expect(page.get_by_role("banner")).to_contain_text("Live")
        return page

    yield visit
    lab.operator.reset_all()


@contextlib.contextmanager
def stranger_at(url):
    """A web server that is no member, and lets any page call it. It gives the headers it got."""
    heard = []

    class Stranger(http.server.BaseHTTPRequestHandler):
        def answer(self):
            heard.append(f"{self.path} {self.headers}")
            self.send_response(200)
            self.send_header("Access-Control-Allow-Origin", "*")
            self.send_header("Access-Control-Allow-Headers", "authorization, content-type")
            self.end_headers()
            self.wfile.write(b'{"endpoint_id": "mhs://elsewhere"}')

        do_GET = do_POST = do_OPTIONS = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", int(url.split(":")[2])), Stranger) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield heard
        finally:
            server.shutdown()


def connected_to(page):
    return page.get_by_role("contentinfo").get_by_role("link").first


def use_after_losing_c1(lab, page, value):
    tile(page, "b1/register").click()
    with lab.killed("c1"):
        expect(connected_to(page)).to_have_text(re.compile("c[23]"))
        go(page, "Overview")
        expect(page.get_by_role("list", name="Members")).to_contain_text(
            re.compile("c1 offline.*leader")
        )
        tile(page, "b1/register").click()
        apply(page, value=value)
        expect(form(page, "Settings")).to_contain_text(f"Completed value {value}")
        expect(group(page, "value")).to_contain_text(str(value))


def test_the_page_fails_over_and_is_pushed_to_by_its_new_member(lab, visit):
    page, sockets = visit(), []
    page.on("websocket", lambda it: it.on("framereceived", lambda _: sockets.append(it.url)))
    # A dose begins, and its member dies before the answer is out.
    taken = []
    page.route(
        f"{lab.url}/mhs/v1/rpc",
        lambda it: (
            taken.append(it.fetch()) if '"mhs.command"' in it.request.post_data else it.fallback()
        ),
    )
    tile(page, "b1/pump").click()
    dose = form(page, "Pump fluid")
    field(dose, "volume").fill("1000")
    field(dose, "flow_rate").fill("2")
    field(dose, "direction").select_option(label="forward")
    button(dose, "Run").click()
    eventually(lambda: page.title() and taken)
    go(page, "Overview")
    use_after_losing_c1(lab, page, 31)
    go(page, "Overview")
    tile(page, "b1/pump").click()
    expect(dose).to_contain_text(re.compile("Running .*volume 1000 µL"))
    button(dose, "Cancel").click()
    expect(dose).to_contain_text("By operator:local: the console's cancel button")
    present = connected_to(page).get_attribute("href").removeprefix("http")
    eventually(lambda: page.title() and f"ws{present}x-fabric/v1/watch" in sockets)


def test_a_stop_goes_round_a_frozen_member(lab, visit):
    page = visit()

    def is_stop_at_c1(response):
        return response.url.startswith(lab.url) and "estop" in (response.request.post_data or "")

    # c1 serves its copy when it thaws, which must be before the devices are reset.
    with page.expect_response(is_stop_at_c1), lab.frozen("c1"):
        button(page, "Stop facility").click()
        expect(card(page, "Stop report").get_by_role("link", name="Receipt")).to_be_visible()
        expect(card(page, "Stop report")).to_contain_text("Stop confirmed")
        second = Caller(lab.processes["c2"]["url"], lab.operator.token)
        assert len(second.latched()) == 7
    expect(card(page, "Stops").get_by_role("listitem")).to_have_count(1)


def test_without_a_quorum_a_device_is_read_and_stopped_and_a_stranger_gets_no_token(lab, visit):
    page = visit()
    with lab.killed("c3"), lab.killed("c2"):
        expect(card(page, "Link")).to_contain_text(
            "No quorum: running work may be cut. c1 knows no leader. Readings and stops"
        )
        with stranger_at(lab.processes["c2"]["url"]) as heard:
            tile(page, "b1/psu").click()
            expect(card(page, "Readings")).to_contain_text("Read at")
            expect(page.get_by_role("main").get_by_role("alert")).to_have_count(0)
            # A stop that its member does not answer is offered to all the others.
            page.route(f"{lab.url}/mhs/v1/rpc", lambda it: it.abort())
            button(page, "Stop facility").click()
            expect(card(page, "Stop report")).to_contain_text("The stop is not confirmed")
            page.unroute_all(behavior="wait")
        assert heard and not any("lf_" in it for it in heard)
        button(page, "Stop facility").click()
        expect(card(page, "Stop report")).to_contain_text("7 devices are stopped and in the safe")
        go(page, "Overview")
        expect(headline(page)).to_have_text(re.compile("^7 devices are stopped; . things need"))
    expect(card(page, "Link")).to_have_count(0)


def test_over_tls_it_needs_no_origins_and_fails_over(lab, visit, tmp_path):
    certificate, key = tmp_path / "api.pem", tmp_path / "api.key"
    argv = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    argv += ["-subj", "/CN=lab", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*argv, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    TRUSTED.load_verify_locations(certificate)
    for member in lab.layout["controls"]:
        with lab.killed(member["name"]):
            with Path(member["dir"], "control.toml").open("a") as file:
                file.write(f'[api.tls]\ncertificate = "{certificate}"\nkey = "{key}"\n')
            member["url"] = member["url"].replace("http:", "https:")
            lab.url = lab.operator.url = lab.layout["controls"][0]["url"]
    page = visit(ignore_https_errors=True)
    assert page.url.startswith("https://")
    use_after_losing_c1(lab, page, 32)
