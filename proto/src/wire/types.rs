//! The conversions for `types.proto`.

use bytes::Bytes;
use fabric_access::permit::{Permit, PermitSubject};
use fabric_access::quota::{Limit, Override, Threshold};
use fabric_evidence::{Genesis, SealedBatch, Signature};
use fabric_schemas::alarm::{
    Alarm, AlarmAction, AlarmKind, AlarmRule, AlarmState, AlarmStatus, Severity, Shelf,
};
use fabric_schemas::chain::Head;
use fabric_schemas::custody::{Arming, DeviceControls, OperatorNote};
use fabric_schemas::manifest::Manifest;
use fabric_schemas::owner::{Cause, Cut, End, EndedLease, Recipient};
use fabric_schemas::principal::{Person, Principal, PrincipalKind};
use fabric_schemas::receipt::{ApprovalEntry, ConsentMethod, DeviceStop, Receipt};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{MhsError, Object, RawJson};
use serde_json::Value;

use super::{Wire, WireError, decode, encode, field};
use crate::reply::Verbatim;
use crate::{Role, documents, enumeration, message, oneof, pb};

/// What members can still pass on in one message, uncompressed.
pub(super) const MAX_BODIES_BYTES: usize = 7 * 1024 * 1024;

documents!(
    Value, Object, RawJson, MhsError, Manifest, Receipt, DeviceStop, Genesis
);
documents!(SafetyStatus, fabric_schemas::step::StepMark);

impl<T> Wire<pb::Json> for Verbatim<T> {
    fn to_wire(&self) -> pb::Json {
        self.text.to_wire()
    }

    fn from_wire(json: pb::Json) -> Result<Self, WireError> {
        RawJson::from_wire(json).map(Self::from)
    }
}

enumeration!(Role => pb::Role { Bench, Control });
enumeration!(PrincipalKind => pb::PrincipalKind { Operator, Human, Agent, Service });
enumeration!(AlarmKind => pb::AlarmKind {
    Damage, Divergence, Clock, Certificate, Stop, Reading, Offline, Disk, History, Receiver,
    Witness, TimeStamp
});
message!(Alarm => pb::Alarm { kind, process, part, message, remedy });
message!(Vec<Alarm> => pb::Alarms[alarms]);
enumeration!(Severity => pb::Severity { Info, Minor, Major });
enumeration!(AlarmState => pb::AlarmState { Ok, Active, Acknowledged, Unacknowledged, NoData });
enumeration!(AlarmAction => pb::AlarmAction { Notify, Safe, Stop });
message!(AlarmRule => pb::AlarmRule {
    id, field, resource, min, max, max_rate, rate_window_ms, no_data_ms, for_ms, hysteresis,
    severity, guidance, latch, action
});
message!(AlarmStatus => pb::AlarmStatus {
    id, kind, state, severity, process, device_id, message, guidance, raised_at, acknowledged,
    shelved, rule, revision
});
message!(Vec<AlarmStatus> => pb::AlarmStatuses[alarms]);
message!(Shelf => pb::Shelf { note, until, suspends_action });
message!(Principal => pb::Principal { id, kind, person });
message!(Person => pb::Person { id, issuer, subject, name });
message!(FacilityTime => pb::FacilityTime { era, time });
message!(Head => pb::Head { seq, digest });
message!(StopOrder => pb::StopOrder {
    id, command_id, principal, session_id, labels, reason, ordered_at, only
});
message!(DeviceControls => pb::DeviceControls { arming, lockouts, handover });
message!(Arming => pb::Arming { armed, instance_id, tag });
message!(OperatorNote => pb::OperatorNote { by, at, reason });
message!(Cause => pb::Cause { by, reason });
oneof!(End => pb::End, pb::end::Kind { InOrder, Abandoned(cause) });
message!(EndedLease => pb::EndedLease { lease, end });
message!(Cut => pb::Cut { device_id, at, cause, principal, by_stop, unconfirmed, untold });
message!(Recipient => pb::Recipient { principal, client });

message!(Permit => pb::Permit { id, serial, subject, expires_at, approvals, counts_as });
message!(PermitSubject => pb::PermitSubject {
    principal, session_id, device_id, capability_id, resource, input_digest, stop_epoch
});
message!(ApprovalEntry => pb::ApprovalEntry { permit_id, principal, method, approved_at, evidence_ref });
enumeration!(ConsentMethod => pb::ConsentMethod { HumanClick, DualControl, PolicyRule });
enumeration!(Limit => pb::Limit { RequestRate, Operations, Sessions, Approvals, Refusals });
message!(Threshold => pb::Threshold { soft, hard });
message!(Override => pb::Override {
    principal, limit, device_id, command_id, reason, issued_by, expires_at
});

message!(Signature => pb::Signature { alg, key_id, jws });
message!(Vec<String> => pb::Bodies[bodies]);

impl Wire<pb::SealedBatch> for SealedBatch {
    fn to_wire(&self) -> pb::SealedBatch {
        let bodies = encode::<pb::Bodies>(&self.bodies);
        pb::SealedBatch {
            chain: self.chain.to_wire(),
            after: Some(self.after.to_wire()),
            bodies_lz4: lz4_flex::block::compress_prepend_size(&bodies).into(),
            signature: Some(self.signature.to_wire()),
        }
    }

    fn from_wire(wire: pb::SealedBatch) -> Result<Self, WireError> {
        let bodies = decompress(&wire.bodies_lz4).and_then(decode::<pb::Bodies, _>);
        Ok(Self {
            chain: field("chain", wire.chain)?,
            after: field("after", wire.after)?,
            bodies: bodies.map_err(|error| error.within("bodies_lz4"))?,
            signature: field("signature", wire.signature)?,
        })
    }
}

/// Checks the claimed size before it allocates.
fn decompress(compressed: &[u8]) -> Result<Bytes, WireError> {
    let (size, block) =
        lz4_flex::block::uncompressed_size(compressed).map_err(WireError::invalid)?;
    if size > MAX_BODIES_BYTES {
        let cause = format!("it unpacks to {size} bytes, and {MAX_BODIES_BYTES} is the most");
        return Err(WireError::invalid(cause));
    }
    let plain = lz4_flex::block::decompress(block, size).map_err(WireError::invalid)?;
    Ok(plain.into())
}
