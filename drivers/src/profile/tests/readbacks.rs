//! A write's readback in place of its acknowledgement, on a line of text.

use std::collections::BTreeSet;

use fabric_schemas::ResourceId;
use serde_json::{Value, json};

use super::fake::{Fake, Script};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, rig};
use crate::rig::Rig;

/// Its `level` is read back, and is not acknowledged. It has 30 more properties.
fn meter() -> String {
    let readback = "readback = { tolerance = 0.01 }";
    let spare = (0..30).map(|number| {
        format!(
            "[[resource.property]]\nname = 'p{number}'\nunit = 'V'\nwire.query = 'P{number}?'\n"
        )
    });
    let meter = METER.replacen("wire.ack = \"OK\"", readback, 1);
    meter.replace("[stop]", &(String::from_iter(spare) + "[stop]"))
}

/// It keeps a level, unless it has something to `say` to it that begins with `ERR`.
fn keeping(say: impl Fn(&str) -> &'static str + Send + 'static) -> impl Script {
    let mut level = "7.0".to_owned();
    move |line: &str| match line.strip_prefix("LEVEL ") {
        Some(sent) => {
            if !say(sent).starts_with("ERR") {
                level = sent.to_owned();
            }
            say(sent).to_owned()
        }
        None if line == "ID?" => "ACME 1\n".to_owned(),
        None if line == "LEVEL?" => format!("{level}\n"),
        None => "0\n".to_owned(),
    }
}

/// What the write was shown, and its lines.
async fn write(rig: &Rig, fake: &Fake, level: u8) -> (Value, String) {
    let before = fake.heard().len();
    let output = rig.write(json!({ "level": level })).await.unwrap();
    (json!(output.shown), fake.heard()[before..].join(" "))
}

#[tokio::test]
async fn the_readback_acknowledges_a_write_once_the_instrument_is_known_to_say_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let on_socket = Fake::on_socket(keeping(|_| "")).await;
    let on_pty = Fake::on_pty(&folder.path().join("port"), keeping(|_| ""));
    for fake in [on_socket, on_pty] {
        let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter());
        let first = write(&rig, &fake, 1).await;
        assert_eq!(first, (Value::Null, "ID? LEVEL 1.0 ID?".into()));
        let second = write(&rig, &fake, 2).await;
        assert_eq!(second, (json!({"level": 2.0}), "LEVEL 2.0 LEVEL?".into()));
    }
}

#[tokio::test]
async fn with_no_identity_the_readback_is_the_only_query() {
    let fake = Fake::on_socket(keeping(|_| "")).await;
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter());
    let written = write(&rig, &fake, 2).await;
    assert_eq!(written, (json!({"level": 2.0}), "LEVEL 2.0 LEVEL?".into()));
}

#[tokio::test]
async fn what_an_instrument_says_to_a_command_is_never_taken_for_a_reading() {
    for is_silent_at_first in [false, true] {
        let say = move |sent: &str| match sent {
            "1.0" if is_silent_at_first => "",
            "3.0" => "3.0\n",
            _ => "1\n",
        };
        let fake = Fake::on_socket(keeping(say)).await;
        let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter());
        for level in 1..=3 {
            assert_eq!(write(&rig, &fake, level).await.0, Value::Null);
            assert_eq!(rig.value("level").await, f64::from(level));
        }
    }
}

#[tokio::test]
async fn silence_after_one_setting_says_nothing_of_another() {
    let mut meter_itself = keeping(|_| "");
    let fake = Fake::on_socket(move |line: &str| match line {
        "ON 1" | "ON?" => "1\n".to_owned(),
        _ => meter_itself(line),
    });
    let fake = fake.await;
    let switch = "[[resource.property]]\nname = 'on'\ntype = 'boolean'\nreadback = {}\n\
                  wire.query = 'ON?'\nwire.set = 'ON {value}'\n[stop]";
    let meter = meter().replace("[stop]", switch);
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], &meter);
    write(&rig, &fake, 1).await;
    for _ in 0..2 {
        assert_eq!(rig.write(json!({"on": true})).await.unwrap().shown, None);
    }
    assert_eq!(write(&rig, &fake, 2).await.0, json!({"level": 2.0}));
}

#[tokio::test]
async fn a_refusal_ahead_of_the_readback_fails_the_write() {
    let say = |sent: &str| if sent == "2.0" { "ERR 5\n" } else { "" };
    let fake = Fake::on_socket(keeping(say)).await;
    let text = [IDENTITY, NO_TIMEOUT, "errors = ['ERR 5']"];
    let rig = rig(&fake.address, &text, &meter());
    write(&rig, &fake, 1).await;
    let failure = failure(rig.write(json!({"level": 2})).await);
    assert!(failure.contains("refused \"LEVEL 2.0\""), "{failure}");
    assert_eq!(write(&rig, &fake, 3).await.0, json!({"level": 3.0}));
}

#[tokio::test]
async fn a_write_that_nothing_answers_is_unknown() {
    let (mut healthy, mut is_dead) = (keeping(|_| ""), false);
    let fake = Fake::on_socket(move |line: &str| {
        is_dead |= line == "LEVEL 2.0";
        if is_dead {
            String::new()
        } else {
            healthy(line)
        }
    });
    let fake = fake.await;
    let rig = rig(&fake.address, &[IDENTITY, "timeout_ms = 1000"], &meter());
    write(&rig, &fake, 1).await;
    let failure = failure(rig.write(json!({"level": 2})).await);
    assert!(failure.starts_with("Unknown"), "{failure}");
}

#[tokio::test]
async fn a_read_for_some_fields_asks_for_no_other() {
    let fake = Fake::on_socket(keeping(|_| "")).await;
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter());
    let (needed, only) = (BTreeSet::from(["level".into()]), ["p7".into()].into());
    let main = ResourceId::literal("main");
    let sample = rig.driver.read_briefly(&main, &needed, Some(&only)).await;
    assert_eq!(
        json!(sample.unwrap().state),
        json!({"level": 7.0, "p7": 0.0})
    );
    assert_eq!(fake.heard(), ["LEVEL?", "P7?"]);
}
