//! `labfabric up`: a whole facility on loopback, as separate processes.

mod console;

use std::path::PathBuf;

use clap::value_parser;
use fabric_schemas::SAFETY_NOTICE;
use fabric_schemas::alarm::AlarmStatus;
use fabric_up::{Attachment, Facility, MAX_BENCHES, MAX_CONTROLS, MAX_FIRST_PORT, Spec, founding};
use tokio_util::sync::CancellationToken;

use crate::shell;

#[derive(clap::Args)]
pub struct Options {
    /// The facility's folder. Run again on the same one, it reopens the same facility
    #[arg(long)]
    dir: PathBuf,
    /// How many benches [default: 3, or as many as the folder has]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_BENCHES)))]
    benches: Option<u16>,
    /// How many control members [default: 3, or as many as the folder has]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_CONTROLS)))]
    controls: Option<u16>,
    /// The first member's port; the other processes use some of the next 60. 0 picks free ports
    #[arg(long, default_value_t = 7400, value_parser = value_parser!(u16).range(..=i64::from(MAX_FIRST_PORT)))]
    port: u16,
    /// Put an instrument on a bench, armed. It stays there after a restart. PROFILE is a bundled
    /// profile's name, a profile's file or an adapter's manifest. The bench is b1 by default, and
    /// the name is the profile's. Repeatable
    #[arg(long, value_name = "[BENCH/][NAME=]PROFILE[=ADDRESS]")]
    attach: Vec<Attachment>,
    /// Leave out the simulated devices, from now on
    #[arg(long)]
    no_simulated: bool,
    /// Put the simulated devices back
    #[arg(long, conflicts_with = "no_simulated")]
    simulated: bool,
    /// Print one JSON line when the facility is ready, and nothing else
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options, cancel: CancellationToken) -> anyhow::Result<()> {
    let spec = Spec {
        dir: options.dir.clone(),
        benches: options.benches,
        controls: options.controls,
        port: options.port,
        simulated: (options.simulated || options.no_simulated).then_some(options.simulated),
        attach: options.attach.clone(),
    };
    let mut facility = Facility::open(&spec).await?;
    let token = facility.folder().at(founding::OPERATOR_TOKEN);
    let tell = |alarm: &AlarmStatus, url: &str| show_alarm(alarm, url, &token);
    let serve = async {
        facility.start_telling(&tell).await?;
        announce(&facility, &options).await;
        loop {
            let ended = facility.next_exit().await;
            shell::remark(format_args!(
                "{ended}. Its log is {}; its `argv` in facility.json starts it again.",
                ended.log
            ));
        }
    };
    let outcome = tokio::select! {
        biased;
        () = cancel.cancelled() => Ok(()),
        outcome = serve => outcome,
    };
    facility.stop().await;
    outcome
}

fn show_alarm(alarm: &AlarmStatus, url: &str, token_file: &str) {
    let status = shell::command(&["status", "--endpoint", url, "--token-file", token_file]);
    shell::remark(format_args!(
        "ALARM {alarm}\nA member answers `status` and `estop` at {url}:\n  {status}"
    ));
}

async fn announce(facility: &Facility, options: &Options) {
    let url = facility.urls().next().unwrap_or_default();
    if options.json {
        return shell::say(format_args!(r#"{{"mhs_ready": true, "url": "{url}"}}"#));
    }
    let folder = facility.folder();
    let mut text = format!("The facility is up at {url}, from {}.\n\n", folder.path());
    for process in facility.processes() {
        let (role, name) = (process.role.to_string(), process.name.as_str());
        text += &format!("  {role:8}{name:5}{}\n", process.url());
    }
    text += "\n";
    for process in facility.processes() {
        for device in process.bench.iter().flat_map(|it| &it.devices) {
            let Some(reach) = device.connection().filter(|it| it.mode.is_physical()) else {
                continue;
            };
            let place = reach.address.as_ref().map(|it| format!(" at {it}"));
            let (bench, name, place) = (&process.name, &device.name, place.unwrap_or_default());
            let state = if device.armed { "armed" } else { "disarmed" };
            text += &format!("{bench}/{name} is a real instrument{place}, and it is {state}.\n");
        }
    }
    text += "Any other device is simulated. `labfabric add PROFILE ADDRESS` adds an instrument.\n";
    let token = folder.at(founding::OPERATOR_TOKEN);
    let next = shell::command(&["devices", "--endpoint", &url, "--token-file", &token]);
    let console = console::invitation(facility, &url).await;
    shell::say(format_args!(
        "{text}\n{SAFETY_NOTICE}\n\n{console}\n\n\
         Next, in another terminal:\n\n  {next}\n\nCtrl-C stops the facility."
    ));
}
