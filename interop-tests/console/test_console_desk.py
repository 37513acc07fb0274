"""The inbox, the evidence and access."""

import json
import os
import subprocess

import pytest
from console_lab import DOSE, Caller, Refused, device_id
from console_pages import button, card, field, form, go, group, headline
from playwright.sync_api import expect

SET_POWER = "cap.optics.set_power.v1"
PUMP = "cap.actuation.pump.v1"


def test_an_agents_request_is_shown_exactly_and_approved_or_denied(lab, visit):
    session = lab.agent.session("b1/laser")

    def ask(power):
        wish = {"capability_id": SET_POWER, "input": {"power": power}}
        return lab.agent.call("mhs.safety.permit", session_id=session, **wish)

    page = visit()
    for power in (12.345678912, 99):
        with pytest.raises(Refused, match="APPROVAL_REQUIRED"):
            ask(power)
    expect(card(page, "Needs attention")).to_contain_text("2 items wait")
    go(page, "Inbox 2")
    modest = page.get_by_role("article").filter(has_text="power 12.345678912 mW")
    expect(modest).to_contain_text("agent:demo")
    field(modest, "Reason (optional)").fill("Enter must not decide")
    field(modest, "Reason (optional)").press("Enter")
    greedy = page.get_by_role("article").filter(has_text="power 99 mW")
    field(greedy, "Reason (optional)").fill("too bright")
    button(greedy, "Deny").click()
    expect(greedy).to_be_hidden()
    with pytest.raises(Refused, match="too bright"):
        ask(99)

    button(modest, "Approve").click()
    expect(card(page, "Approvals")).to_contain_text("No request waits")
    permit = {"permit_id": ask(12.345678912)["permit_id"], "input": {"power": 12.345678912}}
    receipt = lab.agent.act("mhs.command", session, capability_id=SET_POWER, **permit)
    assert receipt["status"] == "completed"
    assert [consent["principal"] for consent in receipt["approvals"]] == ["operator:local"]


def test_a_form_that_needs_approval_waits_for_it_and_then_acts(lab, visit):
    asker = visit("device/b2/laser", lab.agent)
    expect(card(asker, "Safeguards")).to_contain_text("door_closed Closed")
    field(form(asker, "Set a beam's power"), "power").fill("5")
    button(asker, "Ask for approval").click()
    expect(form(asker, "Set a beam's power")).to_contain_text("Waiting for")
    assert lab.operator.state("b2/laser")["power"] == 0
    button(visit("inbox"), "Approve").click()
    expect(group(asker, "power")).to_contain_text("5 mW")

    expect(form(asker, "Set a beam's power")).to_contain_text("Completed")
    field(form(asker, "Set a beam's power"), "power").fill("0")
    button(asker, "Ask for approval").click()
    # Switching off waits for nobody.
    expect(card(asker, "Output")).to_contain_text("Off.")
    assert lab.operator.state("b2/laser")["power"] == 0


def test_an_unknown_outcome_is_resolved(lab, visit):
    lab.agent.lose_next_reply("b1/pump")
    unknown = lab.agent.command("b1/pump", PUMP, **DOSE)
    assert unknown["status"] == "unknown"
    page = visit("inbox")
    item = page.get_by_role("article", name="Pump on b1/pump")
    expect(item).to_contain_text("volume 5 µL")
    button(item, "Try to settle it by a reading").click()
    expect(item.get_by_role("alert")).to_contain_text("No reading can tell")
    field(item, "Reason").fill("weighed the vial")
    button(item, "It took effect").click()
    expect(card(page, "Unknown outcomes")).to_contain_text("None is open")

    command = {"device_id": unknown["device_id"], "command_id": unknown["command_id"]}
    settled = lab.operator.call("x-fabric.commands.get", **command)
    assert settled["status"] == "completed"
    assert "weighed the vial" in json.dumps(settled)


def test_a_waiting_plan_is_answered(lab, visit):
    steps = [
        {"name": "dose", "device": "b2/pump", "call": PUMP, "input": DOSE},
        {"name": "note", "device": "b2/register", "write": {"value": 42}},
    ]
    plan = {"version": 1, "name": "titration", "revision": "1", "step": steps}
    lab.agent.lose_next_reply("b2/pump")
    run = lab.agent.act("mhs.composition.run", lab.agent.session(), plan=plan, deadline_ms=1)
    page = visit("inbox")
    item = page.get_by_role("article", name="Plan titration")
    expect(item).to_contain_text("whether the step dose took effect")
    expect(item.get_by_role("row", name="note")).to_contain_text("Pending")
    field(item, "Reason").fill("the vial is full")
    button(item, "Continue").click()
    expect(card(page, "Plans")).to_contain_text("No plan waits")

    again = {"plan": plan, "command_id": run["command_id"]}
    assert (
        lab.agent.act("mhs.composition.run", lab.agent.session(), **again)["status"] == "completed"
    )
    assert lab.operator.state("b2/register")["value"] == 42
    assert lab.operator.state("b2/pump")["doses"] == 1


