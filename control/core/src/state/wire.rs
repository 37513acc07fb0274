//! Proposals, outcomes and runs as the messages of `entries.proto` and `cluster.proto`.

mod documents;

use bytes::Bytes;
use fabric_config::settings::{Account, Durability, Settings, TimeStamps};
use fabric_config::topology::Topology;
use fabric_evidence::signer::Signer;
use fabric_extension::Pin;
use fabric_proto::pb::{Json, cluster, entry};
use fabric_proto::wire::{Field, Wire, WireError, field};
use fabric_proto::{enumeration, message, oneof};
use fabric_schemas::Digest;
use prost::Message;

use self::documents::keeps_documents;
use super::record::BenchSpan;
use super::summary::{DeviceStopped, ReceiptSummary};
use super::{
    Access, AccessChange, Admission, Approval, ApprovalChange, Attachment, AttemptResult,
    BenchDescription, Change, Choice, ClusterReceipt, Decision, Foundation, HandOver, Invitation,
    Lease, Maintenance, OrderChange, Outcome, Pause, PlanChange, PlanSpec, Proposal, Restoration,
    Run, Signoff, Token, Transition,
};
use super::{AlarmUpdate, ReceiverChange};
use super::{Confirmation, RecheckClaim, SignIn, SignInChange};

impl Proposal {
    pub fn encode(&self) -> Bytes {
        self.to_wire().encode_to_vec().into()
    }

    /// Reads a proposal whole, or not at all. Protobuf and JSON readers skip what they do not
    /// know, and a member that applied only part of an entry would differ from the others.
    pub fn decode(encoded: Bytes) -> Result<Self, WireError> {
        let message = entry::Proposal::decode(encoded.clone()).map_err(WireError::invalid)?;
        let mut is_whole = message.encode_to_vec() == encoded;
        let proposal = Self::from_wire(message.clone())?;
        // A batch has no documents: its receipts stay text.
        if !proposal.change.is_evidence() {
            is_whole &= keeps_documents(message, proposal.to_wire());
        }
        let cause = "it has a field that this version does not know";
        is_whole
            .then_some(proposal)
            .ok_or_else(|| WireError::invalid(cause))
    }
}

message!(Proposal => entry::Proposal { id, change, receipt, is_migrated });
message!(ClusterReceipt => entry::ClusterReceipt { id, stop_id, body });
oneof!(Change => entry::Change, entry::change::Kind {
    Found(foundation),
    Invite(token_hash, invitation) = entry::Invite,
    Admit(admission),
    NoteVoters(ids) = entry::Voters,
    Describe(description),
    Append { bench, batch, summaries } = entry::Append,
    Session(change),
    Access(change),
    Approval(change),
    Orders(change),
    Maintenance(change),
    Restore(restoration),
    Note,
    Stop { order, confirmed } = entry::Stop,
    Plan(change),
    Alarm(update),
    Receiver(change),
    SetApiUrls { member, urls } = entry::SetApiUrls,
    ReportVersion { process, key, version } = entry::ReportVersion,
});
oneof!(Outcome => entry::Outcome, entry::outcome::Kind {
    Done,
    Unchanged,
    Refused(error),
    Session(session),
    Recorded(head),
    Gap(head),
    Fork(head),
    Earlier { end, head } = entry::Earlier,
});

message!(Invitation => entry::Invitation { role, name, expires_at, used_by });
message!(Admission => entry::Admission { token_hash, role, name, key, certificate_pem, version });
message!(BenchDescription => entry::BenchDescription { bench, genesis, manifests, digest, custody });

message!(ReceiptSummary => entry::ReceiptSummary {
    receipt_id, device_id, spent_command_id, stop_id, stopped, cut, alarm, attachments
});
message!(DeviceStopped => entry::DeviceStopped { epoch, accepted_at });
message!(Attachment => entry::Attachment { digest, device_id, owner, media_type });
message!(Run => cluster::Run { after, end, at, receipts, bench, stop_id, attachments });
message!(BenchSpan => cluster::BenchSpan { name, chain, after, end, signature });

message!(AlarmUpdate => entry::AlarmUpdate { alarm, is_gone });
oneof!(ReceiverChange => entry::ReceiverChange, entry::receiver_change::Kind {
    Set(receiver),
    Remove(name),
    Told(name, seq) = entry::ReceiverTold,
});

