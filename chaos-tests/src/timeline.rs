//! A run as a person reads it: every call, fault and actuation in the order in which it happened.

use std::fs;
use std::path::Path;
use std::time::Instant;

use fabric_drivers::simulated::Switching;

use crate::check::{Observed, Verdict};
use crate::history::Event;

pub const FILE: &str = "timeline.txt";

pub fn text(observed: &Observed) -> String {
    let seconds = |at: Instant| at.saturating_duration_since(observed.began).as_secs_f64();
    let mut lines = Vec::new();
    for (number, call) in observed.calls.iter().enumerate() {
        let (via, request) = (call.via, &call.request);
        lines.push((call.began, format!("call {number} to {via}: {request}")));
        lines.push((call.ended, format!("answer {number}: {}", call.outcome())));
    }
    for (device, log) in &observed.logs {
        for actuation in log {
            let fault = actuation.fault.map(|fault| format!(", with {fault:?}"));
            let (amount, fault) = (actuation.amount, fault.unwrap_or_default());
            lines.push((
                actuation.at,
                format!("INSTRUMENT {device} got {amount}{fault}"),
            ));
        }
    }
    for (oven, log) in &observed.switchings {
        for Switching { at, is_on, by } in log {
            let state = if *is_on { "on" } else { "off" };
            lines.push((*at, format!("INSTRUMENT {oven} {state}, by {by:?}")));
        }
    }
    for (device, log) in &observed.latchings {
        for (at, is_set) in log {
            let state = if *is_set { "latched" } else { "released" };
            lines.push((*at, format!("INSTRUMENT {device} {state}")));
        }
    }
    for (at, event) in &observed.events {
        let line = match event {
            Event::Fault(kind) => format!("FAULT {kind}"),
            Event::Step(step) => format!("STEP {step}"),
            Event::Process(host, change) => format!("PROCESS {host}: {change}"),
            Event::Drilled(loss, since) => format!("DRILL {loss:?} since {:.3}", seconds(*since)),
            Event::Stalled(since) => format!("STALL since {:.3}", seconds(*since)),
            Event::Shift(it) => {
                let (oven, since, ending, cut) = (it.oven, seconds(it.began), it.ending, it.cut);
                let session = &it.session;
                format!("SHIFT {oven} in {session} since {since:.3}: {ending:?}, cut by {cut:?}")
            }
            Event::Tampered(oven, at) => format!("WATCHED {oven} since {:.3}", seconds(*at)),
            Event::Linked(member, bench) => format!("LINK of {bench} to {member}"),
            Event::Durability(durability) => format!("DURABILITY {durability:?}"),
            Event::Flipped(host, place) => format!("FLIPPED bits of {host}: {place}"),
            Event::Alarm(alarm) => format!("ALARM {alarm}"),
            Event::Followed(via, procedure, failure) => {
                let outcome = failure.as_deref().map_or("done", str::trim);
                format!("OPERATOR {procedure:?} at {via}: {outcome}")
            }
            Event::Mended(it) => format!(
                "MENDED {} after {:?} at {:.3}",
                it.victim,
                it.incident,
                seconds(it.began)
            ),
            Event::Healed => "HEALED".to_owned(),
        };
        lines.push((*at, line));
    }
    lines.sort_by_key(|(at, _)| *at);
    let timed = lines
        .iter()
        .map(|(at, line)| format!("{:11.6} {line}\n", seconds(*at)));
    timed.collect()
}

/// Writes the timeline, and beside it what each process exported.
pub fn save(
    folder: &Path,
    seed: u64,
    observed: &Observed,
    verdict: &Verdict,
) -> anyhow::Result<()> {
    let history = text(observed);
    fs::write(
        folder.join(FILE),
        format!("seed {seed}\n{verdict}\n{history}"),
    )?;
    for (host, pages) in observed.evidence.iter().flat_map(|(exports, _)| exports) {
        let pages = pages
            .iter()
            .map(|page| Ok(serde_json::to_string(page)? + "\n"));
        let text = pages.collect::<anyhow::Result<String>>()?;
        fs::write(folder.join(format!("{host}.jsonl")), text)?;
    }
    Ok(())
}
