//! Backups, restores, and the checkpoints that notice them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use fabric_schemas::Code;
use serde_json::{Value, json};

use super::{Operator, acts, count, write};
use crate::harness::{Running, eventually, rpc};

const VERIFY: &str = "evidence verify record.jsonl --trust ca.pem --witness monday.checkpoint";

impl Operator {
    /// Restores on `machine`, and turns to the new member with the new token.
    pub(super) fn restore(&mut self, machine: &str) -> Running {
        self.brings_root_key(machine).types(
            machine,
            "restore --from facility.backup --root-key root.key --dir new --advertise c1.lab.example:7401",
        )
        .success();
        self.turn_to_restored(machine, "new")
    }

    fn turn_to_restored(&mut self, machine: &str, dir: &str) -> Running {
        let new = self.folder(machine).join(dir);
        self.urls = vec![self.configure_member(&new.join("control.toml"))];
        self.token_file = new.join("operator.token");
        self.starts(
            machine,
            &"control --config new/control.toml".replace("new", dir),
        )
    }

    fn lease(&self, device: &str) -> Value {
        let params = json!({"session_id": self.session(), "device_ids": [format!("mhs://demo/b1/{device}")], "ttl_s": 3600});
        eventually(|| self.ask("x-fabric.leases.acquire", params.clone()))
    }
}

#[test]
fn a_restore_after_losing_every_member_regains_the_benches_receipts_and_voids_the_rest() {
    let mut operator = Operator::at(&["--controls", "2", "--benches", "1"]);
    operator.until_voters(&["c1", "c2"]);
    let (folder, early, old_client) = (
        operator.folder("spare"),
        operator.until_b1_writes(),
        operator.client(),
    );
    operator
        .types("spare", "evidence checkpoint --out monday.checkpoint")
        .success();
    operator
        .types("spare", "backup --out facility.backup")
        .success();
    assert_eq!(
        fs::metadata(folder.join("facility.backup"))
            .unwrap()
            .permissions()
            .mode()
            & 0o77,
        0
    );

    // All of this is lost with the members, but for what the benches know.
    let late = operator.until_b1_writes();
    operator
        .types("spare", "lockout b1/psu --reason rewiring")
        .success();
    let b2 = format!(
        "version = 1\ndata_dir = 'data'\nlisten = '127.0.0.1:{}'\n[discovery]\nmdns = 'loopback'\n[[device]]\nname = 'register'\nvirtual = 'register'\n",
        crate::harness::free_ports(1)
    );
    fs::write(operator.folder("b2").join("bench.toml"), b2).unwrap();
    let join_b2 = |operator: &Operator| {
        operator
            .types("b2", "join-token bench b2 > b2.join")
            .success();
        operator.starts("b2", "node --config bench.toml --join-token-file b2.join")
    };
    let mut b2 = join_b2(&operator);
    let of_b2 = eventually(|| {
        serde_json::from_str::<Value>(
            &operator
                .types("b2", "write b2/register value=2 --json")
                .stdout,
        )
        .ok()
        .filter(|it| it["status"] == "completed")
        .ok_or("not yet")
    });
    let (old_lease, old_session) = (operator.lease("register"), operator.session());
    operator
        .types("spare", "evidence checkpoint --out tuesday.checkpoint")
        .success();
    b2.terminate().success();
    operator.lab.kill("c1");
    operator.lab.kill("c2");

    let _new = operator.restore("spare");
    let after = operator.until_b1_writes();
    assert!(operator.lease("pump")["epoch"].as_u64() > old_lease["epoch"].as_u64());
    let refusal = operator
        .ask("mhs.resource.write", write(&old_session, 1))
        .unwrap_err();
    assert_eq!(refusal.code, Code::SessionUnknown);
    let old_token = format!("devices --token-file {}", operator.lab.token_file("agent"));
    operator
        .types("spare", &old_token)
        .assert_failed(4, "revoked");
    assert!(
        operator
            .types("spare", "write b1/psu voltage=1")
            .stdout
            .contains("rewiring")
    );
    let _b2 = join_b2(&operator);
    operator.until_status(|status| status["benches"][1]["linked"] == true);

    let _c3 = operator.add_member("c3");
    operator.until_voters(&["c1", "c3"]);
    operator.urls.remove(0);
    let record = operator.record("spare");
    for receipt in [early, late, of_b2, after] {
        assert_eq!(
            count(&record, "receipt_id", &receipt["receipt_id"]),
            1,
            "{receipt}"
        );
    }
    assert_eq!(
        (acts(&record, "backup_taken"), acts(&record, "restored")),
        (1, 1)
    );
    // To a witness, this is a history that the holder of the CA has rewritten.
    operator.types("spare", VERIFY).success();
    operator
        .types("spare", &VERIFY.replace("monday", "tuesday"))
        .assert_failed(1, "witness");

    for mut old in ["c1", "c2"].map(|name| operator.lab.restart(name)) {
        old.finish().assert_failed(1, "restored from a backup");
    }
    assert!(rpc(&old_client, "mhs.resource.write", write(&old_session, 1)).is_err());
    operator.until_b1_writes();
}

