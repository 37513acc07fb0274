"""Plans: their questions in the inbox, and their way from a file to a table."""

import os
import subprocess

import pytest
from console_lab import DOSE, Refused, device_id, eventually
from console_pages import button, card, field, form, go, headline
from playwright.sync_api import expect

GROUP = "desk"
PUMP = "cap.actuation.pump.v1"

SWEEP = """
version = 1
name = "sweep"
revision = "1"
inputs = { top = 40 }

[[step]]
name = "points"
run = "point"
for = { name = "level", from = 0, to = "${inputs.top}", points = 5 }

[[routine.point]]
name = "set"
device = "b1/psu"
write = { voltage = "${level}" }

[[routine.point]]
name = "look"
device = "b1/psu"
read = true

[[routine.point]]
name = "breather"
if = "points.pass == 3"
person = "Check the load."
"""


def submit(lab, name, *steps):
    plan = {"version": 1, "name": name, "revision": "1", "on_failure": "ask", "step": steps}
    run = lab.agent.act("mhs.composition.run", lab.agent.session(), plan=plan, deadline_ms=1)
    return run["command_id"]


def shown(lab, plan_id):
    return lab.operator.call("x-fabric.plans.get", plan_id=plan_id)


def cut_short(lab, name, **undo):
    """Submits a plan of one slow dose, and cancels that at its bench once it is pumping."""
    slow = {"volume": 900, "flow_rate": 1, "direction": "forward"}
    plan_id = submit(lab, name, dict(name="dose", device="b1/pump", call=PUMP, input=slow, **undo))
    eventually(lambda: lab.operator.state("b1/pump")["running"])
    command_id = shown(lab, plan_id)["steps"][0]["command_id"]
    dose = lab.agent.call(
        "x-fabric.commands.get", device_id=device_id("b1/pump"), command_id=command_id
    )
    cancel = {"operation_id": dose["operation_id"], "deadline_ms": 60_000}
    lab.operator.call("mhs.operations.cancel", session_id=lab.operator.session("b1/pump"), **cancel)
    return plan_id


def answer(item, label):
    field(item, "Reason").fill("looked at the syringe")
    button(item, label).click()


def test_a_question_about_an_undo_shows_what_would_be_sent(lab, visit):
    back = {"volume": 900, "flow_rate": 1000, "direction": "reverse"}
    plan_id = cut_short(lab, "rinse", undo={"call": PUMP, "input": back})
    doses = lab.operator.state("b1/pump")["doses"]
    page = visit("inbox")
    item = page.get_by_role("article", name="Plan rinse")
    expect(item).to_contain_text("The step dose did not complete")
    expect(form(item, "Answer")).to_contain_text('direction "reverse"')
    answer(item, "Undo")

    expect(item).to_contain_text("Should the undo of the step dose be sent?")
    expect(item).to_contain_text('direction "reverse"')
    expect(item).to_contain_text("volume 900 µL")
    expect(item).to_contain_text("Done so fardispensed_volume")
    expect(item).not_to_contain_text("Runs the step again")
    expect(form(item, "Answer").get_by_role("button")).to_have_text(
        ["Send the undo", "Leave it", "Halt"]
    )
    answer(item, "Leave it")
    expect(card(page, "Plans that you answered")).to_contain_text("not undone: dose")
    assert eventually(lambda: shown(lab, plan_id)["ended_at"])
    assert lab.operator.state("b1/pump")["doses"] == doses


def test_undo_says_what_it_cannot_undo_and_how_the_plan_ended(lab, visit):
    cut_short(lab, "fill")
    page = visit("inbox")
    item = page.get_by_role("article", name="Plan fill")
    expect(item).to_contain_text(
        "Undoes nothing, and ends the plan as failed. It cannot undo dose."
    )
    answer(item, "Undo")
    ended = card(page, "Plans that you answered")
    expect(ended).to_contain_text("Failed")
    expect(ended).to_contain_text("not undone: dose")
    expect(page.locator(".notice.good")).to_have_count(0)


def test_a_plans_unknown_dose_has_one_card_which_knows_the_finding(lab, visit):
    lab.agent.lose_next_reply("b2/pump")
    plan_id = submit(
        lab, "spike", {"name": "dose", "device": "b2/pump", "call": PUMP, "input": DOSE}
    )
    page = visit("inbox")
    item = page.get_by_role("article", name="Plan spike")
    expect(item).to_contain_text("You attest that the step took effect")
    expect(page.get_by_role("navigation")).to_contain_text("Inbox 1")
    expect(card(page, "Unknown outcomes")).to_contain_text("The plan below asks")
    expect(page.get_by_role("article")).to_have_count(1)

    dose = {"command_id": shown(lab, plan_id)["question"]["command_id"], "applied": False}
    lab.operator.call(
        "x-fabric.commands.resolve", device_id=device_id("b2/pump"), reason="it is dry", **dose
    )
    expect(item).to_contain_text("operator:local found that the command did not take effect")
    expect(item).not_to_contain_text("You attest")
    expect(button(item, "Continue")).to_have_count(0)
    # A page that has yet to hear of the finding cannot skip the step by accident either.
    late = {"plan_id": plan_id, "question": 1, "decision": "continue", "reason": "it is full"}
    with pytest.raises(Refused, match="step_not_completed"):
        lab.operator.call("x-fabric.plans.decide", **late)
    answer(item, "Retry")
    expect(card(page, "Plans that you answered")).to_contain_text("Completed")


