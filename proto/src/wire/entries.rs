//! The conversions for `entries.proto` and `cluster.proto` whose Rust types are not the member's
//! own. `fabric-control-core` and `fabric-control` have the rest.

use std::collections::BTreeSet;

use fabric_access::permit::PermitRequest;
use fabric_access::quota::Quota;
use fabric_access::session::{Session, SessionChange, Subscription};
use fabric_access::unanswered::{CallEvent, CallStep, Note, UnansweredCalls};
use fabric_access::{Credential, Grant, GrantEffect, Holder, Scope};
use fabric_plan::Plan;
use fabric_schemas::manifest::{Mode, RiskClass, Verb};
use fabric_schemas::notify::{Mail, Receiver, Topic, Webhook};
use fabric_schemas::{CapabilityId, Digest, ReceiptId, ResourceId};

use super::{Field, Wire, WireError, field};
use crate::pb::{cluster, entry};
use crate::{documents, enumeration, message, oneof};

documents!(Plan);

enumeration!(Mode => entry::Mode { Hardware, Simulated, Hybrid, Replay });
enumeration!(RiskClass => entry::RiskClass { R0, R1, R2, R3 });
enumeration!(Verb => entry::Verb { Read, Write, Invoke });
enumeration!(GrantEffect => entry::GrantEffect { Allow, RequireApproval, Deny });
enumeration!(CallStep => entry::CallStep { Begun, BegunWithId, Answered, Told, Dropped, Lost });

oneof!(SessionChange => entry::SessionChange, entry::session_change::Kind {
    Open(session),
    Renew(session_id),
    Close(session_id),
    Subscribe(session_id, subscription_id, subscription) = entry::Subscribe,
    Unsubscribe(session_id, subscription_id) = entry::Unsubscribe,
    Attach(session_id, subscription_ids) = entry::Attach,
    Abandon(session_id, cause) = entry::Abandon,
    Note(session_id, event) = entry::NoteCall,
});
message!(Session => entry::Session {
    id, principal, opened_with, responsible, labels, client, mode, ttl_s, expires_at, closed_at,
    abandoned, devices, subscriptions, unanswered, simulated
});
message!(Credential => entry::Credential { token_id, scopes, expires_at });
message!(Vec<(CapabilityId, ResourceId)> => entry::Bindings[bindings]);
message!((CapabilityId, ResourceId) => entry::Binding(capability_id, resource_id));
message!(Subscription => entry::Subscription { selectors, rate_hz, attachments });
message!(CallEvent => entry::CallEvent { digest, command_id, step });
message!((Digest, Note) => entry::UnansweredCall(digest, note));
message!(Note => entry::CallNote { first, repeat, is_told, at });

message!(Vec<Scope> => entry::Scopes[scopes]);
message!(Grant => entry::Grant { id, principal, device, capability, ops, effect, approvers });
message!(Quota => entry::Quota { thresholds, weight, max_priority });
message!(PermitRequest => entry::PermitRequest {
    subject, input, summary, hazards, mode, risk_class, approvers, grant, requester
});
message!(Holder => entry::Holder { name, issuer });
message!(BTreeSet<String> => entry::DevicePatterns[patterns]);
message!((ReceiptId, String) => cluster::RecordedReceipt(id, body));

impl Wire<String> for Scope {
    fn to_wire(&self) -> String {
        self.to_string()
    }

    fn from_wire(text: String) -> Result<Self, WireError> {
        text.parse().map_err(WireError::invalid)
    }
}

impl Wire<entry::UnansweredCalls> for UnansweredCalls {
    fn to_wire(&self) -> entry::UnansweredCalls {
        let calls = self.notes().collect::<Vec<_>>().to_field();
        entry::UnansweredCalls { calls }
    }

    fn from_wire(wire: entry::UnansweredCalls) -> Result<Self, WireError> {
        let calls: Vec<(Digest, Note)> = field("calls", wire.calls)?;
        Ok(calls.into_iter().collect())
    }
}

message!(Receiver => entry::Receiver {
    name, mail, webhook, ca_pem, devices, topics, min_severity, escalate_after_ms
});
enumeration!(Topic => entry::Topic { Alarms, Approvals, Unknowns, Plans });
message!(Mail => entry::Mail { to, server, from, user, password_file, plaintext });
message!(Webhook => entry::Webhook { url, url_file, token_file });
