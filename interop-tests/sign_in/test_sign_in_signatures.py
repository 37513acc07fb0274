"""People whom `oidc-provider` vouches for approve and sign, each time with a fresh sign-in."""

import contextlib
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from signing_in import PATIENCE_S, REGISTER, Caller, Refused, eventually, refusal

LASER = "mhs://demo/b1/laser"


def awaited(act):
    """The id of the approval that the call waits for."""
    with pytest.raises(Refused, match="APPROVAL_REQUIRED") as waiting:
        act()
    return waiting.value.args[1]["details"]["approval_id"]


def ask(caller):
    """Asks to set the laser. Gives the approval's id, and a way to collect the permit."""
    session = caller.call("mhs.session.open", device_ids=[LASER], ttl_s=600)["session_id"]
    params = {"capability_id": "cap.optics.set_power.v1", "input": {"power": 5}}

    def collect():
        return caller.call("mhs.safety.permit", session_id=session, device_id=LASER, **params)

    return awaited(collect), collect


def decide(caller, approval, *, approve=True):
    """The reason why it is refused, if it is."""
    params = {"approval_id": approval, "approve": approve}
    refused = refusal(lambda: caller.call("x-fabric.approvals.decide", **params))
    return refused and refused.reason


def set_by_two(lab, **settings):
    def change():
        return lab.operator.call("x-fabric.settings.set", **settings)

    assert decide(lab.holder("second-operator"), awaited(change)) is None
    change()


@contextlib.contextmanager
def fresh_sign_ins(lab):
    lab.operator.call("x-fabric.settings.set", fresh_sign_in=True)
    try:
        yield
    finally:
        set_by_two(lab)


def next_second():
    """The provider dates a sign-in in whole seconds."""
    now = int(time.time())
    eventually(lambda: int(time.time()) > now)


def test_accounts_are_people_and_the_tokens_that_they_issue_are_not(lab, provider):
    logins = [provider.new_account("admins") for _ in range(2)]
    first, second = map(lab.sign_in, logins)
    double = {"id": "operator:double", "kind": "operator"}
    double = Caller(lab.url, first.call("x-fabric.tokens.create", principal=double)["token"])
    approval, collect = ask(first)
    for same in [lab.sign_in(logins[0]), double, lab.operator]:
        assert decide(same, approval) == "own_request"
    assert decide(second, approval) is None
    assert collect()["approvals"][0]["principal"] == second.principal()["id"]

    # Once two people have said which account is the operator's, it is nobody else's.
    own = {"issuer": provider.issuer, "subject": logins[0]}
    set_by_two(lab, operator_accounts={"operator:local": own})
    assert decide(lab.operator, ask(second)[0]) is None
    approval, _ = ask(first)
    assert decide(lab.operator, approval) == "own_request"
    assert decide(lab.operator, approval, approve=False) is None
    lab.operator.call("x-fabric.settings.set")


def test_each_signature_on_the_command_line_takes_a_sign_in(lab, provider, terminal, tmp_path):
    login, agent = provider.new_account("admins"), lab.holder("agent")
    person = terminal.json("login", "-e", lab.url, login=login)["principal"]["id"]
    terminal.json("write", "b1/register", "value=1", f"--label=run={login}")
    with fresh_sign_ins(lab):
        approval, collect = ask(agent)
        assert decide(lab.operator, approval) == "sign_in_required"
        # Whoever runs a member could sign as anybody.
        invitation = awaited(
            lambda: lab.operator.call("x-fabric.join_tokens.create", role="control", name="c9")
        )
        assert decide(lab.operator, invitation, approve=False) is None
        assert terminal.json("approvals", "approve", approval, login=login)["state"] == "approved"
        (receipt,) = lab.acts_of(person, "approval_decided")
        assert collect()["approvals"][0]["evidence_ref"] == receipt["receipt_id"]
        approved = receipt["x-vendor"]["fabric"]["input"]["signature"]
        assert (approved["name"], approved["meaning"]) == (f"Test {login}", "approval")
        assert approved["signed_in_at"] <= approved["at"]

        # That sign-in is spent, so the command asks for another.
        next_second()
        signed = terminal.json("sign", f"--label=run={login}", "--as=review", login=login)
        assert signed["signature"]["signed_in_at"] > approved["signed_in_at"]

    record = str(tmp_path / "record.jsonl")
    terminal.json("evidence", "export", "--out", record)
    verified = terminal.json("evidence", "verify", record, "--trust", lab.layout["ca_file"])
    assert signed in verified["signatures"]


def test_the_console_asks_for_a_sign_in_to_approve_and_to_sign(lab, provider):
    login, agent = provider.new_account("admins"), lab.holder("agent")
    person = lab.sign_in(login, fresh=True)
    labelled = {"x-fabric": {"labels": {"run": login}}}
    session = agent.call("mhs.session.open", device_ids=[REGISTER], **labelled)["session_id"]
    agent.write(session, "to be signed")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with fresh_sign_ins(lab), sync_playwright() as playwright:
        assert decide(person, ask(agent)[0]) is None
        approval, collect = ask(agent)
        assert decide(person, approval) == "fresh_sign_in_required"

        context = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_context()
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()

        def press_and_sign_in(button):
            next_second()
            with context.expect_page() as pop_up:
                page.get_by_role("button", name=button, exact=True).click()
            pop_up.value.get_by_label("Account").fill(login)
            pop_up.value.get_by_role("button", name="Continue").click()

        page.goto(f"{lab.url}/#token={person.token}")
        page.get_by_role("link", name="Inbox").first.click()
        press_and_sign_in("Approve")
        expect(page.get_by_text("You approved")).to_be_visible()
        assert collect()["permit_id"]

        page.goto(f"{lab.url}/#/run?label=run={login}")
        page.get_by_label("Meaning").select_option("authorship")
        press_and_sign_in("Sign")
        row = page.get_by_role("region", name="Signatures").get_by_role("row").last
        for shown in [f"Test {login}", "Authorship", "1 receipt", "Unchanged"]:
            expect(row).to_contain_text(shown)
