//! Several text instruments on one RS-485 line, or behind one GPIB adapter.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::CapabilityId;
use fabric_source::Source;
use parking_lot::Mutex;
use serde_json::json;

use super::fake::{Fake, Script};
use super::{IDENTITY, METER, NO_TIMEOUT, failure, profile_text, rig};
use crate::rig::{Rig, eventually, patiently};
use crate::{Address, Profile, SamePlace};

const ADDRESSED: &str = "address = 'A'\nsend_frame = '{address}{text}'";
const SIGNED: &str = "reply_frame = '{address} {text}'";

fn at(fake: &Fake, station: &str) -> Address {
    format!("{}?{station}", fake.address).parse().unwrap()
}

/// A stop is confirmed by `level`.
fn meter() -> String {
    METER.replace("unit = \"V\"", "unit = \"V\"\nsafe = 0")
}

/// What the instrument of [`METER`] says. It never answers `LEVEL 99.0`.
fn answer(level: &mut String, command: &str) -> Option<String> {
    match command {
        "ID?" => return Some("ACME".into()),
        "LEVEL?" => return Some(level.clone()),
        "LEVEL 99.0" => return None,
        "OFF" => *level = "0".into(),
        set => *level = set.strip_prefix("LEVEL ").unwrap().into(),
    }
    Some("OK".into())
}

/// The units `A` and `B`, whose replies begin with their letter if they are `signed`.
fn units(signed: bool) -> impl Script {
    let mut levels = BTreeMap::from([("A", "1".to_owned()), ("B", "2".to_owned())]);
    move |line: &str| {
        let (unit, command) = line.split_at(1);
        let reply = levels
            .get_mut(unit)
            .and_then(|level| answer(level, command));
        let unit = if signed { unit } else { "" };
        reply.map_or(String::new(), |reply| format!("{unit} {reply}\n"))
    }
}

async fn assert_each_has_its_own_level(first: &Rig, second: &Rig) {
    let work = async |rig: &Rig, from: u8| {
        for level in from..from + 5 {
            rig.write(json!({"level": level})).await.unwrap();
            assert_eq!(rig.value("level").await, f64::from(level));
        }
    };
    patiently(async { tokio::join!(work(first, 10), work(second, 20)) }).await;
    let stops = patiently(async { tokio::join!(first.driver.stop(), second.driver.stop()) });
    assert_eq!(stops.await, (Ok(()), Ok(())));
}

#[tokio::test]
async fn units_share_a_serial_port_or_a_serial_server() {
    let folder = tempfile::tempdir().unwrap();
    for frame in [SIGNED, ""] {
        let on_pty = Fake::on_pty(&folder.path().join("port"), units(frame == SIGNED));
        // It serves one connection at a time.
        for fake in [on_pty, Fake::on_socket(units(frame == SIGNED)).await] {
            let text = [IDENTITY, NO_TIMEOUT, ADDRESSED, frame];
            let a = rig(&fake.address, &text, &meter());
            let b = rig(&at(&fake, "address=B"), &text, &meter());
            assert_each_has_its_own_level(&a, &b).await;
            fake.unplug().await;
        }
    }
}

#[tokio::test]
async fn a_units_late_reply_is_not_its_neighbours() {
    let fake = Fake::on_socket(|line: &str| match line {
        "BLEVEL?" => "A 1\nB 2\n".to_owned(),
        _ => String::new(),
    });
    let fake = fake.await;
    let b = rig(
        &at(&fake, "address=B"),
        &[NO_TIMEOUT, ADDRESSED, SIGNED],
        METER,
    );
    assert_eq!(patiently(b.value("level")).await, 2.0);
}

#[tokio::test]
async fn where_replies_name_no_unit_a_late_one_is_waited_out() {
    let folder = tempfile::tempdir().unwrap();
    let fake = Fake::on_pty(&folder.path().join("port"), units(false));
    let [a, b] = ["address=A", "address=B"].map(|unit| rig(&at(&fake, unit), &[ADDRESSED], METER));
    assert_eq!(b.value("level").await, 2.0);
    let (writing, cancel) = a.start(CapabilityId::CONFIGURE, json!({"level": 99}));
    fake.await_command("ALEVEL 99.0").await;
    cancel.cancel();
    assert!(failure(writing.await.unwrap()).starts_with("Unknown"));
    let (level, ()) = tokio::join!(biased; b.value("level"), fake.say("1\n"));
    assert_eq!(level, 2.0);
}

/// Each of them would hold the port for two minutes.
#[tokio::test]
async fn a_stop_passes_a_silent_neighbour_and_the_stop_of_an_absent_one() {
    let folder = tempfile::tempdir().unwrap();
    let fake = Fake::on_pty(&folder.path().join("port"), units(true));
    let text = [IDENTITY, NO_TIMEOUT, ADDRESSED, SIGNED];
    let [a, b, absent] =
        ["address=A", "address=B", "address=C"].map(|it| rig(&at(&fake, it), &text, &meter()));
    assert_eq!(b.value("level").await, 2.0);
    let (writing, _) = a.start(CapabilityId::CONFIGURE, json!({"level": 99}));
    fake.await_command("ALEVEL 99.0").await;
    tokio::select! {
        biased;
        stopped = absent.driver.stop() => panic!("{stopped:?}"),
        stopped = patiently(b.driver.stop()) => stopped.unwrap(),
    }
    assert!(failure(writing.await.unwrap()).starts_with("Unknown"));
    assert_eq!(fake.count("ALEVEL 99.0"), 1);
    assert_eq!(patiently(a.value("level")).await, 1.0);
}

