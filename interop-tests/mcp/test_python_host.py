"""The official Python client, on stdio and over HTTP. The pump's own count is the judge."""

import contextlib
import itertools
import json
import os
import re
import signal
from typing import Any

import anyio
import httpx2
import jsonschema
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

pytestmark = pytest.mark.anyio

DOSE = "mhs__b1_pump__actuation_pump"
QUICK = {"volume": 5, "flow_rate": 1000, "direction": "forward"}
PATIENCE_S = 120
SLOW_VOLUMES = itertools.count(100)


def slow() -> dict[str, Any]:
    """It would take about 100 s. Each differs, so that none repeats another test's lost call."""
    return {"volume": next(SLOW_VOLUMES), "flow_rate": 1, "direction": "forward"}


@contextlib.asynccontextmanager
async def connect(
    facility, transport, token, mode="auto", member=-1, wait_ms=100_000, devices=None
):
    url = facility.urls[member]
    query = f"?wait_ms={wait_ms}" + (f"&devices={devices}" if devices else "")
    with anyio.fail_after(PATIENCE_S):
        if transport == "stdio":
            arguments = ["mcp", "--endpoint", url, "--wait-ms", str(wait_ms)]
            arguments += ["--devices", devices] if devices else []
            server = StdioServerParameters(
                command=facility.binary, args=arguments, env={"MHS_TOKEN": token}
            )
            async with Client(server, mode=mode) as client:
                yield client
            return
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx2.AsyncClient(headers=headers, timeout=PATIENCE_S, trust_env=False) as http:
            server = streamable_http_client(f"{url}/mcp{query}", http_client=http)
            async with Client(server, mode=mode) as client:
                yield client


@pytest.fixture(params=["stdio", "http"])
def transport(request):
    return request.param


@pytest.fixture
async def agent(facility, transport):
    async with connect(facility, transport, facility.token("agent")) as client:
        yield client


