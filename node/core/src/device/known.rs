//! The latest reading of each of a device's fields, whoever asked for it.
//!
//! A write reads only what it needs. Its receipt has the hash of the whole state all the same, so
//! the rest is taken from here, and the receipt says which values those are and how old.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_envelope::contract::Contract;
use fabric_envelope::instrument::Sample;
use fabric_schemas::manifest::{DeviceState, Resource};
use fabric_schemas::receipt::Carried;
use fabric_schemas::{Digest, Object, ResourceId, Timestamp};
use serde_json::Value;

use crate::context::{Context, Stamp};

/// An older reading is not carried into a receipt. The sampler renews them long before.
const CARRY_AT_MOST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct KnownState {
    resources: BTreeMap<ResourceId, BTreeMap<String, Known>>,
    /// Of these values, if it has been computed since one of them changed.
    hash: Option<Digest>,
}

struct Known {
    value: Value,
    /// When its read began.
    began: Stamp,
    /// When the instrument had that value.
    at: Timestamp,
    is_hashed: bool,
}

/// False for a field that changes by itself, and so stays out of the state's hash.
fn is_hashed(resource: &Resource, field: &str) -> bool {
    let mut excluded = resource.hash_exclusions.iter();
    !excluded.any(|pointer| pointer.trim_start_matches('/') == field)
}

impl KnownState {
    /// Takes each field of a reading, unless a later read has overtaken it. If the reading
    /// `is_whole`, a field that it lacks is gone.
    pub fn enter(
        &mut self,
        resource: &Resource,
        sample: &Sample,
        began: Stamp,
        is_whole: bool,
        cx: &Context,
    ) {
        let at = cx.now.wall.minus(cx.since(began.at) + sample.age);
        let fields = (self.resources.entry(resource.resource_id.clone())).or_default();
        let mut has_changed = false;
        fields.retain(|field, known| {
            let stays = !is_whole || known.began > began || sample.state.contains_key(field);
            has_changed |= !stays && known.is_hashed;
            stays
        });
        for (field, value) in &sample.state {
            let is_hashed = is_hashed(resource, field);
            match fields.get_mut(field) {
                Some(known) if known.began > began => {}
                Some(known) if known.value == *value => (known.began, known.at) = (began, at),
                // A trace may be large, and no write needs it.
                _ if value.is_array() && !is_hashed => {}
                _ => {
                    has_changed |= is_hashed;
                    let known = Known {
                        value: value.clone(),
                        began,
                        at,
                        is_hashed,
                    };
                    fields.insert(field.clone(), known);
                }
            }
        }
        if has_changed {
            self.hash = None;
        }
    }

    /// After a failed read. The instrument may have been switched off, and have lost its settings.
    pub fn forget(&mut self) {
        *self = Self::default();
    }

    fn get(&self, resource: &ResourceId, field: &str) -> Option<&Known> {
        self.resources.get(resource)?.get(field)
    }

    /// The value that a receipt would carry, if the field were not read again.
    pub fn carried(&self, resource: &ResourceId, field: &str) -> Option<&Value> {
        let known = self.get(resource, field).filter(|it| it.is_hashed)?;
        Some(&known.value)
    }

    pub fn is_read_since(&self, resource: &ResourceId, field: &str, since: Stamp) -> bool {
        self.get(resource, field)
            .is_some_and(|it| it.began >= since)
    }

    /// Whether it has a recent reading of every field that the state's hash covers.
    pub fn is_complete(&self, contract: &Contract, cx: &Context) -> bool {
        contract.description().resources.iter().all(|resource| {
            resource.fields().all(|(field, _)| {
                let known = self.get(&resource.resource_id, field);
                known.is_some_and(|it| cx.since(it.began.at) <= CARRY_AT_MOST)
                    || !is_hashed(resource, field)
            })
        })
    }

    /// None unless it [`Self::is_complete`].
    pub fn hash(&mut self, contract: &Contract, cx: &Context) -> Option<Digest> {
        if !self.is_complete(contract, cx) {
            return None;
        }
        if self.hash.is_none() {
            let state = self.select(contract, |it| it.is_hashed);
            self.hash = Some(contract.state_hash(&state));
        }
        self.hash
    }

    /// What has been read `since`, and the rest of what the hash covers. An older value of a field
    /// that changes by itself is in neither.
    pub fn split(&self, contract: &Contract, since: Stamp) -> (DeviceState, Option<Carried>) {
        let is_carried = |it: &Known| it.is_hashed && it.began < since;
        let all = self.resources.values().flat_map(BTreeMap::values);
        let oldest = all.filter(|it| is_carried(it)).map(|it| it.at).min();
        let carried = oldest.map(|read_at| {
            let mut state = self.select(contract, is_carried);
            state.retain(|_, fields| !fields.is_empty());
            Carried { read_at, state }
        });
        (self.select(contract, |it| it.began >= since), carried)
    }

    /// It names every resource, as the state's hash does.
    fn select(&self, contract: &Contract, is_wanted: impl Fn(&Known) -> bool) -> DeviceState {
        let fields = |id: &ResourceId| -> Object {
            let known = self.resources.get(id).into_iter().flatten();
            let wanted = known.filter(|(_, it)| is_wanted(it));
            (wanted.map(|(field, it)| (field.clone(), it.value.clone()))).collect()
        };
        let resources = contract.description().resources.iter();
        (resources.map(|it| (it.resource_id.clone(), fields(&it.resource_id)))).collect()
    }
}