/// A Prologix adapter, by its manual, with instruments at 5 and 7. It starts as another program
/// may have left it, and notes each read from an instrument that has nothing to say.
fn adapter(needless_reads: Arc<Mutex<usize>>) -> impl Script {
    let mut settings = BTreeMap::from([("auto".to_owned(), "1".to_owned())]);
    let instrument = |level: &str| (level.to_owned(), None::<String>);
    let mut instruments = BTreeMap::from([("5", instrument("5")), ("7", instrument("7"))]);
    let (mut line, mut is_escaped, mut is_own) = (String::new(), false, false);
    move |byte: &str| {
        match (byte, std::mem::take(&mut is_escaped)) {
            ("\u{1b}", false) => is_escaped = true,
            ("+", false) => is_own = true,
            ("\r" | "\n", false) => {
                let (line, is_own) = (std::mem::take(&mut line), std::mem::take(&mut is_own));
                if is_own && line != "read eoi" {
                    let (name, value) = line.split_once(' ').unwrap();
                    settings.insert(name.into(), value.into());
                    return String::new();
                }
                for (name, value) in [("savecfg", "0"), ("mode", "1"), ("auto", "0"), ("eos", "3")]
                {
                    assert_eq!(settings[name], value);
                }
                let (level, output) = instruments.get_mut(settings["addr"].as_str()).unwrap();
                if is_own {
                    *needless_reads.lock() += usize::from(output.is_none());
                    return output.take().map_or(String::new(), |reply| reply + "\n");
                }
                let command = line.strip_suffix('\n').unwrap().replace('+', "");
                *output = answer(level, &command).filter(|_| command.ends_with('?'));
            }
            _ => line += byte,
        }
        String::new()
    }
}

#[tokio::test]
async fn instruments_share_a_gpib_adapter_which_reads_only_after_queries() {
    let folder = tempfile::tempdir().unwrap();
    let reads = Arc::<Mutex<usize>>::default();
    let on_pty = Fake::on_pty(&folder.path().join("port"), adapter(reads.clone()));
    for fake in [on_pty, Fake::on_socket(adapter(reads.clone())).await] {
        let fake = fake.bytewise();
        let meter = meter().replace("wire.ack = \"OK\"", "");
        let meter = meter.replace("wire.decimals", "wire.plus = true\nwire.decimals");
        let [five, seven] =
            ["gpib=5", "gpib=7"].map(|it| rig(&at(&fake, it), &[IDENTITY, NO_TIMEOUT], &meter));
        assert_each_has_its_own_level(&five, &seven).await;
        let heard = fake.heard().concat();
        assert!(heard.contains("LEVEL \u{1b}+10.0\u{1b}\n\n"), "{heard:?}");
        assert!(!heard.contains("OFF\u{1b}\n\n++read"), "{heard:?}");
        assert!(!heard.contains(".0\u{1b}\n\n++read"), "{heard:?}");
    }
}

#[tokio::test]
async fn a_gpib_instrument_is_read_again_until_it_answers_and_a_stop_passes_it() {
    let reads = Arc::<Mutex<usize>>::default();
    let fake = Fake::on_socket(adapter(reads.clone())).await.bytewise();
    let text = [IDENTITY, NO_TIMEOUT];
    let slow = rig(&at(&fake, "gpib=5"), &text, METER);
    let other = rig(
        &at(&fake, "gpib=7"),
        &text,
        &meter().replace("wire.ack = \"OK\"", ""),
    );
    let (writing, _) = slow.start(CapabilityId::CONFIGURE, json!({"level": 99}));
    eventually(async || *reads.lock() >= 3).await;
    patiently(other.driver.stop()).await.unwrap();
    assert!(failure(writing.await.unwrap()).starts_with("Unknown"));
    assert_eq!(patiently(slow.value("level")).await, 5.0);
}

#[test]
fn a_stop_behind_a_gpib_adapter_is_given_time_for_a_silent_neighbour() {
    let latency_ms = |address: &str| {
        let rig = rig(&address.parse().unwrap(), &[IDENTITY], METER);
        rig.driver.description().safety.estop.latency_ms
    };
    assert_eq!(latency_ms("serial:///absent"), 1000);
    assert_eq!(latency_ms("serial:///absent?gpib=5"), 2000);
}

#[test]
fn devices_on_one_port_must_be_different_instruments() {
    let load =
        |text| Profile::parse(&Source::new("p.toml", &profile_text(&[text], METER))).unwrap();
    let (unit, plain) = (load(ADDRESSED), load(""));
    let at = |station: &str| -> Address { format!("serial:///dev/bus{station}").parse().unwrap() };
    for (ours, our_station, theirs, their_station, can_share) in [
        (&unit, "", &unit, "?address=B", true),
        (&unit, "", &unit, "?address=A", false),
        (&plain, "?gpib=5", &plain, "?gpib=7", true),
        (&plain, "?gpib=5", &plain, "?gpib=5", false),
        (&plain, "?gpib=5", &plain, "", false),
        (&plain, "", &unit, "", false),
    ] {
        let (here, there) = (at(our_station), at(their_station));
        assert_eq!(
            ours.clash(&here, theirs, &there).is_none(),
            can_share,
            "{here} {there}"
        );
        let places = ours
            .place(Some(&here))
            .zip(theirs.place(Some(&there)))
            .unwrap();
        assert_eq!(!places.0.is_same_as(&places.1), can_share, "{here} {there}");
    }
    assert!(
        plain
            .driver(at("?address=B"), plain.physical_mode())
            .is_err()
    );
}
