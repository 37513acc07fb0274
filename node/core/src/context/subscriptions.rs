//! Who listens to what. The runtime keeps the queues; this saves making events for nobody.

use std::collections::BTreeMap;

use fabric_proto::bench::Watch;
use fabric_schemas::events::{Selector, Stream};
use fabric_schemas::{DeviceId, SessionId, SubscriptionId};

#[derive(Default)]
pub struct Subscriptions {
    by_id: BTreeMap<SubscriptionId, (SessionId, Vec<Selector>)>,
    /// How many selectors name each stream of each device.
    selected: BTreeMap<DeviceId, Vec<(Stream, usize)>>,
}

impl Subscriptions {
    /// True if it is new.
    pub fn add(&mut self, watch: Watch) -> bool {
        if self.by_id.contains_key(&watch.subscription_id) {
            return false;
        }
        for selector in &watch.selectors {
            let streams = self.selected.entry(selector.device_id.clone()).or_default();
            match streams.iter_mut().find(|it| it.0 == selector.stream) {
                Some((_, count)) => *count += 1,
                None => streams.push((selector.stream, 1)),
            }
        }
        let subscription = (watch.by.session_id, watch.selectors);
        self.by_id.insert(watch.subscription_id, subscription);
        true
    }

    pub fn remove(&mut self, id: &SubscriptionId) {
        let Some((_, selectors)) = self.by_id.remove(id) else {
            return;
        };
        for selector in selectors {
            let Some(streams) = self.selected.get_mut(&selector.device_id) else {
                continue;
            };
            streams.retain_mut(|(stream, count)| {
                *count -= usize::from(*stream == selector.stream);
                *count > 0
            });
            if streams.is_empty() {
                self.selected.remove(&selector.device_id);
            }
        }
    }

    pub fn wants(&self, device: &DeviceId, stream: Stream) -> bool {
        let streams = self.selected.get(device);
        streams.is_some_and(|streams| streams.iter().any(|it| it.0 == stream))
    }

    pub fn sessions(&self) -> impl Iterator<Item = &SessionId> {
        self.by_id.values().map(|(session, _)| session)
    }

    /// Removes those whose session `has_ended`, and returns their ids.
    pub fn remove_ended(&mut self, has_ended: impl Fn(&SessionId) -> bool) -> Vec<SubscriptionId> {
        let ended = self.by_id.iter().filter(|(_, it)| has_ended(&it.0));
        let ended = Vec::from_iter(ended.map(|(id, _)| id.clone()));
        for id in &ended {
            self.remove(id);
        }
        ended
    }
}
