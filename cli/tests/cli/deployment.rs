//! `init`, `control`, `join-token` and `node`, as docs/deployment.md takes them.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use fabric_config::ControlConfig;
use fabric_proto::Role;
use fabric_schemas::{Name, Timestamp};
use fabric_trust::{Authority, JoinToken};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Finished, Running, Turn, eventually, free_ports, labfabric, run};

const REGISTER: &str = "[[device]]\nname = 'scratch'\nvirtual = 'register'\n";

/// A folder that stands for every machine of a facility.
struct Site {
    folder: TempDir,
    port: u16,
}

impl Site {
    /// Founds the facility `north` in `c1`.
    fn found() -> Self {
        let site = Self {
            folder: TempDir::new().unwrap(),
            port: free_ports(8),
        };
        site.run(&["init", "--dir", "c1", "--facility", "north"])
            .success();
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        site.write("api.pem", &issued.cert.pem());
        site.write("api.key", &issued.signing_key.serialize_pem());
        site
    }

    fn address(&self, offset: u16) -> String {
        format!("127.0.0.1:{}", self.port + offset)
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    /// Edits the file that `init` wrote as its comments say: HTTPS, and a seed in place of mDNS.
    fn member_config(&self, offset: u16, template: &str) -> String {
        template
            .replace("127.0.0.1:7400", &self.address(offset))
            .replace("127.0.0.1:7401", &self.address(offset + 1))
            .replace("# [api.tls]", "[api.tls]")
            .replace("# certificate = \"", "certificate = \"../")
            .replace("# key = \"", "key = \"../")
            .replace("mdns = \"loopback\"", "mdns = \"off\"")
            .replace("seeds = []", &format!("seeds = ['{}']", self.address(1)))
    }

    fn bench_config(&self, offset: u16, rest: &str) -> String {
        let (listen, seed) = (self.address(offset), self.address(1));
        format!(
            "version = 1\ndata_dir = 'data'\nlisten = '{listen}'\n\
             discovery = {{ mdns = 'off', seeds = ['{seed}'] }}\n{rest}"
        )
    }

    /// The binary, with the operator's connection to the first member.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = labfabric(arguments);
        command
            .current_dir(&self.folder)
            .env("MHS_ENDPOINTS", format!("https://{}", self.address(0)))
            .env("MHS_TOKEN_FILE", "c1/operator.token")
            .env("MHS_CA_FILE", "api.pem");
        command
    }

    #[track_caller]
    fn run(&self, arguments: &[&str]) -> Finished {
        run(&mut self.command(arguments))
    }

    fn attempt(&self, arguments: &[&str]) -> Result<String, Finished> {
        let finished = self.run(arguments);
        if finished.code == Some(0) {
            Ok(finished.stdout)
        } else {
            Err(finished)
        }
    }

    fn start_first_member(&self) -> Running {
        self.write(
            "c1/control.toml",
            &self.member_config(0, &self.read("c1/control.toml")),
        );
        Running::start(&mut self.command(&["control", "--config", "c1/control.toml"]))
    }
}

const NODE: &[&str] = &[
    "node",
    "--config",
    "b1/bench.toml",
    "--join-token-file",
    "b1.join",
];

