//! What an endpoint asks of a bench, once it has checked the caller (CORE-060, steps 1 and 2).
//!
//! A control member sends these over a link; a bench's local endpoint hands them over directly.
//! Each variant names its [`BenchReply`](crate::reply::BenchReply).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use fabric_access::Caller;
use fabric_access::permit::Permit;
use fabric_access::quota::{Limit, Override, Threshold};
use fabric_schemas::alarm::AlarmOrder;
use fabric_schemas::chain::Head;
use fabric_schemas::events::{Event, Selector};
use fabric_schemas::extension::ExtensionRef;
use fabric_schemas::history::{History, Selection};
use fabric_schemas::owner::{Cause, Cut, End, Recipient};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::{Progress, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{
    CapabilityId, CommandId, DeviceId, Digest, Labels, MhsError, Object, OperationId, ResourceId,
    SessionId, SubscriptionId, Timestamp, TokenId,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::orders::Orders;
use crate::preflight::Preflight;
use crate::witness::CheckpointOffer;

/// How many commands a bench holds at once, checked or running.
pub const MAX_OPEN_COMMANDS: usize = 512;
/// How much of an artifact one call returns.
pub const ARTIFACT_CHUNK_BYTES: usize = 512 * 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BenchCall {
    /// A write or an action. Reply: `Receipt`.
    Command(Box<Command>),
    /// `revision` seeks in a replay device. Reply: `Reading`.
    Read {
        device_id: DeviceId,
        resource: ResourceId,
        revision: Option<u64>,
    },
    /// Reads these fields, or all, and records that. Reply: `KeptReading`.
    KeepRead {
        device_id: DeviceId,
        resource: ResourceId,
        fields: BTreeSet<String>,
        by: Actor,
    },
    /// Reply: `Statuses`, one for each device, in order, with those of `permits` that are
    /// neither spent nor void.
    SafetyStatus {
        device_ids: Vec<DeviceId>,
        permits: Vec<Permit>,
    },
    /// Checks an input against the latch, custody and limits, before anyone is asked to approve
    /// it. Nothing is recorded. Reply: `StopEpoch`.
    Preview {
        device_id: DeviceId,
        capability_id: CapabilityId,
        resource: ResourceId,
        input: Value,
    },
    /// Takes a twin of a device through a plan's steps. Nothing acts, and nothing is recorded.
    /// Reply: `Findings`.
    Preflight(Box<Preflight>),
    /// Replaces the leases and custody, unless the bench has newer ones. Reply: `Done`, once they
    /// hold; if `durably`, once they are on disk too.
    Orders { orders: Orders, durably: bool },
    /// Adds to the tokens whose calls the bench refuses. Reply: `Done`, once that is on disk.
    Revoke(Revocations),
    /// The version of the grants that the member knows, which rises when somebody may have lost
    /// a right. Reply: `RightsVersion`, once that is on disk.
    RightsVersion(u64),
    /// Ends what a session may no longer do. Reply: `Done`, once those devices are safe.
    Withdraw(Withdrawal),
    /// Asks whether the bench's journal continues the chain in the record. Reply: `Continues`.
    Compare(Lineage),
    /// Reply: `Witnessed`, once that is on disk.
    Witness(CheckpointOffer),
    /// The checkpoint that the bench keeps, with its signature. Reply: `Checkpoint`.
    SignCheckpoint,
    /// Stops one device. Reply: `Receipt`.
    Stop {
        device_id: DeviceId,
        order: StopOrder,
    },
    /// Reply: `Receipt`.
    Reset {
        device_id: DeviceId,
        by: Actor,
        command_id: CommandId,
        /// The stop epoch that the caller was shown. It is refused if a stop has come since.
        epoch: Option<u64>,
    },
    /// Takes a device to its safe state, and does not latch it. Reply: `Receipt`.
    Safe {
        device_id: DeviceId,
        by: Actor,
        command_id: CommandId,
    },
    /// The cuts at this bench that the recipient has not been told of. Reply: `Cuts`.
    UntoldCuts(Recipient),
    /// The recipient has been told of these. Reply: `Done`.
    CutsTold(Recipient, Vec<Cut>),
    /// Records an extension profile's event, and tells the device's subscribers. Reply: `Receipt`.
    Publish {
        device_id: DeviceId,
        by: Actor,
        event: String,
        extension: ExtensionRef,
    },
    /// Reply: `Snapshot`.
    Snapshot { device_id: DeviceId },
    /// Reply: `Receipt`.
    Restore {
        device_id: DeviceId,
        by: Actor,
        command_id: CommandId,
        snapshot: Object,
    },
    /// Reply: `Receipt`.
    GetOperation {
        principal: Principal,
        operation_id: OperationId,
    },
    /// Reply: `Operations`, oldest first.
    ListOperations { session_id: SessionId },
    /// Reply: `Receipt`.
    CancelOperation {
        principal: Principal,
        operation_id: OperationId,
        reason: Option<String>,
    },
    /// Reply: `Receipt`.
    GetCommand(CommandRef),
    /// Reads the device to learn an unknown outcome. Reply: `Receipt`.
    Reconcile(CommandRef),
    /// An operator decides an unknown outcome. Reply: `Receipt`.
    Resolve {
        command: CommandRef,
        applied: bool,
        reason: String,
    },
    /// The `unknown` outcomes that await a readback or an operator. Reply: `Receipts`.
    ListUnsettled,
    /// Reply: `Done`.
    SessionRenewed {
        session_id: SessionId,
        remaining_ms: u64,
    },
    /// Cancels the session's work, releases its outputs, and waits for both until the deadline.
    /// Reply: `SessionTally`.
    SessionClosed { session_id: SessionId, end: End },
    /// Starts to queue events for a subscription. Reply: `Done`.
    Watch(Watch),
    /// Takes queued events, waiting for some until the deadline. Reply: `Events`.
    /// Once a higher `attachment` has asked, lower ones get `MHS.TRANSPORT.CLOSED`.
    TakeEvents { watch: Watch, attachment: u32 },
    /// Reply: `WatchTally`.
    Unwatch { subscription_id: SubscriptionId },
    /// To a member, a bench answers only for the samples that no member has. Reply: `History`.
    QueryHistory(Selection),
    /// Closes the open file of history. Reply: `Done`, once that is in the bench's chain.
    CloseHistory,
    /// A part of a closed file of history. Reply: `Artifact`.
    ReadHistory { digest: Digest, offset: u64 },
    /// The member has these files of history. Reply: `Unshipped`.
    HistoryKept(Vec<Digest>),
    /// Reply: `Metrics`.
    Metrics,
    /// What is wrong with the bench itself. Reply: `Alarms`.
    Alarms,
    /// Those of its devices. Reply: `AlarmList`.
    ListAlarms,
    /// Reply: `OrderedAlarm`, once the change is on disk.
    OrderAlarm {
        device_id: DeviceId,
        by: Principal,
        id: String,
        order: AlarmOrder,
    },
    /// Has a damaged bench go on. Reply: `Recovered`.
    Recover(RecoveryOrder),
    /// Reply: `Artifact`.
    Artifact {
        /// If set, only an artifact of this principal's own commands is given.
        owner: Option<String>,
        device_id: DeviceId,
        digest: Digest,
        offset: u64,
    },
}

impl BenchCall {
    /// Whether losing its answer leaves it unknown what an instrument did.
    pub fn may_actuate(&self) -> bool {
        matches!(
            self,
            Self::Command(_)
                | Self::Stop { .. }
                | Self::Reset { .. }
                | Self::Safe { .. }
                | Self::Restore { .. }
                | Self::CancelOperation { .. }
        )
    }

    /// Whether it is an emergency stop, which nothing refuses.
    pub fn is_stop(&self) -> bool {
        match self {
            Self::Command(command) => command.capability_id == CapabilityId::MOTION_ESTOP,
            other => matches!(other, Self::Stop { .. }),
        }
    }

    pub fn gives_receipt(&self) -> bool {
        self.may_actuate()
            || matches!(
                self,
                Self::GetOperation { .. }
                    | Self::GetCommand(_)
                    | Self::Reconcile(_)
                    | Self::Resolve { .. }
                    | Self::Publish { .. }
            )
    }

    /// Whether its answer tells how an instrument is, or what it measured.
    pub fn discloses(&self) -> bool {
        matches!(
            self,
            Self::Read { .. }
                | Self::KeepRead { .. }
                | Self::SafetyStatus { .. }
                | Self::Snapshot { .. }
                | Self::TakeEvents { .. }
                | Self::Metrics
                | Self::QueryHistory(_)
                | Self::ListAlarms
                | Self::Artifact { .. }
        )
    }

    /// Whether it travels on the lane that no command can block.
    pub fn is_urgent(&self) -> bool {
        matches!(
            self,
            Self::Stop { .. }
                | Self::Safe { .. }
                | Self::CancelOperation { .. }
                | Self::SessionClosed { .. }
        )
    }
}

/// What travels with every call: the request at the facility that it was made for.
#[derive(Clone, Debug)]
pub struct Origin {
    /// When the facility first had that request. A stop since then has overtaken it, however long
    /// it has waited, and wherever.
    pub arrived: Instant,
    /// None for a member's own calls, and at a bench's own endpoint.
    pub token_id: Option<TokenId>,
}

impl Origin {
    /// For a call that no caller's token is behind.
    pub fn unasked(at: impl Into<Instant>) -> Self {
        Self {
            arrived: at.into(),
            token_id: None,
        }
    }

    pub fn of(caller: &Caller, arrived: impl Into<Instant>) -> Self {
        Self {
            arrived: arrived.into(),
            token_id: caller.credential().token_id.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecoveryOrder {
    pub by: Principal,
    pub reason: String,
    /// The bench goes on with what it has saved, and reads the facility's record when it can.
    pub without_record: bool,
    pub ordered_at: Timestamp,
}

/// The counts of receipts are known only with the facility's record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecoveryReport {
    /// Of the journal.
    pub was_damaged: bool,
    /// Taken from the record.
    pub restored: u64,
    /// Destroyed before the record had them.
    pub lost: u64,
    /// They followed a lost one, and so have a new place in the chain.
    pub moved: u64,
    pub artifacts_set_aside: u64,
    /// Of earlier chains, lost by a restored record, and now written into this chain.
    pub adopted: u64,
}

/// A bench's answer to a query of the history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryPart {
    pub history: History,
    /// The closed files that it is from, which a member must not count again.
    pub files: Vec<Digest>,
}

/// Tokens, each with the time at which it was revoked.
pub type Revocations = BTreeMap<TokenId, Timestamp>;

/// What a live session could do at one bench when it opened, and may no longer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Withdrawal {
    pub session_id: SessionId,
    /// Its running work of these is cancelled.
    pub capabilities: BTreeMap<DeviceId, Vec<CapabilityId>>,
    /// It may change nothing on these, so it can no longer look after an output there.
    pub devices: BTreeSet<DeviceId>,
    pub cause: Cause,
}

/// A bench's chain, as the facility's record has it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    pub chain: Digest,
    pub head: Head,
    /// A fork has been found, perhaps at a clone of this bench.
    pub is_forked: bool,
}

/// A principal in a live session. Expiry travels as time remaining: clocks need not agree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    pub principal: Principal,
    pub session_id: SessionId,
    pub session_remaining_ms: u64,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// That of its session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    /// Set for a step of a plan, and copied into its receipts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<std::sync::Arc<fabric_schemas::step::StepMark>>,
    /// Set for a labelled call of no plan, and copied into its receipts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<fabric_schemas::data::Turn>,
}

