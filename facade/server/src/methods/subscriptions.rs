//! Subscribing to events. The benches queue them; a [`crate::feed::Feed`] delivers them.

use std::collections::BTreeSet;

use fabric_access::session::{SessionChange, Subscription, unknown_subscription};
use fabric_proto::bench::{Actor, BenchCall, Watch, WatchTally};
use fabric_schemas::events::{Selector, Stream};
use fabric_schemas::manifest::Manifest;
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, Name, ResourceId};
use fabric_schemas::{SubscriptionId, Timestamp, json};
use serde::{Deserialize, Serialize};

use super::call::{Answers, Coverage, benches, invalid_param, resource};
use super::{InSession, Outcome};
use crate::feed::Seq;
use fabric_access::rights;
use fabric_facade::limits::MAX_SELECTORS;

const MAX_STREAM_ENTRIES: usize = 256;
const RATES_HZ: std::ops::RangeInclusive<f64> = 0.001..=1_000_000.0;

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected state, telemetry, events, log or progress, \
                 or {stream, device_id, resource_id, capability_id}"
)]
enum Entry {
    Name(Stream),
    Narrowed {
        stream: Stream,
        #[serde(flatten)]
        narrowing: Narrowing,
    },
}

#[derive(Clone, Default, Deserialize)]
struct Narrowing {
    device_id: Option<DeviceId>,
    resource_id: Option<ResourceId>,
    capability_id: Option<CapabilityId>,
}

impl Narrowing {
    fn or(self, wider: Self) -> Self {
        Self {
            device_id: self.device_id.or(wider.device_id),
            resource_id: self.resource_id.or(wider.resource_id),
            capability_id: self.capability_id.or(wider.capability_id),
        }
    }

    fn check(&self, device: &Manifest) -> Result<(), MhsError> {
        if let Some(id) = &self.resource_id {
            resource(device, id)?;
        }
        let mut bindings = device.description.capabilities.iter();
        match &self.capability_id {
            Some(id) if !bindings.any(|binding| binding.capability_id == *id) => {
                let message = format!("{} does not bind {id}", device.device_id);
                Err(MhsError::new(Code::NotBound, message))
            }
            _ => Ok(()),
        }
    }
}

pub async fn subscribe(call: &InSession<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        streams: Vec<Entry>,
        #[serde(default)]
        filter: Narrowing,
        rate_hz: Option<f64>,
    }
    #[derive(Serialize)]
    struct Subscribed {
        subscription_id: SubscriptionId,
        seq_start: Seq,
        streams: Vec<Selector>,
        expires_at: Timestamp,
        #[serde(rename = "x-fabric")]
        coverage: Coverage,
    }
    let params: Params = call.params()?;
    if params.rate_hz.is_some_and(|rate| !RATES_HZ.contains(&rate)) {
        let cause = format!("from {} to {}", RATES_HZ.start(), RATES_HZ.end());
        return Err(invalid_param("rate_hz", &cause));
    }
    let subscription = Subscription {
        selectors: selectors(call, params.streams, params.filter.or(call.params()?))?,
        rate_hz: params.rate_hz,
        attachments: 0,
    };
    let (id, by) = (SubscriptionId::generate(), call.actor()?);
    // The benches come first, so that a stream never finds a subscription that they do not know.
    let start = |bench: &Name| BenchCall::Watch(watch(&id, &subscription, by.clone(), bench));
    let deadline = call.deadline.min(call.briefly());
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
    Ok(json::to_raw(&Subscribed {
        expires_at: recorded?.expires_at,
        subscription_id: id,
        seq_start: Seq::FIRST,
        streams: subscription.selectors,
        coverage: started.coverage(),
    }))
}

pub async fn unsubscribe(call: &InSession<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        subscription_id: String,
    }
    #[derive(Serialize)]
    struct Ended {
        seq_end: Seq,
        delivered: u64,
        dropped: u64,
        #[serde(rename = "x-fabric")]
        coverage: Coverage,
    }
    let Params { subscription_id } = call.params()?;
    let known = call
        .session
        .subscriptions
        .get_key_value(subscription_id.as_str());
    let (id, subscription) = known.ok_or_else(unknown_subscription)?;
    let change = SessionChange::Unsubscribe(call.session.id.clone(), id.clone());
    call.endpoint.change_session(change).await?;
    let tallies = unwatch(call, id, benches_of(subscription)).await;
    let sum = |count: fn(&WatchTally) -> u64| {
        tallies
            .given
            .values()
            .map(count)
            .fold(0, u64::saturating_add)
    };
    Ok(json::to_raw(&Ended {
        seq_end: Seq::ceiling(subscription.attachments),
        delivered: sum(|tally| tally.delivered),
        dropped: sum(|tally| tally.dropped),
        coverage: tallies.coverage(),
    }))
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
    call.ask_each(benches, call.briefly(), end).await
}

fn selectors(
    call: &InSession<'_>,
    entries: Vec<Entry>,
    shared: Narrowing,
) -> Result<Vec<Selector>, MhsError> {
    if !(1..=MAX_STREAM_ENTRIES).contains(&entries.len()) {
        return Err(invalid_param(
            "streams",
            &format!("name 1 to {MAX_STREAM_ENTRIES} streams"),
        ));
    }
    let mut selectors = Vec::new();
    for entry in entries {
        let (stream, narrowing) = match entry {
            Entry::Name(stream) => (stream, shared.clone()),
            Entry::Narrowed { stream, narrowing } => (stream, narrowing.or(shared.clone())),
        };
        if stream == Stream::Control {
            let cause = "every subscription gets `control`, and none can ask for it";
            return Err(invalid_param("streams", cause));
        }
        let select = |device_id| Selector {
            stream,
            device_id,
            resource_id: narrowing.resource_id.clone(),
            capability_id: narrowing.capability_id.clone(),
        };
        selectors.extend(devices(call, &narrowing)?.into_iter().map(select));
        if selectors.len() > MAX_SELECTORS {
            let message = format!("a subscription covers at most {MAX_SELECTORS} device streams");
            return Err(MhsError::new(Code::SubscriptionLimit, message)
                .remedy("Name the devices, or spread them over several subscriptions."));
        }
    }
    Ok(selectors)
}

/// The named device, or every device of the session that fits. If none does, why the last does not.
fn devices(call: &InSession<'_>, narrowing: &Narrowing) -> Result<Vec<DeviceId>, MhsError> {
    let candidates = match &narrowing.device_id {
        Some(id) => vec![id],
        None => call.session.devices.keys().collect(),
    };
    let (mut fitting, mut refusal) = (Vec::new(), None);
    for id in candidates {
        let fits = call.covered(id).and_then(|device| {
            rights::admit_read(call.caller, id)?;
            narrowing.check(&device)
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
