"""What the console does with tokens, and with text that others wrote."""

import os
import pty
import re
import subprocess
import urllib.error

import pytest
from console_lab import DIRECT, Caller, device_id, eventually
from console_pages import button, card, field, form, go, group, headline
from playwright.sync_api import Error, expect

GROUP = "console_duty"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def test_the_link_of_up_signs_in_and_leaves_no_token_in_the_address(tmp_path, open_page):
    argv = [os.environ["LABFABRIC"], "up", f"--dir={tmp_path}", "--port=0"]
    screen, terminal = pty.openpty()
    with subprocess.Popen([*argv, "--controls=1", "--benches=1"], stdout=terminal) as up:
        try:
            os.close(terminal)
            with open(screen) as lines:
                link = next(line.strip() for line in lines if "#token=" in line)
                url, token = link.split("/#token=")
                page = open_page(link)
                expect(headline(page)).to_have_text("No alarms")
            history = page.context.new_cdp_session(page).send("Page.getNavigationHistory")
            assert [entry["url"] for entry in history["entries"]] == ["about:blank", f"{url}/"]
            tokens = Caller(url, token).call("x-fabric.tokens.list")["tokens"]
            expiring = [it["principal"]["id"] for it in tokens if it.get("expires_at")]
            assert expiring == ["operator:local"]
        finally:
            up.terminate()
    kept = [*tmp_path.glob("*/log"), *tmp_path.glob("*.token"), tmp_path / "facility.json"]
    assert len(kept) == 7 and not any(token in file.read_text() for file in kept)


def test_up_writes_no_token_to_a_file(tmp_path, start):
    size = ["--controls=1", "--benches=1"]
    log = start("up", os.environ["LABFABRIC"], "up", f"--dir={tmp_path}/lab", "--port=0", *size)
    eventually(lambda: "Ctrl-C" in log.read_text())
    assert re.search(
        r"Open the console.*operator.token:\s+http://127.0.0.1:\d+/\n", log.read_text()
    )
    assert not re.search("lf_[0-9a-f]{64}", log.read_text())


def test_only_a_member_serves_the_console_and_only_its_files(lab):
    bench = lab.processes["b1"]["url"]
    for url in [f"{bench}/", f"{bench}/console/main.js", f"{lab.url}/console/absent.js"]:
        with pytest.raises(urllib.error.HTTPError, match="404"):
            DIRECT.open(url, timeout=30)


def test_markup_stays_text_wherever_it_is_shown(lab, visit):
    def expect_text(place):
        expect(place).to_contain_text(MARKUP)
        expect(page.get_by_role("main").locator("img, b")).to_have_count(0)

    page = visit("device/b1/register")
    field(form(page, "Settings"), "label").fill(MARKUP)
    button(page, "Apply").click()
    for place in (group(page, "label"), form(page, "Settings"), card(page, "Recent receipts")):
        expect_text(place)

    lab.agent.write_register("b1", {"label": "left\u202eright"}, sample=MARKUP)
    expect(group(page, "label")).to_contain_text("left\\u{202e}right")
    go(page, "Evidence")
    row = card(page, "Receipts").get_by_role("row", name="sample=")
    expect_text(row)
    row.get_by_role("link").first.click()
    expect_text(card(page, "What happened"))

    lab.agent.call("mhs.safety.estop", device_id=device_id("b1/stage"), reason=MARKUP)
    go(page, "Overview")
    expect_text(card(page, "Stops"))
    lab.operator.reset_all()


def test_the_policy_forbids_markup_from_text_and_other_origins(lab, visit, open_page):
    page = visit()
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>bold</b>'")
    elsewhere = lab.processes["b1"]["url"]
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate("(url) => fetch(url, {mode: 'no-cors'})", f"{elsewhere}/healthz")

    # This also shows that the other tests would notice a violation.
    def seen():
        page.evaluate("0")
        return {fault.split()[1] for fault in open_page.faults if fault.startswith("violation")}

    eventually(lambda: seen() == {"require-trusted-types-for", "connect-src"})
    page.close()
    open_page.faults.clear()


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("elsewhere", "No such page"),
        ("device/b9/none", "MHS.DEVICE.UNKNOWN"),
        ("receipt/1/2", "MHS.PROTOCOL.INVALID_PARAMS"),
        ("evidence?since=soon", '"soon" is not a time'),
    ],
)
def test_a_wrong_address_is_explained(visit, path, words):
    expect(visit(path).get_by_role("main")).to_contain_text(words)