#[test]
fn a_facility_is_deployed_with_seeds_and_https_and_a_join_token_works_once() {
    let (_turn, site) = (Turn::take(), Site::found());
    site.write(
        "c2/control.toml",
        &site.member_config(2, &site.read("c1/control.toml")),
    );
    let mut c1 = site.start_first_member();

    let token = c1.until(|_| site.attempt(&["join-token", "control", "c2"]));
    let mut second = site.command(&["control", "--config", "c2/control.toml"]);
    let mut c2 = Running::start(second.env("LABFABRIC_JOIN_TOKEN", token));
    c2.until(|_| {
        let status = site
            .attempt(&["status", "--json"])
            .map_err(|failed| failed.stdout)?;
        let voters = status
            .split_whitespace()
            .collect::<String>()
            .matches("\"voter\":true")
            .count();
        if voters == 2 { Ok(()) } else { Err(status) }
    });

    let token = c1.until(|_| site.attempt(&["join-token", "bench", "b1"]));
    site.write("b1.join", &format!("\u{feff}{} \r\n", token.trim()));
    site.write(
        "b1/limits.toml",
        "version = 1\n[devices.scratch]\nvalue = { max = 10 }\n",
    );
    let limited = format!("site_limits = 'limits.toml'\n{REGISTER}");
    site.write("b1/bench.toml", &site.bench_config(4, &limited));
    let mut b1 = Running::start(&mut site.command(NODE));
    let write = ["write", "b1/scratch", "value=7", "--json"];
    let receipt: Value = serde_json::from_str(&b1.until(|_| site.attempt(&write))).unwrap();
    assert_eq!(receipt["device_id"], "mhs://north/b1/scratch");
    let refused = site.run(&["write", "b1/scratch", "value=11", "--json"]);
    assert!(
        refused.stdout.contains("MHS.SAFETY.ENVELOPE_VIOLATION"),
        "{refused:?}"
    );

    site.write("twin/bench.toml", &site.bench_config(5, REGISTER));
    let twin = [
        "node",
        "--config",
        "twin/bench.toml",
        "--join-token-file",
        "b1.join",
    ];
    site.run(&twin).assert_failed(1, "has been used");

    b1.terminate().success();
    fs::remove_file(site.folder.path().join("b1.join")).unwrap();
    let mut b1 = Running::start(&mut site.command(NODE));
    b1.until(|_| site.attempt(&write));
    eventually(|| site.attempt(&["evidence", "export", "--out", "evidence.jsonl"]));
    site.run(&[
        "evidence",
        "verify",
        "evidence.jsonl",
        "--trust",
        "c1/ca.pem",
    ])
    .success();
    for process in [&mut b1, &mut c2, &mut c1] {
        process.terminate().success();
    }
}

#[test]
fn only_an_operator_invites_and_a_token_fits_one_role() {
    let (_turn, site) = (Turn::take(), Site::found());
    let mut c1 = site.start_first_member();
    let token = c1.until(|_| site.attempt(&["join-token", "control", "c2"]));
    let as_agent = [
        "join-token",
        "bench",
        "b1",
        "--token-file",
        "c1/agent.token",
    ];
    site.run(&as_agent).assert_failed(4, "MHS.AUTH.FORBIDDEN");

    site.write("b1/bench.toml", &site.bench_config(4, REGISTER));
    let refused = site.run(&NODE[..3]);
    refused.assert_failed(1, "join-token");
    refused.assert_failed(1, "bench replace");
    site.write("b1.join", &token);
    site.run(NODE).assert_failed(1, "control");
    site.write("b1.join", &token[..token.len() / 2]);
    site.run(NODE).assert_failed(1, "b1.join: ");
}

#[test]
fn init_never_replaces_a_facility() {
    let site = Site::found();
    let authority = site.read("c1/ca.pem");
    site.run(&["init", "--dir", "c1", "--facility", "south"])
        .assert_failed(1, "exists already");
    assert_eq!(site.read("c1/ca.pem"), authority);
}

#[test]
fn init_for_a_network_writes_a_configuration_that_loads() {
    let site = Site::found();
    let advertise = ["--advertise", "c1.lab.example:7501"];
    site.run(
        &[
            &["init", "--dir", "wide", "--facility", "north"][..],
            &advertise,
        ]
        .concat(),
    )
    .success();
    let config = ControlConfig::load(&site.folder.path().join("wide/control.toml")).unwrap();
    assert_eq!(config.link_listen.to_string(), "0.0.0.0:7501");
    assert_eq!(config.advertise.as_deref(), Some(advertise[1]));
}

