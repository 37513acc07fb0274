//! An instrument's answer to a query, through a real driver and a socket on loopback.
//!
//! The first byte chooses how the instrument talks and what it is asked. The rest is its answer.

use std::sync::{LazyLock, Mutex};

use fabric_drivers::{Address, Profile, Sample};
use fabric_schemas::manifest::{Mode, Quality};
use fabric_schemas::{ResourceId, json};
use fabric_source::Source;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

use super::assert_brief;

const MANNERS: [&str; 6] = [
    r#"errors = ["ERR {*}"]
       busy = ["BUSY"]"#,
    r#"echo = true
       prompt = "\r> ""#,
    r#"prompt = ["\n:", "\n>", "\n>*"]
       keep_prompt = true
       unasked = ["!{*}"]
       fetch = { after = "\u0006 {word}", send = "\u0005" }
       [serial]
       parity = "even""#,
    r#"address = "01"
       send_frame = "{address}{text}"
       reply_frame = "${address}{text}*{checksum}"
       checksum = { kind = "xor8", skip_first = 1, skip_last = 1 }"#,
    r#"encoding = "latin1"
       reply_frame = "\u0002{text}\u0003{checksum}"
       reply_terminator = "\u0003"
       checksum = { kind = "sum8", as = "bytes" }"#,
    r#"encoding = "binary"
       reply_length = { at = 0, plus = 1 }"#,
];

/// A property's keys, and what its value must be.
type Property = (&'static str, fn(&Value) -> bool);

const PROPERTIES: [Property; 13] = [
    ("unit = 'V'", Value::is_number),
    (
        "unit = 'W'\nwire.scale = 1000\nwire.reply = 'P= {value} mW{*}'",
        Value::is_number,
    ),
    (
        "type = 'integer'\nwire.reply = '{*} doses={value} moved={*}'",
        Value::is_i64,
    ),
    ("type = 'boolean'", Value::is_boolean),
    ("type = 'string'", Value::is_string),
    (
        "unit = 'g'\nwire.reply = '{S|D} {sign} {value}{unit}{*}'\nwire.units = { g = 1, kg = 1e3 }",
        Value::is_number,
    ),
    (
        "unit = 'V'\nwire.reply = ['{*:4}{value:4}{*:1}', '{*}{value:5}']\nwire.decimal_comma = true",
        Value::is_number,
    ),
    (
        "type = 'string'\nwire.reply = '{word} {number} {value:word}{*}'",
        Value::is_string,
    ),
    (
        "type = 'boolean'\nwire.hex = true\nwire.bits = 0x40",
        Value::is_boolean,
    ),
    (
        "unit = 'V'\nwire.hex = true\nwire.binary = 'float64'\nwire.scale = 1e-15",
        Value::is_number,
    ),
    (
        "type = 'integer'\nwire.reply = '{*:1}{value:2}'\nwire.hex = true",
        Value::is_i64,
    ),
    (
        "type = 'array'\nunit = 'V'\nwire.list = ';'",
        Value::is_array,
    ),
    (
        "type = 'array'\nunit = 'V'\nwire.reply = '{block},{value:block}'\nwire.binary = 'float32'",
        Value::is_array,
    ),
];

struct Rig {
    runtime: Runtime,
    /// Tests may run side by side, and each must get its own driver's connection.
    listener: Mutex<TcpListener>,
    profiles: Vec<(Profile, Property)>,
}

static RIG: LazyLock<Rig> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let pairs = MANNERS.map(|manner| PROPERTIES.map(|it| (profile(manner, it.0), it)));
    Rig {
        listener: Mutex::new(runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap()),
        profiles: pairs.into_iter().flatten().collect(),
        runtime,
    }
});

/// It has one property, so that after a failure the driver has nothing else to ask.
fn profile(manner: &str, property: &str) -> Profile {
    let text = format!(
        "version = 1\nname = 'meter'\ntitle = 'Meter'\nrisk = 'R1'\n\
         [text]\ntimeout_ms = 120000\n{manner}\n\
         [[resource]]\nname = 'main'\nkind = 'instrument.dmm'\n\
         [[resource.property]]\nname = 'level'\nwire.query = 'L?'\n{property}\n"
    );
    Profile::parse(&Source::new("meter.toml", &text)).unwrap()
}

pub fn accepts(input: &[u8]) -> bool {
    let Some((choice, answer)) = input.split_first() else {
        return false;
    };
    let choice = usize::from(choice.wrapping_sub(b'0')) % RIG.profiles.len();
    let (profile, (_, has_its_type)) = &RIG.profiles[choice];
    let listener = RIG.listener.lock().unwrap();
    let address = Address::Tcp(listener.local_addr().unwrap().to_string());
    let driver = profile.driver(address, Mode::Hardware).unwrap();
    let main = ResourceId::literal("main");
    let (read, connection) = RIG
        .runtime
        .block_on(async { tokio::join!(driver.read(&main), answer_once(&listener, answer)) });
    drop(connection);
    drop(listener);
    match read {
        Ok(Sample {
            state,
            quality,
            reasons,
            ..
        }) => {
            reasons.values().for_each(|why| assert_brief(why));
            let (level, is_bad) = (&state["level"], quality.get("level") == Some(&Quality::Bad));
            assert!(if is_bad {
                level.is_null()
            } else {
                has_its_type(level)
            });
            let hashed = json::canonical(&state);
            json::parse(json::respell_large_numbers(&hashed).as_bytes())
                .expect("a verifier reads it");
            !is_bad
        }
        Err(error) => {
            assert_brief(&error.to_string());
            false
        }
    }
}

/// It says no more after `answer`, so that no run waits for a timeout.
async fn answer_once(listener: &TcpListener, answer: &[u8]) -> tokio::net::TcpStream {
    let (mut connection, _) = listener.accept().await.unwrap();
    // Otherwise closed connections would soon hold every port.
    connection.set_zero_linger().unwrap();
    connection.read_exact(&mut [0; 3]).await.unwrap();
    // The driver hangs up on an answer that is too long.
    let _ = connection.write_all(answer).await;
    let _ = connection.shutdown().await;
    connection
}
