use std::cell::Cell;
use std::fs;

use fabric_schemas::Timestamp;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Host, assert_says, reading, until_it_reads, with};
use crate::harness::{Lab, Running, eventually, rpc, run};

const PSU: &str = "mhs://demo/b1/psu";
const WRITE: &str = "mhs__b1_psu__device_configure";

fn on() -> Value {
    json!({"enabled": true})
}

fn psu() -> Value {
    json!({"device_id": "b1/psu"})
}

fn status(lab: &Lab) -> Value {
    let params = json!({"device_id": PSU, "deadline_ms": 60_000});
    eventually(|| {
        rpc(
            &lab.client("viewer", "c1"),
            "mhs.safety.status",
            params.clone(),
        )
    })
}

/// Restarts b1 with a watchdog on its supply.
fn fit_watchdog(lab: &mut Lab, watchdog_ms: u64) -> Running {
    let argv = lab.process("b1")["argv"].as_array().unwrap().clone();
    let config = argv.iter().skip_while(|it| *it != "--config").nth(1);
    let config = config.unwrap().as_str().unwrap();
    let (plain, text) = ("name = \"psu\"", fs::read_to_string(config).unwrap());
    fs::write(
        config,
        text.replace(plain, &format!("{plain}\nwatchdog_ms = {watchdog_ms}")),
    )
    .unwrap();
    lab.signal("b1", Signal::SIGTERM);
    lab.until_it_ends("b1");
    let (bench, viewer) = (lab.restart("b1"), lab.client("viewer", "c1"));
    eventually(|| {
        let manifest = rpc(&viewer, "mhs.devices.get", json!({"device_id": PSU})).unwrap();
        let is_ready = manifest["resources"][0]["state"].is_object();
        (is_ready && manifest["watchdog_ms"] == watchdog_ms)
            .then_some(())
            .ok_or("not yet")
    });
    bench
}

fn description(host: &mut Host) -> String {
    let (found, _) = host.succeeds("mhs__search", &json!({"query": "set the supply voltage"}));
    let matches = found["matches"].as_array().unwrap();
    let tool = matches.iter().find(|it| it["tool"] == WRITE);
    tool.unwrap()["description"].as_str().unwrap().to_owned()
}

#[test]
fn an_output_goes_off_however_the_host_or_its_server_ends() {
    let lab = Lab::start(Lab::SMALL);
    for signal in [None, Some(Signal::SIGTERM), Some(Signal::SIGKILL)] {
        let mut host = Host::stdio(&lab);
        assert_says(
            &host.succeeds(WRITE, &on()).1,
            "completed",
            &["while this host is connected"],
        );
        let remaining = status(&lab)["output"]["remaining_ms"].as_u64().unwrap();
        assert!(remaining <= 30_000, "{remaining}");
        let mut server = host.child();
        match signal {
            None => drop(server.stdin),
            Some(signal) => server.process.signal(signal),
        }
        server.process.finish();
        if signal == Some(Signal::SIGKILL) {
            until_it_reads(&lab, "psu", "enabled", false);
        }
        assert_eq!(reading(&lab, "psu", "enabled"), false);
    }
}

#[test]
fn a_watchdog_is_fed_while_the_host_is_connected_and_over_http_its_time_is_stated() {
    let mut lab = Lab::start(Lab::SMALL);
    let _bench = fit_watchdog(&mut lab, 3000);
    let mut host = Host::stdio(&lab);
    assert!(description(&mut host).contains("connected, which feeds its 3000 ms watchdog"));
    assert_says(
        &host.succeeds(WRITE, &on()).1,
        "completed",
        &["3000 ms watchdog"],
    );
    let since: Timestamp = serde_json::from_value(status(&lab)["output"]["since"].take()).unwrap();
    eventually(|| {
        assert_eq!(reading(&lab, "psu", "enabled"), true);
        (Timestamp::now().since(since).as_secs() >= 7)
            .then_some(())
            .ok_or("not twice its time yet")
    });
    let (_, words) = host.fails("mhs__keep_on", &with(&psu(), "hand_over", true));
    assert_says(
        &words,
        "MHS.DEVICE.PRECONDITION_UNMET",
        &["not handed over", "watchdog"],
    );
    host.child().process.terminate().success();

    let mut host = Host::http(&lab, "c1");
    assert!(description(&mut host).contains("goes off 3000 ms after your last command"));
    let (content, words) = host.succeeds(WRITE, &on());
    assert_says(
        &words,
        "completed",
        &["holds for", "mhs__keep_on", "watchdog"],
    );
    let until: Timestamp = serde_json::from_value(content["holds_until"].clone()).unwrap();
    assert!(until.since(Timestamp::now()).as_millis() <= 3000);
    host.succeeds("mhs__keep_on", &with(&psu(), "wait_ms", 5000));
    until_it_reads(&lab, "psu", "enabled", false);
    assert_says(
        &host.fails("mhs__keep_on", &psu()).1,
        "MHS.DEVICE",
        &["is off"],
    );
}

