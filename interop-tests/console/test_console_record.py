"""Approvals, what receipts say, mistyped names, alarms and history."""

import re
from pathlib import Path

import pytest
from console_lab import DOSE, Caller, Lab, Refused, device_id, eventually
from console_pages import button, card, field, form, go, group, tile
from playwright.sync_api import expect

GROUP = "desk"
PUMP = "cap.actuation.pump.v1"
SET_POWER = "cap.optics.set_power.v1"


def ask_for_light(lab, power):
    """Asks as the agent. It gives the approval's id, and a function that fires once approved."""
    session = lab.agent.session("b1/laser")
    wish = {"capability_id": SET_POWER, "input": {"power": power}}
    with pytest.raises(Refused, match="APPROVAL_REQUIRED"):
        lab.agent.call("mhs.safety.permit", session_id=session, **wish)

    def fire():
        permit = lab.agent.call("mhs.safety.permit", session_id=session, **wish)
        return lab.agent.act("mhs.command", session, permit_id=permit["permit_id"], **wish)

    (approval,) = lab.operator.call("x-fabric.approvals.list")["approvals"]
    return approval["approval_id"], fire


def approve_as_second(lab, approval_id):
    token = Path(lab.layout["token_files"]["second-operator"]).read_text().strip()
    decision = {"approval_id": approval_id, "approve": True, "reason": "goggles are on"}
    Caller(lab.url, token).call("x-fabric.approvals.decide", **decision)


def test_a_denial_that_came_second_is_told_until_it_is_dismissed(lab, visit):
    approval_id, fire = ask_for_light(lab, 21)

    def overtake(route):
        if "approvals.decide" in route.request.post_data:
            approve_as_second(lab, approval_id)
            fire()
        route.fallback()

    page = visit("inbox")
    page.route("**/mhs/v1/rpc", overtake)
    button(page, "Deny").click()
    expect(card(page, "Approvals")).to_contain_text("No request waits")
    notices = card(page, "Notices")
    expect(notices).to_contain_text("Your denial did not count: Set power on b1/laser")
    page.unroute_all(behavior="wait")
    notices.get_by_role("link", name="b1/laser").click()
    expect(group(page, "power")).to_contain_text("21 mW")
    expect(notices).to_contain_text("operator:second approved it")
    button(notices, "Dismiss").click()
    expect(notices.get_by_role("alert")).to_have_count(0)

    # The card may also go while the reason is being written, or just before the press.
    go(page, "Inbox")
    for power, attend in [
        (22, lambda: field(page, "Reason (optional)").fill("the door is op")),
        (23, button(page, "Deny").hover),
    ]:
        approval_id, _ = ask_for_light(lab, power)
        attend()
        approve_as_second(lab, approval_id)
        expect(notices).to_contain_text("closed before you had decided")
        button(notices, "Dismiss").click()


def test_an_agent_needs_a_responsible_person_and_an_approval_for_r3_hardware(
    lab, tmp_path, open_page
):
    # The other facility's simulated supply stands in for a real one.
    address = re.search('"(tcp://.*)"', Path(lab.processes["b2"]["dir"], "bench.toml").read_text())
    profile = (Path(__file__).parents[2] / "drivers/profiles/psu.toml").read_text()
    profile = profile.replace('name = "psu"', 'name = "mains"').replace('"R1"', '"R3"')
    (tmp_path / "mains.toml").write_text(profile.replace("[stop]", '[stop]\nphysical = "the door"'))
    with Lab.up(tmp_path / "lab", f"--attach={tmp_path}/mains.toml={address[1]}", benches=1) as own:
        grant = {"id": "mains", "principal": "agent:demo", "device": "b1/mains", "capability": "*"}
        own.operator.call("x-fabric.grants.add", ops=["read", "write"], effect="allow", **grant)
        page = open_page(f"{own.url}/#token={own.operator.token}")
        go(page, "Inbox")
        item = page.get_by_role("article")
        with pytest.raises(Refused, match="APPROVAL_REQUIRED"):
            own.agent.session("b1/mains")
        expect(item).to_contain_text("responsible")
        expect(item).to_contain_text("hardware risk R3")
        button(item, "Approve").click()
        expect(item).to_have_count(0)

        session = own.agent.session("b1/mains")
        wish = {"capability_id": "cap.device.configure.v1", "input": {"voltage": 0.5}}
        with pytest.raises(Refused, match="APPROVAL_REQUIRED"):
            own.agent.call("mhs.safety.permit", session_id=session, **wish)
        expect(item).to_contain_text("voltage 0.5 V")
        expect(item).to_contain_text("hardware risk R3")
        button(item, "Approve").click()
        expect(item).to_have_count(0)
        permit = own.agent.call("mhs.safety.permit", session_id=session, **wish)["permit_id"]
        receipt = own.agent.act("mhs.command", session, permit_id=permit, **wish)
        assert receipt["status"] == "completed"
        assert [it["principal"] for it in receipt["approvals"]] == ["operator:local"]
        page.close()


