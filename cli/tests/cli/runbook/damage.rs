//! A bench whose disk has gone bad.

use std::fs;

use fabric_facade::client::Client;
use serde_json::{Value, json};

use super::benches::{dose, on, safety};
use super::{Operator, acts, count};
use crate::harness::{Lab, eventually, rpc};

const RECOVER: &str = "bench recover b1 --reason disk-checked";
const RECOVER_ALONE: &str = "bench recover b1 --reason disk-checked --without-record -e http://127.0.0.1:7410 --token-file data/local.token";

fn open_session(client: &Client) -> Value {
    eventually(|| rpc(client, "mhs.session.open", json!({})))["session_id"].take()
}

fn small_dose(session: &Value) -> Value {
    let mut dose = dose(session);
    dose["input"]["volume"] = 1.into();
    dose
}

fn send_again(client: &Client, dose: &Value) -> Result<Value, fabric_schemas::MhsError> {
    let mut again = dose.clone();
    again["session_id"] = open_session(client);
    rpc(client, "mhs.command", again)
}

fn reset_pump(client: &Client) {
    let session = open_session(client);
    eventually(
        || match rpc(client, "mhs.safety.reset", on("pump", &session, json!({}))) {
            Ok(receipt) if receipt["status"] == "completed" => Ok(()),
            other => Err(other),
        },
    );
}

impl Operator {
    /// Flips a bit in every copy of the command's id that the bench has stored.
    fn damage(&self, command: &Value) {
        let (id, mut copies) = (command["command_id"].as_str().unwrap().as_bytes(), 0);
        for name in ["journal.redb", "journal.wal0"] {
            let path = self.folder("b1").join("data").join(name);
            let mut bytes = fs::read(&path).unwrap();
            for at in 0..bytes.len() {
                if bytes[at] == id[0] && bytes[at..].starts_with(id) {
                    bytes[at] ^= 1;
                    copies += 1;
                }
            }
            fs::write(path, bytes).unwrap();
        }
        assert!(copies > 0);
    }
}

#[test]
fn a_damaged_bench_is_latched_until_it_has_recovered_from_the_record() {
    let mut operator = Operator::at(Lab::SMALL);
    operator.until_b1_writes();
    let (client, session) = (operator.client(), operator.session());
    let doses = [(); 3].map(|()| small_dose(&session));
    let receipts = (doses.clone()).map(|dose| operator.ask("mhs.command", dose).unwrap());
    (operator.types("c1", "lockout b1/psu --reason rewiring")).success();
    (operator.types("c1", "alarm set high b1/psu voltage --max 50 --no-data 1h")).success();
    operator.record("b1");
    operator.lab.kill("b1");
    operator.damage(&doses[1]);
    let data = operator.folder("b1").join("data");
    fs::write(data.join("identity.key"), [0; 168]).unwrap();

    let bench = operator.lab.restart("b1");
    operator.until_status(|status| status["alarms"][0]["kind"] == "damage");
    let status = operator.types("b1", "status").stdout;
    assert!(status.contains("data/journal.") && status.contains("labfabric bench recover b1"));
    assert!(bench.stderr().contains("ALARM"));
    operator.until_listed(&["b1:damage active", "high no_data"]);
    assert_eq!(safety(&client, "pump")["estop"]["engaged"], true);
    operator.types("b1", "read b1/pump --label run=7").success();
    let table = operator.types("b1", "data --label run=7");
    table.assert_failed(5, "could not record 1 reading");
    eventually(|| match send_again(&client, &doses[1]) {
        Err(refusal) if refusal.has_reason("damaged") => Ok(()),
        Ok(receipt) => panic!("a damaged bench answered: {receipt}"),
        Err(other) => Err(other),
    });

    let recovered = operator.types("b1", RECOVER).success();
    assert!(recovered.contains("recovered: b1"), "{recovered}");
    operator.until_status(|status| status["alarms"][0].is_null());
    operator.until_listed(&["high ok"]);
    reset_pump(&client);
    for (dose, given) in doses.iter().zip(&receipts) {
        let replayed = send_again(&client, dose).unwrap();
        assert_eq!(replayed["evidence"], given["evidence"]);
    }
    assert_eq!(safety(&client, "pump")["cumulative"][0]["used"], 3.0);
    assert_eq!(safety(&client, "psu")["lockouts"][0]["reason"], "rewiring");
    assert!(acts(&operator.record("b1"), "recovered") > 0);
    let names = fs::read_dir(data)
        .unwrap()
        .map(|it| it.unwrap().file_name());
    assert!(
        names
            .into_iter()
            .any(|it| it.to_string_lossy().starts_with("damaged-"))
    );
}

#[test]
fn with_no_cluster_a_damaged_bench_goes_on_and_what_it_saved_reaches_the_record() {
    let mut operator = Operator::at(Lab::SMALL);
    operator.until_b1_writes();
    operator.lab.kill("c1");
    let local = operator.local();
    let session = open_session(&local);
    let doses = [(); 6].map(|()| small_dose(&session));
    let receipts = (doses.clone()).map(|dose| rpc(&local, "mhs.command", dose).unwrap());
    operator.lab.kill("b1");
    operator.damage(&doses[2]);

    let _bench = operator.lab.restart("b1");
    let status = eventually(|| rpc(&local, "x-fabric.status", json!({})));
    assert_eq!(status["alarms"][0]["kind"], "damage");
    let alone = RECOVER_ALONE.replace("http://127.0.0.1:7410", operator.lab.url("b1"));
    let refused = operator.types("b1", &alone.replace(" --without-record", ""));
    assert!(refused.code != Some(0) && refused.stderr.contains("--without-record"));
    operator.types("b1", &alone).success();
    reset_pump(&local);
    assert!(
        send_again(&local, &doses[2])
            .unwrap_err()
            .has_reason("damaged")
    );
    assert_eq!(send_again(&local, &doses[4]).unwrap()["replayed"], true);
    let later = send_again(&local, &small_dose(&session)).unwrap();
    assert_eq!(later["status"], "completed");
    assert_eq!(safety(&local, "pump")["cumulative"][0]["used"], 7.0);

    let _member = operator.lab.restart("c1");
    operator.until_status(|status| {
        status["benches"][0]["online"] == true && status["alarms"][0].is_null()
    });
    let record = operator.record("b1");
    let recorded = |given: &Value| count(&record, "receipt_id", &given["receipt_id"]);
    assert_eq!(receipts.each_ref().map(recorded), [1, 1, 0, 1, 1, 1]);
    assert_eq!(recorded(&later), 1);
}
