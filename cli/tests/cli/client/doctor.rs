//! `labfabric doctor`, and what it says of each fault. Those that take a machine of their own,
//! such as a full disk or a wrong clock, are in chaos-tests/hosts.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use fabric_proto::Role;
use fabric_schemas::{Name, Timestamp};
use fabric_trust::Authority;
use nix::pty::openpty;
use nix::unistd::ttyname;
use tempfile::TempDir;

use super::*;
use crate::harness::{free_ports, labfabric};

#[derive(Debug)]
struct Report(Vec<Value>);

impl Report {
    /// Checks what holds for every report: the exit code, and a remedy for all that is amiss.
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        let finished = run(command.arg("--json"));
        let report: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
        let findings = report["findings"].as_array().unwrap().clone();
        let has = |level| findings.iter().any(|it| it["level"] == level);
        let (level, code) = match (has("problem"), has("warning")) {
            (true, _) => ("problem", 1),
            (false, true) => ("warning", 5),
            (false, false) => ("ok", 0),
        };
        assert_eq!(
            (&report["level"], finished.code),
            (&json!(level), Some(code))
        );
        for finding in &findings {
            let has_remedy = finding["remedy"].as_str().is_some_and(|it| !it.is_empty());
            assert_eq!(has_remedy, finding["level"] != "ok", "{finding}");
        }
        Self(findings)
    }

    fn has(&self, level: &str, check: &str, text: &str) -> bool {
        let is_kind = |it: &&Value| it["level"] == level && it["check"] == check;
        (self.0.iter().filter(is_kind)).any(|it| it.to_string().contains(text))
    }

    #[track_caller]
    fn says(&self, level: &str, check: &str, text: &str) -> &Self {
        assert!(self.has(level, check, text), "{text:?} in {self:#?}");
        self
    }
}

#[track_caller]
fn until_it_says(lab: &Lab, line: &str, level: &str, check: &str, text: &str) -> Report {
    eventually(|| match Report::of(&mut typed(lab, "viewer", line)) {
        report if report.has(level, check, text) => Ok(report),
        report => Err(report),
    })
}

/// A machine on which nothing runs.
struct Machine {
    folder: TempDir,
    port: u16,
}

impl Machine {
    fn new() -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_ports(3));
        Self { folder, port }
    }

    fn at(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn address(&self, offset: u16) -> String {
        format!("127.0.0.1:{}", self.port + offset)
    }

    fn examine(&self, config: &str) -> Report {
        let config = format!("version = 1\ndiscovery.mdns = 'off'\n{config}");
        fs::write(self.at("process.toml"), config).unwrap();
        Report::of(labfabric(&["doctor", "--config", "process.toml"]).current_dir(&self.folder))
    }

    fn bench(&self, rest: &str) -> Report {
        let listen = self.address(0);
        self.examine(&format!("data_dir = 'data'\nlisten = '{listen}'\n{rest}"))
    }

    fn member(&self, rest: &str) -> Report {
        let (api, link) = (self.address(0), self.address(1));
        self.examine(&format!(
            "data_dir = 'c1/data'\napi.listen = '{api}'\nlink.listen = '{link}'\n{rest}"
        ))
    }

    fn found(self) -> Self {
        let mut init = labfabric(&["init", "--dir", "c1", "--facility", "north"]);
        run(init.current_dir(&self.folder)).success();
        self
    }

    /// Gives the bench a certificate of which `percent` of the life has passed.
    fn enrol(&self, percent: u64) {
        let (now, b1) = (Timestamp::now(), Name::literal("b1"));
        let authority = Authority::create(&Name::literal("north"), now).unwrap();
        let fresh = authority.enrol(Role::Bench, &b1, now).unwrap();
        let life_ms = fresh.expires_at().as_ms() - fresh.issued_at().as_ms();
        let then = Timestamp::from_ms(now.as_ms() - life_ms * percent / 100);
        let identity = authority.enrol(Role::Bench, &b1, then).unwrap();
        identity.save(&self.at("data")).unwrap();
    }
}

