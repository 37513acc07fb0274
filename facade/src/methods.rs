//! Every method of the API, once.
//!
//! A method is a type: its params. Its line in the list below gives its name, its result, who may
//! call it and what a retry would do. The server's dispatch, the rights check, both clients'
//! fail-over, the tables in `docs/api.md` and the console's types all follow from that line, and
//! the type's doc comments are the reference's text.
//!
//! To add a method, write its type, its line and its handler. Then renew the generated files with
//! `RENEW=1 cargo test -p fabric-facade generated`.

mod access;
mod alarms;
mod cluster;
mod commands;
mod data;
mod discovery;
mod events;
mod evidence;
#[cfg(test)]
mod generated_tests;
mod history;
mod leases;
mod outcomes;
mod plans;
mod safety;
mod sessions;
mod signatures;

use fabric_access::quota::Override;
use fabric_config::settings::Settings;
use fabric_config::topology::Topology;
use fabric_evidence::Bundle;
use fabric_evidence::signature::CheckedSignature;
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::history::History;
use fabric_schemas::reading::{Reading, Snapshot};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, Name, json};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::access::*;
pub use self::alarms::*;
pub use self::cluster::*;
pub use self::commands::*;
pub use self::data::*;
pub use self::discovery::*;
pub use self::events::*;
pub use self::evidence::*;
pub use self::history::*;
pub use self::leases::*;
pub use self::outcomes::*;
pub use self::plans::*;
pub use self::safety::*;
pub use self::sessions::*;
pub use self::signatures::*;

/// A method, as the type of its params.
pub trait Method: Serialize + DeserializeOwned + JsonSchema + Send + 'static {
    const ID: MethodId;
    type Result: Serialize + DeserializeOwned + JsonSchema + Send;
}

/// Who may call a method. Its handler checks the grants on single devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Any principal with a valid token.
    Anyone,
    /// The owner of the live session that `session_id` names.
    Session,
    Operator,
}

/// What a method does, which decides how it is admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Changes no device.
    Query,
    /// Changes something. It is dropped if sent as a notification, and never abandoned at its deadline.
    Effect,
    /// Keeps accepted work going or ends it, so no principal's limit refuses it.
    Upkeep,
    /// Makes things safer, so it never waits and is never refused for load.
    Urgent,
}

/// Whether a method needs `deadline_ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    Required,
    Optional,
}

/// What it would do to send a call again after its answer was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// Nothing lasting. A session, a subscription or a permit that nobody learns of expires unused.
    Harmless,
    /// It acts, and a second copy replays or confirms the first.
    Replays,
    /// As `Replays` if the call has a `command_id`, and otherwise as `Never`.
    ReplaysById,
    /// It acts, and might act again. A second reset, say, could release a newer stop.
    Never,
}

/// A method's line in the list.
#[derive(Clone, Copy, Debug)]
pub struct MethodInfo {
    pub name: &'static str,
    /// Its module, and its table in the reference.
    pub area: &'static str,
    pub rights: Rights,
    pub kind: Kind,
    pub deadline: Deadline,
    pub retry: Retry,
}

/// Defines [`MethodId`], each type's [`Method`] and `match_method!` from the list.
macro_rules! methods {
    ($($handler:ident {
        $($name:literal $area:ident::$method:ident => $result:ty,
            $rights:ident $kind:ident $deadline:ident $retry:ident;)*
    })*) => {
        /// A method, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum MethodId {
            $($($method,)*)*
        }

        impl MethodId {
            pub const ALL: &[Self] = &[$($(Self::$method,)*)*];

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($($name => Some(Self::$method),)*)*
                    _ => None,
                }
            }

            pub const fn info(self) -> MethodInfo {
                match self {
                    $($(Self::$method => MethodInfo {
                        name: $name,
                        area: stringify!($area),
                        rights: Rights::$rights,
                        kind: Kind::$kind,
                        deadline: Deadline::$deadline,
                        retry: Retry::$retry,
                    },)*)*
                }
            }

            /// The schemas of its params and of its result, each from its own generator.
            #[cfg(test)]
            fn schemas(
                self,
                params: &mut schemars::SchemaGenerator,
                results: &mut schemars::SchemaGenerator,
            ) -> [schemars::Schema; 2] {
                match self {
                    $($(Self::$method => {
                        [params.subschema_for::<$method>(), results.subschema_for::<$result>()]
                    })*)*
                }
            }
        }

        $($(impl Method for $area::$method {
            const ID: MethodId = MethodId::$method;
            type Result = $result;
        })*)*

        /// Goes from a [`MethodId`] to its type, for the methods of one group of the list:
        /// `match_method!(member, id, M => serve::<M>(), _ => not_found())`. The first arm is
        /// compiled for each method of the group, so a missing handler does not compile.
        #[macro_export]
        macro_rules! match_method {
            $(($handler, $id:expr, $alias:ident => $arm:expr, _ => $other:expr) => {
                match $id {
                    $($crate::methods::MethodId::$method => {
                        type $alias = $crate::methods::$method;
                        $arm
                    })*
                    _ => $other,
                }
            };)*
        }
    };
}

