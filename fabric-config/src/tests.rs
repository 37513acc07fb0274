use std::fs;

use fabric_schemas::manifest::{LinkLoss, Mode, WhenAbandoned};
use tempfile::TempDir;

use super::*;

const BENCH: &str = r#"version = 1
data_dir = "data"
listen = "127.0.0.1:7410"

[discovery]
mdns = "off"
seeds = ["c1.lab.example:7401", "[::1]:7401"]

[[device]]
name = "bath"
profile = "julabo"
address = "serial:///dev/ttyUSB0"
mode = "hardware"
link_loss = { stop_after_ms = 5000 }

[[device]]
name = "scratch"
virtual = "register"
when_abandoned = "hold"
"#;

const CONTROL: &str = r#"version = 1
data_dir = "/var/lib/labfabric"

[api]
listen = "127.0.0.1:7400"

[link]
listen = "0.0.0.0:7401"
advertise = "c1.lab.example:7401"
"#;

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn bench(text: &str) -> Result<BenchConfig, Mistake> {
    BenchConfig::load(&folder_with(&[("b.toml", text)]).path().join("b.toml"))
}

fn control(text: &str) -> Result<ControlConfig, Mistake> {
    let folder = folder_with(&[
        ("c.toml", text),
        ("api.pem", "-----BEGIN CERTIFICATE-----"),
        ("api.key", "-----BEGIN PRIVATE KEY-----secret"),
    ]);
    ControlConfig::load(&folder.path().join("c.toml"))
}

fn assert_points(mistake: &Mistake, line: usize, advice: &str) {
    assert_eq!(mistake.line, Some(line), "{mistake}");
    assert!(mistake.message.contains(advice), "{mistake}");
}

#[test]
fn paths_are_relative_to_the_file() {
    let folder = folder_with(&[("b.toml", BENCH)]);
    let config = BenchConfig::load(&folder.path().join("b.toml")).unwrap();
    assert_eq!(config.data_dir, folder.path().join("data"));
    let expected = DriverConfig::Profile {
        profile: "julabo".into(),
        signed_by: None,
        is_confined: true,
        reach: crate::DeviceConnection {
            base: folder.path().into(),
            address: Some("serial:///dev/ttyUSB0".into()),
            credentials: crate::Credentials::default(),
            mode: Mode::Hardware,
        },
    };
    assert_eq!(config.devices[0].driver, expected);
    assert_eq!(
        config.devices[0].link_loss,
        Some(LinkLoss::StopAfterMs(5000))
    );
    let abandoned = |index: usize| config.devices[index].when_abandoned;
    assert_eq!([0, 1].map(abandoned), [None, Some(WhenAbandoned::Hold)]);
}

#[test]
fn hardware_is_disarmed_until_the_file_arms_it() {
    let armed = |text: &str| -> Vec<bool> {
        let devices = bench(text).unwrap().devices;
        devices.iter().map(|device| device.armed).collect()
    };
    assert_eq!(armed(BENCH), [false, true]);
    assert_eq!(armed(&BENCH.replace("hardware", "hybrid")), [false, true]);
    assert_eq!(
        armed(&BENCH.replace("mode =", "armed = true\nmode =")),
        [true, true]
    );
}

#[test]
fn a_later_mistake_points_at_its_device() {
    let mistake = bench(BENCH).unwrap().devices[1].mistake("no such kind");
    assert_points(&mistake, 16, "device `scratch`: no such kind");
}

#[test]
fn a_mistake_in_a_bench_file_names_its_line_and_fix() {
    for (from, to, line, advice) in [
        ("\"data\"", "\"~/data\"", 2, "absolute path"),
        ("127.0.0.1:7410", "0.0.0.0:7410", 3, "off loopback"),
        (
            "127.0.0.1:7410",
            "localhost:7410",
            3,
            "an IP address and a port",
        ),
        (
            "listen",
            "site_limits = 'gone.toml'\nlisten",
            3,
            "cannot open",
        ),
        ("seeds", "seed", 7, "did you mean `seeds`?"),
        (
            "c1.lab.example:7401",
            "https://c1:7401",
            7,
            "a host and a port",
        ),
        ("[[device]]", "[[devices]]", 9, "did you mean `device`?"),
        ("mode = \"hardware\"", "", 9, "write `mode = \"hardware\"`"),
        ("address", "# address", 9, "add `address"),
        ("\"bath\"", "\"Bath 1\"", 10, "lower-case"),
        (
            "link_loss",
            "armed = 'yes'\nlink_loss",
            14,
            "expected a boolean",
        ),
        ("link_loss", "watchdog_ms = 0\nlink_loss", 14, "no watchdog"),
        ("\"hold\"", "\"keep\"", 19, "hold"),
        ("scratch", "bath", 16, "on line 9 has this name"),
        (
            "link_loss",
            "credentials.password = 'x'\nlink_loss",
            14,
            "secret_file",
        ),
        ("virtual", "profile = 'psu'\nvirtual", 16, "exactly one of"),
        (
            "virtual",
            "mode = 'hardware'\nvirtual",
            18,
            "always `simulated`",
        ),
        (
            "virtual",
            "address = 'tcp://a:1'\nvirtual",
            18,
            "remove `address`",
        ),
    ] {
        assert_points(&bench(&BENCH.replace(from, to)).unwrap_err(), line, advice);
    }
}