#[test]
fn a_sound_facility_is_found_sound_and_each_lost_process_is_named() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "1"]);
    let config = |file| format!("doctor --config {}", lab.dir.join(file).display());
    let (c1, c3) = (config("c1/control.toml"), config("c3/control.toml"));
    let b1 = config("b1/bench.toml");
    for line in [&c1, &b1] {
        let report = until_it_says(&lab, line, "ok", "multicast", "c2, c3");
        report
            .says("ok", "ports", "served by this process")
            .says("ok", "certificates", "holds until")
            .says("ok", "clocks", "agrees")
            .says("ok", "links", "c2, c3")
            .says("ok", "quorum", "3 of 3 voters in touch; it can lose 1 more");
        // The disk is that of whoever runs the tests.
        let is_sound = |it: &Value| it["level"] == "ok" || it["check"] == "disks";
        assert!(report.0.iter().all(is_sound), "{report:#?}");
    }
    assert_shows(agent(&lab, "doctor"), 0, &["0 problems, 0 warnings."]);
    let unaided = |line: &str| Report::of(&mut labfabric(&line.split(' ').collect::<Vec<_>>()));
    unaided(&c1)
        .says("ok", "quorum", "takes commands")
        .says("unchecked", "quorum", "--token-file");
    unaided(&b1)
        .says("ok", "serial", "pump")
        .says("unchecked", "quorum", "b1 is linked");

    lab.kill("c3");
    until_it_says(&lab, &c3, "warning", "quorum", "without c3; it can lose 0")
        .says("ok", "ports", "is free");
    let both = format!("doctor -e {},{}", lab.url("c3"), lab.url("c1"));
    assert_shows(
        agent(&lab, &both),
        5,
        &["WARNING quorum no endpoint answered"],
    );

    lab.kill("c2");
    until_it_says(&lab, "doctor", "problem", "quorum", "takes no commands").says(
        "problem",
        "quorum",
        "no quorum: 1 of 3 voters in touch, without c2, c3",
    );

    lab.kill("c1");
    assert_shows(
        agent(&lab, "doctor"),
        1,
        &["PROBLEM quorum no endpoint answered"],
    );
    until_it_says(&lab, &b1, "problem", "links", "no member answers");
    unaided(&b1).says("problem", "quorum", "b1 is linked to no member");
}

#[test]
fn an_offline_bench_and_another_facilitys_addresses_are_named() {
    let mut lab = Lab::start(Lab::SMALL);
    lab.kill("b1");
    until_it_says(
        &lab,
        "doctor",
        "warning",
        "quorum",
        "the bench b1 is offline",
    );

    let machine = Machine::new().found();
    let theirs = fabric_config::ControlConfig::load(&lab.dir.join("c1/control.toml")).unwrap();
    let seeds = format!("discovery.seeds = ['{}']", theirs.link_listen);
    machine
        .member(&seeds)
        .says("warning", "links", "another facility");
    let line = format!("doctor --config {}", machine.at("process.toml").display());
    Report::of(&mut typed(&lab, "viewer", &line)).says("problem", "quorum", "serves mhs://demo");
}

#[test]
fn a_port_that_another_program_holds_is_a_problem() {
    let machine = Machine::new().found();
    machine
        .member("")
        .says("ok", "ports", "(`api.listen`) is free");
    let _taken = TcpListener::bind(machine.address(0)).unwrap();
    (machine
        .member("")
        .says("problem", "ports", "change `api.listen`"))
    .says("ok", "ports", "(`link.listen`) is free");
    machine.bench("").says("problem", "ports", "ss -ltnp");
}

#[test]
fn a_certificate_that_is_missing_overdue_expired_exposed_or_damaged_is_named() {
    let machine = Machine::new();
    let says = |level, text| {
        machine.bench("").says(level, "certificates", text);
    };
    says("warning", "labfabric join-token bench");
    assert!(!machine.at("data").exists());
    for (percent, level, text) in [
        (30, "ok", "holds until"),
        (40, "warning", "was due for renewal"),
        (101, "problem", "expired"),
    ] {
        machine.enrol(percent);
        says(level, text);
    }
    let key = machine.at("data/identity.key");
    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    says("warning", "chmod 600");
    fs::write(key, "").unwrap();
    says("problem", "identity.key is damaged");
}

