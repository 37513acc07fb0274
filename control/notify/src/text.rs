//! A message in words. Users' text stays on its own line, so it can pass for no header and for no
//! other notification.

use std::cmp::Reverse;

use fabric_schemas::display::plain;
use fabric_schemas::notify::Notification;
use fabric_schemas::{EndpointId, json};

const MAX_SUBJECT_CHARS: usize = 160;

/// It names the gravest notification, and of those the first that is not a clearing.
pub fn subject(facility: &EndpointId, notifications: &[Notification]) -> String {
    let name = facility.as_str().trim_start_matches("mhs://");
    let rank = |it: &&Notification| (it.event == "cleared", Reverse(it.severity));
    let gravest = notifications.iter().min_by_key(rank);
    let summary = plain(gravest.map_or("", |it| &it.summary));
    let summary = json::abridge(&summary, MAX_SUBJECT_CHARS);
    match notifications.len() {
        0 | 1 => format!("[{name}] {summary}"),
        count => format!("[{name}] {summary} (and {} more)", count - 1),
    }
}

pub fn body(notifications: &[Notification]) -> String {
    let paragraphs = notifications.iter().map(|it| {
        let mut lines = format!("{} {}\n", it.at, plain(&it.summary));
        for line in it.guidance.lines() {
            lines += &format!("    {}\n", plain(line));
        }
        lines + &format!("    Receipt: {}\n", it.receipt_id)
    });
    Vec::from_iter(paragraphs).join("\n")
}
