//! A stop gets through, and is confirmed only on the instrument's own word.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fabric_schemas::CapabilityId;
use fabric_source::Source;
use serde_json::json;

use super::fake::{Fake, Script, healthy};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, rig};
use crate::rig::{eventually, patiently};
use crate::{Profile, STARTERS};

const SHORT_TIMEOUT: &str = "timeout_ms = 300";
const COMPLETE: &str = "complete = { query = '*OPC?', timeout_ms = 120000 }";

fn unacknowledged() -> String {
    METER.replace("wire.ack = \"OK\"", "")
}

/// Answers queries alone.
fn taciturn(command: &str) -> String {
    match command.ends_with('?') {
        true => healthy(command),
        false => String::new(),
    }
}

fn echo(command: &str) -> String {
    format!("{command}\n")
}

#[tokio::test]
async fn with_no_instrument_on_the_line_a_stop_is_sent_and_not_confirmed() {
    let self_acknowledged = METER.replace("\"OK\"", "\"OFF\"");
    let lenient = METER.replace("\"OK\"", "\"{*}\"");
    for (text, meter) in [
        ("", unacknowledged()),
        ("", self_acknowledged),
        ("", lenient),
        ("", METER.to_owned()),
        ("echo = true", unacknowledged()),
        ("prompt = \"\\n\"", unacknowledged()),
    ] {
        for line in [echo as fn(&str) -> String, |_| String::new()] {
            let fake = Fake::on_socket(line).await;
            let rig = rig(&fake.address, &[text, SHORT_TIMEOUT], &meter);
            let error = failure(rig.driver.stop().await);
            assert!(error.starts_with("Unknown"), "{text} {meter} {error}");
            fake.await_command("OFF").await;
        }
    }
}

#[tokio::test]
async fn a_stop_or_a_write_that_has_no_answer_is_followed_by_a_query() {
    let fake = Fake::on_socket(taciturn).await;
    let answered = rig(&fake.address, &[NO_TIMEOUT], &unacknowledged());
    answered.write(json!({"level": 1})).await.unwrap();
    answered.driver.stop().await.unwrap();
    assert_eq!(fake.heard(), ["LEVEL 1.0", "LEVEL?", "OFF", "LEVEL?"]);

    let nobody = Fake::on_socket(|_: &str| String::new()).await;
    let unanswered = rig(&nobody.address, &[SHORT_TIMEOUT], &unacknowledged());
    let error = failure(unanswered.write(json!({"level": 1})).await);
    assert!(error.starts_with("Unknown"), "{error}");
}

#[tokio::test]
async fn an_instrument_behind_an_echoing_adapter_needs_no_setting() {
    let folder = tempfile::tempdir().unwrap();
    let instruments = [
        (healthy as fn(&str) -> String, METER.to_owned()),
        (taciturn, unacknowledged()),
    ];
    for (instrument, meter) in instruments {
        for identity in [IDENTITY, ""] {
            let script = move |command: &str| echo(command) + &instrument(command);
            let fake = Fake::on_pty(&folder.path().join("port"), script);
            let rig = rig(&fake.address, &[identity, NO_TIMEOUT], &meter);
            patiently(rig.driver.stop()).await.unwrap();
            patiently(rig.write(json!({"level": 1}))).await.unwrap();
            assert_eq!(patiently(rig.value("level")).await, 7.0);
            patiently(rig.driver.stop()).await.unwrap();
            fake.unplug().await;
        }
    }
}

#[tokio::test]
async fn a_stop_that_fails_names_the_command_that_was_refused() {
    let fake = Fake::on_socket(|command: &str| match command {
        "OFF" => "NO SUCH COMMAND\n".to_owned(),
        other => healthy(other),
    });
    let fake = fake.await;
    let meter = METER.replace("name = \"level\"", "name = \"level\"\nsafe = 0");
    let meter = meter.replace("[stop]", "[stop]\nlatency_ms = 400");
    let rig = rig(&fake.address, &[SHORT_TIMEOUT], &meter);
    // On a busy machine an attempt may time out instead.
    let error = patiently(async {
        loop {
            let error = failure(rig.driver.stop().await);
            if error.contains("not 0") {
                return error;
            }
        }
    });
    let error = error.await;
    assert!(error.contains("NO SUCH"), "{error}");
}

#[tokio::test]
async fn an_instrument_may_acknowledge_a_stop_by_repeating_it() {
    let fake = Fake::on_socket(|command: &str| match command {
        "OFF" => echo(command),
        other => healthy(other),
    });
    let fake = fake.await;
    let meter = METER.replace("\"OK\"", "\"OFF\"");
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);
    for _ in 0..2 {
        patiently(rig.driver.stop()).await.unwrap();
    }
}

#[tokio::test]
async fn with_nothing_to_read_only_an_answer_to_the_stop_confirms_it() {
    for (text, ack, reply, is_confirmed) in [
        ("", "", "", false),
        ("echo = true", "", "OFF\n", false),
        ("", "wire.ack = 'OFF'", "OFF\n", false),
        (IDENTITY, "", "", true),
        ("prompt = '>'", "", ">", true),
        ("", "wire.ack = 'OK'", "OK\n", true),
    ] {
        let fake = Fake::on_socket(move |command: &str| match command {
            "OFF" => reply.into(),
            other => healthy(other),
        });
        let fake = fake.await;
        let shaker = format!(
            "[[resource]]\nname = 'main'\nkind = 'lab.shaker'\n\
             action = [{{ capability = 'x-cap.lab.shake.v1', wire.send = ['GO'] }}]\n\
             [stop]\nsafe_state = 'Off.'\nwire.send = ['OFF']\n{ack}"
        );
        let rig = rig(&fake.address, &[text, NO_TIMEOUT], &shaker);
        let stopped = patiently(rig.driver.stop()).await;
        fake.await_command("OFF").await;
        match is_confirmed {
            true => stopped.unwrap(),
            false => assert!(failure(stopped).contains("add a property"), "{text} {ack}"),
        }
    }
}

