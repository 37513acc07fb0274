//! Receipts for the cluster's own acts, as the device `mhs://<facility>/control`.
//!
//! The record is exported whole, so no input here may hold a secret or its hash.

use std::time::Duration;

use fabric_access::Grant;
use fabric_proto::Role;
use fabric_schemas::ids::IdSource;
use fabric_schemas::manifest::Mode;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, ReceiptSubject, Status, input_digest};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CapabilityId, EndpointId, Labels, Name, Timestamp, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::state::State;

/// A receipt that is further ahead of the facility's time than this was dated by a wrong clock.
const MAY_BE_AHEAD: Duration = Duration::from_secs(60);

/// An act, which is also the `input` of its receipt.
#[derive(Serialize)]
#[serde(untagged)]
pub enum ClusterAct<'a> {
    Founded {
        member: &'a Name,
        key_id: String,
        principals: Vec<&'a Principal>,
        grants: Vec<&'a Grant>,
    },
    Invited {
        role: Role,
        name: &'a Name,
        expires_at: Timestamp,
    },
    Joined {
        role: Role,
        name: &'a Name,
        key_id: String,
    },
    VotersChanged {
        voters: Vec<&'a str>,
    },
    /// A facility stop whose summary was never committed, or a stop of one device that its bench
    /// could not store.
    StopRelayed {
        order: &'a StopOrder,
    },
    /// Any other act. `class` becomes the receipt's capability id.
    Of {
        #[serde(skip)]
        class: &'static str,
        #[serde(flatten)]
        input: Value,
    },
}

impl ClusterAct<'_> {
    pub fn of(class: &'static str, input: impl Serialize) -> Self {
        let input = json::to_value(&input);
        Self::Of { class, input }
    }

    fn capability(&self) -> &'static str {
        match self {
            Self::Founded { .. } => "x-cap.labfabric.founded.v1",
            Self::Invited { .. } => "x-cap.labfabric.join_token_created.v1",
            Self::Joined { .. } => "x-cap.labfabric.joined.v1",
            Self::VotersChanged { .. } => "x-cap.labfabric.voters_changed.v1",
            Self::StopRelayed { .. } => "x-cap.labfabric.stop_relayed.v1",
            Self::Of { class, .. } => class,
        }
    }

    pub fn receipt(
        &self,
        endpoint: &EndpointId,
        state: &State,
        by: Principal,
        at: Timestamp,
        ids: &mut IdSource,
    ) -> Receipt {
        let act = ReceiptSubject {
            endpoint_id: endpoint.clone(),
            device_id: endpoint.control_device(),
            mode: facility_mode(state),
            principal: by,
            session_id: ids.next(at),
            labels: Labels::default(),
            command_id: ids.next(at),
            capability_id: CapabilityId::literal(self.capability()),
            resource: None,
            input: json::to_value(self),
        };
        Receipt {
            status: Status::Completed,
            ended_at: Some(at),
            ..Receipt::begin(ids.next(at), act, at)
        }
    }
}

/// A member that has yet to hear the facility's time dates its receipts by its own clock. Before
/// such a receipt is proposed, its dates in the future become `now`. False if it has none.
pub fn correct_dates(receipt: &mut Receipt, now: Timestamp) -> bool {
    let is_dated_ahead = receipt.accepted_at > now.plus(MAY_BE_AHEAD);
    if is_dated_ahead {
        (receipt.accepted_at, receipt.ended_at) = (now, Some(now));
    }
    let input = &mut receipt.vendor.fabric.input;
    let has_input_ahead = correct_input_dates(input, now);
    if has_input_ahead {
        receipt.input_digest = input_digest(&receipt.capability_id, None, input);
    }
    is_dated_ahead || has_input_ahead
}

/// The members that a refusal and a relayed stop have for when they happened.
fn correct_input_dates(input: &mut Value, now: Timestamp) -> bool {
    let mut has_changed = false;
    for place in ["/first_at", "/last_at", "/order/ordered_at"] {
        if let Some(date) = input.pointer_mut(place)
            && Timestamp::deserialize(&*date).is_ok_and(|it| it > now.plus(MAY_BE_AHEAD))
        {
            *date = json::to_value(&now);
            has_changed = true;
        }
    }
    has_changed
}

/// A member or a bench, acting by itself.
pub fn process(role: Role, name: &Name) -> Principal {
    Principal::new(format!("{role}:{name}"), PrincipalKind::Service)
}

/// The control device counts as hardware once anything in the facility is.
pub fn facility_mode(state: &State) -> Mode {
    let mut devices = state.directory.values();
    if devices.any(|device| device.description.mode.is_physical()) {
        Mode::Hardware
    } else {
        Mode::Simulated
    }
}