def test_a_plan_is_approved_with_its_ranges_and_its_persons_step_is_confirmed(lab, visit):
    light = {"name": "light", "device": "b1/laser", "call": "cap.optics.set_power.v1"}
    levels = {"name": "level", "from": 3, "to": 0, "points": 4}
    steps = [
        {"name": "weigh", "person": "Weigh the vial.", "enter": {"mass": "g"}},
        light | {"input": {"power": "${level}"}, "for": levels},
        {"name": "note", "device": "b2/register", "write": {"value": "${weigh.mass}"}},
    ]
    plan = {"version": 1, "name": "bleach", "revision": "1", "step": steps}
    run = lab.agent.act("mhs.composition.run", lab.agent.session(), plan=plan, deadline_ms=1)
    page = visit("inbox")
    approval = page.get_by_role("article", name="Run the plan bleach")
    expect(approval.get_by_role("row", name="light")).to_contain_text("0 to 3 mW")
    button(approval, "Approve").click()
    item = page.get_by_role("article", name="Plan bleach", exact=True)
    expect(item).to_contain_text("Weigh the vial.")
    field(item, "mass").fill("2.5")
    button(item, "I have done it").click()
    expect(card(page, "Plans")).to_contain_text("No plan waits")

    again = {"plan": plan, "command_id": run["command_id"]}
    ended = lab.agent.act("mhs.composition.run", lab.agent.session(), **again)
    assert (ended["status"], lab.operator.state("b2/register")["value"]) == ("completed", 2.5)


def test_a_search_pages_and_finds_a_receipt_with_its_place_in_both_chains(lab, visit):
    session = lab.agent.session("b1/register", run="7")
    given = [
        lab.agent.act("mhs.resource.write", session, resource_id="main", patch={"value": value})
        for value in [*range(51), 1e12, 51]
    ]
    page = visit("evidence")
    conditions, rows = form(page, "Conditions"), card(page, "Receipts").locator("tbody tr")
    field(conditions, "Label").fill("run")
    button(page, "Search").click()
    expect(page.get_by_role("alert")).to_contain_text("key=value")
    field(conditions, "Label").fill("run=7")
    button(page, "Search").click()
    expect(rows).to_have_count(50)
    button(page, "Older").click()
    expect(rows).to_have_count(3)

    # The last has no successor in its bench's chain, and the one before it has.
    for status, receipt in [("Rejected", given[-2]), ("Completed", given[-1])]:
        field(conditions, "Status").select_option(label=status)
        button(page, "Search").click()
        expect(rows.first).to_contain_text(status)
        rows.first.get_by_role("link").first.click()
        expect(card(page, "What happened")).to_contain_text(receipt["receipt_id"])
        found = lab.operator.call("x-fabric.evidence.search", command_id=receipt["command_id"])
        for link in (receipt["evidence"], found["receipts"][0]["evidence"]):
            place = f"Number#{link['seq']}Digest{link['digest']}"
            expect(card(page, "Place in the chains")).to_contain_text(place)
        page.go_back()


@pytest.mark.parametrize("chain", ["The facility's", "Bench b1's"])
def test_a_chain_is_verified_and_its_export_verifies_offline(lab, visit, tmp_path, chain):
    # JavaScript would write this number in a way that the verifier refuses.
    assert lab.agent.write_register("b1", {"value": 1e18})["status"] == "rejected"
    page = visit("evidence")
    field(page, "Chain").select_option(label=chain)
    button(page, "Verify").click()
    expect(card(page, "Verify and export")).to_contain_text("receipts verified")

    def shorten_pages(route):
        request = route.request.post_data_json
        if isinstance(request, dict) and request["method"] == "mhs.evidence.export":
            request["params"]["limit"] = 5
        route.fallback(post_data=json.dumps(request))

    page.route("**/mhs/v1/rpc", shorten_pages)
    with page.expect_download() as download:
        button(page, "Export").click()
    page.unroute_all(behavior="wait")
    file = tmp_path / download.value.suggested_filename
    download.value.save_as(file)
    pages = [json.loads(line) for line in file.read_text().splitlines()]
    assert len(pages) > 1 and all(it["signature"] for it in pages)
    argv = [os.environ["LABFABRIC"], "evidence", "verify", file, "--json"]
    argv += ["--trust", lab.layout["ca_file"]]
    report = json.loads(subprocess.run(argv, capture_output=True, timeout=60, check=True).stdout)
    assert report["valid"] and not report["partial"]
    assert set(report["sealed"]) == ({"b1"} if "b1" in chain else {"b1", "b2"})
    expect(card(page, "Verify and export")).to_contain_text(
        f"{report['receipts']} receipts exported"
    )