#[test]
fn the_last_member_of_a_lost_quorum_gives_a_backup_and_a_damaged_one_restores_nothing() {
    let mut operator = Operator::at(&["--controls", "2", "--benches", "1"]);
    let receipt = operator.until_b1_writes();
    let line = "backup --config control.toml --out facility.backup";
    operator
        .types("c2", line)
        .assert_failed(1, "another process is using it");
    operator.lab.kill("c1");
    operator.lab.kill("c2");
    operator.types("c2", line).success();

    let folder = operator.folder("c2");
    let whole = fs::read(folder.join("facility.backup")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let line = "restore --from facility.backup --dir new";
    operator.types("c2", line).assert_failed(1, "--root-key");
    operator
        .types("c2", &format!("{line} --root-key ca.pem"))
        .assert_failed(2, "not a root key");
    operator.brings_root_key("c2");
    let key = fs::read_to_string(folder.join("root.key")).unwrap();
    let wide = Vec::from_iter(key.encode_utf16().flat_map(u16::to_le_bytes));
    let bare = key.lines().find(|it| it.starts_with("AGE-")).unwrap();
    let with_copy = format!("{line} --root-key copy.key");
    operator
        .types("c2", &with_copy)
        .assert_failed(2, "No such file");
    for (bytes, cause) in [(&wide[..], "UTF-16"), (bare.as_bytes(), "the whole file")] {
        fs::write(folder.join("copy.key"), bytes).unwrap();
        operator.types("c2", &with_copy).assert_failed(2, cause);
    }
    let damages: [(&[u8], _); 4] = [
        (&whole[..whole.len() - 1], "cut short"),
        (&flipped, "damaged"),
        (b"labfabric backup 9\n", "format 9"),
        (b"notes\n", "did not write this"),
    ];
    for (bytes, cause) in damages {
        fs::write(folder.join("damaged"), bytes).unwrap();
        operator
            .types("c2", "restore --from damaged --root-key root.key --dir new")
            .assert_failed(1, cause);
        assert_eq!(fs::read_dir(folder.join("new")).unwrap().count(), 0);
    }
    let _new = operator.restore("c2");
    assert_eq!(
        count(&operator.record("c2"), "receipt_id", &receipt["receipt_id"]),
        1
    );
}

#[test]
fn a_checkpoint_exposes_a_cut_and_cannot_be_moved() {
    let operator = Operator::at(crate::harness::Lab::SMALL);
    operator.record("c1");
    operator.until_b1_writes();
    operator
        .types("c1", "evidence checkpoint --out monday.checkpoint")
        .success();
    operator.types("c1", VERIFY).assert_failed(1, "cut off");
    operator.record("c1");
    operator.types("c1", VERIFY).success();

    let file = operator.folder("c1").join("monday.checkpoint");
    let mut checkpoint: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    checkpoint["head"]["seq"] = 1.into();
    fs::write(file, checkpoint.to_string()).unwrap();
    operator
        .types("c1", VERIFY)
        .assert_failed(1, "not a checkpoint that c1 signed");
}

#[test]
fn a_restore_ends_a_plan_and_finds_out_what_became_of_its_step() {
    let mut operator = Operator::at(crate::harness::Lab::SMALL);
    let text = "version = 1\nname = 'p'\nrevision = '1'\n[[step]]\nname = 'dose'\n\
                device = 'b1/pump'\ncall = 'cap.actuation.pump.v1'\n\
                input = { volume = 1000, flow_rate = 1, direction = 'forward' }\n";
    fs::write(operator.folder("spare").join("plan.toml"), text).unwrap();
    let id = operator.types("spare", "plan run plan.toml --detach");
    let follow = format!("plan follow {} --json", id.success().trim());
    let pump = |operator: &Operator| operator.types("spare", "read b1/pump --json").stdout;
    eventually(|| pump(&operator).find(r#""running":true"#).ok_or("no dose"));
    let backup = operator.types("spare", "backup --out facility.backup");
    backup.success();
    operator.lab.kill("c1");

    let _new = operator.restore("spare");
    operator.until_b1_writes();
    let plan: Value = serde_json::from_str(&operator.types("spare", &follow).stdout).unwrap();
    assert_eq!(plan["error"]["details"]["reason"], "restored", "{plan:#}");
    assert_eq!(plan["steps"][0]["state"], "cancelled");
    assert!(pump(&operator).contains(r#""doses":1,"running":false"#));
}

#[test]
fn a_members_disk_that_turns_up_after_a_restore_adds_what_only_it_holds() {
    let mut operator = Operator::at(crate::harness::Lab::SMALL);
    let backup = "backup --out facility.backup";
    operator.types("spare", backup).success();
    let only_there = operator.until_b1_writes();
    operator
        .types("c1", "lockout b1/psu --reason rewiring")
        .success();
    operator.record("c1");
    operator.lab.kill("c1");
    operator.lab.kill("b1");
    fs::remove_dir_all(operator.folder("b1").join("data")).unwrap();

    let mut restored = operator.restore("spare");
    operator.until_voters(&["c1"]);
    operator.types("spare", backup).success();
    restored.terminate().success();
    let survivor = "backup --config control.toml --out ../spare/survivor.backup";
    operator.types("c1", survivor).success();
    let merge =
        "restore --from facility.backup --from survivor.backup --root-key root.key --dir merged";
    let merged = operator.types("spare", merge);
    assert!(
        merged.code == Some(0) && merged.stderr.is_empty(),
        "{merged:?}"
    );
    let _merged = operator.turn_to_restored("spare", "merged");
    operator.until_voters(&["c1"]);

    let _bench = operator.replace_b1();
    let mut again = write(&operator.session(), 1);
    again["command_id"] = only_there["command_id"].clone();
    let replayed = operator.ask("mhs.resource.write", again).unwrap();
    assert_eq!(replayed["receipt_id"], only_there["receipt_id"]);
    let lockouts = &super::benches::safety(&operator.client(), "psu")["lockouts"];
    assert_eq!(lockouts[0]["reason"], "rewiring");
    let record = operator.record("spare");
    assert_eq!(count(&record, "receipt_id", &only_there["receipt_id"]), 1);
    assert_eq!(
        (acts(&record, "locked_out"), acts(&record, "restored")),
        (1, 2)
    );
}
