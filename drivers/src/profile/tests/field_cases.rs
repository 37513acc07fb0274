//! What real instruments and serial adapters do.

use std::mem::take;
use std::time::{Duration, Instant};

use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::Quality;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::fake::{Fake, Script, healthy, healthy_but};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, meter_with, rig};
use crate::Address;
use crate::rig::{eventually, patiently};

const CURRENT: &str = "[[resource.property]]\nname = 'curr'\nunit = 'A'\nwire.query = 'CURR?'";

/// Holds back its replies to the first `count` commands after the first identity query,
/// and then sends them all, in order. `LEVEL?` counts up.
fn slow_at_first(count: usize) -> impl Script {
    let (mut seen, mut level, mut held) = (0, 0, String::new());
    move |command: &str| {
        seen += 1;
        level += usize::from(command == "LEVEL?");
        held += &match command {
            "LEVEL?" => format!("{level}\n"),
            "CURR?" => "0.05\n".into(),
            _ => healthy(command),
        };
        match (2..2 + count).contains(&seen) {
            true => String::new(),
            false => take(&mut held),
        }
    }
}

#[tokio::test]
async fn a_late_reply_is_never_taken_as_the_next_answer() {
    let folder = tempfile::tempdir().unwrap();
    let on_pty = Fake::on_pty(&folder.path().join("port"), slow_at_first(1));
    for fake in [on_pty, Fake::on_socket(slow_at_first(1)).await] {
        let rig = rig(&fake.address, &[IDENTITY], &meter_with(CURRENT));
        let state = Value::from(rig.read().await.unwrap().state);
        assert_eq!(state, json!({"level": null, "curr": 0.05}));
        let state = Value::from(rig.read().await.unwrap().state);
        assert_eq!(state, json!({"level": 2.0, "curr": 0.05}));
    }
}

#[tokio::test]
async fn a_late_identity_does_not_vouch_for_what_was_sent_after_it() {
    let folder = tempfile::tempdir().unwrap();
    let fake = Fake::on_pty(&folder.path().join("port"), slow_at_first(3));
    let rig = rig(&fake.address, &[IDENTITY], &meter_with(CURRENT));
    assert!(rig.read().await.is_err());
    rig.driver.stop().await.unwrap();
    let state = Value::from(rig.read().await.unwrap().state);
    assert_eq!(state, json!({"level": 2.0, "curr": 0.05}));
    assert_eq!(fake.heard()[..5], ["ID?", "LEVEL?", "ID?", "OFF", "ID?"]);
}

#[tokio::test]
async fn without_an_identity_query_a_late_reply_is_waited_out() {
    let folder = tempfile::tempdir().unwrap();
    let script = || {
        let mut replies = ["", "2\n"].into_iter();
        move |_: &str| replies.next().unwrap().to_owned()
    };
    let on_pty = Fake::on_pty(&folder.path().join("port"), script());
    for fake in [on_pty, Fake::on_socket(script()).await] {
        let rig = rig(&fake.address, &["timeout_ms = 1500"], METER);
        assert!(rig.read().await.is_err());
        let (level, ()) = tokio::join!(rig.value("level"), fake.say("1\n"));
        assert_eq!(level, 2.0);
    }
}

#[tokio::test]
async fn without_an_identity_query_a_reply_that_outlasts_the_wait_is_not_the_next_answer() {
    let folder = tempfile::tempdir().unwrap();
    let script = || {
        let mut replies = ["", "1.0\n"].into_iter();
        move |_: &str| replies.next().unwrap_or("7.0\n").to_owned()
    };
    let on_pty = Fake::on_pty(&folder.path().join("port"), script());
    for fake in [on_pty, Fake::on_socket(script()).await] {
        let rig = rig(&fake.address, &["timeout_ms = 1000"], METER);
        tokio::select! {
            () = fake.await_command("LEVEL?") => {}
            read = rig.read() => panic!("{read:?}"),
        }
        assert_eq!(rig.value("level").await, 7.0);
        assert_eq!(rig.value("level").await, 7.0);
        assert_eq!(fake.count("LEVEL?"), 4);
    }
}

