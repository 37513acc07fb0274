use std::sync::Arc;

use fabric_schemas::manifest::Mode;
use parking_lot::Mutex;
use serde_json::json;

use super::*;
use crate::rig::{Rig, eventually};
use crate::{Address, Direction, Profile, Site, Tap};

fn parse(text: &str) -> Result<Transcript, Mistake> {
    Transcript::parse(&Source::new("t.txt", text))
}

async fn serve(text: &str) -> Playback {
    let playback = Playback::on_socket(parse(text).unwrap(), "127.0.0.1:0", |_| {});
    playback.await.unwrap()
}

/// A driver for one writable `level`.
fn rig(protocol: &str, wire: &str, address: &Address, tap: Tap) -> Rig {
    let text = format!(
        "version = 1\nname = 'meter'\ntitle = 'Meter'\nrisk = 'R1'\n{protocol}\n\
         [[resource]]\nname = 'main'\nkind = 'lab.meter'\n\
         [[resource.property]]\nname = 'level'\nunit = 'V'\nlimit = {{ min = 0, max = 9 }}\n{wire}"
    );
    let profile = Profile::parse(&Source::new("meter.toml", &text)).unwrap();
    let site = Site {
        tap,
        ..address.clone().into()
    };
    Rig::new(profile.driver(site, Mode::Hardware).unwrap())
}

#[test]
fn a_reply_depends_on_the_commands_so_far_on_its_turn_and_on_the_step_before() {
    let text = "# By hand.\n> S?\n< idle\n> PR1\n+ ENQ\n< one\n> PR2\n+ ENQ\n< two\n\
                ! RUN\n< o\n< k\n> S?\n< busy\n> S?\n< done\n> COUNT?\n< 1\n";
    let mut transcript = parse(text).unwrap();
    for (request, reply) in [
        ("COUNT?", None),
        ("S?", Some("idle")),
        ("PR2", Some("")),
        ("ENQ", Some("two")),
        ("ENQ", None),
        ("RUN", Some("ok")),
        ("S?", Some("busy")),
        ("COUNT?", Some("1")),
        ("S?", Some("done")),
        ("S?", Some("done")),
        ("RUN", Some("ok")),
        ("S?", Some("busy")),
    ] {
        let answer = transcript.answer(request.as_bytes());
        assert_eq!(answer, reply.map(Bytes::from), "{request}");
    }
}

#[test]
fn a_recording_keeps_every_byte_and_tells_the_steps_of_exchanges_apart() {
    let every_byte: Bytes = [b' '].into_iter().chain(0..=255).chain([b' ']).collect();
    let exchanges: [(&[u8], &[u8]); 4] = [
        (b"PR1\r\n", b"\x06"),
        (b"\x05", b"one"),
        (b"PR2\r\n", b"\x06"),
        (b"\x05", &every_byte),
    ];
    let mut recorder = Recorder::default();
    for (request, reply) in exchanges {
        recorder.note(Direction::Sent, request);
        (reply.chunks(2)).for_each(|piece| recorder.note(Direction::Received, piece));
    }
    for is_binary in [false, true] {
        let mut transcript = parse(&recorder.text(is_binary)).unwrap();
        for (request, reply) in exchanges.iter().cycle().take(8) {
            assert_eq!(transcript.answer(request).as_deref(), Some(*reply));
        }
    }
}

#[test]
fn a_file_may_have_any_line_ends() {
    for end in ["\n", "\r\n", "\r"] {
        let text = ["# A meter.", "> A?", "< 1", ""].join(end);
        assert_eq!(parse(&text).unwrap().answer(b"A?"), Some(b"1".to_vec()));
    }
}

#[test]
fn a_mistake_names_its_line() {
    for (text, advice) in [
        ("> A\nB", "t.txt:2: begin a line with"),
        ("\n\n> A\\x4", "t.txt:3: after a backslash"),
        ("@ mqtt", "t.txt:1: a transcript of text, Modbus or HTTP"),
        ("# Empty.", "t.txt: it has no request"),
    ] {
        let mistake = parse(text).unwrap_err().to_string();
        assert!(mistake.starts_with(advice), "{mistake}");
    }
}

#[tokio::test]
async fn a_driver_works_against_a_transcript_which_says_what_it_lacks() {
    let text = "> L?\\n\n< 1.0\\n\n! L 2\\n\n< OK\\n\n> L?\\n\n< 2.0\\n\n! OFF\\n";
    let wire = "wire = { query = 'L?', set = 'L {value}', ack = 'OK' }\n\
                [stop]\nsafe_state = 'Off.'\nwire.send = ['OFF']";
    let folder = tempfile::tempdir().unwrap();
    let on_pty = Playback::on_pty(parse(text).unwrap(), &folder.path().join("port"), |_| {});
    for playback in [on_pty.unwrap(), serve(text).await] {
        let protocol = "text.timeout_ms = 120000";
        let rig = rig(protocol, wire, &playback.address, Tap::default());
        assert_eq!(rig.value("level").await, 1.0);
        rig.write(json!({"level": 2})).await.unwrap();
        assert_eq!(rig.value("level").await, 2.0);
        let _unanswered = rig.start("cap.device.configure.v1", json!({"level": 3}));
        eventually(async || playback.unknown() == ["L 3\\n"]).await;
        assert_eq!(playback.unused(), ["OFF\\n"]);
    }
}

#[tokio::test]
async fn what_is_recorded_of_modbus_tcp_and_of_http_can_be_played_again() {
    let modbus = [
        "@ modbus-tcp\n",
        r"> \x00\x00\x00\x00\x00\x06\x00\x03\x00\x07\x00\x01
          < \x00\x00\x00\x00\x00\x05\x00\x03\x02\x00\x04",
        "modbus = { unit = 0, numbering = 'from_0', timeout_ms = 120000 }",
        "wire = { query = 'holding 7', set = 'holding 7', as = 'uint16' }\n\
         [stop]\nsafe_state = 'Off.'\nwire.send = [{ to = 'coil 1', value = false }]",
    ];
    let http = [
        "@ http\n",
        "> GET /level\n< 200 4",
        "http.timeout_ms = 120000",
        "wire = { query = '/level', set = 'PUT /level' }\n\
         [stop]\nsafe_state = 'Off.'\nwire.send = ['POST /off']",
    ];
    for [head, by_hand, protocol, wire] in [modbus, http] {
        let recorder = Arc::new(Mutex::new(Recorder::default()));
        let noting = recorder.clone();
        let tap = Tap::new(move |direction, bytes| noting.lock().note(direction, bytes));
        let original = serve(&format!("{head}{by_hand}")).await;
        let probed = rig(protocol, wire, &original.address, tap);
        assert_eq!(probed.value("level").await, 4.0);

        let recorded = recorder.lock().text(false);
        let copy = serve(&format!("{head}{recorded}")).await;
        let rig = rig(protocol, wire, &copy.address, Tap::default());
        for _ in 0..3 {
            assert_eq!(rig.value("level").await, 4.0);
        }
    }
}
