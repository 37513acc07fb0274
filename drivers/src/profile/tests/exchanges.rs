//! Instruments that need more than one line out and one line back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::Quality;
use fabric_source::Source;
use serde_json::{Value, json};

use super::fake::{Fake, by_table, healthy, healthy_but};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, meter_with, profile_text, rig};
use crate::rig::{Rig, eventually, patiently};
use crate::{DriverError, Profile};

/// [`METER`], with these in place of the `wire` keys of its `level`.
fn level_by(wire: &str) -> String {
    let (head, rest) = METER.split_once("wire.query").unwrap();
    let (_, stop) = rest.split_once("[stop]").unwrap();
    format!("{head}{wire}\n[stop]{stop}")
}

/// The instrument answered, and its `level` has no good value.
async fn assert_garbled(rig: &Rig) {
    match patiently(rig.read()).await {
        Ok(sample) => {
            assert_eq!(sample.state["level"], Value::Null);
            assert_eq!(sample.quality["level"], Quality::Bad);
        }
        Err(error) => assert!(matches!(error, DriverError::Failed(..)), "{error}"),
    }
}

#[tokio::test]
async fn a_flow_controllers_columns_are_read_and_confirm_its_stop() {
    let frame = &[(
        "A",
        "A +014.46 +026.54 +010.02 +010.02 000.00     Air MOV\n",
    )];
    let fake = Fake::on_socket(healthy_but(frame)).await;
    let meter = level_by(
        "safe = 0\nwire = { query = 'A', set = 'AS{value}', \
         reply = 'A {number} {number} {number} {number} {value:number} {*}' }\n\
         [[resource.property]]\nname = 'gas'\ntype = 'string'\nwire = { query = 'A', \
         reply = 'A {number} {number} {number} {number} {number} {value:word}{*}' }",
    );
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter);
    assert_eq!(rig.value("gas").await, "Air");
    rig.driver.stop().await.unwrap();
}