#[tokio::test]
async fn an_echo_and_a_prompt_are_not_the_answer() {
    let fake = Fake::on_socket(|command: &str| match command {
        "LEVEL?" => "LEVEL?\r23.4\r> ".into(),
        "ID?" => "ID?\rACME\r> ".into(),
        other => format!("{other}\r> "),
    });
    let fake = fake.await;
    let unacknowledged = METER.replace("wire.ack = \"OK\"", "");
    for identity in [IDENTITY, ""] {
        let text = [identity, NO_TIMEOUT, "echo = true", "prompt = '> '"];
        let rig = rig(&fake.address, &text, &unacknowledged);
        assert_eq!(patiently(rig.value("level")).await, 23.4);
        patiently(rig.write(json!({"level": 1}))).await.unwrap();
        assert_eq!(patiently(rig.value("level")).await, 23.4);
    }
}

#[tokio::test]
async fn a_reply_of_several_lines_leaves_the_next_query_in_step() {
    let fake = Fake::on_socket(healthy_but(&[
        ("?P", "\r\nP= 12.5 mW\r\n[OK]\r\n"),
        ("LEVEL?", "\r\n3\r\n[OK]\r\n"),
    ]));
    let fake = fake.await;
    let power = "[[resource.property]]\nname = 'power'\nunit = 'mW'\n\
                 wire = { query = '?P', reply = 'P={value} mW' }";
    let text = [NO_TIMEOUT, r#"reply_terminator = "[OK]\r\n""#];
    let rig = rig(&fake.address, &text, &meter_with(power));
    for _ in 0..2 {
        let state = Value::from(patiently(rig.read()).await.unwrap().state);
        assert_eq!(state, json!({"level": 3.0, "power": 12.5}));
    }
}

#[tokio::test]
async fn a_reply_may_end_in_nul_or_in_a_pause() {
    for (ending, reply) in [
        (r#"reply_terminator = "\u0000""#, "4.5\0"),
        ("idle_gap_ms = 20", "4.5"),
    ] {
        let fake = Fake::on_socket(|_: &str| reply.to_owned()).await;
        let rig = rig(&fake.address, &[NO_TIMEOUT, ending], METER);
        assert_eq!(patiently(rig.value("level")).await, 4.5);
        assert_eq!(patiently(rig.value("level")).await, 4.5);
    }
}

#[tokio::test]
async fn the_gap_that_an_instrument_needs_is_kept() {
    let mut ready_at = Instant::now();
    let fake = Fake::on_socket(move |command: &str| {
        assert!(Instant::now() >= ready_at, "{command} came too soon");
        let gap_ms = if command.ends_with('?') { 50 } else { 150 };
        ready_at = Instant::now() + Duration::from_millis(gap_ms);
        healthy(command)
    });
    let fake = fake.await;
    let text = [IDENTITY, "min_gap_ms = 50", "gap_after_set_ms = 150"];
    let rig = rig(&fake.address, &text, &meter_with(""));
    assert_eq!(rig.value("level").await, 7.0);
    rig.write(json!({"level": 1})).await.unwrap();
    rig.driver.stop().await.unwrap();
    assert_eq!(rig.value("level").await, 7.0);
}

#[tokio::test]
async fn silence_is_never_read_as_zero() {
    let fake = Fake::on_socket(|_: &str| "\r\n".to_owned()).await;
    let rig = rig(&fake.address, &["timeout_ms = 500"], METER);
    assert!(failure(rig.read().await).starts_with("Unreachable"));
}

#[tokio::test]
async fn an_overload_is_a_bad_reading_with_no_value() {
    for reply in ["9.9E37\n", "+9.91000E+37\n", "-9.9e37\n"] {
        let fake = Fake::on_socket(|_: &str| reply.to_owned()).await;
        let rig = rig(&fake.address, &[NO_TIMEOUT], METER);
        let sample = rig.read().await.unwrap();
        assert_eq!(sample.state["level"], Value::Null);
        assert_eq!(sample.quality["level"], Quality::Bad);
    }
}

#[tokio::test]
async fn a_malformed_number_is_a_bad_reading_whose_reason_quotes_it() {
    let fake = Fake::on_socket(healthy_but(&[("LEVEL?", "-0.-1\n")])).await;
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], METER);
    let sample = rig.read().await.unwrap();
    assert_eq!(sample.state["level"], Value::Null);
    let error = &sample.reasons["level"];
    assert!(
        error.contains(r#""-0.-1", which is not a number"#),
        "{error}"
    );
}

#[tokio::test]
async fn after_an_ignored_write_a_read_shows_what_the_instrument_holds() {
    let fake = Fake::on_socket(healthy).await;
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], METER);
    rig.write(json!({"level": 500})).await.unwrap();
    assert_eq!(rig.value("level").await, 7.0);
    assert_eq!(fake.heard(), ["ID?", "LEVEL 500.0", "LEVEL?"]);
}

