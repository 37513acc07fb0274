"""The asyncio client. The instruments' own state is the judge."""

import asyncio
import queue
import threading

import labfabric
import labfabric.aio
import pytest
from facility import PATIENCE_S, dose


def run(facility, scenario):
    async def connected():
        token_file = facility.layout["token_files"]["agent"]
        async with (
            asyncio.timeout(PATIENCE_S),
            labfabric.aio.connect(facility.urls, token_file=token_file) as lab,
        ):
            await scenario(lab)

    asyncio.run(connected())


def test_every_call_is_awaited_and_tasks_run_side_by_side(facility, monkeypatch):
    monkeypatch.setattr(labfabric.Device, "newer", lambda self: self.id, raising=False)

    async def scenario(lab):
        registers = ["b1/register", "b2/register"]
        async with lab.session(*registers, labels={"by": "aio"}) as session, session.lease():
            async with session.events("b1/register") as events:
                written = await asyncio.gather(
                    *(session[it].write({"label": "awaited"}) for it in registers)
                )
                async for event in events:
                    if "awaited" in str(event.payload):
                        break
            assert (await session["b2/register"].read())["label"] == "awaited"
            assert await session["b2/register"].newer() == "mhs://demo/b2/register"
            with pytest.raises(labfabric.RequestError):
                await session["b1/register"].write({"nothing": 1})
        found = lab.search(labels={"by": "aio"}, capability_id="configure", statuses="completed")
        assert {it.receipt_id async for it in found} == {it.receipt_id for it in written}

    run(facility, scenario)


def test_a_cancelled_task_ends_only_once_its_dose_has(facility):
    async def scenario(lab):
        pump, is_running = (await lab.session("b2/pump"))["pump"], asyncio.Event()

        def note(_):
            assert threading.current_thread() is threading.main_thread()
            is_running.set()

        command_id = labfabric.new_ulid()
        task = asyncio.create_task(
            pump.call("pump", dose(100), command_id=command_id, on_progress=note)
        )
        await is_running.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancellation = (await pump.outcome(command_id)).raw["cancellation"]
        assert cancellation["safe_state_achieved"] and "task" in cancellation["reason"]
        assert not (await pump.read())["running"]

    run(facility, scenario)


def test_whenever_a_task_is_cancelled_it_leaves_no_work_and_no_lease(facility):
    async def scenario(lab):
        session = await lab.session("b2/pump")
        pump = session["pump"]
        for after_s in (0, 0.001, 0.01):
            for begin in (lambda: pump.start("pump", dose(100)), session.lease):
                task = asyncio.create_task(begin())
                await asyncio.sleep(after_s)
                if task.cancel():
                    with pytest.raises(asyncio.CancelledError):
                        await task
                else:
                    handle = task.result()
                    await (handle.cancel() if hasattr(handle, "cancel") else handle.release())
                assert not (await pump.read())["running"]
                assert not (await pump.status()).get("lease")

    run(facility, scenario)


def test_a_plan_whose_submitting_task_is_cancelled_does_not_run_on(facility, monkeypatch):
    plans, may_return, submit = queue.SimpleQueue(), threading.Event(), labfabric.Session.submit

    def submit_slowly(session, plan):
        plans.put(submitted := submit(session, plan))
        may_return.wait(PATIENCE_S)
        return submitted

    monkeypatch.setattr(labfabric.Session, "submit", submit_slowly)
    steps = [
        {"name": "wait", "delay_ms": 600_000},
        {"name": "set", "device": "b2/register", "write": {"value": 1}},
    ]
    document = {"version": 1, "name": "unwanted", "revision": "1", "step": steps}

    async def scenario(lab):
        session = await lab.session("b2/register")
        task = asyncio.create_task(session.submit(document | {"on_failure": "halt"}))
        plan = await asyncio.to_thread(plans.get, timeout=PATIENCE_S)
        task.cancel()
        may_return.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(labfabric.Cancelled):
            await labfabric.aio.wrap(plan).wait()

    run(facility, scenario)


def test_an_exception_that_closes_a_session_switches_its_outputs_off(facility):
    async def scenario(lab):
        session = await lab.session("b3/psu")
        with pytest.raises(ZeroDivisionError):
            try:
                await session["psu"].write({"enabled": True})
                raise ZeroDivisionError
            finally:
                await session.close()
        assert not (await (await lab.session("b3/psu"))["psu"].read())["enabled"]

    run(facility, scenario)
