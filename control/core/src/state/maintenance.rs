//! The facility over the years: members and benches that leave, certificates, forks, the archive.

use std::collections::BTreeSet;
use std::sync::Arc;

use fabric_access::permit::PermitSubject;
use fabric_config::settings::Settings;
use fabric_extension::Pin;
use fabric_schemas::chain::Head;
use fabric_schemas::extension::Uri;
use fabric_schemas::{Code, DeviceId, MhsError, Name, Timestamp};
use serde::{Deserialize, Serialize};

use super::plans::halted;
use super::{Effects, Fork, HandOver, Outcome, PublicKey, RowKey, State};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Maintenance {
    RemoveMember(Name),
    /// A member, its former key and its new one.
    Readmit(Name, PublicKey, PublicKey),
    /// Each of these three names a key, so that a late copy cannot touch the bench's successor.
    Retire(Name, PublicKey),
    Certify(Name, PublicKey, String),
    Fork(Name, PublicKey, String),
    Set(Settings),
    Archive(Head),
    /// Its receipt holds a time stamp of the facility chain up to this `seq`.
    Stamp(u64),
    Pin(Box<Pin>),
    Unpin(Uri, u64),
    Report(Arc<serde_json::Value>),
    SetTime(Timestamp),
    HandOver(Box<HandOver>),
    /// Revokes the issuing keys of an earlier date, and every join token.
    Revoke(Timestamp),
}

impl State {
    pub(super) fn maintain(
        &mut self,
        maintenance: Maintenance,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        if let Maintenance::Retire(name, key)
        | Maintenance::Certify(name, key, _)
        | Maintenance::Fork(name, key, _) = &maintenance
            && self.benches.get(name).is_none_or(|bench| bench.key != *key)
        {
            return Ok(Outcome::Unchanged);
        }
        match maintenance {
            Maintenance::RemoveMember(name) => {
                let id = self.check_removable(&name)?.node_id();
                let roster = Arc::make_mut(&mut self.roster);
                roster.members.remove(&name);
                roster.replaced.insert(id);
                effects.changed.insert(RowKey::Roster);
            }
            Maintenance::Readmit(name, former, key) => {
                return self.readmit(name, former, key, effects);
            }
            Maintenance::Retire(name, _) => self.retire(name, effects),
            Maintenance::Certify(name, _, pem) => {
                self.alter_bench(&name, effects, |bench| bench.certificate_pem = pem);
            }
            Maintenance::Fork(name, ..) if self.bench(&name)?.fork.is_some() => {
                return Ok(Outcome::Unchanged);
            }
            Maintenance::Fork(name, _, reason) => {
                let found_at = self.time;
                self.alter_bench(&name, effects, |bench| {
                    bench.fork = Some(Fork { found_at, reason })
                });
                self.halt_plans_on(&name, "no longer continues its chain", effects);
            }
            Maintenance::Set(settings) => self.alter_facility(effects)?.settings = settings,
            Maintenance::SetTime(time) => self.set_time(time, effects),
            Maintenance::HandOver(hand_over) => return self.hand_over(*hand_over, effects),
            Maintenance::Revoke(date)
                if date <= self.facility()?.revoked_before
                    && self.roster.invitations.is_empty() =>
            {
                return Ok(Outcome::Unchanged);
            }
            Maintenance::Revoke(date) => {
                let facility = self.alter_facility(effects)?;
                facility.revoked_before = facility.revoked_before.max(date);
                // A member's join token would fetch the new key, and a thief may have made one.
                Arc::make_mut(&mut self.roster).invitations.clear();
                effects.changed.insert(RowKey::Roster);
            }
            Maintenance::Archive(head) if head.seq <= self.facility()?.archived.seq => {
                return Ok(Outcome::Unchanged);
            }
            Maintenance::Archive(head) => self.alter_facility(effects)?.archived = head,
            Maintenance::Stamp(seq) if seq <= self.facility()?.stamped => {
                return Ok(Outcome::Unchanged);
            }
            Maintenance::Stamp(seq) => self.alter_facility(effects)?.stamped = seq,
            Maintenance::Pin(pin) => {
                if !Arc::make_mut(&mut self.extensions).pin(*pin)? {
                    return Ok(Outcome::Unchanged);
                }
                effects.changed.insert(RowKey::Extensions);
            }
            Maintenance::Report(report) => {
                self.report = Some(report);
                effects.changed.insert(RowKey::Report);
            }
            Maintenance::Unpin(uri, major) => {
                Arc::make_mut(&mut self.extensions).unpin(&uri, major)?;
                effects.changed.insert(RowKey::Extensions);
            }
        }
        Ok(Outcome::Done)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Name> {
        let votes = |key: &PublicKey| self.roster.noted_voters.contains(&key.node_id());
        let members = self.roster.members.iter();
        members.filter_map(move |(name, key)| votes(key).then_some(name))
    }

    /// The members that would vote without this one.
    pub fn voters_without<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a Name> {
        self.voters().filter(move |other| *other != name)
    }

    pub fn check_removable(&self, name: &Name) -> Result<PublicKey, MhsError> {
        let refuse = |reason, message| MhsError::new(Code::InvalidParams, message).reason(reason);
        let key = self.roster.members.get(name).ok_or_else(|| {
            refuse("member_unknown", format!("there is no member named {name}"))
                .remedy("`labfabric status` lists the members.")
        })?;
        if self.voters_without(name).next().is_none() {
            let error = refuse(
                "last_member",
                format!("{name} is the only member that votes"),
            );
            return Err(error.remedy("Add another member first."));
        }
        Ok(*key)
    }

    /// Its chain stays in the record. The plans, leases and permits on its devices end.
    fn retire(&mut self, name: Name, effects: &mut Effects) {
        let is_here = |device: &DeviceId| device.bench().as_ref() == Some(&name);
        self.halt_plans_on(&name, "was retired", effects);
        let mut neighbours = BTreeSet::new();
        Arc::make_mut(&mut self.leases).retain(|_, lease| {
            let ends = lease.device_ids.iter().any(is_here);
            neighbours.extend(lease.benches().into_iter().filter(|_| ends));
            !ends
        });
        self.reissue_orders(neighbours, effects);
        self.void_permits(|subject| is_here(&subject.device_id), effects);

        let bench = Arc::make_mut(&mut self.benches).remove(&name);
        Arc::make_mut(&mut self.retired)
            .entry(name.clone())
            .or_default()
            .extend(bench);
        self.set_devices(&name, Vec::new());
        let rows = [RowKey::Bench, RowKey::Retired, RowKey::Devices].map(|key| key(name.clone()));
        effects
            .changed
            .extend(rows.into_iter().chain([RowKey::Leases]));
    }

    fn halt_plans_on(&mut self, bench: &Name, what: &str, effects: &mut Effects) {
        let cause = halted("bench_lost", format!("the bench {bench} {what}"));
        self.halt_plans(
            |id| id.bench().as_ref() == Some(bench),
            None,
            &cause,
            effects,
        );
    }

    /// Removes the permits that are void, and the approvals that would become such permits.
    pub(super) fn void_permits(
        &mut self,
        is_void: impl Fn(&PermitSubject) -> bool,
        effects: &mut Effects,
    ) {
        Arc::make_mut(&mut self.permits).retain(|permit| !is_void(&permit.subject));
        let approvals = Arc::make_mut(&mut self.approvals);
        let void =
            approvals.extract_if(.., |_, approval| is_void(&approval.permit_request.subject));
        effects.changed.extend(
            void.map(|(id, _)| RowKey::Approval(id))
                .chain([RowKey::Permits]),
        );
    }
}
