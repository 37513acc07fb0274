//! Benches that retire, fork and die.

use std::fs;

use fabric_facade::client::Client;
use fabric_schemas::{Code, CommandId};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Operator, acts, copy_folder, count, receipts_in, write};
use crate::client::artifacts::add_camera;
use crate::harness::{Lab, Running, eventually, free_ports, rpc};

pub(super) fn on(device: &str, session: &Value, more: Value) -> Value {
    let mut params = json!({
        "device_id": format!("mhs://demo/b1/{device}"), "session_id": session,
        "command_id": CommandId::generate(), "deadline_ms": 60_000,
    });
    params
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    params
}

pub(super) fn dose(session: &Value) -> Value {
    let input = json!({"volume": 70, "flow_rate": 1000, "direction": "forward"});
    on(
        "pump",
        session,
        json!({"capability_id": "cap.actuation.pump.v1", "input": input}),
    )
}

pub(super) fn safety(client: &Client, device: &str) -> Value {
    let params = json!({"device_id": format!("mhs://demo/b1/{device}"), "deadline_ms": 60_000});
    eventually(|| rpc(client, "mhs.safety.status", params.clone()))
}

impl Operator {
    pub(super) fn local(&self) -> Client {
        let token = fs::read_to_string(self.folder("b1").join("data/local.token")).unwrap();
        Client::new([self.lab.url("b1")], Some(token.trim()), None).unwrap()
    }

    /// The bench is forked, and nothing that a caller or its own operator sends moves it.
    fn until_forked(&self) {
        self.until_status(|status| !status["benches"][0]["fork"].is_null());
        eventually(
            || match self.ask("mhs.resource.write", write(&self.session(), 9)) {
                Err(refusal) if refusal.has_reason("fork") => Ok(()),
                Ok(receipt) => panic!("a forked bench answered: {receipt}"),
                Err(other) => Err(other),
            },
        );
        assert!(self.types("b1", "status").stdout.contains("FORKED"));
        assert!(
            self.types("b1", "doctor")
                .stdout
                .contains("labfabric bench replace")
        );
    }

    fn rejoin_b1(&self) -> Running {
        self.types("b1", "bench replace b1 --reason disk-failed > b1.join")
            .success();
        self.starts("b1", "node --config bench.toml --join-token-file b1.join")
    }

    pub(super) fn replace_b1(&self) -> Running {
        let bench = self.rejoin_b1();
        for device in ["register", "pump", "laser"] {
            // A reset succeeds only on a latched device.
            eventually(|| {
                match self.ask("mhs.safety.reset", on(device, &self.session(), json!({}))) {
                    Ok(receipt) if receipt["status"] == "completed" => Ok(()),
                    other => Err(other),
                }
            });
        }
        bench
    }

    /// There is one `damage` alarm for each of `texts`, whose message holds it.
    fn until_damage_alarms(&self, texts: &[&str]) {
        self.until_status(|status| {
            let alarms = status["alarms"].as_array().into_iter().flatten();
            let damage = Vec::from_iter(alarms.filter(|it| it["kind"] == "damage"));
            let says = |(alarm, text): (&&Value, &&str)| {
                alarm["message"].as_str().unwrap().contains(*text)
            };
            damage.len() == texts.len() && damage.iter().zip(texts).all(says)
        });
    }

    /// The new chain answers the old dose with its receipt, and knows what it drew.
    fn assert_remembered(&self, dose: &Value, receipt: &Value) {
        let mut again = dose.clone();
        again["session_id"] = self.session();
        let replayed = self.ask("mhs.command", again).unwrap();
        assert_eq!(
            (&replayed["receipt_id"], &replayed["replayed"]),
            (&receipt["receipt_id"], &json!(true))
        );
        let pump = self.types("b1", "read b1/pump --json").success();
        assert_eq!(
            serde_json::from_str::<Value>(&pump).unwrap()["state"]["doses"],
            1
        );
        assert_eq!(
            safety(&self.client(), "pump")["cumulative"][0]["used"],
            70.0
        );
    }

    /// The same, and the record holds both chains.
    fn assert_inherited(&self, dose: &Value, receipt: &Value) {
        self.assert_remembered(dose, receipt);
        let new = self.until_b1_writes();
        assert_ne!(
            new["x-vendor"]["fabric"]["chain"],
            receipt["x-vendor"]["fabric"]["chain"]
        );
        let record = self.record("b1");
        for given in [receipt, &new] {
            assert_eq!(count(&record, "receipt_id", &given["receipt_id"]), 1);
        }
    }
}

