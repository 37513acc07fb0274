"""What a person on duty does: signing in, using devices, stopping, and noticing failures."""

import re
from pathlib import Path

import pytest
from console_lab import Lab, device_id, eventually
from console_pages import (
    apply,
    button,
    card,
    field,
    form,
    go,
    group,
    headline,
    start_long_dose,
    tile,
)
from playwright.sync_api import expect

GROUP = "console_duty"
DEVICES = 14


@pytest.fixture(autouse=True)
def released(lab):
    yield
    lab.operator.reset_all()


def test_signing_in_and_out(lab, open_page):
    page = open_page(f"{lab.url}/")
    expect(page.get_by_text("MHS.SAFETY.NOT_CERTIFIED")).to_be_visible()
    for token, complaint in [("ключ 1", "not a token"), ("lf_0123", "MHS.AUTH.UNAUTHENTICATED")]:
        field(page, "Token").fill(token)
        button(page, "Sign in").click()
        expect(page.get_by_role("alert")).to_contain_text(complaint)

    field(page, "Token").fill(f" {lab.operator.token} ")
    field(page, "Token").press("Enter")
    expect(headline(page)).to_have_text("No alarms")
    expect(page.get_by_role("list", name="Members")).to_have_text("c1 leader")
    expect(card(page, "Benches").get_by_role("link")).to_have_count(DEVICES)
    page.reload()
    expect(page.get_by_role("banner")).to_contain_text("operator:local")

    button(page, "Sign out").click()
    expect(field(page, "Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_setpoint_is_changed_and_one_past_the_limit_is_refused(lab, visit):
    page = visit()
    group(page, "b1").get_by_role("link", name="psu").click()
    expect(card(page, "Effective limits")).to_contain_text("0 to 12 V")
    expect(card(page, "Fidelity gaps").get_by_role("listitem")).not_to_have_count(0)
    settings = form(page, "Settings")

    apply(page, voltage=1.5)
    expect(settings).to_contain_text("Completed voltage 1.5 V")
    expect(group(page, "voltage")).to_contain_text("1.5 V")
    expect(group(page, "voltage").locator("canvas")).to_be_visible()

    apply(page, voltage=40)
    expect(settings.get_by_role("alert")).to_contain_text("above the limit of 12 V")
    expect(settings.get_by_role("alert")).to_contain_text("MHS.SAFETY.ENVELOPE_VIOLATION")
    expect(card(page, "Recent receipts").get_by_role("row").nth(1)).to_contain_text("Rejected")

    # The field is named as it is spelt, and the refused value does not go with the next change.
    expect(settings.get_by_role("alert")).not_to_contain_text("Voltage")
    apply(page, enabled=False)
    expect(settings).to_contain_text("Completed enabled false")

    recorded = len(lab.operator.receipts("b1/psu"))
    for text in ["1,5", "0x2", " ", "1e999"]:
        apply(page, voltage=text)
        expect(settings).to_contain_text(f'"{text}" is none')
    assert len(lab.operator.receipts("b1/psu")) == recorded
    assert lab.operator.state("b1/psu")["voltage"] == 1.5
    field(settings, "voltage").fill("1")
    expect(settings.get_by_role("alert")).to_have_count(0)
    go(page, "Overview")
    expect(tile(page, "b1/psu")).to_contain_text("1.5 V voltage")


def test_a_dose_goes_on_behind_another_page_and_can_be_cancelled(lab, visit):
    page = visit("device/b2/pump")
    dose = start_long_dose(page)
    expect(dose).to_contain_text("Running")
    go(page, "Evidence")
    expect(card(page, "Receipts").get_by_role("table")).to_be_visible()
    page.go_back()
    expect(group(page, "running")).to_contain_text("true")
    button(dose, "Cancel").click()
    expect(dose).to_contain_text("Cancelled")
    for fact in ("By operator:local", "cancel button", "reached its safe state"):
        expect(dose).to_contain_text(fact)
    expect(dose).to_contain_text(re.compile(r"got as far as dispensed_volume [\d.]+ µL"))
    assert lab.operator.state("b2/pump")["running"] is False


def test_looking_at_r3_hardware_takes_no_responsibility_and_leaving_starves_its_watchdog(
    lab, tmp_path, open_page
):
    # The other facility's simulated supply stands in for a real one.
    address = re.search('"(tcp://.*)"', Path(lab.processes["b2"]["dir"], "bench.toml").read_text())
    profile = (Path(__file__).parents[2] / "drivers/profiles/psu.toml").read_text()
    profile = profile.replace('name = "psu"', 'name = "mains"\nwatchdog_ms = 6000')
    profile = profile.replace('"R1"', '"R3"').replace("[stop]", '[stop]\nphysical = "by the door"')
    (tmp_path / "mains.toml").write_text(profile)
    with Lab.up(tmp_path / "lab", f"--attach={tmp_path}/mains.toml={address[1]}", benches=1) as own:

        def supervisions():
            return [
                it for it in own.operator.receipts("control") if "superv" in it["capability_id"]
            ]

        page = open_page(f"{own.url}/#token={own.operator.token}")
        page.get_by_role("link", name="mains hardware").click()
        expect(group(page, "enabled")).to_contain_text("false")
        expect(card(page, "Safeguards")).to_contain_text("by the door")
        expect(card(page, "Controls")).to_contain_text("This is a real instrument")
        assert supervisions() == []

        field(form(page, "Settings"), "enabled").select_option(label="true")
        button(page, "Ask for approval").click()
        second = (tmp_path / "lab/second-operator.token").read_text().strip()
        inbox = open_page(f"{own.url}/#token={second}")
        go(inbox, "Inbox")
        expect(inbox.get_by_role("article")).to_contain_text("R3")
        button(inbox, "Approve").click()
        expect(form(page, "Settings")).to_contain_text("Completed enabled true")
        assert len(supervisions()) == 1
        # It is fed three times in its period, so it has now outlasted one.
        for _ in range(4):
            page.wait_for_event("request", lambda it: "heartbeat" in (it.post_data or ""))
        assert own.operator.state("b1/mains")["enabled"] is True
        go(page, "Overview")
        eventually(lambda: own.operator.state("b1/mains")["enabled"] is False)


def test_a_lost_answer_is_shown_as_unknown_and_can_be_asked_for(lab, visit):
    def lose_the_answer(route):
        if "resource.write" in route.request.post_data:
            route.fetch()
        elif "commands.get" not in route.request.post_data:
            return route.fallback()
        route.abort()

    page = visit("device/b2/register")
    page.route("**/mhs/v1/rpc", lose_the_answer)
    settings = form(page, "Settings")
    field(settings, "value").fill("7")
    # The form asks once by itself, and that is lost too.
    with page.expect_event("requestfailed", lambda it: "commands.get" in (it.post_data or "")):
        button(settings, "Apply").click()
    expect(settings).to_contain_text("The outcome is not known")
    page.unroute_all(behavior="wait")
    button(settings, "Ask what happened").click()
    expect(settings).to_contain_text("Completed value 7")
    receipts = lab.operator.receipts("b2/register")
    assert [it["capability_id"] for it in receipts].count("cap.device.configure.v1") == 1


def test_the_facility_is_stopped_and_reset(lab, visit):
    page = visit("inbox")
    button(page, "Stop facility").click()
    expect(card(page, "Stop report")).to_contain_text(f"{DEVICES} devices are stopped and in")
    assert len(lab.operator.latched()) == DEVICES
    card(page, "Stop report").get_by_role("link", name="Receipt").click()
    expect(card(page, "What happened")).to_contain_text("operator:local")

    go(page, "Overview")
    expect(headline(page)).to_have_text(f"{DEVICES} devices are stopped")
    button(page, "Reset…").click()
    expect(card(page, "Stops")).to_contain_text("Stopped by operator:local")
    button(page, f"Reset {DEVICES} devices").click()
    expect(headline(page)).to_have_text("No alarms")
    assert lab.operator.latched() == set()


def test_the_stop_waits_behind_no_other_call(lab, visit):
    page, held = visit(pushed=False), []

    def hold_all_but_the_stop(route):
        if "mhs.safety.estop" in route.request.post_data:
            route.fallback()
        else:
            held.append(route)

    page.route("**/mhs/v1/rpc", hold_all_but_the_stop)
    go(page, "Access")
    # The page's three lists take every lane, and the poll hangs too.
    eventually(lambda: page.title() and len(held) == 4)
    button(page, "Stop facility").click()
    expect(card(page, "Stop report").get_by_role("link", name="Receipt")).to_be_visible()
    expect(card(page, "Leases")).to_have_text("LeasesLoading…")
    assert len(lab.operator.latched()) == DEVICES


def test_the_stop_waits_behind_no_call_of_another_window(lab, visit):
    page, held = visit(pushed=False), []
    windows = [page.context.new_page() for _ in range(3)]
    for window in windows:
        window.goto(f"{lab.url}/#token={lab.operator.token}")
        expect(card(window, "Benches")).to_be_visible()
    page.context.route(
        "**/mhs/v1/rpc",
        lambda it: it.fallback() if "safety.estop" in it.request.post_data else held.append(it),
    )
    for window in windows:
        go(window, "Access")
    eventually(lambda: page.title() and len(held) >= 4)
    button(page, "Stop facility").click()
    expect(card(page, "Stop report").get_by_role("link", name="Receipt")).to_be_visible()
    assert len(held) == 4, "of the browser's six connections"


def test_a_reset_releases_only_the_stops_that_it_showed(lab, visit):
    def stop(path, reason):
        lab.agent.call("mhs.safety.estop", device_id=device_id(path), reason=reason)

    stop("b1/stage", "first")
    page = visit()
    button(page, "Reset…").click()
    lab.operator.reset_all()
    stop("b1/stage", "second")
    stop("b2/stage", "third")
    button(page, "Reset 1 device").click()
    expect(card(page, "Stops")).to_contain_text("Not reset: b1/stage")
    assert lab.operator.latched() == {device_id("b1/stage"), device_id("b2/stage")}


def test_the_keyboard_alone_stops_and_resets(lab, visit):
    page = visit()
    page.reload()
    expect(headline(page)).to_have_text("No alarms")
    page.keyboard.press("Tab")
    expect(button(page, "Stop facility")).to_be_focused()
    page.keyboard.press("Enter")
    expect(headline(page)).to_have_text(f"{DEVICES} devices are stopped")

    for _ in range(24):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Reset…":
            break
    page.keyboard.press("Enter")
    expect(button(page, "Leave stopped")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(headline(page)).to_have_text("No alarms")

    page.get_by_role("searchbox").focus()
    page.keyboard.press("Alt+Shift+S")
    expect(card(page, "Stop report")).to_contain_text("Stop confirmed")
    assert len(lab.operator.latched()) == DEVICES


def test_every_page_fits_a_narrow_screen_and_keeps_the_stop_in_view(visit, lab):
    session, stage = lab.agent.session("b1/stage"), [device_id("b1/stage")]
    lab.agent.call("x-fabric.leases.acquire", session_id=session, device_ids=stage, ttl_s=600)
    page = visit()
    for path, last in [
        ("overview", "Benches"),
        ("device/b1/psu", "Recent receipts"),
        ("inbox", "Plans"),
        ("evidence", "Receipts"),
        ("access", "Tokens"),
    ]:
        page.goto(f"{lab.url}/#/{path}")
        expect(card(page, last)).to_be_visible()
        expect(page.get_by_text("Loading…")).to_have_count(0)
        for width in (768, 390):
            page.set_viewport_size({"width": width, "height": 600})
            page.get_by_role("contentinfo").scroll_into_view_if_needed()
            expect(button(page, "Stop facility")).to_be_in_viewport(ratio=1)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    for name in ("Break the lease", "Revoke the token"):
        box = page.get_by_role("button", name=name).first.bounding_box()
        assert 0 <= box["x"] and box["x"] + box["width"] <= 390, name
    lab.agent.call("mhs.session.close", session_id=session)


def test_an_open_interlock_and_a_lockout_are_alarms(lab, visit):
    page = visit()
    lock = {"device_id": device_id("b2/psu"), "reason": "rewiring"}
    lab.operator.call("x-fabric.devices.lockout", locked=True, **lock)
    lab.agent.command("b1/laser", "x-cap.mhs-test.set_door.v1", state="open")
    expect(headline(page)).to_have_text("2 things need attention")
    expect(group(page, "b1").get_by_role("link", name="laser")).to_contain_text("Interlock open")
    expect(card(page, "Needs attention")).to_contain_text(re.compile("Locked out .*rewiring"))
    page.get_by_label("Only alarms").check()
    expect(card(page, "Benches").get_by_role("link")).to_have_count(2)

    lab.operator.call("x-fabric.devices.lockout", locked=False, **lock)
    lab.agent.command("b1/laser", "x-cap.mhs-test.set_door.v1", state="closed")
    expect(headline(page)).to_have_text("No alarms")