#[tokio::test]
async fn an_adapter_unplugged_during_a_command_gives_unknown_then_offline_then_works() {
    let folder = tempfile::tempdir().unwrap();
    let port = folder.path().join("port");
    let fake = Fake::on_pty(&port, healthy_but(&[("LEVEL 1.0", "")]));
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT], METER);
    let (writing, _) = rig.start(CapabilityId::CONFIGURE, json!({"level": 1}));
    fake.await_command("LEVEL 1.0").await;
    fake.unplug().await;
    assert!(failure(patiently(writing).await.unwrap()).starts_with("Unknown"));
    assert!(failure(rig.read().await).starts_with("Unreachable"));
    assert!(failure(rig.write(json!({"level": 2})).await).starts_with("Unreachable"));

    let fake = Fake::on_pty(&port, healthy);
    eventually(async || rig.read().await.is_ok()).await;
    assert_eq!(fake.heard(), ["ID?", "LEVEL?"]);
}

#[tokio::test]
async fn another_instrument_on_the_port_hears_nothing_but_the_identity_query() {
    let folder = tempfile::tempdir().unwrap();
    let port = folder.path().join("port");
    let ours = Fake::on_pty(&port, healthy);
    let rig = rig(&ours.address, &[IDENTITY], METER);
    rig.read().await.unwrap();
    ours.unplug().await;

    let other = Fake::on_pty(&port, healthy_but(&[("ID?", "OTHER 2\n")]));
    let error = failure(rig.write(json!({"level": 1})).await);
    assert!(error.starts_with("Unreachable"), "{error}");
    assert!(error.contains("OTHER 2"), "{error}");
    assert!(rig.driver.stop().await.is_err());
    assert_eq!(other.heard(), ["ID?"; 4]);
}

#[tokio::test]
async fn a_board_that_resets_is_opened_once_and_its_banner_is_discarded() {
    let folder = tempfile::tempdir().unwrap();
    let started = Instant::now();
    let fake = Fake::on_pty(&folder.path().join("port"), move |command: &str| {
        assert!(started.elapsed() >= Duration::from_secs(2), "still booting");
        healthy(command)
    });
    let text = [NO_TIMEOUT, "startup_ms = 2000", "[serial]\ndtr = true"];
    let rig = rig(&fake.address, &text, METER);
    // The read is polled first, and that opens the port.
    let (level, ()) = tokio::join!(biased; rig.value("level"), fake.say("42\nready"));
    assert_eq!(level, 7.0);

    std::fs::remove_file(folder.path().join("port")).unwrap();
    assert_eq!(rig.value("level").await, 7.0, "it opened the port again");
}

#[tokio::test]
async fn two_drivers_never_share_a_port() {
    let folder = tempfile::tempdir().unwrap();
    let fake = Fake::on_pty(&folder.path().join("port"), healthy);
    let [first, second] = [(); 2].map(|()| rig(&fake.address, &[IDENTITY, NO_TIMEOUT], METER));
    first.read().await.unwrap();
    assert!(failure(second.read().await).contains("lock"));
    drop(first);
    eventually(async || second.read().await.is_ok()).await;
}

#[tokio::test]
async fn a_reply_without_end_is_cut_off() {
    let fake = Fake::on_socket(|_: &str| "1".repeat(200_000)).await;
    let rig = rig(&fake.address, &[NO_TIMEOUT], METER);
    assert!(failure(patiently(rig.read()).await).contains("64 KiB"));
}

#[tokio::test]
async fn a_dead_connection_is_replaced_though_no_caller_waits_out_the_timeout() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::Tcp(listener.local_addr().unwrap().to_string());
    let rig = rig(&address, &[IDENTITY, "timeout_ms = 500"], METER);
    let impatient = async {
        loop {
            let _ = tokio::time::timeout(Duration::from_millis(20), rig.read()).await;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let twice = async { (listener.accept().await, listener.accept().await) };
    tokio::select! {
        () = impatient => {}
        (dead, new) = patiently(twice) => assert!(dead.is_ok() && new.is_ok()),
    }
}
