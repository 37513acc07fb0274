//! Restoring from a backup: every token, session, lease and permit in it ends.

use std::sync::Arc;

use fabric_access::Grant;
use fabric_schemas::{Digest, MhsError, Name, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Effects, Outcome, PublicKey, RowKey, State, Token};

#[derive(Clone, Serialize, Deserialize)]
pub struct Restoration {
    pub generation: Timestamp,
    pub member: Name,
    pub key: PublicKey,
    /// The one token that works afterwards, under its hash.
    pub operator: (Digest, Token),
    pub grant: Grant,
}

impl State {
    pub(super) fn restore(
        &mut self,
        restoration: Restoration,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let Restoration {
            generation,
            member,
            key,
            operator,
            grant,
        } = restoration;
        // The lost cluster may have given out epochs after the backup. It gave fewer than one a
        // microsecond, so the present time in microseconds exceeds them all.
        let epoch = (generation.as_ms() * 1000).max(self.next_epoch()?);
        let facility = self.alter_facility(effects)?;
        facility.epoch_offset = epoch - facility.head.seq;
        facility.restored_at = Some(generation);
        self.roster = Arc::new(self.roster.succeeded_by(member, key));

        let access = Arc::make_mut(&mut self.access);
        for token in access.tokens.values_mut() {
            token.revoked_at.get_or_insert(generation);
        }
        access.tokens.extend([operator]);
        access.overrides.clear();
        access.raise_rights_version(generation);
        access.replace_grant(&grant.id, Some(&grant));

        let sessions = std::mem::take(&mut self.sessions);
        effects
            .changed
            .extend(sessions.ids().cloned().map(RowKey::Session));
        self.void_permits(|_| true, effects);
        self.leases = Arc::default();
        self.halt_restored_plans(effects);
        for name in self.benches.clone().keys() {
            self.alter_bench(name, effects, |bench| {
                (bench.orders_version, bench.described) = (epoch, None);
            });
        }
        effects
            .changed
            .extend([RowKey::Roster, RowKey::Access, RowKey::Leases]);
        Ok(Outcome::Done)
    }
}
