//! A busy facility of the first release, which SIGKILL ended. `make-killed` says what it was doing.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use fabric_schemas::Timestamp;
use serde_json::Value;
use tempfile::TempDir;

use super::unpack;
use crate::harness::{Finished, Running, Turn, eventually, free_ports, labfabric, run};

const MEMBERS: [&str; 3] = ["c1", "c2", "c3"];

struct Facility {
    folder: TempDir,
    /// Each member's API and link follow, and then the bench.
    first_port: u16,
    /// Takes the clocks back to the kill, since leases and approvals would have expired by now.
    clock_offset_ms: i64,
    /// Stand for the power supply and the camera, which are gone.
    silent: [TcpListener; 2],
}

impl Facility {
    fn unpack() -> Self {
        let folder = unpack("2-killed.tar.xz");
        let killed_at = fs::read_to_string(folder.path().join("killed-at-ms")).unwrap();
        let killed_at_ms: i64 = killed_at.trim().parse().unwrap();
        Self {
            folder,
            first_port: free_ports(7),
            clock_offset_ms: killed_at_ms - Timestamp::now().as_ms().cast_signed(),
            silent: [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()),
        }
    }

    fn address(&self, number: u16) -> String {
        format!("127.0.0.1:{}", self.first_port + number)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = labfabric(&line.split(' ').collect::<Vec<_>>());
        let clock = format!("clock {}", self.clock_offset_ms);
        command
            .env(fabric_fault_points::VARIABLE, clock)
            .env("MHS_ENDPOINTS", format!("http://{}", self.address(0)))
            .env("MHS_TOKEN_FILE", "lab/operator.token")
            .stdin(Stdio::piped())
            .current_dir(&self.folder);
        command
    }

    fn start(&self) -> Vec<Running> {
        let seeds = [1, 3, 5].map(|link| self.address(link));
        let discovery = format!("mdns = 'off'\nseeds = {seeds:?}");
        let mut running = Vec::new();
        let mut start = |role: &str, file: String, text: String| {
            fs::write(self.folder.path().join(&file), text).unwrap();
            running.push(Running::start(
                &mut self.command(&format!("{role} --config {file}")),
            ));
        };
        for (name, number) in MEMBERS.into_iter().zip([0, 2, 4]) {
            let (api, link) = (self.address(number), self.address(number + 1));
            let text = format!(
                "version = 1\ndata_dir = 'data'\napi.listen = '{api}'\nlink.listen = '{link}'\n\
                 [discovery]\n{discovery}\n"
            );
            start("control", format!("lab/{name}/control.toml"), text);
        }
        let mut instruments = self.silent.iter().map(|it| it.local_addr().unwrap());
        let released = fs::read_to_string(self.folder.path().join("lab/b1/bench.toml")).unwrap();
        let lines = released.lines().map(|line| match line.split_once(" = ") {
            Some(("listen", _)) => format!("listen = '{}'", self.address(6)),
            Some(("mdns", _)) => discovery.clone(),
            Some(("address", old)) if old.contains("tcp://") => {
                format!("address = 'tcp://{}'", instruments.next().unwrap())
            }
            Some(("address", _)) => {
                format!("address = 'serial://{}/gone'", self.folder.path().display())
            }
            _ => line.to_owned(),
        });
        start(
            "node",
            "lab/b1/bench.toml".to_owned(),
            lines.collect::<Vec<_>>().join("\n"),
        );
        running
    }

    fn types(&self, line: &str) -> Finished {
        run(&mut self.command(line))
    }

    /// The JSON that a command prints, once it succeeds.
    #[track_caller]
    fn shown_by(&self, line: &str) -> Value {
        let printed = eventually(|| match self.types(&format!("{line} --json")) {
            done if done.code == Some(0) => Ok(done.stdout),
            failed => Err(failed),
        });
        serde_json::from_str(&printed).unwrap()
    }

    /// What the release printed.
    fn kept(&self, name: &str) -> Value {
        let file = self.folder.path().join(name).with_extension("json");
        serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn a_busy_facility_of_format_2_that_was_killed_goes_on_where_it_was() {
    let (_turn, lab) = (Turn::take(), Facility::unpack());
    let _running = lab.start();

    let approval = &lab.shown_by("approvals list")["approvals"][0];
    assert_eq!(
        approval["approval_id"],
        lab.kept("approvals")["approvals"][0]["approval_id"]
    );
    let lease = lab.kept("lease");
    assert!(
        lab.shown_by("leases list")
            .to_string()
            .contains(text(&lease["lease"]))
    );

    let device = |name: &str| lab.shown_by(&format!("status b1/{name}"))["devices"][0].take();
    assert_eq!(device("psu")["lockouts"][0]["reason"], "rewiring");
    assert_eq!(device("stage")["estop"]["engaged"], true);
    assert_eq!(device("pump")["cumulative"][0]["used"], 70.0 + 5.0 + 100.0);
    let unknown = &lab.shown_by("commands list")["commands"][0];
    assert_eq!(unknown["command_id"], lab.kept("interrupted")["command_id"]);

    let dose = lab.kept("dose");
    let again = format!(
        "call b1/pump pump volume=70 flow_rate=1000 direction=forward --command-id {} \
         --token-file kept.token",
        text(&dose["command_id"])
    );
    assert_eq!(lab.shown_by(&again)["receipt_id"], dose["receipt_id"]);
    let digest = lab.kept("snap")["artifacts"][0]["digest"].take();
    lab.shown_by(&format!("artifact b1/camera {} --out frame", text(&digest)));
    assert_eq!(fs::read(lab.folder.path().join("frame")).unwrap(), b"frame");

    let plans = lab.shown_by("plan list")["plans"].take();
    assert!(
        plans[0]["state"] == "paused" && plans[1]["state"] == "completed",
        "{plans}"
    );
    let plan = text(&plans[0]["plan_id"]);
    let first_step = lab.shown_by(&format!("plan show {plan}"))["steps"][0].take();
    lab.types(&format!("plan resume {plan}")).success();
    lab.types(&format!("plan follow {plan}")).success();
    let ended = lab.shown_by(&format!("plan show {plan}"));
    assert!(
        ended["state"] == "completed" && ended["steps"][0] == first_step,
        "{ended}"
    );

    lab.shown_by("evidence export --out now.jsonl");
    let witnesses = ["checkpoint", "archived", "dose", "unshipped"];
    let witnesses = witnesses
        .map(|name| format!("--witness {name}.json"))
        .join(" ");
    for member in MEMBERS {
        let archive = format!("--archive lab/{member}/data/archive");
        let verify = format!("evidence verify now.jsonl --trust lab/ca.pem {archive} {witnesses}");
        lab.types(&verify).success();
    }
    eventually(|| {
        let cluster = lab.shown_by("status")["cluster"].take();
        let others = &cluster["controls"].as_array().unwrap()[1..];
        let agree = others.iter().all(|member| member["agreed_at"].is_u64());
        // The pump was killed in the middle of a dose, and its serial port is gone.
        let alarms = cluster["alarms"].as_array().unwrap();
        let alarms = Vec::from_iter(alarms.iter().map(|alarm| text(&alarm["id"])));
        (agree && alarms == ["b1/pump:stop.unconfirmed"])
            .then_some(())
            .ok_or(cluster)
    });

    lab.types("restore --from facility.backup --dir restored")
        .success();
    for folder in ["archive", "artifacts"] {
        let files = fs::read_dir(lab.folder.path().join("restored/data").join(folder));
        assert_eq!(files.unwrap().count(), 1);
    }
}