#[test]
fn a_retired_bench_is_stopped_and_shut_out_and_its_history_stays() {
    let operator = Operator::at(Lab::SMALL);
    let receipt = operator.until_b1_writes();
    let retired = operator.types("c1", "bench retire b1 --reason scrapped");
    assert!(
        retired.code == Some(0) && retired.stderr.is_empty(),
        "{retired:?}"
    );
    assert_eq!(safety(&operator.local(), "laser")["estop"]["engaged"], true);
    assert_eq!(
        operator.ask("mhs.devices.list", json!({})).unwrap()["devices"],
        json!([])
    );
    eventually(|| {
        let log = fs::read_to_string(operator.folder("b1").join("log")).unwrap();
        log.contains("revoked its certificate")
            .then_some(())
            .ok_or(log)
    });
    let record = operator.record("c1");
    assert_eq!(
        (
            count(&record, "receipt_id", &receipt["receipt_id"]),
            acts(&record, "bench_retired")
        ),
        (1, 1)
    );
}

#[test]
fn a_wiped_or_restored_disk_is_latched_until_it_gets_a_new_chain() {
    for is_wiped in [true, false] {
        let mut operator = Operator::at(Lab::SMALL);
        let (data, copy) = (
            operator.folder("b1").join("data"),
            operator.folder("b1").join("copy"),
        );
        operator.until_b1_writes();
        operator.lab.kill("b1");
        copy_folder(&data, &copy);
        let mut bench = operator.lab.restart("b1");
        operator.until_b1_writes();
        let dose = dose(&operator.session());
        let receipt = operator.ask("mhs.command", dose.clone()).unwrap();
        operator.record("b1");
        bench.cut_power();
        for file in ["journal.redb", "journal.wal0", "journal.wal1"] {
            fs::remove_file(data.join(file)).unwrap();
            if !is_wiped {
                fs::rename(copy.join(file), data.join(file)).unwrap();
            }
        }

        // From its first moment, a retry must not find the forgetful bench willing.
        let mut bench = operator.lab.restart("b1");
        eventually(|| match operator.ask("mhs.command", dose.clone()) {
            Err(refusal) if refusal.has_reason("fork") => Ok(()),
            Ok(receipt) => panic!("the dose was sent again: {receipt}"),
            Err(other) => Err(other),
        });
        operator.until_forked();
        let local = operator.local();
        let session = rpc(&local, "mhs.session.open", json!({})).unwrap()["session_id"].take();
        assert!(
            rpc(&local, "mhs.safety.reset", on("pump", &session, json!({})))
                .unwrap_err()
                .has_reason("fork")
        );
        assert_eq!(safety(&local, "pump")["estop"]["engaged"], true);
        let export = "evidence export -e http://127.0.0.1:7410 --token-file data/local.token --out b1-own.jsonl";
        operator
            .types(
                "b1",
                &export.replace("http://127.0.0.1:7410", operator.lab.url("b1")),
            )
            .success();
        assert!(!receipts_in(&operator.folder("b1").join("b1-own.jsonl")).is_empty());

        bench.terminate().success();
        let _bench = operator.replace_b1();
        operator.assert_inherited(&dose, &receipt);
        if is_wiped {
            operator.until_damage_alarms(&["former-"]);
        }
        assert_eq!(acts(&operator.record("b1"), "fork_found"), 1);
        let folders = fs::read_dir(&data)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        assert_eq!(
            folders
                .filter(|it| it.join("journal.redb").exists())
                .count(),
            1,
            "the old journal is kept"
        );
    }
}

#[test]
fn a_restore_and_a_replacement_lose_nothing_of_a_whole_journal_in_either_order() {
    for is_replaced_first in [false, true] {
        let mut operator = Operator::at(Lab::SMALL);
        operator.until_b1_writes();
        operator
            .types("spare", "backup --out facility.backup")
            .success();
        let dose = dose(&operator.session());
        let receipt = operator.ask("mhs.command", dose.clone()).unwrap();
        operator
            .types("c1", "lockout b1/psu --reason rewiring")
            .success();
        operator.lab.kill("b1");
        if is_replaced_first {
            operator.replace_b1().terminate().success();
        }
        operator.lab.kill("c1");

        let _new = operator.restore("spare");
        operator.until_voters(&["c1"]);
        let _bench = match is_replaced_first {
            false => operator.replace_b1(),
            // It keeps its chain, on which the devices have been reset.
            true => operator.rejoin_b1(),
        };
        operator.until_b1_writes();
        let is_recorded = |record: &Vec<_>| count(record, "receipt_id", &receipt["receipt_id"]) > 0;
        eventually(|| {
            Some(operator.record("b1"))
                .filter(is_recorded)
                .ok_or("not recorded")
        });
        operator.assert_inherited(&dose, &receipt);
        let lockouts = &safety(&operator.client(), "psu")["lockouts"];
        assert_eq!(lockouts[0]["reason"], "rewiring");
    }
}

