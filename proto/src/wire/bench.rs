//! The conversions for `bench.proto`.

use fabric_access::permit::Permit;
use fabric_plan::Pace;
use fabric_schemas::alarm::AlarmOrder;
use fabric_schemas::data::Turn;
use fabric_schemas::events::{Event, Selector, Stream};
use fabric_schemas::extension::ExtensionRef;
use fabric_schemas::history::{History, Selection};
use fabric_schemas::manifest::Ramp;
use fabric_schemas::owner::Cut;
use fabric_schemas::receipt::{Progress, Status};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{CapabilityId, RawJson};

use crate::bench::HistoryPart;
use crate::bench::{
    Actor, ArtifactChunk, BenchCall, Clearance, Command, CommandRef, EventBatch, Lineage,
    OperationSummary, RecoveryOrder, RecoveryReport, Revocations, SessionTally, Watch, WatchTally,
    Withdrawal,
};
use crate::orders::{LeaseHolder, Orders};
use crate::preflight::{Finding, NoteKind, Preflight, StepFinding};
use crate::reply::{BenchReply, KeptReading, RightsVersion, StopEpoch};
use crate::witness::{CheckpointOffer, Contradiction, InRecord, Lookup, Witnessed};
use crate::{enumeration, message, oneof, pb};

oneof!(BenchCall => pb::BenchCall, pb::bench_call::Kind {
    Command(command),
    Stop { device_id, order } = pb::StopDevice,
    Reset { device_id, by, command_id, epoch } = pb::Reset,
    Safe { device_id, by, command_id } = pb::Safe,
    Restore { device_id, by, command_id, snapshot } = pb::Restore,
    Publish { device_id, by, event, extension } = pb::Publish,
    GetOperation { principal, operation_id } = pb::GetOperation,
    CancelOperation { principal, operation_id, reason } = pb::CancelOperation,
    GetCommand(command),
    Reconcile(command),
    Resolve { command, applied, reason } = pb::Resolve,
    Orders { orders, durably } = pb::SetOrders,
    Revoke(tokens),
    Withdraw(withdrawal),
    CutsTold(recipient, cuts) = pb::CutsTold,
    SessionRenewed { session_id, remaining_ms } = pb::SessionRenewed,
    Watch(watch),
    Read { device_id, resource, revision } = pb::Read,
    KeepRead { device_id, resource, fields, by } = pb::KeepRead,
    SafetyStatus { device_ids, permits } = pb::GetSafetyStatus,
    Preview { device_id, capability_id, resource, input } = pb::Preview,
    Preflight(preflight),
    RightsVersion(version) = pb::RightsVersion,
    Compare(lineage),
    Witness(offer),
    SignCheckpoint,
    UntoldCuts(recipient),
    Snapshot { device_id } = pb::TakeSnapshot,
    ListOperations { session_id } = pb::ListOperations,
    ListUnsettled,
    SessionClosed { session_id, end } = pb::SessionClosed,
    TakeEvents { watch, attachment } = pb::TakeEvents,
    Unwatch { subscription_id } = pb::Unwatch,
    Metrics,
    Artifact { owner, device_id, digest, offset } = pb::GetArtifact,
    QueryHistory(selection),
    CloseHistory,
    ReadHistory { digest, offset } = pb::ReadHistory,
    HistoryKept(files),
    Alarms,
    Recover(order),
    ListAlarms,
    OrderAlarm { device_id, by, id, order } = pb::OrderAlarm,
});

oneof!(BenchReply => pb::BenchReply, pb::bench_reply::Kind {
    Receipt(receipt),
    Done(nothing),
    Reading(reading),
    KeptReading(kept),
    Statuses(statuses),
    StopEpoch(epoch),
    Findings(findings),
    RightsVersion(version),
    Continues(continues) = pb::Comparison,
    Witnessed(kept),
    Checkpoint(signed),
    Cuts(cuts),
    Snapshot(snapshot),
    Operations(operations),
    Receipts(receipts),
    SessionTally(tally),
    Events(batch),
    WatchTally(tally),
    Metrics(text) = pb::Metrics,
    Artifact(chunk),
    History(part),
    Unshipped(files),
    Alarms(alarms),
    Recovered(report),
    AlarmList(alarms),
    OrderedAlarm(alarm),
});

oneof!(AlarmOrder => pb::AlarmOrder, pb::alarm_order::Kind {
    Set(rule),
    Remove,
    Acknowledge(reason),
    Shelve { for_ms, suspends_action, reason } = pb::Shelve,
});