#[test]
fn a_held_output_is_not_promised_to_outlast_an_interlock_or_its_bench() {
    let lab = Lab::start(Lab::SMALL);
    let config = lab.dir.join("b1/bench.toml");
    let mut text = fs::read_to_string(&config).unwrap();
    for name in ["name = \"psu\"", "name = \"laser\""] {
        text = text.replace(name, &format!("{name}\nwhen_abandoned = \"hold\""));
    }
    fs::write(&config, text).unwrap();
    run(lab.command("operator", &["reload", "--config"]).arg(config)).success();
    let terms = [
        "stays on after you have gone, but a command or a stop can",
        "but a command, an open interlock, its bench's shutdown or a stop can",
    ];
    eventually(|| {
        let mut host = Host::http(&lab, "c1");
        let query = json!({"query": "supply laser", "limit": 50});
        let tools = host.succeeds("mhs__search", &query).0.to_string();
        let has_both = terms.iter().all(|it| tools.contains(it));
        has_both.then_some(()).ok_or(tools)
    });
}

#[test]
fn a_hand_over_leaves_one_output_on_and_touches_no_other_work() {
    let lab = Lab::start(&["--controls", "1", "--benches", "2"]);
    let (mut host, hand_over) = (Host::stdio(&lab), with(&psu(), "hand_over", true));
    let (lease, _) = host.succeeds(
        "mhs__lease",
        &json!({"action": "acquire", "device_ids": ["b2/psu"]}),
    );
    host.succeeds("mhs__b2_psu__device_configure", &on());
    let release = json!({"action": "release", "lease": lease["lease"]});
    assert_says(
        &host.fails("mhs__lease", &release).1,
        "MHS.DEVICE",
        &["b2/psu on", "mhs__safe"],
    );
    host.succeeds(WRITE, &on());
    let dose = json!({"volume": 500, "flow_rate": 1, "direction": "forward", "deadline_ms": 2000});
    host.succeeds("mhs__b1_pump__actuation_pump", &dose);
    let (_, words) = host.fails("mhs__keep_on", &with(&hand_over, "device_id", "b1/pump"));
    assert_says(&words, "MHS.DEVICE.BUSY", &["not handed over"]);
    Host::stdio(&lab).fails("mhs__keep_on", &hand_over);

    assert_says(
        &host.succeeds("mhs__keep_on", &hand_over).1,
        "b1/psu stays on",
        &["its bench's shutdown"],
    );
    assert_eq!(reading(&lab, "pump", "running"), true);
    host.child().process.terminate().success();
    let (listed, _) = Host::stdio(&lab).succeeds("mhs__devices", &json!({}));
    let devices = listed["devices"].as_array().unwrap().iter();
    let on: Vec<_> = devices.filter(|it| it.get("output").is_some()).collect();
    let [only] = on[..] else { panic!("{on:?}") };
    let shown = json!([
        only["device_id"],
        only["output"]["state"],
        only["output"]["principal"]
    ]);
    assert_eq!(shown, json!([PSU, "left_on", "agent:demo"]));
    assert_eq!(reading(&lab, "psu", "enabled"), true);
}

#[test]
fn over_http_any_member_extends_an_output_and_tells_of_its_cut_through_any_tool() {
    let lab = Lab::start(&["--benches", "1"]);
    let [mut here, mut there] = ["c2", "c3"].map(|member| Host::http(&lab, member));
    let until = |(content, _): (Value, String)| content["holds_until"].as_str().unwrap().to_owned();
    let asked_at = Timestamp::now();
    let first = until(here.succeeds(WRITE, &on()));
    let stated: Timestamp = serde_json::from_value(json!(first)).unwrap();
    assert!((20..=22).contains(&(stated.since(asked_at).as_secs() / 60)));
    assert!(until(there.succeeds("mhs__keep_on", &with(&psu(), "wait_ms", 2000))) > first);

    for reason in ["a drill", "a spill"] {
        let stop = json!({"device_id": PSU, "reason": reason});
        rpc(&lab.client("operator", "c1"), "mhs.safety.estop", stop).unwrap();
    }
    let write = json!({"device_id": "b1/register", "patch": {"value": 1}});
    let (_, words) = there.fails("mhs__write", &write);
    assert_says(
        &words,
        "Nothing was done.",
        &["b1/psu was switched off", "a drill", "call again"],
    );
    there.succeeds("mhs__write", &write);
    let (listed, _) = here.succeeds("mhs__devices", &json!({"pattern": "b1/psu"}));
    assert_eq!(listed["devices"][0]["stops"][1]["reason"], "a spill");
}

