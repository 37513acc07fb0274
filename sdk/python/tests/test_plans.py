import json

import labfabric
import pytest
from facility import PATIENCE_S, REPOSITORY, dose, eventually

DOSE = {"name": "dose", "device": "b2/pump", "call": "cap.actuation.pump.v1"}
NOTE = {"name": "note", "device": "b2/register"}


def plan_of(*steps):
    return {"version": 1, "name": "test", "revision": "1", "step": list(steps)}


def test_preflight_reads_a_file_and_lists_its_problems(agent, tmp_path):
    text = (REPOSITORY / "examples/experiment/plan.toml").read_text()
    file = tmp_path / "my plan.toml"
    file.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    session = agent.session()
    assert session.preflight(file)["ok"]
    assert [it["step"] for it in session.preflight(file, {"volume": 5000})["problems"]] == ["dose"]
    file.write_text("version = ")
    with pytest.raises(labfabric.RequestError, match="my plan.toml"):
        session.submit(file)


def test_a_plan_outlives_its_session_and_is_found_again_by_its_id(agent):
    plan = plan_of(
        DOSE | {"input": dose(1)}, NOTE | {"write": {"value": "${dose.dispensed_volume}"}}
    )
    with agent.session("b2/pump", "b2/register") as session, session.lease():
        before = session["pump"].read()["doses"]
        first = session.submit(plan)
        assert first.state()["state"] == "queued"
    with pytest.raises(labfabric.OutcomeUnknown, match="out of sight"):
        first.wait()
    session = agent.session("b2/pump", "b2/register")
    receipt = session.submit(plan, command_id=first.id).wait(PATIENCE_S)
    assert [it["step"] for it in receipt.output["child_receipts"]] == ["dose", "note"]
    assert (session["pump"].read()["doses"], session["register"].read()["value"]) == (
        before + 1,
        10,
    )


def test_a_plan_is_paused_resumed_and_cancelled(agent):
    session = agent.session("b2/pump")
    plan = session.submit(plan_of(DOSE | {"input": dose(100)}))
    eventually(lambda: session["pump"].read()["running"])
    assert plan.pause("lunch")["paused"]
    assert not plan.resume()["paused"]
    with pytest.raises(TimeoutError):
        plan.wait(0.1)
    plan.cancel("the wrong vial")
    with pytest.raises(labfabric.Cancelled, match="the wrong vial"):
        plan.wait(PATIENCE_S)
    assert session["pump"].read()["running"] is False


def test_a_plan_that_fails_ends_its_script_and_is_in_the_ledger(facility, operator, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(plan_of(NOTE | {"write": {"value": 1e12}})))
    script = "import labfabric\nlabfabric.connect().session().submit('plan.json').wait()"
    (tmp_path / "script.py").write_text(script)
    done = facility.command("agent", "run", "--json", "script.py", cwd=tmp_path)
    ledger = json.loads(done.stdout)
    assert (done.returncode, ledger["outcome"]) == (1, "failed"), done.stderr
    [entry] = ledger["receipts"]
    recorded = operator.search(command_id=entry["command_id"])
    assert [(it.receipt_id, it.status) for it in recorded] == [(entry["receipt_id"], "failed")]


def test_a_plan_is_found_by_its_id_alone_and_a_wrong_id_starts_nothing(agent):
    with agent.session("b2/register") as session:
        plan_id = session.submit(plan_of(NOTE | {"write": {"value": 17}})).id
    session = agent.session("b2/register")
    receipt = session.plan(plan_id).wait(PATIENCE_S)
    assert (receipt.command_id, session["register"].read()["value"]) == (plan_id, 17)
    with pytest.raises(labfabric.MhsError) as refused:
        session.plan(labfabric.new_ulid())
    assert refused.value.reason == "plan_unknown"


def test_waiting_says_once_that_the_plan_needs_an_operator(agent, caplog):
    asking = plan_of(NOTE | {"write": {"value": 1e12}}) | {"on_failure": "ask"}
    plan, states = agent.session("b2/register").submit(asking), []

    def cancel_at_the_third_look(receipt):
        states.append(receipt.output["state"])
        if states.count("awaiting_decision") == 3:
            plan.cancel()

    with pytest.raises(labfabric.Cancelled):
        plan.wait(PATIENCE_S, cancel_at_the_third_look)
    assert caplog.text.count(f"operator's decision: `labfabric plan show {plan.id}`") == 1


def test_a_number_is_not_taken_for_a_file_descriptor(agent):
    with (REPOSITORY / "examples/experiment/plan.toml").open() as file:
        with pytest.raises(labfabric.RequestError, match="cannot read the plan"):
            agent.session().preflight(file.fileno())
        assert "version = 1" in file.read()


def test_an_operator_confirms_a_persons_step_and_a_cancel_may_skip_finally(operator):
    weigh = {"name": "weigh", "person": "Weigh it", "enter": {"mass": "g"}, "times": 2}
    document = plan_of(weigh) | {"finally": [NOTE | {"write": {"value": "${weigh.mass}"}}]}
    session = operator.session("b2/register")
    for mass, skip_finally in [(2.5, False), (7, True)]:
        plan = session.submit(document)
        (first,) = eventually(lambda plan=plan: plan.state().get("tasks"))
        plan.confirm(first["number"], {"mass": mass})
        eventually(lambda plan=plan: plan.state()["steps_done"] == 1)
        (second,) = eventually(lambda plan=plan: plan.state().get("tasks"))
        if skip_finally:
            plan.cancel(skip_finally=True)
            with pytest.raises(labfabric.Cancelled):
                plan.wait(PATIENCE_S)
        else:
            plan.confirm(second["number"], {"mass": mass})
            assert plan.wait(PATIENCE_S).output["results"]["weigh"] == {"mass": mass}
        assert session["register"].read()["value"] == 2.5