oneof!(AccessChange => entry::AccessChange, entry::access_change::Kind {
    CreateToken(hash, token) = entry::HashedToken,
    RevokeToken(token_id),
    AddGrant(grant),
    RemoveGrant(grant_id),
    SetQuota(pattern, quota) = entry::SetQuota,
    ClearQuota(pattern),
    Override(exception),
    SpendSignIn(holder, signed_in_at) = entry::SpendSignIn,
    SignIn(change),
});
oneof!(SignInChange => entry::SignInChange, entry::sign_in_change::Kind {
    Add(hash, token) = entry::HashedToken,
    Claim(token_id, member, confirmed_at) = entry::ClaimRecheck,
    Confirm(token_id, confirmation) = entry::ConfirmSignIn,
    SignOut(token_id),
});
message!(SignIn => entry::SignIn { confirmation, client, claim, signed_out });
message!(RecheckClaim => entry::RecheckClaim { member, until });
message!(Confirmation => entry::Confirmation { groups, at, good_until, signed_in_at, refresh_token });
message!(Token => entry::Token {
    token_id, principal, scopes, created_at, expires_at, revoked_at, holder, sign_in
});

oneof!(ApprovalChange => entry::ApprovalChange, entry::approval_change::Kind {
    Ask(approval),
    Approve(approval_id, signoff) = entry::Approve,
    Deny(approval_id, tag) = entry::Deny,
    Issue(approval_id, permit) = entry::IssuePermit,
});
message!(Approval => entry::Approval {
    approval_id, permit_request, requested_at, expires_at, approved_by, denied
});
message!(Signoff => entry::Signoff { by, at, receipt_id, holder, signed_in_at });

oneof!(OrderChange => entry::OrderChange, entry::order_change::Kind {
    Acquire(lease),
    Renew(lease),
    End(lease),
    Break(lease, cause) = entry::BreakLease,
    SetTopology(topology) = entry::SetTopology,
    Arm(device_id, arming) = entry::Arm,
    LockOut(device_id, tag) = entry::LockOut,
    Unlock(device_id, by) = entry::Unlock,
});
message!(Lease => entry::Lease { holder, device_ids, asked, ttl_s, expires_at, renewed_at });

oneof!(Maintenance => entry::Maintenance, entry::maintenance::Kind {
    RemoveMember(name),
    Readmit(name, former_key, key) = entry::ReadmitMember,
    Retire(bench, key) = entry::RetireBench,
    Certify(bench, key, certificate_pem) = entry::CertifyBench,
    Fork(bench, key, reason) = entry::ForkFound,
    Set(settings) = entry::SetSettings,
    Archive(head),
    Stamp(seq),
    Pin(pin) = entry::AddPin,
    Unpin(uri, major) = entry::Unpin,
    Report(report),
    SetTime(time),
    HandOver(hand_over),
    Revoke(date),
});
message!(HandOver => entry::HandOver { bench, key, former, is_from_journal });

oneof!(PlanChange => entry::PlanChange, entry::plan_change::Kind {
    Submit(spec),
    Pause(plan, pause) = entry::PausePlan,
    Resume { plan, by_operator } = entry::ResumePlan,
    Cancel(plan, tag) = entry::CancelPlan,
    CancelInOrder { plan, tag, by_operator } = entry::CancelPlanInOrder,
    Confirm { plan, attempt, output } = entry::ConfirmStep,
    Decide(plan, decision) = entry::DecidePlan,
    Advance { plan, term, next } = entry::AdvancePlan,
});
oneof!(Transition => entry::Transition, entry::transition::Kind {
    Adopt,
    AskApproval(approval),
    TakeApproval,
    Start,
    Begin(attempt),
    End(attempt, result) = entry::EndAttempt,
    Announce(attempt),
    Halt(error),
    BreakOff { cause, in_finally } = entry::BreakOff,
    Finish(at),
});
message!(PlanSpec => entry::PlanSpec {
    id, document, digest, plan, priority, session, lease, acted_on, submitted_at, serial,
    approval
});
message!(Pause => entry::Pause { tag, by_operator });
message!(Decision => entry::Decision { question, choice, resolved });
enumeration!(Choice => entry::Choice { Continue, Retry, Compensate, Halt });
message!(AttemptResult => entry::AttemptResult {
    status, receipt_id, output, error, receipt, was_unknown
});

fn write_token((hash, token): (&Digest, &Token)) -> entry::HashedToken {
    entry::HashedToken {
        hash: hash.to_wire(),
        token: Some(token.to_wire()),
    }
}

fn read_token(wire: entry::HashedToken) -> Result<(Digest, Token), WireError> {
    Ok((field("hash", wire.hash)?, field("token", wire.token)?))
}

/// A facility is founded with tokens and grants, and with no other part of [`Access`].
impl Wire<entry::Foundation> for Foundation {
    fn to_wire(&self) -> entry::Foundation {
        entry::Foundation {
            genesis: Some(self.genesis.to_wire()),
            member: self.member.to_wire(),
            key: self.key.to_wire(),
            tokens: self.access.tokens.iter().map(write_token).collect(),
            grants: self.access.grants.iter().map(Wire::to_wire).collect(),
        }
    }

