//! The order of a connection's messages: one lane for each device.
//!
//! A message that names no device could concern any, so it stands in every lane.

use std::collections::HashMap;

use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Default)]
pub struct DeviceOrder(HashMap<Option<String>, Lane>);

#[derive(Default)]
struct Lane {
    /// Of its last message.
    end: CancellationToken,
    /// Shared by the messages that have joined since it was last overtaken.
    overtaken: CancellationToken,
}

/// Later messages wait until it is dropped.
pub struct Turn {
    after: Vec<CancellationToken>,
    overtaken: CancellationToken,
    _end: DropGuard,
}

fn concerns(lane: &Option<String>, device: &Option<String>) -> bool {
    device.is_none() || lane.is_none() || lane == device
}

impl DeviceOrder {
    pub fn join(&mut self, device: &Option<String>) -> Turn {
        self.0.retain(|_, lane| !lane.end.is_cancelled());
        let ahead = self.0.iter().filter(|(of, _)| concerns(of, device));
        let after = ahead.map(|(_, lane)| lane.end.clone()).collect();
        let lane = self.0.entry(device.clone()).or_default();
        lane.end = CancellationToken::new();
        Turn {
            after,
            overtaken: lane.overtaken.clone(),
            _end: lane.end.clone().drop_guard(),
        }
    }

    /// Tells the messages that could concern `device` that its stop has passed them.
    pub fn overtake(&mut self, device: &Option<String>) {
        for (_, lane) in self.0.iter_mut().filter(|(of, _)| concerns(of, device)) {
            std::mem::take(&mut lane.overtaken).cancel();
        }
    }
}

impl Turn {
    pub async fn wait(&self) {
        for end in &self.after {
            end.cancelled().await;
        }
    }

    pub fn is_overtaken(&self) -> bool {
        self.overtaken.is_cancelled()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_message_waits_for_its_own_device_and_for_those_that_name_none() {
        let mut lanes = DeviceOrder::default();
        let mut join = |device: Option<&str>| lanes.join(&device.map(str::to_owned));
        let (dose, write) = (join(Some("pump")), join(Some("psu")));
        let (read, close, late) = (join(Some("pump")), join(None), join(Some("stage")));
        let is_due = |turn: &Turn| turn.wait().now_or_never().is_some();
        assert!(is_due(&dose) && is_due(&write) && !is_due(&read));
        drop(dose);
        assert!(is_due(&read));
        drop(read);
        assert!(!is_due(&close));
        drop(write);
        assert!(is_due(&close) && !is_due(&late));
        drop(close);
        assert!(is_due(&late));
    }
}
