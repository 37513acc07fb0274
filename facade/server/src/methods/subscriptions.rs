//! Subscribing to events. The benches queue them; a [`crate::feed::Feed`] delivers them.

use std::collections::BTreeSet;

use fabric_access::rights;
use fabric_access::session::{SessionChange, Subscription, unknown_subscription};
use fabric_facade::clearance::resource;
use fabric_facade::invalid_param;
use fabric_facade::limits::MAX_SELECTORS;
use fabric_facade::methods::{
    StreamEntry, StreamFilter, Subscribe, Subscribed, Unsubscribe, Unsubscribed,
};
use fabric_proto::bench::{Actor, BenchCall, Watch, WatchTally};
use fabric_schemas::events::{Selector, Stream};
use fabric_schemas::manifest::Manifest;
use fabric_schemas::{Code, DeviceId, MhsError, Name, SubscriptionId};

use super::call::{Answers, benches};
use super::{Answer, Call, InSession, Serve};
use crate::feed::Seq;

const MAX_STREAM_ENTRIES: usize = 256;
const RATES_HZ: std::ops::RangeInclusive<f64> = 0.001..=1_000_000.0;

fn check_filter(filter: &StreamFilter, device: &Manifest) -> Result<(), MhsError> {
    if let Some(id) = &filter.resource_id {
        resource(device, id)?;
    }
    let mut bindings = device.description.capabilities.iter();
    match &filter.capability_id {
        Some(id) if !bindings.any(|binding| binding.capability_id == *id) => {
            let message = format!("{} does not bind {id}", device.device_id);
            Err(MhsError::new(Code::NotBound, message))
        }
        _ => Ok(()),
    }
}

impl Serve for Subscribe {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        if self.rate_hz.is_some_and(|rate| !RATES_HZ.contains(&rate)) {
            let cause = format!("from {} to {}", RATES_HZ.start(), RATES_HZ.end());
            return Err(invalid_param("rate_hz", &cause));
        }
        let outer = StreamFilter {
            device_id: self.device_id,
            resource_id: self.resource_id,
            capability_id: self.capability_id,
        };
        let subscription = Subscription {
            selectors: selectors(
                call,
                self.streams,
                self.filter.unwrap_or_default().or(outer),
            )?,
            rate_hz: self.rate_hz,
            attachments: 0,
        };
        let (id, by) = (SubscriptionId::generate(), call.actor()?);
        // The benches come first, so that a stream never finds a subscription that they do not know.
        let start = |bench: &Name| BenchCall::Watch(watch(&id, &subscription, by.clone(), bench));
        let deadline = call.deadline.min(call.brief_deadline());
        let started = call
            .ask_each::<()>(benches_of(&subscription), deadline, start)
            .await;
        let full = started
            .missing
            .values()
            .find(|error| error.code.area() == "LIMIT");
        let change =
            SessionChange::Subscribe(call.session.id.clone(), id.clone(), subscription.clone());
        let recorded = match full {
            Some(error) => Err(error.clone()),
            None => call.endpoint.change_session(change).await,
        };
        if recorded.is_err() {
            unwatch(call, &id, started.given.keys().cloned().collect()).await;
        }
        Ok(Subscribed {
            expires_at: recorded?.expires_at,
            subscription_id: id,
            seq_start: Seq::FIRST.0.into(),
            streams: subscription.selectors,
            coverage: started.coverage(),
        }
        .into())
    }
}

impl Serve for Unsubscribe {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let known = call
            .session
            .subscriptions
            .get_key_value(self.subscription_id.as_str());
        let (id, subscription) = known.ok_or_else(unknown_subscription)?;
        let change = SessionChange::Unsubscribe(call.session.id.clone(), id.clone());
        call.endpoint.change_session(change).await?;
        let tallies = unwatch(call, id, benches_of(subscription)).await;
        Ok(Unsubscribed {
            seq_end: Seq::ceiling(subscription.attachments).0.into(),
            delivered: tallies.sum(|tally| tally.delivered),
            dropped: tallies.sum(|tally| tally.dropped),
            coverage: tallies.coverage(),
        }
        .into())
    }
}

pub fn benches_of(subscription: &Subscription) -> BTreeSet<Name> {
    benches(
        subscription
            .selectors
            .iter()
            .map(|selector| &selector.device_id),
    )
}

/// The part of a subscription that `bench` serves.
pub fn watch(id: &SubscriptionId, subscription: &Subscription, by: Actor, bench: &Name) -> Watch {
    let is_there = |selector: &&Selector| selector.device_id.bench().as_ref() == Some(bench);
    Watch {
        subscription_id: id.clone(),
        by,
        selectors: subscription
            .selectors
            .iter()
            .filter(is_there)
            .cloned()
            .collect(),
        rate_hz: subscription.rate_hz,
    }
}

async fn unwatch(
    call: &InSession<'_>,
    id: &SubscriptionId,
    benches: BTreeSet<Name>,
) -> Answers<WatchTally> {
    let end = |_: &_| BenchCall::Unwatch {
        subscription_id: id.clone(),
    };
    call.ask_each(benches, call.brief_deadline(), end).await
}

fn selectors(
    call: &InSession<'_>,
    entries: Vec<StreamEntry>,
    shared: StreamFilter,
) -> Result<Vec<Selector>, MhsError> {
    if !(1..=MAX_STREAM_ENTRIES).contains(&entries.len()) {
        return Err(invalid_param(
            "streams",
            &format!("name 1 to {MAX_STREAM_ENTRIES} streams"),
        ));
    }
    let mut selectors = Vec::new();
    for entry in entries {
        let (stream, filter) = match entry {
            StreamEntry::Name(stream) => (stream, shared.clone()),
            StreamEntry::Filtered { stream, filter } => (stream, filter.or(shared.clone())),
        };
        if stream == Stream::Control {
            let cause = "every subscription gets `control`, and none can ask for it";
            return Err(invalid_param("streams", cause));
        }
        let select = |device_id| Selector {
            stream,
            device_id,
            resource_id: filter.resource_id.clone(),
            capability_id: filter.capability_id.clone(),
        };
        selectors.extend(devices(call, &filter)?.into_iter().map(select));
        if selectors.len() > MAX_SELECTORS {
            let message = format!("a subscription covers at most {MAX_SELECTORS} device streams");
            return Err(MhsError::new(Code::SubscriptionLimit, message)
                .remedy("Name the devices, or spread them over several subscriptions."));
        }
    }
    Ok(selectors)
}

/// The named device, or every device of the session that fits. If none does, why the last does not.
fn devices(call: &InSession<'_>, filter: &StreamFilter) -> Result<Vec<DeviceId>, MhsError> {
    let candidates = match &filter.device_id {
        Some(id) => vec![id],
        None => call.session.devices.keys().collect(),
    };
    let (mut fitting, mut refusal) = (Vec::new(), None);
    for id in candidates {
        let fits = call.device(Some(id)).and_then(|device| {
            rights::admit_read(call.caller, id)?;
            check_filter(filter, &device)
        });
        match fits {
            Ok(()) => fitting.push(id.clone()),
            Err(error) => refusal = Some(error),
        }
    }
    match refusal {
        Some(error) if fitting.is_empty() => Err(error),
        _ => Ok(fitting),
    }
}