#[test]
fn an_api_certificate_that_clients_would_refuse_is_named() {
    let machine = Machine::new().found();
    let key = rcgen::KeyPair::generate().unwrap();
    let examine = |from_day: i64, until_day: i64, key_pem: String| {
        let day = |days: i64| {
            let seconds = Timestamp::now().as_ms() / 1000;
            let seconds = seconds.saturating_add_signed(days * 86_400);
            rcgen::date_time_ymd(1970, 1, 1) + std::time::Duration::from_secs(seconds)
        };
        let mut params = rcgen::CertificateParams::new(["*.lab.example".to_owned()]).unwrap();
        (params.not_before, params.not_after) = (day(from_day), day(until_day));
        fs::write(
            machine.at("api.pem"),
            params.self_signed(&key).unwrap().pem(),
        )
        .unwrap();
        fs::write(machine.at("api.key"), key_pem).unwrap();
        machine.member(
            "api.tls = { certificate = 'api.pem', key = 'api.key' }\n\
             api.allowed_hosts = ['c1.lab.example:7400', 'c1.example']",
        )
    };
    for (from_day, until_day, level, text) in [
        (-1, 90, "ok", "API's certificate holds"),
        (-1, 10, "warning", "API's certificate expires"),
        (-9, -1, "problem", "API's certificate expired"),
        (1, 90, "problem", "not valid before"),
    ] {
        let report = examine(from_day, until_day, key.serialize_pem());
        report.says(level, "certificates", text).says(
            "warning",
            "certificates",
            "does not name c1.example",
        );
        assert!(!report.has("warning", "certificates", "c1.lab.example"));
    }
    let other_key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    examine(-1, 90, other_key).says("problem", "certificates", "cannot be used");
}

#[test]
fn what_would_stop_the_start_is_a_problem() {
    let machine = Machine::new().found();
    machine
        .bench("lisen = 1")
        .says("problem", "config", "process.toml:5");
    let device = "[[device]]\nname = 'x'\nvirtual = 'regster'";
    machine.bench(device).says("problem", "config", "regster");
    fs::write(machine.at("data"), "").unwrap();
    machine
        .bench("")
        .says("problem", "disks", "cannot write in");
    let borrowed = format!("data_dir = 'c1/data'\nlisten = '{}'", machine.address(0));
    machine
        .examine(&borrowed)
        .says("problem", "config", "control c1");
    fs::remove_file(machine.at("c1/data/raft-log.redb")).unwrap();
    machine.member("").says("problem", "config", "has lost");
    run(&mut labfabric(&["doctor", "--config", "/no/such"])).assert_failed(2, "is not a file");
}

#[test]
fn a_bench_with_no_way_to_find_a_member_is_told_to_set_seeds() {
    let machine = Machine::new();
    machine.enrol(0);
    machine
        .bench("")
        .says("warning", "multicast", "Set `seeds`");
    let seed = machine.address(2);
    (machine.bench(&format!("discovery.seeds = ['{seed}']")))
        .says("ok", "multicast", "the seeds serve")
        .says("problem", "links", &seed);
}

#[test]
fn a_serial_port_that_is_missing_shared_or_unstably_named_is_named() {
    let machine = Machine::new();
    let ptys = [(); 2].map(|()| openpty(None, None).unwrap());
    for (name, pty) in [("good", 0), ("twin", 0), ("ttyUSB0", 1)] {
        symlink(ttyname(&ptys[pty].slave).unwrap(), machine.at(name)).unwrap();
    }
    let devices = ["good", "twin", "ttyUSB0", "absent", "process.toml"].map(|port| {
        let name = port.to_lowercase().replace('.', "-");
        let port = machine.at(port).display().to_string();
        format!(
            "[[device]]\nname = '{name}'\nprofile = 'julabo'\n\
             address = 'serial://{port}'\nmode = 'hardware'\n"
        )
    });
    (machine.bench(&devices.concat()))
        .says("ok", "serial", "good can be read and written")
        .says("problem", "serial", "twin is also the port of good")
        .says("warning", "serial", "ttyUSB0 may be another adapter's")
        .says("problem", "serial", "absent cannot be found")
        .says("problem", "serial", "process.toml is not a serial port");
}
