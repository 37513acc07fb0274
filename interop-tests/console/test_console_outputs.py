"""What is on, what a person's own command leaves on, and switching off."""

from console_lab import device_id, eventually
from console_pages import apply, button, card, field, form, go, tile
from playwright.sync_api import expect

GROUP = "console_duty"


def output_of(lab, path):
    return lab.operator.status(path)["output"]


def switch_on(page):
    apply(page, enabled=True)
    expect(form(page, "Settings")).to_contain_text("Completed enabled true")


def test_what_a_person_sets_is_left_on_at_once_and_shown_until_it_is_made_safe(lab, visit):
    page = visit("device/b1/psu")
    expect(card(page, "Output")).to_contain_text("Off.")
    switch_on(page)
    # No session owns it, so a computer that goes to sleep now changes nothing.
    assert output_of(lab, "b1/psu")["state"] == "left_on"
    expect(card(page, "Output")).to_contain_text("left on by operator:local")
    page.close()

    page = visit()
    expect(card(page, "What is on")).to_contain_text("b1/psu On since")
    expect(tile(page, "b1/psu")).to_contain_text("Onoperator:local")
    card(page, "What is on").get_by_role("link", name="b1/psu").click()
    button(page, "Go to safe state").click()
    expect(card(page, "Output")).to_contain_text("Off.")
    assert lab.operator.state("b1/psu")["enabled"] is False and not lab.operator.latched()
    go(page, "Overview")
    expect(card(page, "What is on")).to_contain_text("Nothing.")


def test_a_command_whose_close_is_lost_says_that_it_may_not_stay_on(lab, visit):
    page = visit("device/b2/psu")

    def lose_closes(route):
        route.abort() if "mhs.session.close" in route.request.post_data else route.continue_()

    page.route("**/mhs/v1/rpc", lose_closes)
    switch_on(page)
    expect(form(page, "Settings")).to_contain_text("It may not stay on")
    expect(card(page, "Output")).to_contain_text("It goes off in")
    button(page, "Go to safe state").click()
    expect(card(page, "Output")).to_contain_text("Off.")
    assert output_of(lab, "b2/psu") is None


def test_a_plan_keeps_its_output_on_with_no_countdown(lab, visit):
    steps = [
        {"name": "on", "device": "b2/psu", "write": {"enabled": True}},
        {"name": "soak", "delay_ms": 3_600_000},
    ]
    plan = {"version": 1, "name": "soak", "revision": "1", "step": steps}
    run = lab.agent.act("mhs.composition.run", lab.agent.session(), plan=plan, deadline_ms=1)
    page = visit("device/b2/psu")
    expect(card(page, "Output")).to_contain_text("stays on at least until the plan ends")
    expect(card(page, "Output")).not_to_contain_text("goes off in")
    lab.agent.call("x-fabric.plans.cancel", plan_id=run["command_id"])
    expect(card(page, "Output")).to_contain_text("Off.")


def test_a_safe_state_that_is_not_confirmed_needs_attention(lab, visit):
    on = {"resource_id": "output", "patch": {"enabled": True}}
    lab.agent.act("mhs.resource.write", lab.agent.session("b1/psu"), **on)
    page = visit("device/b1/psu")
    expect(card(page, "Output")).to_contain_text("owned by agent:demo")
    with lab.frozen("instruments"):
        button(page, "Go to safe state").click()
        expect(card(page, "Output")).to_contain_text("was ordered off, which is NOT confirmed")
        go(page, "Overview")
        expect(card(page, "Needs attention")).to_contain_text("MAY STILL BE ON")
    expect(card(page, "What is on")).to_contain_text("Nothing.")


def test_a_device_is_disarmed_and_locked_out_and_its_refusals_go_when_that_ends(lab, visit):
    def change(verb, subject, reason):
        button(custody, f"{verb} {subject}").click()
        field(custody, "Reason").fill(reason)
        button(custody, verb).click()

    page = visit("device/b2/psu")
    custody, settings = card(page, "Arming and lockout"), form(page, "Settings")
    switch_on(page)
    change("Disarm", "b2/psu", "new leads")
    expect(custody).to_contain_text("Not armed by operator:local")
    expect(card(page, "Output")).to_contain_text("Off.")
    expect(settings).not_to_contain_text("Completed")
    apply(page, enabled=True)
    expect(settings.get_by_role("alert")).to_contain_text("new leads")

    change("Lock out", "b2/psu", "hands inside")
    expect(custody).to_contain_text("hands inside")
    expect(button(custody, "Arm b2/psu")).to_have_count(0)
    assert [it["by"] for it in lab.operator.status("b2/psu")["lockouts"]] == ["operator:local"]
    change("Lift", "the lock of operator:local", "done")
    change("Arm", "b2/psu", "checked")
    expect(custody).to_contain_text("Armed by operator:local")
    expect(settings.get_by_role("alert")).to_have_count(0)
    status = lab.operator.status("b2/psu")
    assert status["armed"] and not status["lockouts"]


def test_a_reset_shows_every_stop_and_releases_none_that_came_after(lab, visit):
    def stop(reason):
        lab.agent.call("mhs.safety.estop", device_id=device_id("b1/stage"), reason=reason)

    stop("a drill")
    page = visit()
    button(page, "Reset…").click()
    stop("acid spill")
    button(page, "Reset 1 device").click()
    expect(card(page, "Stops")).to_contain_text("Not reset: b1/stage")
    button(page, "Reset…").click()
    for reason in ("a drill", "acid spill"):
        expect(card(page, "Stops")).to_contain_text(reason)
    button(page, "Reset 1 device").click()
    eventually(lambda: not lab.operator.latched())
