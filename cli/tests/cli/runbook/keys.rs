//! Rotations, and what they leave to a thief.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use fabric_evidence::{Bundle, Signature};
use fabric_proto::Role;
use fabric_schemas::{Name, Timestamp};
use fabric_trust::{Authority, Identity};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Operator, acts, copy_folder, write};
use crate::harness::{Finished, Lab, eventually, rpc};

const ROTATE: &str = "ca rotate --root-key root.key --reason disk-stolen";
const JOIN_AS_C9: &str = "control --config control.toml --join-token-file c9.join";
const VERIFY: &str = "evidence verify record.jsonl --trust ca.pem";

impl Operator {
    fn rotates(&self) -> Finished {
        self.brings_root_key("desk").types("desk", ROTATE)
    }

    fn shuts_down(&mut self, name: &str) {
        self.lab.signal(name, Signal::SIGTERM);
        self.lab.until_it_ends(name);
    }

    fn identity_of(&self, name: &str) -> Identity {
        let loaded = Identity::load(&self.lab.dir.join(name).join("data"));
        loaded.unwrap().unwrap()
    }

    /// Whether that process has saved a certificate from the key of this date, and refuses earlier keys.
    fn has_caught_up(&self, name: &str, date: Timestamp) -> bool {
        let identity = self.identity_of(name);
        (identity.certificate().generation, identity.revoked_before()) == (date, date)
    }
}

fn date_of(rotated: &Finished) -> Timestamp {
    assert_eq!(rotated.code, Some(0), "{rotated:#?}");
    let mut words = rotated.stdout.split(' ');
    words.find_map(|word| word.parse().ok()).unwrap()
}

fn only_page(export: &Path) -> Bundle {
    serde_json::from_slice(&fs::read(export).unwrap()).unwrap()
}

