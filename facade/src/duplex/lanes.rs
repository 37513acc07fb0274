//! The order of a connection's messages: one lane for each device.
//!
//! A message that names no device could concern any, so it stands in every lane.

use std::collections::HashMap;

use tokio_util::sync::{CancellationToken, DropGuard};

/// The end of each lane's last message.
#[derive(Default)]
pub struct Lanes(HashMap<Option<String>, CancellationToken>);

/// Later messages wait until it is dropped.
pub struct Turn {
    after: Vec<CancellationToken>,
    _end: DropGuard,
}

impl Lanes {
    pub fn join(&mut self, device: &Option<String>) -> Turn {
        self.0.retain(|_, end| !end.is_cancelled());
        let ahead = (self.0.iter())
            .filter(|(lane, _)| device.is_none() || lane.is_none() || *lane == device);
        let after = ahead.map(|(_, end)| end.clone()).collect();
        let end = CancellationToken::new();
        self.0.insert(device.clone(), end.clone());
        Turn {
            after,
            _end: end.drop_guard(),
        }
    }
}

impl Turn {
    pub async fn wait(&self) {
        for end in &self.after {
            end.cancelled().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_message_waits_for_its_own_device_and_for_those_that_name_none() {
        let mut lanes = Lanes::default();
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