#[tokio::test]
async fn a_supply_with_packed_columns_is_read_and_set() {
    let replies = &[("GETD", "100000300\rOK\r"), ("VOLT30500", "OK\r")];
    let fake = Fake::on_socket(healthy_but(replies)).await;
    let meter = level_by(
        "wire = { query = 'GETD', reply = '{value:4}{*:5}', set = 'VOLT3{value}', scale = 100, \
         decimals = 0, width = 4 }\n[[resource.property]]\nname = 'current'\nunit = 'A'\n\
         wire = { query = 'GETD', reply = '{*:4}{value:4}{*:1}', scale = 100 }",
    );
    let rig = rig(&fake.address, &[NO_TIMEOUT, r#"prompt = "OK\r""#], &meter);
    let state = Value::from(rig.read().await.unwrap().state);
    assert_eq!(state, json!({"level": 10.0, "current": 0.3}));
    patiently(rig.write(json!({"level": 5}))).await.unwrap();
    assert!(failure(rig.write(json!({"level": 100})).await).starts_with("Invalid"));
    assert_eq!(fake.heard(), ["GETD", "VOLT30500"]);
}

#[tokio::test]
async fn a_byte_with_the_wrong_parity_garbles_its_reply() {
    let folder = tempfile::tempdir().unwrap();
    let mut levels = ["\x005.37\n", "75.3\0\n", "75.37\n"].into_iter();
    let fake = Fake::on_pty(
        &folder.path().join("port"),
        move |command: &str| match command {
            "LEVEL?" => levels.next().unwrap().into(),
            other => healthy(other),
        },
    );
    let text = [IDENTITY, NO_TIMEOUT, "[serial]\nparity = 'even'"];
    let rig = rig(&fake.address, &text, METER);
    assert_garbled(&rig).await;
    assert_garbled(&rig).await;
    assert_eq!(rig.value("level").await, 75.37);
}

#[tokio::test]
async fn an_empty_error_queue_may_be_spelled_in_any_way() {
    for (no_error, entry, is_empty) in [
        ("", "0 No Error", true),
        ("", "+0,\"No error\"", true),
        ("", ":SYST:ERR 0, No error", true),
        ("", "0.00000e+00\tQueue Is Empty", true),
        ("", "5 Error in channel 0", false),
        ("no_error = '1TE@'", "1TE@", true),
        ("no_error = '1TE@'", "1TEC", false),
    ] {
        let mut is_due = false;
        let fake = Fake::on_socket(move |command: &str| match command {
            "ERR?" if std::mem::take(&mut is_due) => format!("{entry}\n"),
            "ERR?" if no_error.is_empty() => "0\n".into(),
            "ERR?" => "1TE@\n".into(),
            other => {
                is_due = true;
                healthy(other)
            }
        });
        let fake = fake.await;
        let rig = rig(
            &fake.address,
            &[NO_TIMEOUT, "error_queue = 'ERR?'", no_error],
            METER,
        );
        match rig.write(json!({"level": 1})).await {
            Ok(_) => assert!(is_empty, "{entry}"),
            Err(error) => assert!(!is_empty && error.to_string().contains(entry), "{error}"),
        }
    }
}

#[tokio::test]
async fn a_switch_has_one_set_of_words_for_writing_and_another_for_reading() {
    let mut status = "13 1\n";
    let fake = Fake::on_socket(move |command: &str| {
        match command {
            "START_1" => status = "11 1\n",
            "STOP_1" => status = "12 1\n",
            "STATUS_1" => return status.into(),
            _ => {}
        }
        healthy(command)
    });
    let fake = fake.await;
    let heating = "[[resource.property]]\nname = 'on'\ntype = 'boolean'\nwire = { \
        query = 'STATUS_1', reply = '{value} 1', words = { true = '11', false = ['12', '13'] }, \
        set = '{value}_1', ack = 'OK', set_words = { true = 'START', false = 'STOP' } }";
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter_with(heating));
    assert_eq!(rig.value("on").await, false);
    for on in [true, false] {
        rig.write(json!({"on": on})).await.unwrap();
        assert_eq!(rig.value("on").await, on);
    }
}

#[tokio::test]
async fn an_instrument_is_woken_and_set_up_and_again_after_it_was_off() {
    let folder = tempfile::tempdir().unwrap();
    let is_awake = Arc::new(AtomicBool::new(false));
    let awake = is_awake.clone();
    let fake = Fake::on_pty(&folder.path().join("port"), move |command: &str| {
        awake.fetch_or(command == "OUTX 0", Ordering::SeqCst);
        match awake.load(Ordering::SeqCst) && command != "OUTX 0" {
            true => healthy(command),
            false => String::new(),
        }
    });
    let steps = "wake = ['OUTX 0']\non_connect = [{ to = 'REMOTE', ack = 'OK' }]";
    let rig = rig(
        &fake.address,
        &[IDENTITY, steps, "timeout_ms = 1000"],
        METER,
    );
    assert_eq!(rig.value("level").await, 7.0);
    assert_eq!(fake.heard()[0], "OUTX 0");
    assert!(
        fake.heard()
            .ends_with(&["ID?", "REMOTE", "LEVEL?"].map(String::from))
    );

    is_awake.store(false, Ordering::SeqCst);
    eventually(async || rig.read().await.is_ok_and(|it| it.state["level"] == 7.0)).await;
    assert_eq!(fake.count("REMOTE"), 2);
}

#[tokio::test]
async fn another_instrument_is_not_set_up() {
    let fake = Fake::on_socket(healthy_but(&[("ID?", "OTHER\n")])).await;
    let text = [IDENTITY, "on_connect = ['REMOTE']", "timeout_ms = 300"];
    assert!(rig(&fake.address, &text, METER).read().await.is_err());
    assert_eq!(fake.count("REMOTE"), 0);
}

#[tokio::test]
async fn a_first_query_that_is_lost_is_asked_again() {
    let mut is_first = true;
    let fake = Fake::on_socket(move |command: &str| match std::mem::take(&mut is_first) {
        true => String::new(),
        false => healthy(command),
    });
    let fake = fake.await;
    let rig = rig(&fake.address, &[IDENTITY], METER);
    assert_eq!(rig.value("level").await, 7.0);
    assert_eq!(fake.heard(), ["ID?", "ID?", "LEVEL?"]);
}

#[tokio::test]
async fn a_gauge_gives_its_value_in_a_second_step() {
    let folder = tempfile::tempdir().unwrap();
    let script = by_table(&[
        ("ID?\n", "\u{6}\r\n"),
        ("PR1\n", "\u{6}\r\n"),
        ("SP 1\n", "\u{6}\r\n"),
    ]);
    let (mut script, mut answers) = (script, ["ACME\r\n", "0, 1.2300E-03\r\n"].into_iter());
    let script = move |byte: &str| match byte {
        "\u{5}" => answers.next().unwrap().into(),
        _ => script(byte),
    };
    let fake = Fake::on_pty(&folder.path().join("port"), script).bytewise();
    let meter = level_by(
        r#"wire = { query = "PR1", reply = "0,{value}", set = "SP {value}", ack = "\u0006" }"#,
    );
    let fetch = r#"fetch = { after = "\u0006", send = "\u0005" }"#;
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT, fetch], &meter);
    assert_eq!(patiently(rig.value("level")).await, 0.00123);
    patiently(rig.write(json!({"level": 1}))).await.unwrap();
    assert_eq!(fake.heard().concat(), "ID?\n\u{5}PR1\n\u{5}SP 1\n");
}

