//! The earlier holders of a bench's name, and what a surviving disk can add about them.
//!
//! A cluster that was restored has forgotten what happened after its backup. A successor that
//! starts in the old data folder brings that back, and so does a second backup.

use std::sync::Arc;

use fabric_proto::FormerChain;
use fabric_schemas::{Code, Digest, MhsError, Name};
use serde::{Deserialize, Serialize};

use super::benches::is_of_bench;
use super::limits::MAX_BENCH_KEYS;
use super::{Bench, Chain, Effects, Outcome, PublicKey, RowKey, State};

#[derive(Clone, Serialize, Deserialize)]
pub struct HandOver {
    pub bench: Name,
    /// The proposer has checked that the facility certified it under that name.
    pub key: PublicKey,
    pub former: FormerChain,
    /// It is that holder's last word, so its locks are taken once. If not, it comes from a backup.
    pub is_from_journal: bool,
}

impl State {
    /// A retired key is kept for good, so that it cannot return and its seals still verify. So
    /// the bound falls on new keys, and never on a retirement.
    pub(super) fn check_room_for_bench_key(&self) -> Result<(), MhsError> {
        let retired: usize = self.retired.values().map(Vec::len).sum();
        if self.benches.len() + retired < MAX_BENCH_KEYS {
            return Ok(());
        }
        let message = format!("a facility admits {MAX_BENCH_KEYS} benches in its life");
        Err(MhsError::new(Code::InvalidParams, message).reason("roster_full"))
    }

    /// Lets the record take the chain's receipts, and gives its locks to the name's latest holder.
    /// A key that the cluster has not heard of is entered as retired.
    pub(super) fn hand_over(
        &mut self,
        hand_over: HandOver,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let HandOver {
            bench: name,
            key,
            former,
            is_from_journal,
        } = hand_over;
        let known = self.holders(&name).find(|it| it.key == key).cloned();
        let is_new = known.is_none();
        let holder = known.unwrap_or_else(|| Arc::new(Bench::new(key, former.certificate_pem)));
        self.check_genesis(&name, &holder, &former.genesis)?;
        // The cluster has heard this holder describe itself since any restore.
        if holder.described.is_some() {
            return Ok(Outcome::Unchanged);
        }
        if is_new {
            self.check_room_for_bench_key()?;
            let mut holder = holder;
            if !self.benches.contains_key(&name) {
                let latest = self.holders(&name).next_back();
                Arc::make_mut(&mut holder).custody =
                    latest.map(|it| it.custody.clone()).unwrap_or_default();
            }
            Arc::make_mut(&mut self.retired)
                .entry(name.clone())
                .or_default()
                .push(holder);
        }

        let chain = Chain::begin(former.genesis, self.time);
        self.alter_holder(&name, key, effects, |holder| {
            holder.chain.get_or_insert(chain);
            holder.described = is_from_journal.then(|| Digest::of_json(&former.controls));
        });
        let endpoint = self.facility()?.genesis.endpoint_id.clone();
        let now = self.time;
        let latest = self.holders(&name).next_back().map_or(key, |it| it.key);
        self.alter_holder(&name, latest, effects, |latest| {
            let controls = former.controls.iter();
            for (device, controls) in controls.filter(|(id, _)| is_of_bench(id, &endpoint, &name)) {
                latest.merge_custody(device, controls, now);
            }
        });
        Ok(Outcome::Done)
    }

    /// Changes the present or earlier holder of the name that has this key.
    pub(super) fn alter_holder(
        &mut self,
        name: &Name,
        key: PublicKey,
        effects: &mut Effects,
        change: impl FnOnce(&mut Bench),
    ) {
        if self.benches.get(name).is_some_and(|it| it.key == key) {
            return self.alter_bench(name, effects, change);
        }
        let earlier = Arc::make_mut(&mut self.retired).get_mut(name);
        if let Some(holder) = earlier.into_iter().flatten().find(|it| it.key == key) {
            change(Arc::make_mut(holder));
            effects.changed.insert(RowKey::Retired(name.clone()));
        }
    }
}