#[test]
fn after_a_rotation_a_members_folder_and_a_backup_neither_link_nor_command_nor_sign() {
    let mut operator = Operator::at(Lab::SMALL);
    let (desk, thief) = (operator.folder("desk"), operator.lab.dir.join("thief"));
    operator.until_b1_writes();
    operator.record("desk");
    fs::rename(desk.join("record.jsonl"), desk.join("old.jsonl")).unwrap();
    let backup = "backup --out facility.backup";
    operator.types("desk", backup).success();
    let invite = "join-token control c9 > c9.join";
    operator.types("desk", invite).success();
    // The thief's copy is a whole cluster, with a quorum of its own and the member's own ports.
    operator.shuts_down("c1");
    copy_folder(&operator.folder("c1"), &thief);
    let mut c1 = operator.lab.restart("c1");
    operator.until_b1_writes();
    let stolen = Authority::load(&thief.join("data")).unwrap().unwrap();

    let ca_pem = fs::read(operator.lab.dir.join("ca.pem")).unwrap();
    let date = date_of(&operator.rotates());
    assert_eq!(fs::read(operator.lab.dir.join("ca.pem")).unwrap(), ca_pem);
    operator.until_b1_writes();
    let checkpoint = "evidence checkpoint --out rotated.checkpoint";
    operator.types("desk", checkpoint).success();
    operator.until_b1_writes();
    assert_eq!(acts(&operator.record("desk"), "ca_rotated"), 1);

    // Old evidence verifies: by itself, and as the beginning of the new.
    let old = VERIFY.replace("record", "old");
    operator.types("desk", &old).success();
    let both = format!("{VERIFY} --witness old.jsonl --revoked-before {date}");
    operator.types("desk", &both).success();
    let judge = |operator: &Operator, page: &Bundle| {
        let report = operator.ask("mhs.evidence.verify", json!({"bundle": page}));
        report.unwrap()["valid"] == true
    };
    assert!(judge(&operator, &only_page(&desk.join("old.jsonl"))));

    // The stolen key certifies a bench and a member, which seal and sign today's receipts.
    let enrol = |role, name| stolen.enrol(role, &Name::literal(name), Timestamp::now());
    let (key, certificate) = enrol(Role::Bench, "b1").unwrap().signer();
    let mut forged = only_page(&desk.join("record.jsonl"));
    let seal = &mut forged.fabric.seals[0];
    (seal.signature, seal.certificate) = (Signature::sign(&key, &seal.head_digest), certificate);
    (forged.signature, forged.fabric.signature) = (None, None);
    let (mut signed, (key, certificate)) =
        (forged.clone(), enrol(Role::Control, "c1").unwrap().signer());
    signed.sign(&key, &certificate, true);
    let verify_forged = VERIFY.replace("record", "forged");
    for page in [&forged, &signed] {
        fs::write(desk.join("forged.jsonl"), json!(page).to_string()).unwrap();
        for known in [
            "--witness rotated.checkpoint",
            &format!("--revoked-before {date}"),
        ] {
            let verified = operator.types("desk", &format!("{verify_forged} {known}"));
            verified.assert_failed(1, "revoked");
        }
    }

    // A join token from before would fetch the new key.
    operator.configure_member(&desk.join("control.toml"));
    operator
        .types("desk", JOIN_AS_C9)
        .assert_failed(1, "did not issue it");

    // The copy runs in the member's place, and the bench restarts. Only the bench's disk protects it.
    eventually(|| {
        operator
            .has_caught_up("b1", date)
            .then_some(())
            .ok_or("unsaved")
    });
    c1.terminate().success();
    operator.shuts_down("b1");
    let mut copy = operator.starts("thief", "control --config control.toml");
    operator.until_voters(&["c1"]);
    let mut b1 = operator.lab.restart("b1");
    b1.until(|it| {
        it.stderr()
            .find("issuing key was revoked")
            .ok_or("not dialled yet")
    });
    let mut command = write(&operator.session(), 2);
    command["deadline_ms"] = 500.into();
    let refusal = operator.ask("mhs.resource.write", command).unwrap_err();
    assert!(refusal.has_reason("bench_unreachable"), "{refusal}");

    // It can add to its own copy of the record, which nobody who knows of the rotation accepts.
    operator
        .types("desk", "tokens create agent:thief")
        .success();
    let export = "evidence export --out forged.jsonl --partial";
    operator.types("desk", export).success();
    let verified = operator.types("desk", &format!("{verify_forged} --revoked-before {date}"));
    verified.assert_failed(1, "revoked");
    let verified = operator.types(
        "desk",
        &format!("{verify_forged} --witness rotated.checkpoint"),
    );
    verified.assert_failed(1, "witness");
    operator
        .types("desk", "evidence checkpoint --out forged.checkpoint")
        .success();
    let verified = operator.types("desk", &format!("{VERIFY} --witness forged.checkpoint"));
    verified.assert_failed(1, "signed under a key that has been revoked");
    copy.terminate().success();
    let _c1 = operator.lab.restart("c1");
    operator.until_b1_writes();
    assert!(!judge(&operator, &only_page(&desk.join("forged.jsonl"))));

    // The backup opens for no key that the thief has.
    let backup = fs::read(desk.join("facility.backup")).unwrap();
    assert!(backup.starts_with(b"age-encryption.org/v1\n"));
    assert!(!String::from_utf8_lossy(&backup).contains("mhs://demo"));
    let pem = stolen.key_pem() + stolen.certificate_pem();
    let as_root: String = pem.lines().flat_map(|line| ["# ", line, "\n"]).collect();
    fs::write(desk.join("stolen.key"), as_root).unwrap();
    operator
        .types(
            "desk",
            "restore --from facility.backup --root-key stolen.key --dir new",
        )
        .assert_failed(1, "does not open it");
    operator
        .types("desk", &ROTATE.replace("root.key", "stolen.key"))
        .assert_failed(1, "did not certify the issuing key");
}