async def use(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content[0].text
    return result.structured_content


async def receipt_of(client, tool, **arguments):
    """A receipt is an error to the host unless the command completed or still runs."""
    result = await client.call_tool(tool, arguments)
    receipt = result.structured_content["receipt"]
    assert receipt, result.content[0].text
    assert result.is_error == (receipt["status"] not in ("completed", "accepted", "running"))
    return receipt


async def error_of(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result
    error = result.structured_content["mhs_error"]
    assert result.content[0].text.startswith(error["mhs_code"]) and error["remediation"]
    return error["mhs_code"]


async def until_pump(facility, running):
    while facility.state("b1/pump")["running"] != running:
        await anyio.sleep(0.05)


async def newest_dose(client):
    receipts = (await use(client, "mhs__evidence", device_id="b1/pump"))["receipts"]
    return next((it for it in receipts if it["capability_id"] == "cap.actuation.pump.v1"), None)


def tokens(result):
    return len(json.dumps(result.model_dump(by_alias=True, mode="json", exclude_none=True))) / 4


async def test_the_tool_list_and_a_doses_answer_are_short(agent):
    listed = await agent.list_tools()
    assert tokens(listed) <= 8000 and "mhs_test" not in str(listed)
    for tool, arguments in [("mhs__devices", {}), ("mhs__search", {"query": "laser door"})]:
        assert "mhs-test" not in str(await use(agent, tool, **arguments))

    found = (await use(agent, "mhs__search", query="Add 50 uL of reagent"))["matches"][0]
    assert found["device_id"].endswith("/pump")
    call = {name: found[name] for name in ("device_id", "capability_id")}
    answer = await agent.call_tool("mhs__call", {**call, "input": {**QUICK, "volume": 50}})
    receipt = answer.structured_content["receipt"]
    assert receipt["output"] == {"dispensed_volume": 50} and tokens(answer) <= 200
    which = {name: receipt[name] for name in ("device_id", "command_id")}
    whole = await receipt_of(agent, "mhs__outcome", **which)
    assert receipt.items() <= whole.items() and whole["evidence"]["digest"]


async def test_a_write_ramps(facility, agent):
    to = 2.5 if facility.state("b2/psu")["voltage"] == 0 else 0
    write = {"device_id": "b2/psu", "patch": {"voltage": to}}
    refused = await receipt_of(agent, "mhs__write", **write)
    assert "ramp" in refused["error"]["remediation"]
    assert (await receipt_of(agent, "mhs__write", **write, ramp=True))["status"] == "completed"
    assert facility.state("b2/psu")["voltage"] == to


async def test_every_tool_suits_a_strict_host(facility, transport):
    async with connect(facility, transport, facility.token("agent"), devices="*") as agent:
        assert agent.protocol_version == "2026-07-28"
        tools = {tool.name: tool for tool in (await agent.list_tools()).tools}
    assert not [name for name in tools if "mhs_test" in name]
    assert {"mhs__search", "mhs__call", "mhs__write", "mhs__estop", DOSE} <= set(tools)
    for name, tool in tools.items():
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
        assert 0 < len(tool.description.encode()) <= 2048
        for schema in (tool.input_schema, tool.output_schema):
            jsonschema.Draft202012Validator.check_schema(schema)
            assert schema["type"] == "object" and not {"oneOf", "anyOf", "allOf"} & set(schema)
            assert schema["properties"] and all(
                "type" in it for it in schema["properties"].values()
            )
    dose = tools[DOSE]
    assert dose.input_schema["properties"]["volume"]["x-mhs-unit"] == "uL"
    assert dose.input_schema["additionalProperties"] is False
    assert dose.meta["x-mhs"]["mode"] == "simulated" and not dose.annotations.read_only_hint
    for fact in ("Mode: simulated", "Risk: R", "volume in uL", "at most 1000", "no pressure"):
        assert fact in dose.description


async def test_the_token_decides_what_is_listed_and_nobody_gets_a_reset(facility, transport):
    async with connect(facility, transport, facility.token("viewer")) as viewer:
        names = {tool.name for tool in (await viewer.list_tools()).tools}
        assert {"mhs__b1_thermo__measure_temperature", "mhs__read", "mhs__estop"} <= names
        assert not {DOSE, "mhs__call", "mhs__write", "mhs__lease", "mhs__plan_run"} & names
        assert await error_of(viewer, DOSE, **QUICK) == "MHS.SESSION.CAPABILITY_NOT_GRANTED"
        assert "voltage" in (await use(viewer, "mhs__read", device_id="b1/psu"))["state"]
    async with connect(facility, transport, facility.token("operator")) as operator:
        for tool in ("mhs__reset", "mhs__permit"):
            assert await error_of(operator, tool, device_id="b1/pump") == "MHS.AUTH.FORBIDDEN"
        reset = {"device_id": "b1/pump", "capability_id": "cap.internal.safety_reset.v1"}
        assert await error_of(operator, "mhs__call", **reset) == "MHS.CAPABILITY.NOT_BOUND"
        assert (
            await error_of(operator, "mhs__plans", action="decide")
            == "MHS.CAPABILITY.INPUT_INVALID"
        )


async def test_plain_words_find_the_instrument(agent):
    for query, tool in [
        ("dose some liquid on b2", "mhs__b2_pump__actuation_pump"),
        ("measure the temperature", "mhs__b1_thermo__measure_temperature"),
        ("set the supply voltage", "mhs__b1_psu__device_configure"),
        ("turn off the power supply on b2", "mhs__b2_psu__device_configure"),
        ("read the pump", "mhs__read"),
        ("laser power", "mhs__b1_laser__optics_set_power"),
        ("home the stage", "mhs__b1_stage__motion_home"),
        ("dispense 2mL of buffer", "mhs__b1_pump__actuation_pump"),
        ("50 µl", "mhs__b1_pump__actuation_pump"),
        ("apply 3 V", "mhs__b1_psu__device_configure"),
    ]:
        assert (await use(agent, "mhs__search", query=query))["matches"][0]["tool"] == tool, query
    found = await use(agent, "mhs__search", query="stop the pump")
    assert found["matches"][0]["device_id"].endswith("/pump") and "mhs__estop" in found["next"]
    assert (await use(agent, "mhs__search", query="centrifuge"))["matches"] == []


async def test_state_is_read_by_tool_and_as_a_resource(agent, transport):
    label = f"<b>{transport} µ\n"
    written = await receipt_of(agent, "mhs__write", device_id="b2/register", patch={"label": label})
    reading = await use(agent, "mhs__read", device_id="b2/register")
    assert (reading["state"]["label"], reading["revision"]) == (
        label,
        written["state_revision_after"],
    )
    uri = "mhs://demo/devices/b2/register/resources/main"
    listed = [str(it.uri) for it in (await agent.list_resources()).resources]
    assert {"mhs://demo/devices", "mhs://demo/devices/b2/register", uri} <= set(listed)
    assert (
        json.loads((await agent.read_resource(uri)).contents[0].text)["state"] == reading["state"]
    )
    with pytest.raises(MCPError, match="MHS.DEVICE.UNKNOWN"):
        await agent.read_resource("mhs://demo/devices/b2/none")
    assert (await use(agent, "mhs__inspect", device_id="b2/register"))["reference"]
    assert len((await use(agent, "mhs__devices", pattern="*/pump"))["devices"]) == 2
    assert (await use(agent, "mhs__safety"))["estop"]["engaged"] is False
    assert (await use(agent, "mhs__evidence", verify=True, last_n=1))["valid"]


async def test_a_dose_acts_once_and_a_refused_one_never(facility, agent, transport):
    before = facility.state("b1/pump")["doses"]
    result = await agent.call_tool(DOSE, {**QUICK, "command_id": f"first on {transport}"})
    receipt = result.structured_content["receipt"]
    assert receipt["status"] == "completed" and receipt["output"]["dispensed_volume"] == 5
    document, words = result.content[0].text.splitlines()
    assert set(receipt) - set(json.loads(document)) == {"device_id", "capability_id"}
    assert words.startswith("completed: cap.actuation.pump.v1 on b1/pump.")
    again = await receipt_of(agent, DOSE, **QUICK, command_id=f"first on {transport}")
    assert again["replayed"] and again["receipt_id"] == receipt["receipt_id"]

    refused = await receipt_of(agent, DOSE, **{**QUICK, "volume": 5000})
    assert refused["status"] == "rejected"
    assert refused["error"]["mhs_code"] == "MHS.SAFETY.ENVELOPE_VIOLATION"
    assert await error_of(agent, DOSE, **{**QUICK, "volume": "5"}) == "MHS.CAPABILITY.INPUT_INVALID"
    assert await error_of(agent, "mhs__b9_pump__actuation_pump") == "MHS.CAPABILITY.UNKNOWN"
    assert facility.state("b1/pump")["doses"] == before + 1


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("with_progress", [True, False])
async def test_cancelling_the_call_stops_the_pump(facility, transport, mode, with_progress):
    seen, enough = [], anyio.Event()

    async def note(progress, total, message):
        seen.append((progress, total))
        if len(seen) == 2:
            enough.set()

    is_closing = False
    try:
        async with connect(facility, transport, facility.token("agent"), mode) as agent:
            earlier = await newest_dose(agent)
            async with anyio.create_task_group() as calls:
                calls.start_soon(
                    agent.call_tool, DOSE, slow(), None, note if with_progress else None
                )
                await until_pump(facility, running=True)
                if with_progress:
                    await enough.wait()
                    assert seen[0][0] < seen[1][0] < seen[1][1] == 100
                calls.cancel_scope.cancel()
            while (receipt := await newest_dose(agent)) == earlier:
                await anyio.sleep(0.05)
            assert receipt["status"] == "cancelled"
            assert receipt["cancellation"]["safe_state_achieved"]
            assert not facility.state("b1/pump")["running"]
            is_closing = True
    except* anyio.BrokenResourceError:
        # The client raises this if the cancelled call's answer arrives while it is closing.
        if not is_closing:
            raise


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_host_that_times_out_and_repeats_is_told_how_much_went_in(
    facility: Any, transport: str, mode: str
) -> None:
    before, dose = facility.state("b1/pump")["doses"], slow()
    async with connect(facility, transport, facility.token("agent"), mode) as agent:
        with pytest.raises(MCPError):
            await agent.call_tool(DOSE, dose, read_timeout_seconds=5)
        await until_pump(facility, running=False)
        repeat = await agent.call_tool(DOSE, dose)
    words = repeat.content[0].text.splitlines()[0]
    assert repeat.is_error and words.startswith("Nothing was done now.")
    assert "dispensed_volume" in words and "a new command_id" in words
    assert facility.state("b1/pump") == {"doses": before + 1, "running": False}


async def test_a_stop_is_answered_while_a_dose_is_in_flight(facility, agent):
    async def dose():
        assert (await receipt_of(agent, DOSE, **slow()))["status"] == "cancelled"

    async with anyio.create_task_group() as calls:
        calls.start_soon(dose)
        await until_pump(facility, running=True)
        stop = await receipt_of(agent, "mhs__estop", device_id="b1/pump", reason="a leak")
        assert stop["status"] == "completed"
    assert not facility.state("b1/pump")["running"]
    latched = await receipt_of(agent, DOSE, **QUICK)
    assert latched["error"]["mhs_code"] == "MHS.SAFETY.ESTOP_ENGAGED"
    facility.reset("b1/pump")


async def test_a_host_that_repeats_a_long_dose_does_not_dose_twice(facility, transport):
    before, token = facility.state("b1/pump")["doses"], facility.token("agent")
    same = slow()
    dose = {**same, "command_id": f"long on {transport}"}
    async with (
        connect(facility, transport, token, wait_ms=3000) as agent,
        connect(facility, transport, token, member=0) as elsewhere,
    ):
        first = await use(agent, DOSE, **dose)
        operation = first["operation"]["operation_id"]
        assert first["receipt"]["status"] == "running"
        repeated = await receipt_of(elsewhere, DOSE, **dose, deadline_ms=1000)
        assert (repeated["status"], repeated["operation_id"]) == ("running", operation)
        busy = (await receipt_of(elsewhere, DOSE, **same))["error"]
        assert (busy["mhs_code"], busy["details"]["operation_id"]) == ("MHS.DEVICE.BUSY", operation)

        assert (await use(agent, "mhs__operations"))["operations"][0]["operation_id"] == operation
        followed = await receipt_of(agent, "mhs__operations", operation_id=operation, wait_ms=300)
        assert followed["status"] == "running"
        await use(elsewhere, "mhs__operations", cancel_operation_id=operation)
        ended = await receipt_of(agent, "mhs__operations", operation_id=operation, wait_ms=60_000)
        assert ended["status"] == "cancelled"
    assert facility.state("b1/pump")["doses"] == before + 1


async def test_a_lost_reply_stays_unknown_until_a_person_settles_it(facility, agent):
    fault = {"fault": "lost_receipt", "enabled": True}
    hook = {
        "device_id": "b2/pump",
        "capability_id": "x-cap.mhs-test.fault_inject.v1",
        "input": fault,
    }
    await use(agent, "mhs__call", **hook)
    result = await agent.call_tool("mhs__b2_pump__actuation_pump", QUICK)
    receipt = result.structured_content["receipt"]
    assert receipt["status"] == "unknown" and "mhs__outcome" in result.content[0].text
    which = {"device_id": receipt["device_id"], "command_id": receipt["command_id"]}
    assert (await receipt_of(agent, "mhs__outcome", **which))["status"] == "unknown"
    facility.rpc("x-fabric.commands.resolve", **which, applied=True, reason="the vial is fuller")
    assert (await receipt_of(agent, "mhs__outcome", **which))["status"] == "completed"


async def test_the_laser_waits_for_a_person(facility, agent, transport):
    tool, power = "mhs__b1_laser__optics_set_power", {"power": len(transport)}
    summary = (await agent.call_tool(tool, power)).content[0].text.splitlines()[0]
    assert summary.startswith("Nothing was done. rejected") and "mhs__approval" in summary
    ask = {"device_id": "b1/laser", "capability_id": "cap.optics.set_power.v1", "input": power}
    pending = await use(agent, "mhs__approval", **ask)
    assert pending["state"] == "pending" and "permit_id" not in pending
    facility.rpc("x-fabric.approvals.decide", approval_id=pending["approval_id"], approve=True)
    permit = (await use(agent, "mhs__approval", **ask, wait_ms=60_000))["permit_id"]
    receipt = await receipt_of(agent, tool, **power, permit_id=permit)
    assert receipt["approvals"][0]["principal"] == "operator:local"
    assert facility.state("b1/laser")["power"] == power["power"]
    assert (await receipt_of(agent, tool, **power, permit_id=permit))["status"] == "rejected"


async def test_an_agent_sees_the_alarms(facility, agent):
    rule = {"id": "high", "field": "value", "max": 1000}
    facility.rpc("x-fabric.alarms.set", device_id="mhs://demo/b1/register", **rule)
    listed = await use(agent, "mhs__alarms")
    facility.rpc("x-fabric.alarms.remove", id="high")
    [alarm] = [it for it in listed["alarms"] if it["id"] == "high"]
    assert alarm.items() >= {**rule, "on": "b1/register", "action": "notify"}.items()


async def test_an_agent_gets_a_summary_of_a_fields_history(agent):
    ask = {"device_id": "b1/thermo", "field": "temperature"}
    while not (summary := await use(agent, "mhs__history", **ask))["samples"]:
        await anyio.sleep(0.2)
    assert summary["unit"] == "Cel"
    assert 15 < summary["min"] <= summary["max"] < 30
    assert summary["max"] == max(row[3] for row in summary["rows"] if row[3] is not None)


async def test_a_lease_keeps_others_out_and_its_former_holder_too(facility, agent, transport):
    async def write(client):
        receipt = await receipt_of(client, "mhs__b1_register__device_configure", value=1)
        return receipt.get("error", {}).get("mhs_code")

    lease = (await use(agent, "mhs__lease", action="acquire", device_ids=["b1/register"]))["lease"]
    async with connect(facility, transport, facility.token("operator")) as other:
        assert (await write(agent), await write(other)) == (None, "MHS.CONFLICT.LEASE_CONFLICT")
    assert (await use(agent, "mhs__lease", action="renew", lease=lease))["lease"] == lease
    assert len((await use(agent, "mhs__lease", action="list"))["leases"]) == 1
    facility.rpc("x-fabric.leases.break", lease=lease, reason="it is needed")
    assert [await write(agent), await write(agent)] == ["MHS.CONFLICT.LEASE_CONFLICT"] * 2
    await use(agent, "mhs__lease", action="release", lease=lease)
    assert await write(agent) is None


async def test_hanging_up_before_2026_cancels_nothing(facility):
    token = facility.token("agent")
    async with connect(facility, "http", token) as agent:
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": "2025-11-25",
        }
        params = {"name": DOSE, "arguments": slow(), "_meta": {"progressToken": 1}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        url = f"{facility.urls[-1]}/mcp"
        with httpx2.stream(
            "POST", url, json=call, headers=headers, timeout=PATIENCE_S, trust_env=False
        ) as answer:
            line = next(line for line in answer.iter_lines() if "notifications/progress" in line)
        seen = json.loads(line.removeprefix("data:"))["params"]["progress"]
        while True:
            operation = (await use(agent, "mhs__operations"))["operations"][0]
            assert operation["state"] == "running"
            if operation["progress"].get("percent", 0) >= seen + 2:
                break
            await anyio.sleep(0.2)
        await use(agent, "mhs__operations", cancel_operation_id=operation["operation_id"])


def plan_of(*steps):
    named = [{"name": f"step{number}", **step} for number, step in enumerate(steps)]
    return {"version": 1, "name": "interop", "revision": "1", "step": named}


async def test_a_plan_is_checked_and_then_runs_once(facility, agent, transport):
    dose = {
        "device": "b1/pump",
        "call": "cap.actuation.pump.v1",
        "input": {**QUICK, "volume": "${inputs.volume}"},
    }
    note = {"device": "b2/register", "write": {"value": "${step0.dispensed_volume}"}}
    plan = {**plan_of(dose, note, {"delay_ms": 1}), "inputs": {"volume": 5000}}
    before = facility.state("b1/pump")["doses"]
    report = await use(agent, "mhs__plan_preflight", plan=plan)
    assert [it["error"]["mhs_code"] for it in report["problems"]] == [
        "MHS.SAFETY.ENVELOPE_VIOLATION"
    ]
    assert not (await use(agent, "mhs__plan_preflight", plan={"step": 7}))["ok"]
    assert await error_of(
        agent, "mhs__plan_run", plan=plan_of({"device": "b9/none", "write": {"a": 1}})
    )

    run = {"plan": plan, "inputs": {"volume": len(transport)}, "command_id": f"plan on {transport}"}
    receipts = [await receipt_of(agent, "mhs__plan_run", **run) for _ in range(2)]
    assert [it["status"] for it in receipts] == ["completed"] * 2
    assert facility.state("b1/pump")["doses"] == before + 1
    assert facility.state("b2/register")["value"] == len(transport)


async def test_labelled_work_becomes_a_table(agent, transport):
    labels = {"sweep": transport}
    for value in (1, 2):
        await use(
            agent, "mhs__write", device_id="b1/register", patch={"value": value}, labels=labels
        )
        await use(agent, "mhs__read", device_id="b2/psu", labels=labels)
    table = await use(agent, "mhs__data", labels=labels)
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]
    (value,) = (name for name in table["columns"] if "register" in name)
    assert [row[value] for row in rows] == [1, 2] and "gaps" not in table
    assert any(name.endswith("voltage [V]") for name in table["columns"])
    assert len((await use(agent, "mhs__evidence", labels=labels))["receipts"]) == 4
    runs = (await use(agent, "mhs__data"))["runs"]
    assert ("sweep", transport) in [(it["key"], it["value"]) for it in runs]


async def test_an_agent_learns_the_plan_language_and_a_sweeps_answer_has_its_results(
    agent, transport
):
    language = (await use(agent, "mhs__plan_preflight"))["language"]
    example, _ = json.JSONDecoder().raw_decode(language[language.index("{") :])
    assert (await use(agent, "mhs__plan_preflight", plan=example))["problems"] == []

    point = [
        {"name": "set", "device": "b1/register", "write": {"value": "${level}"}},
        {"name": "measure", "device": "b2/thermo", "call": "cap.measure.temperature.v1"},
    ]
    tables = []
    for points in (3, 33):
        loop = {"run": "point", "for": {"name": "level", "from": 1, "to": points, "points": points}}
        plan = {**plan_of(loop), "routine": {"point": point}}
        run = {"plan": plan, "labels": {"by": "agent"}, "command_id": f"{transport} {points}"}
        # On a busy machine, an answer comes before the plan's end or its table. A retry has both.
        while True:
            result = await agent.call_tool("mhs__plan_run", run)
            assert not result.is_error, result.content[0].text
            shown = json.loads(result.content[0].text.splitlines()[0])
            if "table" in shown and "gaps" not in shown["table"]:
                break
        assert shown["output"]["results"]["measure"]["temperature"] > -273
        assert shown["table"]["total_rows"] == points and tokens(result) < 3000
        tables.append(shown["table"])
    assert [row[tables[0]["columns"].index("level")] for row in tables[0]["rows"]] == [1, 2, 3]
    assert tables[1]["by_column"]["level"]["summary"]["mean"] == 17

    page = await use(agent, "mhs__data", plan_id=shown["command_id"], limit=30)
    rest = await use(agent, "mhs__data", plan_id=shown["command_id"], cursor=page["cursor"])
    assert [row[rest["columns"].index("level")] for row in rest["rows"]] == [31, 32, 33]
    assert (await use(agent, "mhs__evidence", labels={"by": "agent"}, last_n=1))["receipts"]


async def test_a_plan_outlives_its_host_and_another_steers_it(facility, transport):
    plan = plan_of(
        {"device": "b2/register", "write": {"value": len(transport)}}, {"delay_ms": 600_000}
    )
    token, first_is_done = facility.token("agent"), anyio.Event()

    async def note(done, total, state):
        if (done, total) == (1, 2):
            first_is_done.set()

    async with connect(facility, transport, token) as agent, anyio.create_task_group() as calls:
        calls.start_soon(agent.call_tool, "mhs__plan_run", {"plan": plan}, None, note)
        await first_is_done.wait()
        calls.cancel_scope.cancel()
    async with connect(facility, transport, token, member=0) as agent:
        newest = (await use(agent, "mhs__plans", action="list"))["plans"][0]
        assert newest["state"] == "running"
        which = {"plan_id": newest["plan_id"]}
        running = await receipt_of(
            agent, "mhs__plan_run", plan=plan, command_id=newest["plan_id"], deadline_ms=1000
        )
        followed = await receipt_of(
            agent, "mhs__operations", operation_id=running["operation_id"], wait_ms=300
        )
        assert followed["status"] == "running"
        assert (await use(agent, "mhs__plans", action="pause", **which, reason="a look"))["paused"]
        assert not (await use(agent, "mhs__plans", action="resume", **which))["paused"]
        await use(agent, "mhs__plans", action="cancel", **which)
        ended = await agent.call_tool("mhs__plans", {"action": "get", **which, "wait_ms": 60_000})
        assert ended.is_error and ended.structured_content["state"] == "cancelled"


async def test_an_id_in_words_holds_for_every_tool(facility, agent, transport):
    before, chosen = facility.state("b1/pump")["doses"], {"command_id": f"dose-1 on {transport}"}
    first = (await receipt_of(agent, DOSE, **QUICK, **chosen))["receipt_id"]
    call = {"device_id": "b1/pump", "capability_id": "cap.actuation.pump.v1", "input": QUICK}
    assert (await receipt_of(agent, "mhs__call", **call, **chosen))["receipt_id"] == first
    assert facility.state("b1/pump")["doses"] == before + 1
    outcome = await receipt_of(agent, "mhs__outcome", device_id="b1/pump", **chosen)
    assert outcome["receipt_id"] == first
    while not (found := (await use(agent, "mhs__evidence", **chosen))["receipts"]):
        await anyio.sleep(0.05)
    assert [it["receipt_id"] for it in found] == [first]

    write = {"device_id": "b1/register", "patch": {"value": 3}}
    assert (await receipt_of(agent, "mhs__write", **write, **chosen))["status"] == "completed"
    ran = await receipt_of(agent, "mhs__plan_run", plan=plan_of({"delay_ms": 1}), **chosen)
    shown = await use(agent, "mhs__plans", action="get", plan_id=chosen["command_id"])
    assert shown["plan_id"] == ran["command_id"]


async def test_a_plan_says_whom_it_waits_for_and_which_step_is_unknown(facility, agent, transport):
    async def summary_once(state, name, step):
        run = {"plan": plan_of(step), "command_id": f"{name} on {transport}", "deadline_ms": 100}
        while True:
            result = await agent.call_tool("mhs__plan_run", run)
            if result.structured_content["receipt"]["output"]["state"] == state:
                summary = result.content[0].text.splitlines()[0 if result.is_error else 1]
                assert f"{state}: the plan" in summary and result.is_error == (state == "unknown")
                return summary
            await anyio.sleep(0.05)

    async def cancel(name):
        which = {"plan_id": f"{name} on {transport}"}
        await use(agent, "mhs__plans", action="cancel", **which)
        ended = await agent.call_tool("mhs__plans", {"action": "get", **which, "wait_ms": 60_000})
        return ended.structured_content

    lease = (await use(agent, "mhs__lease", action="acquire", device_ids=["b1/register"]))["lease"]
    note = {"device": "b1/register", "write": {"value": 1}}
    assert "agent:demo has leased b1/register" in await summary_once("queued", "note", note)
    await cancel("note")
    await use(agent, "mhs__lease", action="release", lease=lease)

    light = {"device": "b1/laser", "call": "cap.optics.set_power.v1", "input": {"power": 1}}
    assert "A person must approve" in await summary_once("awaiting_approval", "light", light)
    await cancel("light")

    hook = {"device_id": "b2/pump", "capability_id": "x-cap.mhs-test.fault_inject.v1"}
    await use(agent, "mhs__call", **hook, input={"fault": "lost_receipt", "enabled": True})
    dose = {"device": "b2/pump", "call": "cap.actuation.pump.v1", "input": QUICK}
    assert "A person must decide" in await summary_once("awaiting_decision", "dose", dose)
    step = (await cancel("dose"))["steps"][0]
    advice = f"device_id b2/pump and the command_id {step['command_id']}"
    assert advice in await summary_once("unknown", "dose", dose)
    which = {"device_id": step["device_id"], "command_id": step["command_id"]}
    facility.rpc("x-fabric.commands.resolve", **which, applied=True, reason="the vial is fuller")


async def test_a_member_without_a_quorum_cancels_and_reads_for_a_new_host(facility, transport):
    principal = {"id": "agent:demo", "kind": "agent"}
    token = facility.rpc("x-fabric.tokens.create", principal=principal)["token"]
    others = [member["pid"] for member in facility.layout["controls"][:-1]]

    async def until_ready(url, is_ready):
        async with httpx2.AsyncClient(timeout=PATIENCE_S, trust_env=False) as http:
            while (await http.get(f"{url}/readyz")).is_success != is_ready:
                await anyio.sleep(0.1)

    async with connect(facility, "http", token, member=0) as first:
        operation = (await receipt_of(first, DOSE, **slow(), deadline_ms=1000))["operation_id"]
    try:
        for pid in others:
            os.kill(pid, signal.SIGSTOP)
        async with connect(facility, transport, token) as agent:
            await until_ready(facility.urls[-1], False)
            ended = await use(agent, "mhs__operations", cancel_operation_id=operation)
            assert ended["receipt"]["status"] == "cancelled"
            assert not (await use(agent, "mhs__read", device_id="b1/pump"))["state"]["running"]
    finally:
        for pid in others:
            os.kill(pid, signal.SIGCONT)
    with anyio.fail_after(PATIENCE_S):
        for url in facility.urls:
            await until_ready(url, True)
