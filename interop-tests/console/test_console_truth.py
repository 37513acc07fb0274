"""A page says only what is so now, and says when it does not know."""

import re
from datetime import datetime

import pytest
from console_lab import DOSE, Caller, device_id, eventually
from console_pages import (
    PHONE,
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
PUMP = "cap.actuation.pump.v1"
NOTE_HEADS = """(gauge) => {
    const [head, shown] = [gauge.querySelector(".head"), []];
    const changes = {subtree: true, childList: true, characterData: true};
    new MutationObserver(() => shown.push(head.textContent)).observe(head, changes);
    return shown;
}"""


@pytest.fixture(autouse=True)
def released(lab):
    yield
    lab.operator.settle_all()
    lab.operator.reset_all()


def test_changes_are_pushed_and_nothing_is_polled(lab, visit):
    page, asked = visit(), []
    with page.expect_websocket() as opened:
        page.reload()
    opened.value.wait_for_event("framereceived")
    page.on("request", lambda it: asked.append(it.post_data or ""))
    lab.agent.write_register("b2", {"value": 4711})
    expect(tile(page, "b2/register")).to_contain_text("4711")
    lab.agent.call("mhs.safety.estop", device_id=device_id("b2/stage"))
    expect(headline(page)).to_have_text("1 device is stopped")
    assert [it for it in asked if "status" in it] == []
    assert "lf_" not in opened.value.url


def test_an_operator_sees_an_agents_dose_and_cancels_it(lab, visit):
    page, slow = visit(), DOSE | {"volume": 900, "flow_rate": 2}
    session = lab.agent.session("b1/pump")
    lab.agent.act("mhs.command", session, capability_id=PUMP, input=slow, deadline_ms=200)
    work = card(page, "Running work")
    for fact in ("b1/pump", "volume 900 µL", "agent:demo", "Running"):
        expect(work).to_contain_text(fact)
    expect(tile(page, "b1/pump")).to_contain_text("agent:demo")
    assert "running" not in lab.viewer.status("b1/pump")

    button(work, "Cancel Pump fluid on b1/pump").click()
    field(work, "Reason (optional)").fill("wrong vial")
    button(work, "Yes, cancel it").click()
    expect(card(page, "Notices")).to_contain_text(re.compile(r"was cancelled.*[\d.]+ µL"))
    expect(work).to_have_count(0)
    assert lab.operator.state("b1/pump")["running"] is False
    ended = next(it for it in lab.operator.receipts("b1/pump") if "cancellation" in it)
    assert ended["cancellation"]["requested_by"] == "operator:local"
    assert ended["cancellation"]["reason"] == "wrong vial"


def test_a_cancel_that_the_pump_does_not_answer_is_not_confirmed(lab, visit):
    page = visit("device/b2/pump")
    dose = start_long_dose(page)
    # A silent pump soon ends the dose by itself, so it falls silent only with the cancel on its way.
    held = []
    page.route(
        "**/mhs/v1/rpc",
        lambda it: (
            held.append(it) if "operations.cancel" in it.request.post_data else it.fallback()
        ),
    )
    button(dose, "Cancel").click()
    eventually(lambda: page.title() and held)
    with lab.frozen("instruments"):
        held[0].continue_()
        expect(dose).to_contain_text("It has not confirmed its stop")
        expect(dose.get_by_role("alert")).to_contain_text("How far it got is not known")
        expect(dose.get_by_role("alert")).to_contain_text("It has not confirmed its stop")
    expect(dose).to_contain_text("It confirmed its stop only later")
    assert lab.operator.state("b2/pump")["running"] is False


def test_a_bench_that_dies_during_a_dose_is_a_loss_of_contact_in_view(lab, visit):
    page, overview = visit("device/b2/pump", **PHONE), visit()
    dose = start_long_dose(page)
    expect(card(overview, "Running work")).to_contain_text("Running")
    with lab.killed("b2"):
        expect(card(page, "Contact")).to_contain_text("No contact with b2/pump", timeout=30_000)
        expect(card(page, "Contact")).to_be_in_viewport(ratio=1)
        expect(dose).to_contain_text("Contact lost")
        expect(page.get_by_role("banner")).not_to_contain_text("Live")
        expect(card(page, "Readings")).to_contain_text("Stale: last read at")
        expect(card(overview, "Running work")).to_contain_text("Contact lost")
        expect(group(overview, "b2")).to_contain_text("Offline")
        expect(group(overview, "b2").get_by_role("link", name="No contact")).to_have_count(7)
        expect(group(overview, "b1")).to_contain_text("Online")

        expect(card(page, "Safeguards")).to_contain_text("Defined as “The pump is stopped.”")
        overview.reload()
        expect(card(overview, "Contact")).to_contain_text("b2: anything there may be on")

        button(page, "Stop facility").click()
        expect(card(page, "Stop report")).to_contain_text("Use the physical stops")
        expect(card(overview, "Stopped devices")).to_contain_text("7 devices may not have stopped")
        expect(card(page, "Stop report")).to_contain_text("No safe state from b2/")
        # With two banners, three quarters of a phone are still the page's.
        banner = card(page, "Stop report").bounding_box()
        assert banner["y"] + banner["height"] < PHONE["viewport"]["height"] / 4

        overview.goto(f"{lab.url}/#/device/b2/laser")
        custody = card(overview, "Arming and lockout")
        button(custody, "Lock out b2/laser").click()
        field(custody, "Reason").fill("hands inside")
        button(custody, "Lock out").click()
        expect(card(overview, "Notices")).to_contain_text("has NOT taken effect")
        still_away = page.evaluate("new Date().toLocaleTimeString('sv')")

    # The stop that failed is delivered, and the banner catches up.
    expect(card(page, "Stop report")).to_contain_text("14 devices are stopped and in the safe")
    confirmed = re.search(r"confirmed by ([\d:]+)", card(page, "Stop report").inner_text())[1]
    # The times have no date, so the later is the one that is less than half a day ahead.
    ahead = datetime.strptime(confirmed, "%X") - datetime.strptime(still_away, "%X")
    assert ahead.seconds < 12 * 3600
    expect(custody).to_contain_text("hands inside")
    expect(overview.get_by_text("NOT taken effect")).to_have_count(0)
    lock = {"device_id": device_id("b2/laser"), "reason": "done"}
    lab.operator.call("x-fabric.devices.lockout", locked=False, **lock)
    go(overview, "History")
    expect(card(overview, "Stopped devices")).to_contain_text("14 devices are stopped")
    expect(card(page, "Contact")).to_have_count(0)
    expect(card(page, "Readings")).to_contain_text("Read at")
    expect(dose).to_contain_text("It may have acted")
    expect(dose).not_to_contain_text("x-fabric.")
    lab.operator.settle_all()
    expect(dose).to_contain_text("Completed")


def test_a_stop_banner_never_goes_back_to_its_first_answer(lab, visit):
    page, other = visit(), visit("device/b1/psu")
    report = card(page, "Stop report")
    button(page, "Stop facility").click()
    expect(report).to_contain_text("14 devices are stopped and in the safe state")
    button(other, "Reset…").click()
    button(other, "Reset 1 device").click()
    expect(report).to_contain_text("1 device can act again")
    apply(other, enabled=True)
    expect(form(other, "Settings")).to_contain_text("Completed")
    expect(card(page, "What is on")).to_contain_text("b1/psu")
    with lab.killed("b1"):
        expect(report).to_contain_text("The state of 7 devices is not known")
        expect(report).not_to_contain_text("14 devices")
        expect(card(page, "Contact")).to_contain_text("b1/psu: it may be on. It was on at")
        expect(card(other, "Output")).to_contain_text("Not known")
    button(other, "Stop this device").click()
    expect(report).to_contain_text("14 devices are stopped and in the safe state")
    # That was another stop, and does not confirm the first anew.
    expect(report).to_contain_text("1 of 14 devices was reset after the stop at")


def test_an_operator_with_no_grants_is_told_that_devices_are_hidden(lab, visit):
    principal = {"id": "operator:ungranted", "kind": "operator"}
    token = lab.operator.call("x-fabric.tokens.create", principal=principal)["token"]
    lab.agent.call("mhs.safety.estop", device_id=device_id("b1/stage"))
    page = visit(caller=Caller(lab.url, token))
    expect(headline(page)).to_have_text("14 devices are hidden from you")
    go(page, "Inbox")
    expect(page.get_by_role("main")).to_contain_text("14 devices are hidden from you")
    expect(page.get_by_role("main")).not_to_contain_text("None is open")
    go(page, "Alarms")
    expect(card(page, "Raised")).to_contain_text("None that can be seen from here")

    # Nobody else is told whether there are other devices.
    lab.operator.reset_all()
    theirs = visit(caller=lab.viewer)
    expect(headline(theirs)).to_have_text("No alarms on the devices that you may read")


def test_tapping_a_plot_leaves_the_present_value_as_the_reading(lab, visit):
    lab.agent.write_register("b1", {"value": 11})
    page = visit("device/b1/register", **PHONE)
    gauge = group(page, "value")
    expect(gauge.locator(".value")).to_have_text("11")
    lab.agent.write_register("b1", {"value": 22})
    expect(gauge.locator(".value")).to_have_text("22")
    # The tapped point shows for a moment only, so the page itself notes all that it shows.
    shown = gauge.evaluate_handle(NOTE_HEADS)
    gauge.locator(".u-over").tap(position={"x": 5, "y": 40})
    eventually(lambda: any("was 11" in it for it in shown.json_value()))
    expect(gauge).not_to_contain_text("was 11")
    assert all(it.strip().endswith("22") for it in shown.json_value())


def test_a_frozen_member_makes_the_page_stale_and_a_dead_one_takes_the_link_down(lab, visit):
    page = visit()
    page.clock.install()
    page.reload()
    expect(headline(page)).to_have_text("No alarms")
    with lab.frozen("c1"):
        eventually(lambda: page.clock.fast_forward(3000) or card(page, "Link").is_visible())
        expect(card(page, "Link")).to_contain_text("Stale: c1 is not answering")
        expect(headline(page)).to_have_text("The facility's state is not known")
    expect(card(page, "Link")).to_be_hidden()

    laser = visit("device/b1/laser")
    expect(card(laser, "Safeguards")).to_contain_text("door_closed Closed")
    with lab.killed("c1"):
        expect(card(laser, "Safeguards")).to_contain_text("door_closed Unknown")
        expect(card(laser, "Arming and lockout")).to_contain_text("Its lockouts are not known")
        go(laser, "Inbox")
        for tray in ("Approvals", "Unknown outcomes", "Plans"):
            expect(card(laser, tray)).to_contain_text("Not known")
        expect(card(page, "Link")).to_contain_text("Link down")
        expect(page).to_have_title(re.compile("^Link down"))
        expect(page.get_by_role("list", name="Members")).to_have_text("c1 not known")
        expect(page.get_by_role("contentinfo")).to_contain_text("Last connected to c1")
        button(page, "Stop facility").click()
        expect(card(page, "Stop report")).to_contain_text("The stop is not confirmed")
    expect(headline(page)).to_have_text("No alarms")
    expect(card(page, "Stop report")).to_contain_text("The stop is not confirmed")


def test_a_stop_waits_for_a_stale_member_and_gets_through(lab, visit):
    page = visit()
    page.clock.install()
    page.reload()
    expect(headline(page)).to_have_text("No alarms")
    report = card(page, "Stop report")
    with lab.frozen("c1"):
        eventually(lambda: page.clock.fast_forward(3000) or card(page, "Link").is_visible())
        button(page, "Stop facility").click()
        page.clock.fast_forward(5000)
        expect(report).to_contain_text("Use the physical stops")
    expect(report).to_contain_text("14 devices are stopped and in the safe state")