methods! {
    // Handled in `fabric-server`, at members and at benches.
    server {
        "mhs.hello"                    discovery::Hello              => Greeting,          Anyone   Query  Optional Harmless;
        "mhs.devices.list"             discovery::ListDevices        => DeviceList,        Anyone   Query  Optional Harmless;
        "mhs.devices.get"              discovery::GetDevice          => DescribedDevice,   Anyone   Query  Optional Harmless;
        "mhs.schema.get"               discovery::GetSchema          => SchemaDocument,    Anyone   Query  Optional Harmless;
        "mhs.session.open"             sessions::OpenSession         => OpenedSession,     Anyone   Query  Optional Harmless;
        "mhs.session.heartbeat"        sessions::Heartbeat           => RenewedSession,    Session  Upkeep Optional Harmless;
        "mhs.session.close"            sessions::CloseSession        => ClosedSession,     Session  Upkeep Optional Harmless;
        "x-fabric.sessions.note"       sessions::NoteCall            => NotedCall,         Session  Effect Optional Harmless;
        "mhs.resource.read"            commands::ReadResource        => Reading,           Session  Query  Required Harmless;
        "mhs.resource.write"           commands::WriteResource       => Receipt,           Session  Effect Required ReplaysById;
        "mhs.command"                  commands::SendCommand         => Receipt,           Session  Effect Required ReplaysById;
        "mhs.operations.get"           commands::GetOperation        => Receipt,           Session  Query  Required Harmless;
        "mhs.operations.cancel"        commands::CancelOperation     => Receipt,           Session  Urgent Required Replays;
        "mhs.operations.list"          commands::ListOperations      => OperationList,     Session  Query  Optional Harmless;
        "mhs.snapshot"                 commands::TakeSnapshot        => Snapshot,          Session  Query  Required Harmless;
        "mhs.restore"                  commands::RestoreSnapshot     => Receipt,           Session  Effect Required ReplaysById;
        "x-fabric.commands.get"        outcomes::GetCommand          => Receipt,           Anyone   Query  Optional Harmless;
        "x-fabric.commands.list"       outcomes::ListCommands        => CommandList,       Anyone   Query  Optional Harmless;
        "x-fabric.commands.reconcile"  outcomes::ReconcileCommand    => Receipt,           Anyone   Effect Required Harmless;
        "x-fabric.commands.resolve"    outcomes::ResolveCommand      => Receipt,           Operator Effect Optional Never;
        "mhs.safety.status"            safety::GetSafetyStatus       => SafetyReport,      Anyone   Query  Required Harmless;
        "mhs.safety.permit"            safety::RequestPermit         => GrantedPermit,     Session  Effect Optional Harmless;
        "mhs.safety.estop"             safety::EmergencyStop         => Receipt,           Anyone   Urgent Optional Replays;
        "mhs.safety.reset"             safety::ResetStop             => Receipt,           Session  Effect Required Never;
        "x-fabric.devices.safe"        safety::MakeSafe              => Receipt,           Session  Urgent Required ReplaysById;
        "x-fabric.alarms.list"         alarms::ListAlarms           => AlarmList,         Anyone   Query  Optional Harmless;
        "x-fabric.alarms.set"          alarms::SetAlarm             => AlarmStatus,       Operator Effect Optional Replays;
        "x-fabric.alarms.remove"       alarms::RemoveAlarm          => AlarmStatus,       Operator Effect Optional Never;
        "x-fabric.alarms.acknowledge"  alarms::AcknowledgeAlarm     => AlarmStatus,       Operator Effect Optional Never;
        "x-fabric.alarms.shelve"       alarms::ShelveAlarm          => AlarmStatus,       Operator Effect Optional Never;
        "mhs.evidence.export"          evidence::ExportEvidence      => Bundle,            Anyone   Query  Optional Harmless;
        "mhs.evidence.verify"          evidence::VerifyEvidence      => VerifyReport,      Anyone   Query  Optional Harmless;
        "x-fabric.history.query"       history::QueryHistory         => History,           Anyone   Query  Optional Harmless;
        "mhs.subscribe"                events::Subscribe             => Subscribed,        Session  Query  Required Harmless;
        "mhs.unsubscribe"              events::Unsubscribe           => Unsubscribed,      Session  Query  Optional Harmless;
        "x-fabric.status"              cluster::GetStatus            => ClusterStatus,     Anyone   Query  Optional Harmless;
        "x-fabric.benches.recover"     cluster::RecoverBench         => RecoveredBench,    Operator Effect Optional Never;
        "mhs.conformance.report"       cluster::GetConformanceReport => Value,             Anyone   Query  Optional Harmless;
        "x-fabric.extensions.list"     cluster::ListExtensions       => ExtensionList,     Anyone   Query  Optional Harmless;
        "x-fabric.extensions.publish"  cluster::PublishEvent         => Receipt,           Session  Effect Required Never;
    }
    // Handled by a control member, because their state is the cluster's.
    member {
        "x-fabric.sessions.find"       sessions::FindSession         => FoundSession,      Anyone   Upkeep Optional Harmless;
        "x-fabric.devices.arm"         safety::ArmDevice             => CustodyChanged,    Operator Effect Optional Never;
        "x-fabric.devices.lockout"     safety::LockOutDevice         => CustodyChanged,    Operator Effect Optional Never;
        "x-fabric.receivers.list"      alarms::ListReceivers        => ReceiverList,      Operator Query  Optional Harmless;
        "x-fabric.receivers.set"       alarms::SetReceiver          => ReceiverList,      Operator Effect Optional Replays;
        "x-fabric.receivers.remove"    alarms::RemoveReceiver       => ReceiverList,      Operator Effect Optional Never;
        "x-fabric.receivers.test"      alarms::TestReceiver         => TestedReceiver,    Operator Effect Optional Never;
        "x-fabric.evidence.search"     evidence::SearchEvidence      => SearchPage,        Anyone   Query  Optional Harmless;
        "x-fabric.evidence.checkpoint" evidence::TakeCheckpoint      => TakenCheckpoint,   Anyone   Query  Optional Harmless;
        "x-fabric.data.get"            data::GetData                 => DataPage,          Anyone   Query  Optional Harmless;
        "x-fabric.data.list"           data::ListRuns                => RunList,           Anyone   Query  Optional Harmless;
        "x-fabric.signatures.list"     signatures::ListSignatures    => SignatureList,     Anyone   Query  Optional Harmless;
        "x-fabric.signatures.add"      signatures::SignRun           => CheckedSignature,  Anyone   Effect Optional Never;
        "x-fabric.history.close"       history::CloseHistory         => ClosedHistory,     Operator Effect Optional Harmless;
        "x-fabric.history.verify"      history::VerifyHistory        => VerifiedHistory,   Operator Query  Optional Harmless;
        "x-fabric.join_tokens.create"  cluster::CreateJoinToken      => CreatedJoinToken,  Operator Effect Optional Never;
        "x-fabric.members.remove"      cluster::RemoveMember         => RemovedMember,     Operator Effect Optional Never;
        "x-fabric.benches.retire"      cluster::RetireBench          => RetiredBench,      Operator Effect Optional Never;
        "x-fabric.ca.rotate"           cluster::RotateCa             => RotatedCa,         Operator Effect Optional Replays;
        "x-fabric.settings.get"        cluster::GetSettings          => Settings,          Anyone   Query  Optional Harmless;
        "x-fabric.settings.set"        cluster::SetSettings          => Settings,          Operator Effect Optional Never;
        "x-fabric.time.set"            cluster::SetTime              => TimeSet,           Operator Effect Optional Never;
        "x-fabric.conformance.record"  cluster::RecordConformance    => RecordedReport,    Operator Effect Optional Never;
        "x-fabric.extensions.pin"      cluster::PinExtension         => PinnedExtension,   Operator Effect Optional Never;
        "x-fabric.extensions.unpin"    cluster::UnpinExtension       => UnpinnedExtension, Operator Effect Optional Never;
        "x-fabric.tokens.create"       access::CreateToken           => CreatedToken,      Operator Effect Optional Never;
        "x-fabric.tokens.list"         access::ListTokens            => TokenList,         Operator Query  Optional Harmless;
        "x-fabric.tokens.revoke"       access::RevokeToken           => RevokedToken,      Operator Effect Optional Never;
        "x-fabric.people.add"          access::AddPerson             => AddedPerson,       Anyone   Effect Optional Never;
        "x-fabric.grants.add"          access::AddGrant              => AddedGrant,        Operator Effect Optional Never;
        "x-fabric.grants.remove"       access::RemoveGrant           => RemovedGrant,      Operator Effect Optional Never;
        "x-fabric.grants.list"         access::ListGrants            => GrantList,         Anyone   Query  Optional Harmless;
        "x-fabric.grants.explain"      access::ExplainGrants         => GrantExplanation,  Anyone   Query  Optional Harmless;
        "x-fabric.approvals.list"      access::ListApprovals         => ApprovalList,      Anyone   Query  Optional Harmless;
        "x-fabric.approvals.decide"    access::DecideApproval        => DecidedApproval,   Operator Effect Optional Never;
        "x-fabric.limits.list"         access::ListLimits            => LimitList,         Anyone   Query  Optional Harmless;
        "x-fabric.limits.set"          access::SetLimits             => LimitList,         Operator Effect Optional Never;
        "x-fabric.limits.clear"        access::ClearLimits           => LimitList,         Operator Effect Optional Never;
        "x-fabric.overrides.issue"     access::IssueOverride         => Override,          Operator Effect Optional Never;
        "x-fabric.overrides.list"      access::ListOverrides         => OverrideList,      Anyone   Query  Optional Harmless;
        "x-fabric.leases.acquire"      leases::AcquireLease          => LeaseView,         Session  Effect Optional Never;
        "x-fabric.leases.renew"        leases::RenewLease            => LeaseView,         Session  Upkeep Optional Harmless;
        "x-fabric.leases.release"      leases::ReleaseLease          => ReleasedLease,     Session  Upkeep Optional Never;
        "x-fabric.leases.break"        leases::BreakLease            => ReleasedLease,     Operator Effect Optional Never;
        "x-fabric.leases.list"         leases::ListLeases            => LeaseList,         Anyone   Query  Optional Harmless;
        "x-fabric.topology.get"        leases::GetTopology           => Topology,          Operator Query  Optional Harmless;
        "x-fabric.topology.set"        leases::SetTopology           => Topology,          Operator Effect Optional Never;
        "mhs.composition.run"          plans::RunPlan                => Receipt,           Session  Effect Required ReplaysById;
        "x-fabric.plans.read"          plans::ReadPlan               => PlanDocument,      Anyone   Query  Optional Harmless;
        "x-fabric.plans.preflight"     plans::PreflightPlan          => PreflightReport,   Session  Query  Optional Harmless;
        "x-fabric.plans.get"           plans::GetPlan                => PlanView,          Anyone   Query  Optional Harmless;
        "x-fabric.plans.list"          plans::ListPlans              => PlanList,          Anyone   Query  Optional Harmless;
        "x-fabric.plans.pause"         plans::PausePlan              => PlanView,          Anyone   Effect Optional Replays;
        "x-fabric.plans.resume"        plans::ResumePlan             => PlanView,          Anyone   Effect Optional Never;
        "x-fabric.plans.cancel"        plans::CancelPlan             => PlanView,          Anyone   Upkeep Optional Replays;
        "x-fabric.plans.confirm"       plans::ConfirmStep            => PlanView,          Operator Effect Optional Never;
        "x-fabric.plans.decide"        plans::DecidePlan             => PlanView,          Operator Effect Optional Never;
    }
    // Handled by a bench's own endpoint.
    bench {
        "x-fabric.bench.reload"        cluster::ReloadBench          => ReloadedBench,     Operator Effect Optional Never;
    }
}

impl MethodId {
    pub const fn name(self) -> &'static str {
        self.info().name
    }
}

/// The `x-fabric` member of a result that several benches contribute to.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Coverage {
    /// Benches whose part is missing.
    pub unreachable: Vec<Name>,
}

pub fn method_not_found(name: &str) -> MhsError {
    let message = format!("this endpoint has no method {:?}", json::abridge(name, 80));
    MhsError::new(Code::MethodNotFound, message).detail("supported", false)
}