#[test]
fn a_profile_that_publishes_to_a_topic_that_it_reads_is_refused() {
    let (_, starter) = STARTERS.iter().find(|(name, _)| *name == "mqtt").unwrap();
    for (key, from) in [
        ("refresh = ", "lab/oven/get"),
        ("wire.set = ", "lab/oven/set/setpoint"),
        ("{ to = ", "lab/oven/purge"),
        ("{ to = ", "lab/oven/set/heating"),
    ] {
        for read in ["lab/oven/state", "lab/oven/ack"] {
            let looped = format!("{key}\"{read}\"");
            let text = starter.replace(&format!("{key}\"{from}\""), &looped);
            let mistake = Profile::parse(&Source::new("p.toml", &text)).unwrap_err();
            assert!(mistake.message.contains("also reads"), "{mistake}");
            let line = text.lines().nth(mistake.line.unwrap() - 1).unwrap();
            assert!(line.contains(&looped), "{line}");
        }
    }
}

/// An IEEE 488.2 instrument whose `LEVEL` starts work that goes on while `is_working` is set.
/// Once it is asked `*OPC?` meanwhile, it takes no other command.
fn slow_to_finish(is_working: Arc<AtomicBool>) -> impl Script {
    let (mut level, mut is_armed, mut is_blocked) = (7, false, false);
    move |command: &str| {
        let is_idle = !is_working.load(Ordering::SeqCst);
        match command {
            _ if is_blocked => {}
            "*OPC?" if is_idle => return "1\n".into(),
            "*OPC?" => is_blocked = true,
            "*OPC" => is_armed = true,
            // Bit 7 says that it was switched on.
            "*ESR?" if is_idle && std::mem::take(&mut is_armed) => return "+129\n".into(),
            "*ESR?" => return "+128\n".into(),
            "ID?" => return healthy(command),
            "LEVEL?" => return format!("{level}\n"),
            "OFF" => level = 0,
            _ => is_working.store(true, Ordering::SeqCst),
        }
        String::new()
    }
}

#[tokio::test]
async fn long_work_is_polled_so_that_a_stop_gets_through() {
    let folder = tempfile::tempdir().unwrap();
    let is_working = Arc::new(AtomicBool::new(false));
    let script = slow_to_finish(is_working.clone());
    let fake = Fake::on_pty(&folder.path().join("port"), script);
    let meter = unacknowledged().replace("unit = \"V\"", "unit = \"V\"\nsafe = 0");
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT, COMPLETE], &meter);
    let start_and_watch = async |level: u8| {
        let polls = fake.count("*ESR?");
        let (writing, cancel) = rig.start(CapabilityId::CONFIGURE, json!({"level": level}));
        eventually(async || fake.count("*ESR?") > polls + 4).await;
        assert!(!writing.is_finished());
        (writing, cancel)
    };

    let (writing, _) = start_and_watch(1).await;
    patiently(rig.driver.stop()).await.unwrap();
    assert!(failure(writing.await.unwrap()).starts_with("Unknown"));

    // The end of the interrupted work does not pass for the end of the next.
    is_working.store(false, Ordering::SeqCst);
    let (writing, _) = start_and_watch(2).await;
    is_working.store(false, Ordering::SeqCst);
    patiently(writing).await.unwrap().unwrap();
}

#[tokio::test]
async fn polling_hides_neither_a_refusal_nor_the_registers_error_bits() {
    let by_register = "error_queue = '*ESR?'";
    for (refusal, setting, verdict) in [("ERR\n", "", "Unknown"), ("", by_register, "\"16\"")] {
        let mut events = 0;
        let fake = Fake::on_socket(move |command: &str| {
            match command {
                "*OPC" => events |= 1,
                "*ESR?" => return format!("{}\n", std::mem::take(&mut events)),
                "LEVEL 2.0" => {
                    events |= 16;
                    return refusal.into();
                }
                _ => return taciturn(command),
            }
            String::new()
        });
        let fake = fake.await;
        let rig = rig(
            &fake.address,
            &[IDENTITY, COMPLETE, setting],
            &unacknowledged(),
        );
        let refused = failure(rig.write(json!({"level": 2})).await);
        assert!(refused.replace('\\', "").contains(verdict), "{refused}");
        rig.write(json!({"level": 1})).await.unwrap();
    }
}

#[tokio::test]
async fn an_instrument_with_no_working_event_register_is_asked_the_completion_query() {
    for register in ["", "0\n", "ERR\n"] {
        let fake = Fake::on_socket(move |command: &str| match command {
            "*ESR?" => register.into(),
            "*OPC?" => "1\n".into(),
            "ID?" => healthy(command),
            _ => String::new(),
        });
        let fake = fake.await;
        let rig = rig(&fake.address, &[IDENTITY, COMPLETE], &unacknowledged());
        rig.write(json!({"level": 1})).await.unwrap();
        let before = fake.heard().len();
        rig.write(json!({"level": 2})).await.unwrap();
        assert_eq!(fake.heard()[before..], ["LEVEL 2.0", "*OPC?"]);
    }
}
