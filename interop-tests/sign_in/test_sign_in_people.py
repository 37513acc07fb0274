"""People sign in with `oidc-provider`: on the command line, in Chromium, and for a long night."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from signing_in import PATIENCE_S, RECHECK_S, REGISTER, Caller, eventually, new_id, refusal

SDK = Path(__file__).parents[2] / "sdk/python/src"
NIGHT = {"version": 1, "name": "night", "revision": "1"}
WAIT = {"name": "wait", "delay_ms": 3_600_000}


def submit(caller, *steps):
    plan = NIGHT | {"step": steps}
    params = {"session_id": caller.session(), "plan": plan, "deadline_ms": 1}
    return caller.call("mhs.composition.run", command_id=new_id(), **params)["command_id"]


def seen_by_python(terminal):
    script = "import labfabric; print(labfabric.connect().call('mhs.hello')['x-fabric']['principal']['id'])"
    environment = terminal.environment | {"PYTHONPATH": str(SDK)}
    return subprocess.check_output(
        [sys.executable, "-c", script], env=environment, text=True
    ).strip()


def plan_state(lab, plan):
    return lab.operator.call("x-fabric.plans.get", plan_id=plan)["state"]


def test_login_remembers_the_facility_for_commands_python_and_mcp(lab, provider, terminal):
    login = provider.new_account("admins")
    principal = terminal.json("login", "-e", ",".join(reversed(lab.urls)), login=login)["principal"]
    assert principal["kind"] == "operator"
    assert terminal.file.stat().st_mode & 0o777 == 0o600
    person = {
        "id": principal["id"],
        "issuer": provider.issuer,
        "subject": login,
        "name": f"Test {login}",
    }

    receipt = terminal.json("write", "b1/register", "label=typed")
    assert receipt["principal"]["x-meta"]["person"] == person
    assert terminal.json("tokens", "list")

    assert seen_by_python(terminal) == principal["id"]

    greeting = {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    write = {
        "name": "mhs__write",
        "arguments": {"device_id": "b1/register", "patch": {"label": "agent"}},
    }
    with terminal.start("mcp") as host:
        for number, (method, params) in enumerate(
            [("initialize", greeting), ("tools/call", write)]
        ):
            request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            print(json.dumps(request), file=host.stdin, flush=True)
            answer = next(it for it in map(json.loads, host.stdout) if it.get("id") == number)
    command = answer["result"]["structuredContent"]["receipt"]["command_id"]
    by = lab.operator.call("x-fabric.commands.get", device_id=REGISTER, command_id=command)[
        "principal"
    ]
    assert (by["kind"], by["x-meta"]) == ("agent", {"authenticated": True, "acts_for": person})

    # The token goes to no address but those that were remembered with it.
    code, said = terminal.run("devices", "-e", lab.layout["benches"][0]["url"])
    assert (code, "no bearer token" in said) == (4, True), said

    token = json.loads(terminal.file.read_text())["token"]
    terminal.json("login", "--fresh", login=login)
    assert json.loads(terminal.file.read_text())["token"] == token
    acts = eventually(lambda: (it := lab.acts_of(principal["id"], "signed_in"))[1:] and it)
    assert any(act["x-vendor"]["fabric"]["input"]["signed_in_at"] for act in acts)

    assert terminal.json("logout") == {"signed_out": True}
    assert not terminal.file.exists()
    assert refusal(Caller(lab.url, token).principal).reason == "signed_out"


def test_login_says_why_it_failed_and_takes_a_token_too(lab, provider, terminal):
    code, said = terminal.run("login", "-e", lab.url, login=provider.new_account("library"))
    assert (code, "is in no group that may use this facility" in said) == (4, True), said
    code, said = terminal.run("login", "-e", lab.url, login="nobody", cancel="yes")
    assert (code, "access_denied" in said) == (4, True), said
    assert not terminal.file.exists()

    terminal.json("login", "-e", lab.url, "--token-file", lab.layout["token_files"]["viewer"])
    assert terminal.json("hello")["x-fabric"]["principal"] == lab.holder("viewer").principal()
    terminal.json("login", "--token-file", lab.layout["token_files"]["operator"])
    code, said = terminal.run("mcp")
    assert (code, "is not lent to an agent" in said) == (2, True), said
    terminal.file.write_text("{")
    code, said = terminal.run("devices")
    assert (code, "is not as `labfabric login` wrote it" in said) == (2, True), said


def test_login_remembers_the_ca(lab, terminal, tmp_path, start):
    new = [
        "openssl",
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
    ]
    ca, api = (
        ["-keyout", f"{it}.key", "-out", f"{it}.pem", "-subj", f"/CN={it}"] for it in ["ca", "api"]
    )
    api += ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1"]
    api += ["-addext", "basicConstraints=CA:FALSE"]
    for own in [[*ca, "-addext", "keyUsage=keyCertSign"], api]:
        subprocess.run(new + own, cwd=tmp_path, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    tls = f"cert={tmp_path}/api.pem,key={tmp_path}/api.key,verify=0"
    proxy = f"OPENSSL-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork,{tls}"
    log = start("proxy", "socat", "-d", "-d", proxy, lab.url.replace("http://", "TCP:"))
    eventually(lambda: "listening on" in log.read_text())

    token = ["--token-file", lab.layout["token_files"]["viewer"]]
    terminal.json(
        "login", "-e", f"https://127.0.0.1:{port}", "--ca-file", f"{tmp_path}/ca.pem", *token
    )
    (tmp_path / "ca.pem").unlink()
    assert terminal.json("devices")
    assert seen_by_python(terminal) == "service:viewer"


def test_a_person_signs_in_to_the_console(lab, provider):
    login, other = provider.new_account("lab", "optics"), provider.new_account("lab")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_context()
        context.set_default_timeout(PATIENCE_S * 1000)
        page, asked = context.new_page(), []
        context.on("request", lambda request: asked.append(request.url))

        def sign_in(page, account):
            page.get_by_label("Account").fill(account)
            page.get_by_role("button", name="Continue").click()

        page.goto(f"{lab.url}/#/device/b1/register")
        page.get_by_role("button", name="Sign in with 127.0.0.1").click()
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_text("access_denied")).to_be_visible()
        page.get_by_role("button", name="Sign in with 127.0.0.1").click()
        sign_in(page, login)
        expect(page.get_by_text(f"Test {login}")).to_be_visible()
        expect(page.get_by_role("heading", name=re.compile("register"), level=1)).to_be_visible()
        assert page.url == f"{lab.url}/#/device/b1/register"
        assert any("code_challenge_method=S256" in url for url in asked)

        token = page.evaluate("sessionStorage.getItem('labfabric.token')")
        again = "window.again = import('/console/provider.js').then((it) => it.signInAgain()).then(() => 'done', String); 0"
        for account, outcome in [(login, "done"), (other, "Error: somebody else signed in")]:
            with context.expect_page() as pop_up:
                page.evaluate(again)
            sign_in(pop_up.value, account)
            assert page.evaluate("window.again") == outcome
        assert Caller(lab.url, token).principal()["person"]["subject"] == login

        # The provider still knows this browser, and must ask the next person all the same.
        page.get_by_role("button", name="Sign out").click()
        page.get_by_role("button", name="Sign in with 127.0.0.1").click()
        expect(page.get_by_label("Account")).to_be_visible()
        assert refusal(Caller(lab.url, token).principal).reason == "signed_out"
        assert not any("lf_" in url for url in asked)


def test_a_code_serves_only_its_own_verifier(lab, provider):
    caller, back = Caller(lab.url, None), {"redirect_uri": f"{lab.url}/"}
    begun = caller.step("authorize", fresh=False, **back)
    code = provider.browse(begun["url"], provider.new_account("lab"))
    for verifier, reason in [("short", "request_malformed"), ("x" * 43, "provider_refused")]:
        redeem = lambda it=verifier: caller.step("redeem", code=code, verifier=it, **back)
        assert refusal(redeem).reason == reason


def test_work_outlasts_the_providers_tokens_and_ends_with_a_group(lab, provider):
    # One test, so that they all wait for the same rechecks.
    groups = {
        "stays": ["lab", "optics"],
        "leaves a plan": ["lab", "optics"],
        "loses optics": ["lab", "optics"],
        "loses lab": ["lab", "optics"],
        "loses admins": ["lab", "admins"],
        "is deleted": ["lab", "optics"],
    }
    logins = {who: provider.new_account(*own) for who, own in groups.items()}
    people = {who: lab.sign_in(login, lab.urls[0]) for who, login in logins.items()}
    sessions = {who: person.session() for who, person in people.items()}
    stays, absent = people["stays"], people["leaves a plan"]
    plan = submit(absent, WAIT)
    absent.step("sign_out")
    host = Caller(lab.url, provider.access_token(logins["is deleted"], lab.audience))
    assert host.session()

    provider.control("account", login=logins["loses optics"], groups=["lab"])
    provider.control("account", login=logins["loses lab"], groups=["optics"])
    provider.control("account", login=logins["loses admins"], groups=["lab"])
    provider.control("account", login=logins["is deleted"], groups=None)

    def has_outlasted_them():
        # Both members ask the provider, which would end the sign-in if both spent one refresh token.
        for url in lab.urls[:2]:
            assert stays.at(url).write(sessions["stays"], "night")["status"] == "completed"
        refreshes = (
            provider.control("account", login=logins[who])["refreshes"]
            for who in ["stays", "leaves a plan"]
        )
        # Each is at least half of `recheck_s` after the last, so three outlast it, and the tokens.
        return min(refreshes) >= 3

    eventually(has_outlasted_them)
    assert plan_state(lab, plan) == "running"
    for who in ["loses lab", "loses admins", "is deleted"]:
        refused = refusal(people[who].at(lab.urls[1]).principal)
        assert (refused.status, refused.reason) == (401, "token_revoked"), who
    assert eventually(lambda: refusal(host.session)).code == "MHS.AUTH.TOKEN_EXPIRED"
    lost = people["loses optics"]
    refused = refusal(lambda: lost.write(sessions["loses optics"], "x"))
    assert refused.code == "MHS.SESSION.CAPABILITY_NOT_GRANTED"
    changes = eventually(lambda: lab.acts_of(lost.principal()["id"], "groups_changed"))
    assert [it["x-vendor"]["fabric"]["input"]["groups"] for it in changes] == [["group:lab"]]
    # A grant to a group is taken for a slip only if nobody is known to be in it.
    assert not lab.grant("group:optics", "b1/psu").get("warnings")
    assert "Did you mean `group:optics`?" in lab.grant("group:optcs", "b1/psu")["warnings"][0]

    # Nobody is there to call, and still the plan ends with its owner's account.
    provider.control("account", login=logins["leaves a plan"], groups=None)
    eventually(lambda: plan_state(lab, plan) == "failed")

    # Neither token can be taken from a member's disk.
    secrets = [stays.token, *provider.control("account", login=logins["stays"])["tokens"]]
    stored = b"".join(
        file.read_bytes() for file in (lab.folder / "c1").rglob("*") if file.is_file()
    )
    assert logins["stays"].encode() in stored
    for secret in secrets:
        assert secret.encode() not in stored
        assert ",".join(map(str, secret.encode())).encode() not in stored


def test_a_provider_that_hangs_holds_up_no_stop_and_no_work(lab, provider, terminal):
    terminal.json("login", "-e", lab.urls[0], login=provider.new_account("lab", "optics"))
    worker = lab.sign_in(provider.new_account("admins"), lab.urls[0])
    session = worker.session()
    agent = provider.new_account("lab", "optics")
    host = Caller(lab.url, provider.access_token(agent, lab.audience))
    assert not host.tool("mhs__read", device_id="b1/register")["isError"]

    with provider.hanging():
        # This member now has none of the provider's keys.
        lab.restart(lab.members[2])
        unconfirmed = eventually(lambda: refusal(worker.session))
        assert unconfirmed.reason == "provider_unavailable"
        assert refusal(lambda: worker.call("x-fabric.tokens.list")).reason == "provider_unavailable"
        assert worker.write(session, "going on")["status"] == "completed"

        # Any other call of this person's would wait for the provider, and then fail.
        assert terminal.json("hello")
        code, said = terminal.run("estop", "--device", "register")
        assert (code, "stopped: b1/register" in said) == (0, True), said
        stop = host.tool("mhs__estop", device_id="b1/register", reason="a leak")
        assert stop["structuredContent"]["receipt"]["status"] == "completed"
        lab.reset()
    eventually(lambda: not refusal(worker.session))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('issuer = "http://login.example"', "plain HTTP is for loopback only"),
        ('mcp_audiences = ["labfabric"]', "an ID token would pass for an access token"),
        (f"recheck_s = {RECHECK_S * 100_000}", "2 to 86400"),
    ],
)
def test_a_mistake_in_the_table_is_named(terminal, tmp_path, line, complaint):
    table = {"issuer": '"https://login.example"', "client_id": '"labfabric"', "users": '["lab"]'}
    table |= dict([line.split(" = ")])
    lines = "\n".join(f"{key} = {value}" for key, value in table.items())
    file = tmp_path / "control.toml"
    file.write_text(f'version = 1\ndata_dir = "data"\n[sign_in]\n{lines}\n')
    code, said = terminal.run("validate", str(file))
    assert code != 0
    assert complaint in said