#[test]
fn an_old_folder_that_turns_up_late_and_damaged_is_inherited_with_an_alarm() {
    let mut operator = Operator::at(Lab::SMALL);
    let [data, old] = ["data", "old"].map(|it| operator.folder("b1").join(it));
    operator.until_b1_writes();
    operator
        .types("spare", "backup --out facility.backup")
        .success();
    let dose = dose(&operator.session());
    let receipt = operator.ask("mhs.command", dose.clone()).unwrap();
    operator.lab.kill("b1");
    operator.lab.kill("c1");
    fs::rename(&data, &old).unwrap();
    let _new = operator.restore("spare");
    operator.until_voters(&["c1"]);
    operator.replace_b1().terminate().success();

    fs::remove_file(old.join("journal.wal1")).unwrap();
    fs::rename(&old, data.join("former-old")).unwrap();
    let _bench = operator.lab.restart("b1");
    operator.until_damage_alarms(&["former-old/journal.wal1"]);
    let which = json!({"device_id": dose["device_id"], "command_id": dose["command_id"]});
    eventually(|| operator.ask("x-fabric.commands.get", which.clone()));
    operator.assert_inherited(&dose, &receipt);
    let pump = safety(&operator.client(), "pump");
    assert_eq!(pump["estop"]["engaged"], false);
}

#[test]
fn receipts_that_only_a_successor_has_after_a_restore_raise_an_alarm_and_are_put_back() {
    let mut operator = Operator::at(Lab::SMALL);
    operator.until_b1_writes();
    operator
        .types("spare", "backup --out facility.backup")
        .success();
    let dose = dose(&operator.session());
    let receipt = operator.ask("mhs.command", dose.clone()).unwrap();
    operator.record("b1");
    operator.lab.kill("b1");
    fs::remove_dir_all(operator.folder("b1").join("data")).unwrap();
    operator.replace_b1().terminate().success();
    operator.lab.kill("c1");

    let _new = operator.restore("spare");
    operator.until_voters(&["c1"]);
    let mut bench = operator.rejoin_b1();
    operator.until_damage_alarms(&["earlier chains"]);
    operator.until_b1_writes();
    operator.assert_remembered(&dose, &receipt);
    operator
        .types("spare", "bench recover b1 --reason disk-checked")
        .success();
    operator.until_damage_alarms(&[]);

    // Neither a restart nor a second order puts them back again.
    bench.terminate().success();
    let _bench = operator.lab.restart("b1");
    operator.until_b1_writes();
    let again = operator.types("spare", "bench recover b1 --reason again");
    assert_eq!(again.success().trim(), "The journal of b1 is sound.");
    let mut record = operator.record("b1");
    record.retain(|it| it["command_id"] == dose["command_id"]);
    let [copy] = &record[..] else {
        panic!("{record:?}");
    };
    let former = &copy["x-vendor"]["formerly"]["receipt_id"];
    assert_eq!(former, &receipt["receipt_id"]);
    assert_eq!(copy["output"], receipt["output"]);
    operator.assert_remembered(&dose, copy);
}

#[test]
fn a_successor_serves_the_artifacts_of_a_former_journal_after_a_restart_too() {
    let mut operator = Operator::at(Lab::SMALL);
    let _stays = add_camera(&operator.lab);
    let receipt = operator.types("b1", "call b1/camera snap --json").success();
    let receipt: Value = serde_json::from_str(&receipt).unwrap();
    let digest = receipt["artifacts"][0]["digest"].as_str().unwrap();
    operator.lab.kill("b1");
    operator.replace_b1().terminate().success();

    let _bench = operator.lab.restart("b1");
    // At the bench's own endpoint, no member's copy can stand in.
    let local = format!(
        "-e {} --token-file data/local.token",
        operator.lab.url("b1")
    );
    let fetch = format!("artifact b1/camera {digest} --out frame {local}");
    let frame = eventually(|| {
        let fetched = operator.types("b1", &fetch);
        fs::read(operator.folder("b1").join("frame")).map_err(|_| fetched)
    });
    assert_eq!(frame, b"frame");
}