def test_receipts_have_units_zones_subjects_and_who_intervened_when_and_why(lab, visit):
    approval_id, fire = ask_for_light(lab, 20)
    approve_as_second(lab, approval_id)
    fire()
    lab.agent.lose_next_reply("b1/pump")
    unknown = lab.agent.command("b1/pump", PUMP, **DOSE)
    command = {"device_id": unknown["device_id"], "command_id": unknown["command_id"]}
    lab.operator.call("x-fabric.commands.resolve", applied=True, reason="weighed it", **command)
    slow = {"capability_id": PUMP, "input": DOSE | {"flow_rate": 1, "volume": 77}}
    dose = lab.agent.act("mhs.command", lab.agent.session("b2/pump"), deadline_ms=500, **slow)
    cancel = {"operation_id": dose["operation_id"], "x-fabric": {"reason": "it leaks"}}
    session = lab.operator.session("b2/pump")
    lab.operator.call("mhs.operations.cancel", session_id=session, deadline_ms=60_000, **cancel)
    eventually(lambda: lab.operator.receipts("b2/pump")[0]["status"] == "cancelled")
    principal = {"id": "human:visitor", "kind": "human"}
    token_id = lab.operator.call("x-fabric.tokens.create", principal=principal)["token_id"]
    grant = {"id": "tour", "principal": "human:visitor", "device": "b1/*", "capability": "*"}
    lab.operator.call("x-fabric.grants.add", ops=["read"], effect="allow", **grant)
    lab.operator.call("x-fabric.tokens.revoke", token_id=token_id, reason="has left")

    page = visit("evidence", timezone_id="Asia/Kolkata")
    when = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC\+5:30"

    def row(text):
        return page.get_by_role("row").filter(has_text=text).first

    expect(row("Token created")).to_contain_text("for human:visitor, as human")
    expect(row("Grant added")).to_contain_text("tour: allow for human:visitor to read on b1/*")
    expect(row("Token revoked")).to_contain_text(
        re.compile(f'{when}.*of human:visitor.*"has left"')
    )
    for text, verb, by, reason, value in [
        ("Set power power 20 mW", "Approved", "operator:second", "goggles are on", "power 20 mW"),
        ("Outcome of an earlier pump", "Resolved", "operator:local", "weighed it", "volume 5 µL"),
        ("volume 77 µL", "Cancelled", "operator:local", "it leaks", "volume 77 µL"),
    ]:
        expect(row(text)).to_contain_text(f"{verb} by {by}")
        row(text).get_by_role("link").first.click()
        account = card(page, "What happened")
        expect(account).to_contain_text(re.compile(f'{verb} by{by} at {when}"{reason}"'))
        expect(account).to_contain_text(value)
        page.go_back()


def test_back_returns_to_the_same_page_of_results(lab, visit):
    session = lab.agent.session("b2/register", page="2")
    for value in range(52):
        lab.agent.act("mhs.resource.write", session, resource_id="main", patch={"value": value})
    page = visit("evidence?label=page=2")
    rows = card(page, "Receipts").locator("tbody tr")
    expect(rows).to_have_count(50)
    button(page, "Older").click()
    expect(rows).to_have_count(2)
    rows.last.get_by_role("link").first.click()
    expect(card(page, "What happened")).to_contain_text("value 0")
    page.go_back()
    expect(rows).to_have_count(2)
    button(page, "Newer").click()
    expect(rows).to_have_count(50)


def test_mistyped_names_are_pointed_out(lab, visit):
    page = visit("access")
    page.get_by_text("Issue a token").click()
    issue = form(page, "Issue a token")
    field(issue, "Principal").fill("operator:day")
    button(page, "Issue token").click()
    expect(issue.get_by_role("alert")).to_contain_text("says operator, but the kind is agent")
    field(issue, "Principal").fill("human:night")
    expect(issue.get_by_role("alert")).to_have_count(0)
    field(issue, "Kind").select_option(label="Human")
    button(page, "Issue token").click()
    expect(card(page, "Tokens").get_by_role("row", name="human:night")).to_be_visible()
    expect(card(page, "Tokens").get_by_role("row", name="operator:day")).to_have_count(0)

    page.get_by_text("Add a grant").click()
    grant = form(page, "Add a grant")
    for label, text in [("Id", "slip"), ("Principal", "night"), ("Device", "b1/laser")]:
        field(grant, label).fill(text)
    button(page, "Add grant").click()
    expect(grant).to_contain_text("had no effect.No token has been issued to night. Did you mean")
    expect(grant).to_contain_text("human:night?")
    button(page, "Remove the grant slip").click()
    button(page, "Remove").click()
    expect(grant).not_to_contain_text("had no effect")

    go(page, "Evidence")
    field(page, "Device").fill("b1/lasr")
    button(page, "Search").click()
    expect(card(page, "Receipts")).to_contain_text("Did you mean b1/laser?")