#[test]
fn a_mistake_in_a_control_file_names_its_line_and_fix() {
    let swapped = "tls = { certificate = 'api.key', key = 'api.pem' }\n[link]";
    for (from, to, line, advice) in [
        ("127.0.0.1:7400", "192.0.2.1:7400", 5, "add `[api.tls]`"),
        ("[link]", swapped, 7, "holds no `CERTIFICATE` block"),
        (
            "[link]",
            "allowed_hosts = ['https://c1']\n[link]",
            7,
            "no host name",
        ),
        (
            "[link]",
            "allowed_origins = ['https://c1/']\n[link]",
            7,
            "no path",
        ),
        ("0.0.0.0:7401", "127.0.0.1:7400", 8, "choose another port"),
        ("advertise", "# advertise", 8, "add `advertise"),
        (
            "c1.lab.example:7401",
            "0.0.0.0:7401",
            9,
            "no address to dial",
        ),
    ] {
        assert_points(
            &control(&CONTROL.replace(from, to)).unwrap_err(),
            line,
            advice,
        );
    }
}

#[test]
fn tls_lets_the_api_off_loopback_and_its_key_is_never_printed() {
    let tls = "[api.tls]\ncertificate = 'api.pem'\nkey = 'api.key'\n";
    let config = control(&(CONTROL.replace("127.0.0.1", "0.0.0.0") + tls)).unwrap();
    assert!(!format!("{config:?}").contains("secret"));
    assert!(config.api.tls.unwrap().key_pem.ends_with("secret"));
}

#[test]
fn site_limits_read_alike_from_toml_and_from_the_specifications_json() {
    let toml = "version = 1\nissued_at = 2026-03-01T09:00:00Z\n[devices.bath]\nsetpoint.max = 60\n";
    let json =
        r#"{"issued_at": "2026-03-01T09:00:00Z", "devices": {"bath": {"setpoint": {"max": 60}}}}"#;
    let load = |name: &str, text: &str| {
        let config = format!("site_limits = '{name}'\n{BENCH}");
        let folder = folder_with(&[("b.toml", &config), (name, text)]);
        BenchConfig::load(&folder.path().join("b.toml")).map(|config| config.site_limits)
    };
    let limits = load("limits.toml", toml).unwrap();
    assert_eq!(limits.devices().collect::<Vec<_>>(), ["bath"]);
    assert_eq!(limits, load("LIMITS.JSON", json).unwrap());

    let mistake = load("limits.toml", &toml.replace("max", "maxx")).unwrap_err();
    assert!(mistake.file.ends_with("limits.toml"));
    assert_points(&mistake, 4, "did you mean `max`?");
}

#[test]
fn a_members_urls_follow_from_its_names_and_its_address() {
    let urls = |api: &str, port| {
        let text = CONTROL.replace("listen = \"127.0.0.1:7400\"", api);
        control(&text).unwrap().api_urls(port)
    };
    let behind_a_proxy = "allowed_hosts = ['proxy.lab.example']";
    let own = ["http://127.0.0.1:7400", "http://localhost:7400"];
    assert_eq!(urls(behind_a_proxy, 7400), own);
    let public = "listen = '0.0.0.0:443'\nallowed_hosts = ['C1.lab.example', 'nat.example:8443']\n\
        tls = { certificate = 'api.pem', key = 'api.key' }";
    let named = ["https://c1.lab.example", "https://nat.example:8443"];
    assert_eq!(urls(public, 443), named);
}