    fn from_wire(wire: entry::Foundation) -> Result<Self, WireError> {
        let tokens = wire.tokens.into_iter().map(read_token);
        let grants = wire.grants.into_iter().map(fabric_access::Grant::from_wire);
        Ok(Self {
            genesis: field("genesis", wire.genesis)?,
            member: field("member", wire.member)?,
            key: field("key", wire.key)?,
            access: Access {
                tokens: tokens.collect::<Result<_, _>>()?,
                grants: grants.collect::<Result<_, _>>()?,
                ..Access::default()
            },
        })
    }
}

impl Wire<entry::Restoration> for Restoration {
    fn to_wire(&self) -> entry::Restoration {
        let (hash, token) = &self.operator;
        entry::Restoration {
            generation: self.generation.to_wire(),
            member: self.member.to_wire(),
            key: self.key.to_wire(),
            operator: Some(write_token((hash, token))),
            grant: Some(self.grant.to_wire()),
        }
    }

    fn from_wire(wire: entry::Restoration) -> Result<Self, WireError> {
        Ok(Self {
            generation: field("generation", wire.generation)?,
            member: field("member", wire.member)?,
            key: field("key", wire.key)?,
            operator: read_token(wire.operator.unwrap_or_default())?,
            grant: field("grant", wire.grant)?,
        })
    }
}

/// The [`Field`] shape of types from crates that `fabric-proto` does not depend on. Being this
/// crate's own, it lets this crate convert them. A missing message reads as an empty one.
enum Foreign {}

impl Field<Option<entry::Settings>, Foreign> for Settings {
    fn to_field(&self) -> Option<entry::Settings> {
        let durability = match self.durability {
            Durability::Bench => entry::Durability::Bench,
            Durability::Quorum => entry::Durability::Quorum,
        };
        let accounts = self.operator_accounts.clone().into_iter();
        let accounts = accounts
            .map(|(name, Account { issuer, subject })| (name, entry::Account { issuer, subject }));
        Some(entry::Settings {
            fresh_sign_in: self.fresh_sign_in,
            operator_accounts: accounts.collect(),
            durability: durability.into(),
            retention_days: self.retention_days.days(),
            time_stamps: self.time_stamps.as_ref().map(write_time_stamps),
        })
    }

    fn from_field(wire: Option<entry::Settings>) -> Result<Self, WireError> {
        let wire = wire.unwrap_or_default();
        let accounts = wire.operator_accounts.clone().into_iter();
        let accounts = accounts
            .map(|(name, entry::Account { issuer, subject })| (name, Account { issuer, subject }));
        Ok(Self {
            fresh_sign_in: wire.fresh_sign_in,
            operator_accounts: accounts.collect(),
            durability: match wire.durability() {
                entry::Durability::Bench => Durability::Bench,
                entry::Durability::Quorum => Durability::Quorum,
                entry::Durability::Unspecified => return Err(WireError::unknown_kind()),
            },
            retention_days: wire.retention_days.try_into().map_err(WireError::invalid)?,
            time_stamps: wire.time_stamps.map(read_time_stamps).transpose()?,
        })
    }
}

fn write_time_stamps(stamps: &TimeStamps) -> entry::TimeStamps {
    entry::TimeStamps {
        url: stamps.url.clone(),
        every_s: stamps.every_s.seconds(),
        root_pem: stamps.root_pem.clone(),
    }
}

fn read_time_stamps(wire: entry::TimeStamps) -> Result<TimeStamps, WireError> {
    Ok(TimeStamps {
        url: wire.url,
        every_s: wire.every_s.try_into().map_err(WireError::invalid)?,
        root_pem: wire.root_pem,
    })
}

impl Field<Option<entry::Topology>, Foreign> for Topology {
    fn to_field(&self) -> Option<entry::Topology> {
        Some(entry::Topology {
            shared: self.shared.to_field(),
            affects: self.affects.to_field(),
        })
    }

    fn from_field(wire: Option<entry::Topology>) -> Result<Self, WireError> {
        let wire = wire.unwrap_or_default();
        Ok(Self {
            shared: field("shared", wire.shared)?,
            affects: field("affects", wire.affects)?,
        })
    }
}

impl Field<Option<entry::Pin>, Foreign> for Box<Pin> {
    fn to_field(&self) -> Option<entry::Pin> {
        Some(entry::Pin {
            profile: Some(Json::of(&self.profile)),
            signed_by: self.signed_by.0.to_wire(),
        })
    }

    fn from_field(wire: Option<entry::Pin>) -> Result<Self, WireError> {
        let wire = wire.unwrap_or_default();
        Ok(Self::new(Pin {
            profile: wire.profile.unwrap_or_default().parse()?,
            signed_by: Signer(field("signed_by", wire.signed_by)?),
        }))
    }
}