#[tokio::test]
async fn a_channel_is_chosen_before_each_request_and_nothing_follows_a_refused_choice() {
    let fake = Fake::on_socket(healthy_but(&[("CH 3", "ERR\n")])).await;
    let on_channel = |channel: u8| {
        let keys = format!("wire.before = [{{ to = 'CH {channel}', ack = 'OK' }}]\nwire.decimals");
        let meter = METER.replace("wire.decimals", &keys);
        rig(&fake.address, &[NO_TIMEOUT, "errors = ['ERR']"], &meter)
    };
    assert_eq!(on_channel(2).value("level").await, 7.0);
    on_channel(2).write(json!({"level": 1})).await.unwrap();
    assert!(failure(on_channel(3).write(json!({"level": 2})).await).starts_with("Failed"));
    assert_eq!(
        fake.heard(),
        ["CH 2", "LEVEL?", "CH 2", "LEVEL 1.0", "CH 3"]
    );
}

#[tokio::test]
async fn unasked_lines_and_flow_control_are_skipped() {
    let folder = tempfile::tempdir().unwrap();
    let reply = &[(
        "LEVEL?",
        "!01 1 IDLE --\r\n@01 0 OK BUSY -- 4\x13\x110\r\x11\n!01 2 IDLE --\r\n\x11",
    )];
    let fake = Fake::on_pty(&folder.path().join("port"), healthy_but(reply));
    let meter = METER.replace(
        "wire.set",
        "wire.reply = '@01 0 OK {word} {word} {value}'\nwire.set",
    );
    let rig = rig(&fake.address, &[NO_TIMEOUT, "unasked = ['!{*}']"], &meter);
    for _ in 0..3 {
        assert_eq!(patiently(rig.value("level")).await, 40.0);
        fake.say("!01 1 IDLE --\r\n").await;
    }
}