def test_breaking_a_plans_lease_names_the_plan_and_says_that_it_ends(lab, visit):
    note = {"name": "note", "device": "b2/register", "write": {"value": 1}}
    submit(lab, "soak", note, {"name": "wait", "delay_ms": 3_600_000})
    page = visit("access")
    expect(card(page, "Leases")).to_contain_text("The plan soak")
    button(page, "Break the lease of the plan soak").click()
    expect(card(page, "Leases")).to_contain_text("The plan soak ends at once")
    field(page, "Reason").fill("needed for a class")
    button(page, "Break").click()
    expect(card(page, "Leases")).to_contain_text("No device is leased")
    go(page, "Plans")
    card(page, "Ended lately").get_by_role("link", name="soak").click()
    expect(card(page, "Progress")).to_contain_text("lease was broken")


def test_a_plan_is_paused_resumed_and_cancelled_by_its_owner(lab, visit):
    plan_id = submit(lab, "idle", {"name": "tick", "delay_ms": 100, "times": 10_000})
    page = visit(f"plan/{plan_id}", lab.agent)
    button(page, "Pause").click()
    expect(card(page, "Progress")).to_contain_text("Paused by agent:demo")
    button(page, "Resume").click()
    button(page, "Cancel the plan idle").click()
    field(page, "Reason (optional)").fill("wrong sample")
    button(page, "Yes, cancel it").click()
    expect(card(page, "Progress")).to_contain_text("cancelled by agent:demo")
    assert eventually(lambda: shown(lab, plan_id)["state"] == "cancelled")


def test_a_plan_is_checked_run_followed_and_downloaded(lab, visit, tmp_path):
    page = visit("plans")
    page.get_by_role("link", name="New plan").click()
    text, report = page.get_by_label("Its text"), card(page, "Preflight")
    text.fill(SWEEP.replace("read = true", "reed = true"))
    button(page, "Preflight").click()
    expect(page.get_by_role("alert")).to_contain_text("line 20")

    # As an editor on Windows saves it.
    (tmp_path / "sweep.toml").write_text(SWEEP, encoding="utf-8-sig", newline="\r\n")
    page.get_by_label("Open a file").set_input_files(tmp_path / "sweep.toml")
    expect(text).to_have_value(SWEEP)
    button(page, "Preflight").click()
    expect(report).to_contain_text("above the limit of 12 V")
    expect(report.get_by_role("button")).to_have_count(0)
    field(page, "top").fill("1")
    button(page, "Preflight").click()
    expect(report).to_contain_text("No problem")
    # A report is of what was checked, and goes with any change.
    field(page, "Labels (optional)").fill("sample=A7")
    expect(report.get_by_role("button")).to_have_count(0)
    button(page, "Preflight").click()
    button(page, "Run sweep").click()

    expect(headline(page)).to_have_text("sweep")
    plot = card(page, "Data").get_by_role("img").first
    expect(plot).to_have_accessible_name("look.voltage against level, 3 points")
    with page.expect_download() as download:
        button(page, "Download CSV").click()
    assert download.value.suggested_filename.endswith("-partial.csv")
    button(page, "I have done it").click()
    expect(card(page, "Progress")).to_contain_text("It ran to its end")
    expect(plot).to_have_accessible_name("look.voltage against level, 5 points")
    expect(card(page, "Data").locator("figcaption").first).to_contain_text("1 V at 1")

    plan_id = page.url.rsplit("/", 1)[1]
    with page.expect_download() as download:
        button(page, "Download CSV").click()
    assert download.value.suggested_filename == f"sweep-{plan_id}.csv"
    argv = [os.environ["LABFABRIC"], "data", "--plan", plan_id, "--out", tmp_path / "cli.csv"]
    argv += ["--endpoint", lab.url, "--token-file", lab.layout["token_files"]["operator"]]
    subprocess.run(argv, capture_output=True, timeout=60, check=True)
    assert download.value.path().read_bytes() == (tmp_path / "cli.csv").read_bytes()


def test_a_run_is_found_by_its_label_and_plotted(lab, visit):
    session = lab.agent.session("b1/register", batch="R&D 7")
    for value in (3, 1, 2):
        lab.agent.act("mhs.resource.write", session, resource_id="main", patch={"value": value})
        lab.agent.call(
            "mhs.resource.read", session_id=session, resource_id="main", deadline_ms=60_000
        )
    page = visit("runs")
    field(page, "Filter").fill("r&d")
    expect(page.get_by_role("row")).to_have_count(2)
    page.get_by_role("link", name="batch=R&D 7").click()
    expect(card(page, "Data")).to_contain_text("3 rows")
    expect(card(page, "Data").get_by_role("img")).to_have_accessible_name(
        "b1/register.value against b1/register.set.value, 3 points"
    )
    page.go_back()
    expect(field(page, "Filter")).to_have_value("r&d")