def test_a_chain_that_does_not_verify_is_an_alert(lab, visit):
    bundle = lab.operator.call("mhs.evidence.export")
    bundle["receipts"][2]["accepted_at"] = "2020-01-01T00:00:00.000Z"

    def verify_the_edited_copy(route):
        request = route.request.post_data_json
        if isinstance(request, dict) and request["method"] == "mhs.evidence.verify":
            request["params"] = {"bundle": bundle}
        route.fallback(post_data=json.dumps(request))

    page = visit("evidence")
    page.route("**/mhs/v1/rpc", verify_the_edited_copy)
    button(page, "Verify").click()
    expect(page.get_by_role("alert")).to_contain_text("The chain does not verify.#3:")
    page.unroute_all(behavior="wait")


def test_a_token_and_a_grant_are_issued_and_taken_back(lab, visit):
    page = visit("access")
    page.get_by_text("Issue a token").click()
    field(form(page, "Issue a token"), "Principal").fill("agent:night")
    button(page, "Issue token").click()
    night = Caller(lab.url, page.locator(".secret").inner_text())
    assert night.call("mhs.devices.list")["devices"] == []

    page.get_by_text("Add a grant").click()
    for label, text in [("Id", "night"), ("Principal", "agent:night"), ("Device", "b1/thermo")]:
        field(form(page, "Add a grant"), label).fill(text)
    button(page, "Add grant").click()
    expect(card(page, "Grants")).to_contain_text("matches 1 device")
    theirs = visit(caller=night)
    expect(card(theirs, "Benches").get_by_role("link")).to_contain_text(["thermo simulated"])
    expect(card(theirs, "Benches").get_by_role("link")).to_have_count(1)

    button(page, "Remove the grant night").click()
    button(page, "Remove").click()
    expect(card(theirs, "Benches").get_by_role("link")).to_have_count(0)
    button(page, "Revoke the token of agent:night").click()
    button(page, "Revoke").click()
    expect(card(page, "Tokens").get_by_role("row", name="agent:night")).to_contain_text("Revoked")
    expect(form(theirs, "Sign in")).to_be_visible()
    expect(theirs.get_by_role("alert")).to_contain_text("MHS.AUTH.")


def test_a_lease_is_broken(lab, visit):
    session, stage = lab.agent.session("b1/stage"), [device_id("b1/stage")]
    lab.agent.call("x-fabric.leases.acquire", session_id=session, device_ids=stage, ttl_s=600)
    page = visit()
    expect(group(page, "b1").get_by_role("link", name="stage")).to_contain_text("Leased")
    go(page, "Access")
    button(page, "Break the lease of agent:demo").click()
    field(page, "Reason").fill("gone home")
    button(page, "Break").click()
    expect(card(page, "Leases")).to_contain_text("No device is leased")
    assert lab.operator.call("x-fabric.leases.list")["leases"] == []


def test_a_viewer_sees_and_stops_but_changes_nothing_else(lab, visit):
    page = visit("device/b1/register", lab.viewer)
    expect(group(page, "value")).to_be_visible()
    expect(card(page, "Controls")).to_contain_text("You may not use Settings: no grant matches")
    expect(button(page, "Apply")).to_have_count(0)
    go(page, "Inbox")
    expect(page.get_by_role("main")).to_contain_text("Only an operator approves")
    go(page, "Access")
    expect(card(page, "Grants")).to_contain_text("service:viewer")
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    expect(card(page, "Tokens")).to_have_count(0)

    button(page, "Stop facility").click()
    go(page, "Overview")
    expect(headline(page)).to_have_text("14 devices are stopped")
    expect(card(page, "Stops")).to_contain_text("You may not reset these")
    expect(button(page, "Reset…")).to_have_count(0)
    assert len(lab.operator.latched()) == 14
    lab.operator.reset_all()
