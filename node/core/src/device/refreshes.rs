//! Reads that nobody takes the result of. They keep subscribers and the ledger up to date.

use super::instrument::{Instrument, PendingScan, Scan};
use crate::context::{Context, Stamp};

#[derive(Default)]
pub struct Refreshes(Vec<PendingScan>);

impl Refreshes {
    pub fn add(&mut self, scan: PendingScan) {
        self.0.push(scan);
    }

    pub fn is_running(&self, began: Stamp) -> bool {
        self.0.iter().any(|scan| scan.began == began)
    }

    /// Takes one that has ended.
    pub fn poll(&mut self, instrument: &mut Instrument, cx: &mut Context) -> Option<Scan> {
        let mut running = self.0.iter_mut().enumerate();
        let (at, scan) = running.find_map(|(at, it)| Some((at, it.poll(instrument, cx)?)))?;
        self.0.remove(at);
        Some(scan)
    }
}