message!(Actor => pb::Actor { principal, session_id, session_remaining_ms, labels, client, step, turn });
message!(Command => pb::Command {
    by, device_id, command_id, capability_id, resource, input, expected_revision, permit_id, lease,
    trace_id, traceparent, extensions, clearance, ramp
});
message!(Ramp => pb::Ramp { over_ms });
message!(ExtensionRef => pb::ExtensionUse { uri, version, critical, data });
message!(Clearance => pb::Clearance {
    approvers, permit, operations, overridden, term, awaits_quorum, objection, cuts;
    local makes_safe
});
message!((Permit, u64) => pb::LivePermit(permit, remaining_ms));
message!(Turn => pb::Turn { client, number });
message!(KeptReading => pb::KeptReading { reading, receipt });
message!(StopEpoch => pb::StopEpoch { epoch });

message!(CommandRef => pb::CommandRef { principal, device_id, command_id });
message!(Vec<RawJson> => pb::Receipts[receipts]);
message!(Vec<OperationSummary> => pb::Operations[operations]);
message!(OperationSummary => pb::OperationSummary {
    operation_id, command_id, device_id, capability_id, state, progress, accepted_at
});
enumeration!(Status => pb::Status {
    Accepted, Running, Completed, Failed, Rejected, Cancelled, Unknown
});
message!(Progress => pb::Progress { percent, ticks, message });
message!(Vec<SafetyStatus> => pb::SafetyStatuses[statuses]);
message!(ArtifactChunk => pb::ArtifactChunk { media_type, size_bytes, data });

message!(Selection => pb::Selection { device_id, field, resource, since, until, count, is_reduced });
message!(HistoryPart => pb::HistoryPart { history, files });
message!(Vec<fabric_schemas::Digest> => pb::HistoryFiles[digests]);
crate::documents!(History);

message!(Orders => pb::Orders { version, leases, ended, custody });
message!((LeaseHolder, u64) => pb::LiveLease(holder, remaining_ms));
message!(LeaseHolder => pb::LeaseHolder { lease, epoch, principal, session_id, is_plan });
message!(Revocations => pb::Revocations[tokens]);
message!(RightsVersion => pb::RightsVersion { version });
message!(Withdrawal => pb::Withdrawal { session_id, capabilities, devices, cause });
message!(Vec<CapabilityId> => pb::Capabilities[ids]);
message!(Lineage => pb::Lineage { chain, head, is_forked });
message!(CheckpointOffer => pb::CheckpointOffer { chain, head, lookup });
message!(Lookup => pb::Lookup { checkpoint, found });
oneof!(InRecord => pb::InRecord, pb::in_record::Kind {
    Digest(digest),
    Missing,
    Archived,
    Acknowledged,
});
message!(Witnessed => pb::Witnessed { chain, head, at, contradiction });
enumeration!(Contradiction => pb::Contradiction { Shortened, Rewritten });
crate::documents!(fabric_evidence::Checkpoint);
message!(RecoveryOrder => pb::RecoveryOrder { by, reason, without_record, ordered_at });
message!(RecoveryReport => pb::RecoveryReport {
    was_damaged, restored, lost, moved, artifacts_set_aside, adopted
});

message!(SessionTally => pb::SessionTally {
    commands, completed, rejected, failed, cancelled, unknown, receipts_head, pending, unconfirmed,
    cuts
});
message!(Vec<Cut> => pb::Cuts[cuts]);

message!(Watch => pb::Watch { subscription_id, by, selectors, rate_hz });
message!(Selector => pb::Selector { stream, device_id, resource_id, capability_id });
enumeration!(Stream => pb::Stream { State, Telemetry, Events, Log, Progress, Control });
message!(EventBatch => pb::EventBatch { dropped, interrupted, events });
message!(Event => pb::Event {
    ts, stream, kind, device_id, resource_id, capability_id, revision, state_hash, payload
});
message!(WatchTally => pb::WatchTally { delivered, dropped });

message!(Preflight => pb::Preflight { by, device_id, plan, pace, left_out });
message!(Pace => pb::Pace { waits_ms, lasts_ms });
message!(Vec<StepFinding> => pb::Findings[findings]);
message!(StepFinding => pb::StepFinding { step, path, finding });
oneof!(Finding => pb::Finding, pb::finding::Kind {
    Problem(error),
    Note(note_kind, text) = pb::Note,
});
enumeration!(NoteKind => pb::NoteKind { Approval, Unchecked, Assumed, Queued });
