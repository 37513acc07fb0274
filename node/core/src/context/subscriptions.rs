//! Who listens to what. The runtime keeps the queues; this saves making events for nobody.

use std::collections::BTreeMap;

use fabric_proto::bench::Watch;
use fabric_schemas::events::{Selector, Stream};
use fabric_schemas::{DeviceId, SessionId, SubscriptionId};

#[derive(Default)]
pub struct Subscriptions(BTreeMap<SubscriptionId, (SessionId, Vec<Selector>)>);

impl Subscriptions {
    /// True if it is new.
    pub fn add(&mut self, watch: Watch) -> bool {
        let subscription = (watch.by.session_id, watch.selectors);
        self.0.insert(watch.subscription_id, subscription).is_none()
    }

    pub fn remove(&mut self, id: &SubscriptionId) {
        self.0.remove(id);
    }

    pub fn wants(&self, device: &DeviceId, stream: Stream) -> bool {
        let mut selectors = self.0.values().flat_map(|(_, selectors)| selectors);
        selectors.any(|it| it.stream == stream && it.device_id == *device)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &SessionId> {
        self.0.values().map(|(session, _)| session)
    }

    /// Removes those whose session `has_ended`, and returns their ids.
    pub fn remove_ended(&mut self, has_ended: impl Fn(&SessionId) -> bool) -> Vec<SubscriptionId> {
        let ended = self.0.extract_if(.., |_, (session, _)| has_ended(session));
        ended.map(|(id, _)| id).collect()
    }
}