impl Actor {
    pub fn recipient(&self) -> Recipient {
        let session = || self.session_id.to_string();
        Recipient {
            principal: self.principal.id.clone(),
            client: Some(self.client.clone().unwrap_or_else(session)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub by: Actor,
    pub device_id: DeviceId,
    pub command_id: CommandId,
    pub capability_id: CapabilityId,
    pub resource: Option<ResourceId>,
    pub input: Value,
    pub expected_revision: Option<u64>,
    pub permit_id: Option<String>,
    pub lease: Option<String>,
    pub trace_id: Option<String>,
    /// The W3C context of the span that sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<ExtensionRef>,
    pub clearance: Clearance,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ramp: Option<fabric_schemas::manifest::Ramp>,
}

/// What the cluster's state says about a command. It can only add to the bench's own checks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clearance {
    /// How many operators the caller's grants want to have approved it.
    pub approvers: u8,
    /// The live permit that `permit_id` names, with the milliseconds that remain of it.
    pub permit: Option<(Permit, u64)>,
    /// How many commands the caller may have under way at the bench.
    pub operations: Threshold,
    pub overridden: Option<Override>,
    /// For a step of a plan: the raft term of the leader that sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub term: Option<u64>,
    /// The member holds the answer until the record has the receipt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_quorum: bool,
    /// Why an extension profile refuses it. Only the bench can tell a retry, which gets its receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objection: Option<MhsError>,
    /// The caller's outputs on other devices that were cut. The command is refused, to tell it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cuts: Vec<Cut>,
    /// It stops or switches off, so its member lets it wait for nothing. The bench judges for itself.
    #[serde(skip)]
    pub makes_safe: bool,
}

impl Default for Clearance {
    fn default() -> Self {
        Self {
            makes_safe: false,
            approvers: 0,
            permit: None,
            operations: Limit::Operations.default_threshold(),
            overridden: None,
            term: None,
            awaits_quorum: false,
            objection: None,
            cuts: Vec::new(),
        }
    }
}

/// A command, and who asks about it: its own principal, or an operator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandRef {
    pub principal: Principal,
    pub device_id: DeviceId,
    pub command_id: CommandId,
}

/// An entry of `mhs.operations.list`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OperationSummary {
    pub operation_id: OperationId,
    pub command_id: CommandId,
    pub device_id: DeviceId,
    pub capability_id: CapabilityId,
    pub state: Status,
    pub progress: Progress,
    pub accepted_at: Timestamp,
}