def alarm(lab, name):
    (found,) = (
        it for it in lab.operator.call("x-fabric.alarms.list")["alarms"] if it["id"] == name
    )
    return found


def test_an_alarm_is_added_acknowledged_shelved_and_removed(lab, visit):
    lab.agent.write_register("b1", {"value": 0})
    page = visit("alarms")
    page.get_by_text("Add an alarm").click()
    field(page, "Device").select_option(label="b1/register")
    field(page, "Field").select_option(label="value")
    field(page, "Name").fill("too-high")
    field(page, "Above").fill("10")
    button(page, "Add alarm").click()
    expect(card(page, "Watched")).to_contain_text("Raised when value is above 10")

    lab.agent.write_register("b1", {"value": 11})
    expect(card(page, "Raised")).to_contain_text("too-highActive")
    theirs = visit("overview", lab.viewer)
    theirs.get_by_label("Only alarms").check()
    expect(tile(theirs, "b1/register")).to_contain_text("Alarm")
    tile(theirs, "b1/register").click()
    expect(theirs.get_by_role("navigation")).to_contain_text(re.compile(r"Alarms \d"))
    theirs.get_by_role("link", name="See the alarms").click()
    expect(card(theirs, "Raised")).to_contain_text("too-high")
    expect(card(theirs, "Raised").get_by_role("button")).to_have_count(0)

    def act(verb, reason):
        button(page, f"{verb} too-high").click()
        field(page, "Reason").fill(reason)
        button(page, verb).click()

    act("Acknowledge", "it is a test")
    expect(card(page, "Raised")).to_contain_text("Acknowledged by operator:local")
    act("Shelve", "until lunch")
    expect(card(page, "Shelved")).to_contain_text('by operator:local: "until lunch"')
    shelved = alarm(lab, "too-high")
    assert (shelved["state"], shelved["shelved"]["suspends_action"]) == ("acknowledged", False)
    act("Unshelve", "back")
    expect(card(page, "Raised")).to_contain_text("too-high")
    button(page, "Remove too-high").click()
    button(page, "Remove").click()
    expect(page.get_by_role("listitem", name="too-high")).to_have_count(0)


def test_history_shows_fields_together_with_gaps_limits_commands_and_alarms(lab, visit):
    psu = {"device_id": device_id("b2/psu"), "field": "voltage"}
    since = lab.operator.call("mhs.hello")["time"]["now"]

    def latest_quality():
        samples = lab.operator.call("x-fabric.history.query", since=since, **psu)["samples"]
        return samples[-1]["quality"] if samples else None

    lab.operator.call("x-fabric.alarms.set", id="over", max=1, no_data_ms=600_000, **psu)
    session = lab.agent.session("b2/psu")
    lab.agent.act("mhs.resource.write", session, resource_id="output", patch={"voltage": 1.5})
    eventually(lambda: alarm(lab, "over")["state"] == "active" and latest_quality() == "GOOD")
    with lab.frozen("instruments"):
        eventually(lambda: latest_quality() == "BAD")
    eventually(lambda: latest_quality() == "GOOD")

    page = visit("alarms")
    page.get_by_role("listitem", name="over").get_by_role("link", name="History").click()
    button(page, "5 min").click()
    plot = page.get_by_role("figure", name="b2/psu voltage")
    expect(plot).to_contain_text("1.5 V")
    for marked in (r"\d commands?", "1 alarm", r"\d gaps?", "alarm over 1 V", "limit 12 V"):
        expect(plot).to_contain_text(re.compile(marked))
    expect(card(page, "Commands and alarms")).to_contain_text("Alarm raised")

    field(page, "Device").select_option(label="b1/psu")
    button(group(page, "Fields"), "voltage").click()
    expect(page.get_by_role("figure", name="b2/psu voltage, b1/psu voltage")).to_be_visible()

    area = plot.locator(".u-over").bounding_box()
    page.mouse.move(area["x"] + 20, area["y"] + 50)
    page.mouse.down()
    page.mouse.move(area["x"] + 200, area["y"] + 50, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile("since=.*until="))
    button(page, "Other…").click()
    field(page, "From").fill("2020-01-01T00:00")
    field(page, "Until").fill("2020-01-02T00:00")
    button(page, "Show").click()
    expect(plot).to_contain_text("no sample")
    expect(plot).not_to_contain_text("1 alarm")
    lab.operator.call("x-fabric.alarms.remove", id="over")
