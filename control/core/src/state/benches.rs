//! What the cluster knows of each bench: its key, its devices, its chain and the stops it owes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use fabric_access::rights::unknown_device;
use fabric_evidence::{Genesis, key_id};
use fabric_proto::Hello;
use fabric_schemas::chain::Head;
use fabric_schemas::custody::DeviceControls;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::owner::EndedLease;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, DeviceId, Digest, EndpointId, MhsError, Name, StopId, Timestamp};
use serde::{Deserialize, Serialize};

use super::limits::{MAX_CONTROLLED_DEVICES, MAX_OWED_STOPS, MAX_SERVED_STOPS};
use super::plans::stopped;
use super::{Effects, Outcome, PublicKey, RowKey, State};

#[derive(Clone, Serialize, Deserialize)]
pub struct Bench {
    pub key: PublicKey,
    pub certificate_pem: String,
    /// Absent until the bench first links.
    pub chain: Option<Chain>,
    /// Set for good once it is found not to continue that chain.
    pub fork: Option<Fork>,
    /// The [`BenchDescription::digest`] of its device list. Absent after a restore, until the
    /// bench links again.
    pub described: Option<Digest>,
    /// Stops of which the record holds no receipt from this bench, oldest first.
    pub owed: VecDeque<StopOrder>,
    /// The latest stops that it has recorded. Its receipt often reaches the record before the
    /// stop is committed, and it must not then come to owe that stop.
    served: VecDeque<StopId>,
    /// Rises with every change to its leases or to `custody`.
    pub orders_version: u64,
    #[serde(default)]
    pub ended_leases: BTreeMap<DeviceId, EndedLease>,
    /// Armings and lockouts. They stay when a device is taken out of the bench's file, so that
    /// taking it out and putting it back lifts no lockout.
    pub custody: BTreeMap<DeviceId, DeviceControls>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Chain {
    pub genesis: Genesis,
    /// The digest of `genesis`.
    pub id: Digest,
    pub head: Head,
    /// When the latest batch was recorded.
    pub heard_at: Timestamp,
}

impl Chain {
    pub(super) fn begin(genesis: Genesis, heard_at: Timestamp) -> Self {
        let head = genesis.head();
        Self {
            genesis,
            id: head.digest,
            head,
            heard_at,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Fork {
    pub found_at: Timestamp,
    pub reason: String,
}

/// What a bench says of itself when it links.
#[derive(Clone, Serialize, Deserialize)]
pub struct BenchDescription {
    pub bench: Name,
    pub genesis: Genesis,
    pub manifests: Vec<Arc<Manifest>>,
    /// Of `manifests`. It tells cheaply whether they changed.
    pub digest: Digest,
    pub custody: BTreeMap<DeviceId, DeviceControls>,
}

impl BenchDescription {
    pub fn new(bench: Name, genesis: Genesis, manifests: Vec<Arc<Manifest>>) -> Self {
        Self {
            digest: Digest::of_json(&manifests),
            bench,
            genesis,
            manifests,
            custody: BTreeMap::new(),
        }
    }

    pub fn of_hello(bench: Name, hello: Hello) -> Self {
        let manifests = hello.manifests.into_iter().map(Arc::new).collect();
        Self {
            custody: hello.custody,
            ..Self::new(bench, hello.genesis, manifests)
        }
    }
}

pub fn bench_offline(bench: &Name) -> MhsError {
    let message = format!("the bench {bench} is not linked to this member");
    MhsError::new(Code::DeviceOffline, message).reason("bench_unreachable")
}

impl Bench {
    pub(super) fn new(key: PublicKey, certificate_pem: String) -> Self {
        Self {
            key,
            certificate_pem,
            chain: None,
            fork: None,
            described: None,
            owed: VecDeque::new(),
            served: VecDeque::new(),
            orders_version: 0,
            ended_leases: BTreeMap::new(),
            custody: BTreeMap::new(),
        }
    }

    /// Adds the locks that only the bench knows of: those set after the backup that the cluster
    /// was restored from, or under the instrument's former name. No lock is lifted.
    pub(super) fn merge_custody(
        &mut self,
        device: &DeviceId,
        at_bench: &DeviceControls,
        now: Timestamp,
    ) {
        if self.make_room_for_controls(device) {
            let held = self.custody.entry(device.clone()).or_default();
            let mut at_bench = at_bench.clone();
            // A date in the future is from a wrong time, and does not show which decision is later.
            if held.arming.as_ref().is_some_and(|it| !it.armed) {
                at_bench.arming.take_if(|it| it.armed && it.tag.at > now);
            }
            date_no_later(&mut at_bench, now);
            held.merge(&at_bench);
            self.orders_version += 1;
        } else {
            tracing::error!(%device, "too many devices of its bench are armed, disarmed or locked out");
        }
    }

    /// When the table is full, the entries that say nothing make way. No lock ever does.
    pub(super) fn make_room_for_controls(&mut self, device: &DeviceId) -> bool {
        let is_full = |table: &BTreeMap<_, _>| {
            table.len() >= MAX_CONTROLLED_DEVICES && !table.contains_key(device)
        };
        if is_full(&self.custody) {
            (self.custody).retain(|_, it| it.arming.is_some() || !it.lockouts.is_empty());
        }
        !is_full(&self.custody)
    }

    fn owe(&mut self, order: &StopOrder) {
        let owed = self.owed.iter().enumerate();
        let alike: Vec<_> = owed.filter(|(_, it)| it.only == order.only).collect();
        if alike.len() >= MAX_OWED_STOPS {
            let oldest = alike[0].0;
            self.owed.remove(oldest);
        }
        self.owed.push_back(order.clone());
    }

    pub(super) fn note_served(&mut self, stop: StopId) {
        self.owed.retain(|order| order.id != stop);
        if !self.served.contains(&stop) {
            push_bounded(&mut self.served, stop, MAX_SERVED_STOPS);
        }
    }
}

/// What was decided under a wrong time then counts as later than all that came before it, and as
/// earlier than all that follows.
pub(super) fn date_no_later(controls: &mut DeviceControls, now: Timestamp) {
    let arming = controls.arming.iter_mut().map(|it| &mut it.tag);
    for note in arming.chain(&mut controls.lockouts) {
        note.at = note.at.min(now);
    }
}

pub(super) fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, bound: usize) {
    if queue.len() >= bound {
        queue.pop_front();
    }
    queue.push_back(item);
}

pub(super) fn is_of_bench(device: &DeviceId, endpoint: &EndpointId, bench: &Name) -> bool {
    let path = device.as_str().strip_prefix(endpoint.as_str());
    path.is_some_and(|path| path.starts_with('/')) && device.bench().as_ref() == Some(bench)
}

impl State {
    pub fn bench(&self, name: &Name) -> Result<&Arc<Bench>, MhsError> {
        self.benches.get(name).ok_or_else(|| {
            let message = format!("no bench named {name} has joined this facility");
            MhsError::new(Code::DeviceUnknown, message).remedy(
                "`labfabric status` lists the benches, and `labfabric join-token` admits one.",
            )
        })
    }

    /// The bench, if `key` is its present one. A certificate stays valid after its holder has
    /// been retired or replaced, so the certificate alone does not show that.
    pub fn registered(&self, name: &Name, key: PublicKey) -> Result<&Arc<Bench>, MhsError> {
        let message = match self.bench(name) {
            _ if self.is_revoked(name, key) => {
                format!("{name} was retired, which revoked its certificate")
            }
            Ok(bench) if bench.key != key => format!("another process has joined as {name}"),
            bench => return bench,
        };
        Err(MhsError::new(Code::Forbidden, message)
            .remedy("Stop this one, or start it with a token from `labfabric bench replace`."))
    }

    pub fn device(&self, id: &DeviceId) -> Result<&Arc<Manifest>, MhsError> {
        self.directory.get(id).ok_or_else(|| unknown_device(id))
    }

    /// None until the bench has first linked.
    pub fn chain_of(&self, name: &Name) -> Option<&Chain> {
        self.benches.get(name)?.chain.as_ref()
    }

    /// Every holder of the name, oldest first.
    pub fn holders(&self, name: &Name) -> impl DoubleEndedIterator<Item = &Arc<Bench>> {
        self.retired
            .get(name)
            .into_iter()
            .flatten()
            .chain(self.benches.get(name))
    }

    /// The present or earlier holder of the name that keeps this chain.
    pub fn holder_of(&self, name: &Name, chain: Digest) -> Option<(&Bench, &Chain)> {
        self.holders(name).rev().find_map(|holder| {
            let own = holder.chain.as_ref().filter(|own| own.id == chain)?;
            Some((&**holder, own))
        })
    }

    pub fn is_revoked(&self, name: &Name, key: PublicKey) -> bool {
        (self.retired.get(name).into_iter().flatten()).any(|former| former.key == key)
    }

    pub fn devices_of<'a>(&'a self, bench: &'a Name) -> impl Iterator<Item = &'a Arc<Manifest>> {
        let endpoint = self
            .facility
            .as_ref()
            .map(|it| it.genesis.endpoint_id.as_str());
        let prefix = format!("{}/{bench}/", endpoint.unwrap_or_default());
        let from = (Bound::Included(prefix.as_str()), Bound::Unbounded);
        let own = self.directory.range::<str, _>(from);
        own.take_while(move |(id, _)| id.as_str().starts_with(&prefix))
            .map(|(_, manifest)| manifest)
    }

    /// Refuses a chain that is not, or cannot become, the one that `bench` keeps under `name`.
    pub(super) fn check_genesis(
        &self,
        name: &Name,
        bench: &Bench,
        genesis: &Genesis,
    ) -> Result<(), MhsError> {
        let endpoint = &self.facility()?.genesis.endpoint_id;
        let key = bench.key.verifying_key().map(|key| key_id(&key));
        let named = (
            &genesis.endpoint_id,
            genesis.bench.as_ref(),
            &genesis.key_id,
        );
        if named != (endpoint, Some(name), &key) {
            let message = format!("the chain of {name} names another facility, bench or key");
            return Err(MhsError::new(Code::ChainBroken, message).reason("foreign_genesis"));
        }
        if (bench.chain.as_ref()).is_some_and(|held| held.genesis != *genesis) {
            let message = format!("{name} keeps another chain than the one in the record");
            return Err(MhsError::new(Code::ChainBroken, message).reason("fork"));
        }
        Ok(())
    }

    /// Whether the description says something new, or why it cannot be taken.
    pub fn check_description(&self, description: &BenchDescription) -> Result<bool, MhsError> {
        let name = &description.bench;
        let bench = self.bench(name)?;
        self.check_genesis(name, bench, &description.genesis)?;
        let endpoint = &self.facility()?.genesis.endpoint_id;
        let mut ids = description.manifests.iter().map(|device| &device.device_id);
        if let Some(id) = ids.find(|id| !is_of_bench(id, endpoint, name)) {
            let message = format!("{name} may describe only its own devices, not {id}");
            return Err(MhsError::new(Code::ManifestInvalid, message));
        }
        Ok(bench.described != Some(description.digest))
    }

    pub(super) fn describe(
        &mut self,
        description: BenchDescription,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        if !self.check_description(&description)? {
            return Ok(Outcome::Unchanged);
        }
        let (name, chain) = (
            description.bench,
            Chain::begin(description.genesis, self.time),
        );
        let now = self.time;
        self.alter_bench(&name, effects, |bench| {
            let is_first = bench.described.replace(description.digest).is_none();
            let ids = || description.manifests.iter().map(|device| &device.device_id);
            for id in ids() {
                if let Some(at_bench) = description.custody.get(id)
                    && (is_first || at_bench.is_news_to(bench.custody.get(id)))
                {
                    bench.merge_custody(id, at_bench, now);
                }
            }
            (bench.ended_leases).retain(|leased, _| ids().any(|id| id == leased));
            bench.chain.get_or_insert(chain);
        });
        self.set_devices(&name, description.manifests);
        effects.changed.insert(RowKey::Devices(name));
        Ok(Outcome::Done)
    }

    pub(super) fn set_devices(&mut self, bench: &Name, manifests: Vec<Arc<Manifest>>) {
        let directory = Arc::make_mut(&mut self.directory);
        directory.retain(|id, _| id.bench().as_ref() != Some(bench));
        for manifest in manifests {
            directory.insert(manifest.device_id.clone(), manifest);
        }
    }

    pub(super) fn owe_stop(
        &mut self,
        order: &StopOrder,
        confirmed: &BTreeSet<Name>,
        effects: &mut Effects,
    ) -> Outcome {
        let is_hit = |device: &DeviceId| order.only.as_ref().is_none_or(|only| only == device);
        let cause = stopped(order.only.as_ref().map_or("the facility", DeviceId::path));
        self.halt_plans(is_hit, Some(order.ordered_at), &cause, effects);
        for (name, bench) in self
            .benches
            .clone()
            .iter()
            .filter(|(it, _)| order.concerns(it))
        {
            let is_owed = bench.owed.iter().any(|owed| owed.id == order.id);
            if !is_owed && !confirmed.contains(name) && !bench.served.contains(&order.id) {
                self.alter_bench(name, effects, |bench| bench.owe(order));
                let is_void = |id: &DeviceId| is_hit(id) && id.bench().as_ref() == Some(name);
                self.void_approvals(|it| is_void(&it.device_id), effects);
            }
        }
        Outcome::Done
    }

    pub(super) fn alter_bench(
        &mut self,
        name: &Name,
        effects: &mut Effects,
        change: impl FnOnce(&mut Bench),
    ) {
        if let Some(bench) = Arc::make_mut(&mut self.benches).get_mut(name) {
            change(Arc::make_mut(bench));
            effects.changed.insert(RowKey::Bench(name.clone()));
        }
    }
}
