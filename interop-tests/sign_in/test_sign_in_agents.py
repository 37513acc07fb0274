"""MCP hosts sign in with `oidc-provider`, and act for a person."""

import json
import subprocess
import time

import pytest
from signing_in import REGISTER, Caller, eventually, http, node_script, refusal

WRITE = {"device_id": "b1/register", "patch": {"label": "agent"}}


def recorded(lab, result):
    command = result["structuredContent"]["receipt"]["command_id"]
    return lab.operator.call("x-fabric.commands.get", device_id=REGISTER, command_id=command)


def test_the_official_client_signs_in_and_stays_the_same_agent(lab, provider, tmp_path):
    login = provider.new_account("admins")
    argv = [*node_script("oauth_host.mjs", tmp_path / "host"), lab.url]
    provider.control("set", hostTokenLifeS=6)
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:

        def send(message):
            print(json.dumps(message), file=host.stdin, flush=True)
            return json.loads(host.stdout.readline())

        connected = send(provider.browse(json.loads(host.stdout.readline())["open"], login))
        provider.control("set", hostTokenLifeS=3600)
        first = recorded(lab, send({"name": "mhs__write", "arguments": WRITE})["result"])
        expired = eventually(lambda: refusal(Caller(lab.url, connected["token"]).principal))
        assert (expired.status, expired.code) == (401, "MHS.AUTH.TOKEN_EXPIRED")
        later = send({"name": "mhs__write", "arguments": WRITE | {"patch": {"label": "later"}}})

    assert later["token"] != connected["token"]
    second = recorded(lab, later["result"])
    assert (first["status"], second["status"]) == ("completed", "completed")
    assert first["session_id"] == second["session_id"]
    by = second["principal"]
    assert by["kind"] == "agent"
    assert by["id"].endswith(f"/{connected['client']}")
    assert (by["x-meta"]["acts_for"]["issuer"], by["x-meta"]["acts_for"]["subject"]) == (
        provider.issuer,
        login,
    )
    operators = refusal(lambda: Caller(lab.url, later["token"]).call("x-fabric.tokens.list"))
    assert operators.reason == "operator_required"


def test_a_host_is_told_where_to_sign_in(lab, provider):
    status, headers, _ = http(f"{lab.url}/mcp", {})
    address = f"{lab.url}/.well-known/oauth-protected-resource/mcp"
    assert status == 401
    assert (
        headers["WWW-Authenticate"]
        == f'Bearer resource_metadata="{address}", scope="openid profile"'
    )
    metadata = http(address)[2]
    assert (metadata["resource"], metadata["authorization_servers"]) == (
        lab.audience,
        [provider.issuer],
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"iss": "http://127.0.0.1/another"}, "wrong_issuer"),
        ({"aud": "http://127.0.0.1/another/mcp"}, "wrong_audience"),
        ({"aud": "labfabric"}, "wrong_audience"),
        ({"key": "next", "kid": "first"}, "wrong_signature"),
        ({"kid": "unheard-of"}, "wrong_signature"),
        ({"alg": "HS256"}, "wrong_signature"),
        ({"alg": "none"}, "token_malformed"),
        ({"exp": None}, "token_malformed"),
        ({"nbf": 4_000_000_000}, "token_early"),
        ({"auth_time": 4_000_000_000}, "token_early"),
    ],
)
def test_a_token_that_is_not_for_this_facility_cannot_even_stop(lab, provider, changes, reason):
    token = provider.access_token(provider.new_account("admins"), lab.audience, **changes)
    refused = refusal(lambda: Caller(lab.url, token).tool("mhs__estop", device_id="b1/register"))
    assert (refused.status, refused.reason) == (401, reason)
    assert 'error="invalid_token"' in http(f"{lab.url}/mcp", {}, token)[1]["WWW-Authenticate"]


def test_an_expired_token_stops_devices_and_does_nothing_else(lab, provider):
    login, now = provider.new_account("lab", "optics"), int(time.time())

    def host(**times):
        return Caller(lab.url, provider.access_token(login, lab.audience, **times))

    expired = host(iat=now - 60, exp=now - 10)
    # The second has yet to expire, but its groups are more than two hours old.
    for stale in [expired, host(iat=now - 8000)]:
        for call in [stale.principal, lambda it=stale: it.tool("mhs__write", **WRITE)]:
            refused = refusal(call)
            assert (refused.status, refused.code) == (401, "MHS.AUTH.TOKEN_EXPIRED")
    stop = expired.tool("mhs__estop", device_id="b1/register", reason="a leak")
    assert stop["structuredContent"]["receipt"]["status"] == "completed"
    assert expired.call("mhs.safety.estop", device_id=REGISTER)["status"] == "completed"
    lab.reset()
    # A host renews a token by its `exp`, which is usually an hour away.
    assert host(iat=now - 3000, exp=now + 600).session()
    ancient = host(iat=now - 200_000, exp=now - 190_000)
    assert refusal(lambda: ancient.tool("mhs__estop", device_id="b1/register")).status == 401


def test_a_key_that_the_provider_has_just_published_serves(lab, provider):
    provider.control("set", publishesNext=True)
    token = provider.access_token(provider.new_account("lab"), lab.audience, key="next")
    assert Caller(lab.url, token).principal()["kind"] == "agent"


def test_an_agent_has_no_more_than_its_persons_rights(lab, provider):
    login = provider.new_account("lab", "optics")
    person = lab.sign_in(login)
    now = int(time.time())
    first = Caller(lab.url, provider.access_token(login, lab.audience, iat=now - 20))
    agent = first.principal()["id"]

    def may_use(caller, name):
        return not refusal(lambda: caller.session(f"mhs://demo/b1/{name}"))

    # Its token has no user name, so the agent's id does not begin as the person's does.
    lab.grant(person.principal()["id"], "b1/pump", "deny")
    lab.grant(agent, "b1/stage", "deny")
    assert [may_use(first, it) for it in ["register", "pump", "stage"]] == [True, False, False]
    assert may_use(person, "stage")

    lab.grant(agent, "*")
    provider.control("account", login=login, groups=["lab"])
    second = Caller(lab.url, provider.access_token(login, lab.audience, iat=now - 10))
    assert not any(may_use(caller, "register") for caller in [second, first])

    provider.control("account", login=login, groups=[])
    third = Caller(lab.url, provider.access_token(login, lab.audience))
    assert refusal(third.principal).reason == "not_admitted"
    assert eventually(lambda: refusal(second.principal)).reason == "token_revoked"


def test_a_persons_own_token_is_their_agents_at_mcp(lab, provider):
    person = lab.sign_in(provider.new_account("admins"))
    receipt = recorded(lab, person.tool("mhs__write", **WRITE))
    assert receipt["principal"]["kind"] == "agent"
    assert receipt["principal"]["x-meta"]["acts_for"] == person.principal()["person"]