/// What a session did on one bench.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionTally {
    pub commands: u64,
    pub completed: u64,
    pub rejected: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub unknown: u64,
    /// The digest of the session's last receipt in this bench's chain.
    pub receipts_head: Option<Digest>,
    /// Operations that had not reached their safe state by the deadline.
    pub pending: Vec<OperationId>,
    /// Devices that it abandoned, and that had not confirmed their safe state by then.
    #[serde(default)]
    pub unconfirmed: Vec<DeviceId>,
    /// Outputs of its own that were cut, and that no refusal has told it of.
    #[serde(default)]
    pub cuts: Vec<Cut>,
}

/// The part of a subscription that one bench serves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub subscription_id: SubscriptionId,
    pub by: Actor,
    pub selectors: Vec<Selector>,
    pub rate_hz: Option<f64>,
}

/// Events leave the bench's queue when they are taken: a lost answer is a gap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EventBatch {
    /// How many events overflowed the queue before these.
    pub dropped: u64,
    /// The bench did not know the subscription, so it may have missed any number.
    pub interrupted: bool,
    pub events: Vec<Event>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WatchTally {
    pub delivered: u64,
    pub dropped: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArtifactChunk {
    pub media_type: String,
    pub size_bytes: u64,
    /// Up to [`ARTIFACT_CHUNK_BYTES`] from the offset.
    pub data: Bytes,
}