#[test]
fn a_member_whose_port_is_taken_exits_6() {
    let site = Site::found();
    let _taken = TcpListener::bind(site.address(0)).unwrap();
    site.start_first_member()
        .finish()
        .assert_failed(6, &site.address(0));
}

#[test]
fn a_mistake_in_a_bench_file_is_named_before_the_bench_joins() {
    let site = Site::found();
    let (north, b1, now) = (
        Name::literal("north"),
        Name::literal("b1"),
        Timestamp::now(),
    );
    let authority = Authority::create(&north, now).unwrap();
    site.write(
        "b1.join",
        &JoinToken::new(&authority, Role::Bench, b1, now, Vec::new()).to_string(),
    );
    site.write(
        "b1/wide.json",
        r#"{"devices": {"scratch": {"value": {"max": 2e9}}}}"#,
    );
    site.write(
        "b1/stray.toml",
        "version = 1\n[devices.scrach]\nvalue = { max = 1 }\n",
    );
    let profile = |name, address| {
        format!(
            "[[device]]\nname = 'bath'\nprofile = '{name}'\naddress = '{address}'\nmode = 'hardware'"
        )
    };
    for (rest, place, advice) in [
        (
            REGISTER.replace("virtual", "virtaul"),
            "bench.toml:7: ",
            "did you mean `virtual`?",
        ),
        (
            REGISTER.replace("'register'", "'regster'"),
            "bench.toml:5: ",
            "register",
        ),
        (
            profile("julaba", "serial:///no/such/port"),
            "julaba",
            "julabo",
        ),
        (
            profile("julabo", "COM3"),
            "bench.toml:5: ",
            "serial:///dev/",
        ),
        (
            format!("site_limits = 'wide.json'\n{REGISTER}"),
            "scratch",
            "value",
        ),
        (
            format!("site_limits = 'stray.toml'\n{REGISTER}"),
            "stray.toml:2: ",
            "scrach",
        ),
    ] {
        site.write("b1/bench.toml", &site.bench_config(4, &rest));
        let refused = site.run(NODE);
        refused.assert_failed(1, place);
        refused.assert_failed(1, advice);
    }
}

#[test]
fn a_renewed_api_certificate_is_served_at_once_and_an_unusable_one_is_an_alarm() {
    let (_turn, site) = (Turn::take(), Site::found());
    let issue = |expires| {
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.not_after = rcgen::date_time_ymd(expires, 1, 1);
        let key = rcgen::KeyPair::generate().unwrap();
        (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
    };
    let ((new, new_key), (expired, expired_key)) = (issue(4000), issue(2000));
    site.write("old.pem", &site.read("api.pem"));
    site.write("new.pem", &new);
    let alarms_trusting = |file| {
        let listed = run(site.command(&["alarm", "list"]).env("MHS_CA_FILE", file));
        (listed.code == Some(0)).then_some(listed.stdout)
    };
    let mut c1 = site.start_first_member();
    c1.until(|_| alarms_trusting("old.pem").ok_or("not up"));

    let old_key = site.read("api.key");
    for (certificate, key, cause) in [
        (&new[..], &old_key[..], "is not the certificate's"),
        (&new[..200], &new_key[..], "the certificate is not PEM"),
        (&new[..], "", "the key is not a PEM"),
        (&expired[..], &expired_key[..], "is valid only from"),
    ] {
        site.write("api.pem", certificate);
        site.write("api.key", key);
        c1.until(|c1| c1.stderr().find(cause).ok_or("not logged"));
        let alarms = alarms_trusting("old.pem").unwrap();
        assert!(alarms.contains("c1:certificate:api"), "{alarms}");
    }

    site.write("api.pem", &new);
    site.write("api.key", &new_key);
    c1.until(|_| match alarms_trusting("new.pem") {
        Some(alarms) if !alarms.contains("c1:certificate") => Ok(()),
        other => Err(other),
    });
    assert_eq!(alarms_trusting("old.pem"), None);
    c1.terminate().success();
}