#[tokio::test]
async fn xon_is_kept_where_the_profile_gives_it_a_meaning() {
    let fake = Fake::on_socket(|_: &str| "7\x11".to_owned()).await;
    let rig = rig(&fake.address, &[NO_TIMEOUT, r#"prompt = "\u0011""#], METER);
    assert_eq!(patiently(rig.value("level")).await, 7.0);
}

#[tokio::test]
async fn a_list_may_be_longer_than_any_other_reply() {
    let fake = Fake::on_socket(|command: &str| match command {
        "CURV?" => "+1.500000E+00,".repeat(10_000) + "\n",
        other => healthy(other),
    });
    let fake = fake.await;
    let curve = "[[resource.property]]\nname = 'curve'\ntype = 'array'\nunit = 'V'\n\
                 wire = { query = 'CURV?', list = ',' }";
    let rig = rig(&fake.address, &[NO_TIMEOUT], &meter_with(curve));
    assert_eq!(
        patiently(rig.value("curve")).await,
        json!(vec![1.5; 10_000])
    );
}

#[tokio::test]
async fn any_prompt_ends_a_reply_and_says_the_state() {
    let mut prompts = ["\n:", "\n>", "\n>*", "\nT*"].into_iter();
    let fake = Fake::on_socket(move |_: &str| format!("\n1.5 ml/min\r{}", prompts.next().unwrap()));
    let fake = fake.await;
    let meter = level_by(
        "wire = { query = 'irate', reply = '{value} {unit} {word}', set = 'irate {value}', \
         units = { 'ul/min' = 1, 'ml/min' = 1000 } }\n\
         [[resource.property]]\nname = 'state'\ntype = 'string'\nwire = { query = 'irate', \
         reply = '{*} {value:word}', words = { idle = ':', on = '>', limit = '>*', done = 'T*' } }",
    );
    let prompts = r#"prompt = ["\n:", "\n>", "\n>*", "\nT*"]"#;
    let rig = rig(
        &fake.address,
        &[NO_TIMEOUT, prompts, "keep_prompt = true"],
        &meter,
    );
    for state in ["idle", "on", "limit", "done"] {
        let read = Value::from(patiently(rig.read()).await.unwrap().state);
        assert_eq!(read, json!({"level": 1500.0, "state": state}));
    }
}

#[tokio::test]
async fn any_terminator_ends_a_reply() {
    let mut replies = ["1\n", "2\r", "3\r\n", "4\n"].into_iter();
    let fake = Fake::on_socket(move |_: &str| replies.next().unwrap().to_owned()).await;
    let rig = rig(
        &fake.address,
        &[NO_TIMEOUT, r#"reply_terminator = ["\r", "\n"]"#],
        METER,
    );
    for level in [1.0, 2.0, 3.0, 4.0] {
        assert_eq!(patiently(rig.value("level")).await, level);
    }
}

#[tokio::test]
async fn a_stop_that_is_refused_or_answered_like_the_identity_is_judged_by_its_safe_values() {
    for reply in ["?NA\n", "ACME 1\n"] {
        for ack in ["wire.ack = \"OK\"", ""] {
            for (safe, is_reached) in [("safe = 7", true), ("safe = 0", false)] {
                let fake = Fake::on_socket(move |command: &str| match command {
                    "OFF" => reply.into(),
                    other => healthy(other),
                });
                let fake = fake.await;
                let meter = METER.replace("unit = \"V\"", &format!("unit = \"V\"\n{safe}"));
                let meter = meter.replace("wire.ack = \"OK\"", ack) + "latency_ms = 100";
                let text = [IDENTITY, NO_TIMEOUT, "errors = ['?{*}']"];
                let stopped = patiently(rig(&fake.address, &text, &meter).driver.stop()).await;
                assert_eq!(stopped.is_ok(), is_reached, "{reply} {ack} {stopped:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_checksum_is_sent_and_a_reply_with_a_wrong_one_has_no_value() {
    let mut replies = ["$7.5*2C\r\n", "$7.6*2C\r\n", "$7.5*2c\r\n"].into_iter();
    let fake = Fake::on_socket(move |command: &str| match command {
        "$ID?*32" => "$ACME*0A\r\n".to_owned(),
        "$LEVEL?*69" => replies.next().unwrap().into(),
        other => panic!("{other}"),
    });
    let fake = fake.await;
    let frames = "send_frame = '${text}*{checksum}'\nreply_frame = '${text}*{checksum}'\n\
                  checksum = { kind = 'xor8', skip_first = 1, skip_last = 1 }";
    let rig = rig(&fake.address, &[IDENTITY, NO_TIMEOUT, frames], METER);
    assert_eq!(patiently(rig.value("level")).await, 7.5);
    assert_garbled(&rig).await;
    assert_eq!(patiently(rig.value("level")).await, 7.5);
}

#[tokio::test]
async fn a_checksum_may_follow_the_terminator_and_be_any_byte() {
    // The first check byte is a line feed, and the second is XON.
    let replies = &[
        ("LEVEL?\n", "\u{2}09\u{3}\n"),
        ("LEVEL 1.0\n", "\u{2}@R\u{3}\u{11}"),
    ];
    let fake = Fake::on_socket(by_table(replies)).await.bytewise();
    let frames = r#"reply_frame = "\u0002{text}\u0003{checksum}"
        reply_terminator = "\u0003"
        checksum = { kind = "xor8", as = "bytes", skip_first = 1 }"#;
    let rig = rig(
        &fake.address,
        &[NO_TIMEOUT, frames],
        &METER.replace("OK", "@R"),
    );
    assert_eq!(patiently(rig.value("level")).await, 9.0);
    patiently(rig.write(json!({"level": 1}))).await.unwrap();
}

#[tokio::test]
async fn binary_frames_carry_numbers_whose_bytes_look_like_blanks() {
    let folder = tempfile::tempdir().unwrap();
    // The first read is Modbus RTU's of register 0 on unit 1, whose CRC is well known.
    let script = by_table(&[
        ("\u{1}\u{3}\0\0\0\u{1}\u{84}\n", "\u{1}\u{3}\u{2}\0\n8C"),
        (
            "\u{1}\u{6}\0\u{1}\0\u{3}\u{98}\u{b}",
            "\u{1}\u{3}\u{2}\0\n8C",
        ),
    ]);
    let fake = Fake::on_pty(&folder.path().join("port"), script).bytewise();
    let text = "encoding = 'binary'\nsend_terminator = ''\nreply_length = { at = 2, plus = 5 }\n\
                send_frame = '{hex 01}{text}{checksum}'\nreply_frame = '{hex 01}{text}{checksum}'\n\
                checksum = { kind = 'crc16_modbus', as = 'bytes', byte_order = 'little' }";
    let meter = level_by(
        "wire = { query = '{hex 03 0000 0001}', reply = '{hex 03 02}{value:2}', binary = 'int16', \
         scale = 10, set = '{hex 06 0001}{value}', ack = '{hex 03}{*}' }",
    );
    let rig = rig(&fake.address, &[NO_TIMEOUT, text], &meter);
    assert_eq!(patiently(rig.value("level")).await, 1.0);
    patiently(rig.write(json!({"level": 0.3}))).await.unwrap();
}

#[tokio::test]
async fn a_slow_reply_has_its_own_timeout() {
    let fake = Fake::on_socket(|_: &str| String::new()).await;
    let meter = METER.replace("wire.decimals", "wire.timeout_ms = 120000\nwire.decimals");
    let rig = rig(&fake.address, &["timeout_ms = 500"], &meter);
    let (writing, _) = rig.start(CapabilityId::CONFIGURE, json!({"level": 1}));
    fake.await_command("LEVEL 1.0").await;
    tokio::time::sleep(std::time::Duration::from_millis(700)).await;
    fake.say("OK\n").await;
    patiently(writing).await.unwrap().unwrap();
}

#[test]
fn a_mistake_in_an_exchange_names_its_fix() {
    for (text, wire, advice) in [
        ("send_frame = '<{txt}>'", "", "write `{text}` once"),
        ("send_frame = '{address}{text}'", "", "add `address`"),
        ("send_frame = '{text}{checksum}'", "", "add `checksum`"),
        ("checksum = { kind = 'sum8' }", "", "write `{checksum}`"),
        ("address = 'A'", "", "`{address}` where"),
        ("encoding = 'binary'", "", "where a reply ends"),
        ("reply_length = 4\nprompt = '>'", "", "keep one"),
        ("wake = ['OUTX 0']", "", "write `on_connect`"),
        ("on_connect = ['SET {value}']", "", "has no value here"),
        ("on_connect = ['{hex 81}']", "", "latin1"),
        ("", "wire.binary = 'int16'", "encoding = \"binary\""),
        ("", "wire.reply = '{value} {unit}'", "add `wire.units`"),
        ("", "wire.list = ','", "type = \"array\""),
        ("", "wire.pad = ' '", "`wire.width`"),
    ] {
        let meter = METER.replace("wire.decimals = 1", wire);
        let source = Source::new("p.toml", &profile_text(&[text], &meter));
        let mistake = Profile::parse(&source).unwrap_err().to_string();
        assert!(mistake.contains(advice), "{mistake}");
    }
}