#[test]
fn a_rotation_fails_no_command_can_be_resumed_and_tells_whoever_was_away() {
    let mut operator = Operator::at(&["--controls", "3", "--benches", "2"]);
    operator.until_voters(&["c1", "c2", "c3"]);
    operator.until_b1_writes();
    operator.shuts_down("b2");
    // One address is enough.
    operator.urls.truncate(1);
    let log_of_b1 = || fs::read_to_string(operator.lab.dir.join("b1/log")).unwrap();
    let links_lost = log_of_b1().matches("link ended").count();

    let is_over = AtomicBool::new(false);
    let done = [0; 3].map(AtomicUsize::new);
    let load = |member: &str, done: &AtomicUsize| {
        let client = operator.lab.client("operator", member);
        while !is_over.load(Ordering::Relaxed) {
            // Sessions go through raft, and commands through the bench's link.
            let session = rpc(&client, "mhs.session.open", json!({})).unwrap()["session_id"].take();
            let receipt = rpc(&client, "mhs.resource.write", write(&session, 1)).unwrap();
            assert_eq!(receipt["status"], "completed", "{receipt}");
            rpc(&client, "mhs.session.close", json!({"session_id": session})).unwrap();
            done.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    };
    // A folder in the place of its draft keeps c3 from saving the key.
    let obstacle = operator.lab.dir.join("c3/data/authority.json.new");
    fs::create_dir(&obstacle).unwrap();
    let invite = "join-token control c9 > c9.join";
    operator.types("desk", invite).success();
    operator.configure_member(&operator.folder("desk").join("control.toml"));
    let (interrupted, joined, resumed) = std::thread::scope(|scope| {
        let callers = ["c1", "c2", "c3"].into_iter().zip(&done);
        let callers: Vec<_> = callers
            .map(|(member, done)| scope.spawn(move || load(member, done)))
            .collect();
        let await_commands = || {
            for (caller, done) in callers.iter().zip(&done) {
                let before = done.load(Ordering::Relaxed);
                let has_gone_on =
                    || done.load(Ordering::Relaxed) > before + 1 || caller.is_finished();
                eventually(|| has_gone_on().then_some(()).ok_or("no command"));
            }
        };
        await_commands();
        let interrupted = operator.rotates();
        let joined = operator.types("desk", JOIN_AS_C9);
        await_commands();
        fs::remove_dir(&obstacle).unwrap();
        let resumed = operator.rotates();
        await_commands();
        is_over.store(true, Ordering::Relaxed);
        (interrupted, joined, resumed)
    });
    interrupted.assert_failed(1, "unfinished at c3");
    // Some members held the new key by then.
    joined.assert_failed(1, "did not issue it");
    let date = date_of(&resumed);
    assert!(
        resumed.stderr.contains("the bench b2 was not in touch"),
        "{resumed:#?}"
    );
    assert_eq!(log_of_b1().matches("link ended").count(), links_lost);
    for name in ["c1", "c2", "c3", "b1"] {
        eventually(|| operator.has_caught_up(name, date).then_some(()).ok_or(name));
    }

    // A member that is away has just what the thief of its folder would have.
    operator.shuts_down("c3");
    operator.until_voters(&["c1", "c2"]);
    let rotated = operator
        .types("desk", &format!("{ROTATE} --json"))
        .success();
    let rotated: Value = serde_json::from_str(&rotated).unwrap();
    assert_eq!(
        (&rotated["left_out"], &rotated["away"]),
        (&json!(["c3"]), &json!(["b2"]))
    );
    let date = rotated["revoked_before"].as_str().unwrap().parse().unwrap();
    let (_b2, mut c3) = (operator.lab.restart("b2"), operator.lab.restart("c3"));
    c3.finish().assert_failed(1, "labfabric join-token control");
    let left = Authority::load(&operator.lab.dir.join("c3/data")).unwrap();
    assert!(left.unwrap().generation() < date);
    fs::remove_dir_all(operator.lab.dir.join("c3/data")).unwrap();
    let _c3 = operator.add_member("c3");
    operator.until_voters(&["c1", "c2", "c3"]);
    eventually(|| operator.has_caught_up("b2", date).then_some(()).ok_or("b2"));
    operator.until_status(|status| status["benches"][1]["linked"] == true);
    operator
        .types("desk", "write b2/register value=1")
        .success();
    assert_eq!(acts(&operator.record("desk"), "ca_rotated"), 2);
}