#[test]
fn a_clone_is_found_before_either_twin_has_acted() {
    let mut operator = Operator::at(Lab::SMALL);
    operator.until_b1_writes();
    operator.record("b1");
    operator.lab.kill("b1");
    let (original, clone) = (operator.folder("b1"), operator.folder("clone"));
    copy_folder(&original.join("data"), &clone.join("data"));
    let port = operator.lab.url("b1").strip_prefix("http://").unwrap();
    let file = fs::read_to_string(original.join("bench.toml")).unwrap();
    fs::write(
        clone.join("bench.toml"),
        file.replace(port, &format!("127.0.0.1:{}", free_ports(1))),
    )
    .unwrap();
    let _twins =
        ["b1", "clone"].map(|machine| operator.starts(machine, "node --config bench.toml"));
    operator.until_forked();
    eventually(|| {
        Some(())
            .filter(|()| safety(&operator.local(), "laser")["estop"]["engaged"] == true)
            .ok_or("not latched")
    });
}

#[test]
fn with_quorum_durability_a_receipt_outlives_its_benchs_computer() {
    let mut operator = Operator::at(&["--controls", "2", "--benches", "1"]);
    operator.until_voters(&["c1", "c2"]);
    operator.urls.truncate(1);
    fs::write(
        operator.folder("c1").join("facility.toml"),
        "version = 1\ndurability = 'quorum'\n",
    )
    .unwrap();
    operator.types("c1", "settings facility.toml").success();
    assert!(
        operator
            .types("c1", "settings")
            .success()
            .contains("quorum")
    );
    operator
        .types("c1", "lockout b1/psu --reason rewiring")
        .success();

    let mut unreplicated = write(&operator.session(), 5);
    operator.until_b1_writes();
    operator.lab.signal("c2", Signal::SIGSTOP);
    unreplicated["deadline_ms"] = 3000.into();
    let refusal = operator
        .ask("mhs.resource.write", unreplicated.clone())
        .unwrap_err();
    operator.lab.signal("c2", Signal::SIGCONT);
    assert_eq!(refusal.code, Code::OutcomeUnknown, "{refusal}");
    let retried = eventually(|| operator.ask("mhs.resource.write", unreplicated.clone()));
    assert_eq!(retried["replayed"], true);

    let (agent, session) = (operator.lab.client("agent", "c1"), operator.session());
    let own = rpc(&agent, "mhs.session.open", json!({})).unwrap()["session_id"].take();
    let mut power = on(
        "laser",
        &own,
        json!({"capability_id": "cap.optics.set_power.v1", "input": {"power": 5}}),
    );
    let asked = rpc(&agent, "mhs.safety.permit", power.clone()).unwrap_err();
    operator
        .ask(
            "x-fabric.approvals.decide",
            json!({"approval_id": asked.details["approval_id"], "approve": true}),
        )
        .unwrap();
    power["permit_id"] =
        rpc(&agent, "mhs.safety.permit", power.clone()).unwrap()["permit_id"].take();
    let dose = dose(&session);
    let receipt = operator.ask("mhs.command", dose.clone()).unwrap();
    operator.lab.kill("b1");
    let (data, dead) = (
        operator.folder("b1").join("data"),
        operator.folder("b1").join("dead"),
    );
    fs::rename(&data, &dead).unwrap();

    let mut bench = operator.replace_b1();
    operator.assert_inherited(&dose, &receipt);
    assert_eq!(
        safety(&operator.client(), "psu")["lockouts"][0]["reason"],
        "rewiring"
    );
    let refused = rpc(&agent, "mhs.command", power).unwrap();
    assert_eq!(refused["error"]["mhs_code"], Code::PermitInvalid.as_str());

    // The dead computer boots again after all.
    bench.terminate().success();
    fs::remove_dir_all(&data).unwrap();
    fs::rename(&dead, &data).unwrap();
    let _former = operator.lab.restart("b1");
    let local = operator.local();
    eventually(|| {
        Some(safety(&local, "register"))
            .filter(|it| it["estop"]["engaged"] == true)
            .ok_or("not latched")
    });
    let session = rpc(&local, "mhs.session.open", json!({})).unwrap()["session_id"].take();
    assert!(
        rpc(
            &local,
            "mhs.safety.reset",
            on("register", &session, json!({}))
        )
        .unwrap_err()
        .has_reason("fork")
    );
}