#[test]
fn switching_off_needs_no_approval_and_the_agent_is_told_so() {
    let lab = Lab::start(Lab::SMALL);
    let (mut host, tool) = (Host::stdio(&lab), "mhs__b1_laser__optics_set_power");
    let (_, words) = host.fails(tool, &json!({"power": 1}));
    assert_says(
        &words,
        "Nothing was done.",
        &["Switching off needs no approval"],
    );
    let off = json!({"power": 0});
    let ask =
        json!({"device_id": "b1/laser", "capability_id": "cap.optics.set_power.v1", "input": off});
    assert_eq!(
        host.succeeds("mhs__approval", &ask).0["state"],
        "not_needed"
    );
    host.succeeds(tool, &off);

    host.succeeds(
        "mhs__lease",
        &json!({"action": "acquire", "device_ids": ["b1/psu"]}),
    );
    host.succeeds(WRITE, &on());
    host.succeeds("mhs__safe", &psu());
    assert_eq!(reading(&lab, "psu", "enabled"), false);
    host.succeeds(WRITE, &on());
}

#[test]
fn a_lease_that_has_ended_does_not_refuse_a_switch_off() {
    let lab = Lab::start(Lab::SMALL);
    let mut host = Host::stdio(&lab);
    let acquire = json!({"action": "acquire", "device_ids": ["b1/psu"]});
    let (lease, _) = host.succeeds("mhs__lease", &acquire);
    let needed = json!({"lease": lease["lease"], "reason": "it is needed"});
    rpc(
        &lab.client("operator", "c1"),
        "x-fabric.leases.break",
        needed,
    )
    .unwrap();
    Host::http(&lab, "c1").succeeds(WRITE, &on());

    let (_, words) = host.fails(WRITE, &json!({"voltage": 1}));
    assert_says(&words, "Nothing was done.", &["LEASE_CONFLICT"]);
    host.succeeds(WRITE, &json!({"enabled": false}));
    assert_eq!(reading(&lab, "psu", "enabled"), false);
}

#[test]
fn an_output_that_was_handed_over_outlasts_its_lease_and_its_host() {
    let lab = Lab::start(Lab::SMALL);
    let mut host = Host::stdio(&lab);
    let acquire = json!({"action": "acquire", "device_ids": ["b1/psu"]});
    host.succeeds("mhs__lease", &acquire);
    let (_, words) = host.succeeds(WRITE, &on());
    assert_says(&words, "completed", &["goes off if your lease expires"]);
    host.succeeds("mhs__keep_on", &with(&psu(), "hand_over", true));
    host.child().process.terminate().success();
    eventually(|| match status(&lab) {
        status if status["lease"].is_null() => Ok(()),
        status => Err(status),
    });
    assert_eq!(status(&lab)["output"]["state"], "left_on");
    assert_eq!(reading(&lab, "psu", "enabled"), true);
}

#[test]
fn a_connected_host_keeps_its_output_and_may_release_a_lease_that_came_later() {
    let lab = Lab::start(Lab::SMALL);
    let mut host = Host::stdio(&lab);
    host.succeeds(WRITE, &on());
    let acquire = json!({"action": "acquire", "device_ids": ["b1/psu"]});
    let (lease, _) = host.succeeds("mhs__lease", &acquire);
    let release = json!({"action": "release", "lease": lease["lease"]});
    host.succeeds("mhs__lease", &release);

    let remaining_ms = || status(&lab)["output"]["remaining_ms"].as_u64().unwrap();
    let least_ms = Cell::new(remaining_ms());
    eventually(|| {
        let now_ms = remaining_ms();
        least_ms.set(least_ms.get().min(now_ms));
        (now_ms > least_ms.get() + 1000)
            .then_some(())
            .ok_or("not renewed yet")
    });
    assert_eq!(status(&lab)["output"]["state"], "owned");
}
