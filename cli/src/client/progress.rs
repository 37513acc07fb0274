//! Bars for work on the record. They are drawn on stderr if it is a terminal, and leave no trace.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TICK: Duration = Duration::from_millis(200);

/// Counts receipts, out of `total` if that is known.
pub fn of_receipts(doing: &'static str, total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => "{prefix} {bar:30} {human_pos}/{human_len} receipts  {elapsed}  {wide_msg}",
        None => "{prefix} {spinner} {human_pos} receipts  {elapsed}",
    };
    start(doing, total.unwrap_or_default(), template)
}

pub fn of_rows(doing: &'static str, total: u64) -> ProgressBar {
    let template = "{prefix} {bar:30} {human_pos}/{human_len} rows  {elapsed}";
    start(doing, total, template)
}

pub fn spinner(doing: &'static str) -> ProgressBar {
    start(doing, 0, "{prefix} {spinner} {elapsed}")
}

pub fn of_bytes(doing: &'static str, total: u64) -> ProgressBar {
    let template = "{prefix} {bar:30} {bytes}/{total_bytes}  {elapsed}";
    start(doing, total, template)
}

fn start(doing: &'static str, total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a well-formed template");
    let bar = (ProgressBar::new(total).with_style(style))
        .with_prefix(doing)
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar.enable_steady_tick(TICK);
    bar
}
