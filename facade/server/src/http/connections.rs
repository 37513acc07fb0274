//! Whom each connection counts for.
//!
//! Nobody can be refused before a token has come, since the request may be a stop. So a new
//! connection is always accepted, and is *uncounted* until it has a place among its principal's
//! connections. If too many are uncounted, the address that has the most of them loses its oldest.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};

use fabric_facade::limits::MAX_UNCOUNTED_CONNECTIONS;
use fabric_schemas::principal::Principal;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::admission::{Admission, Resource, Share};

#[derive(Default)]
pub struct Connections(Arc<Mutex<Uncounted>>);

#[derive(Default)]
struct Uncounted {
    /// What closes each connection, by its peer's address and its number.
    by_address: BTreeMap<IpAddr, BTreeMap<u64, CancellationToken>>,
    count: usize,
    accepted: u64,
}

impl Uncounted {
    fn remove(&mut self, address: IpAddr, number: u64) -> Option<CancellationToken> {
        let own = self.by_address.get_mut(&address)?;
        let removed = own.remove(&number)?;
        if own.is_empty() {
            self.by_address.remove(&address);
        }
        self.count -= 1;
        Some(removed)
    }

    fn evict(&mut self) -> Option<()> {
        let (address, own) = self.by_address.iter().max_by_key(|(_, own)| own.len())?;
        let oldest = *own.keys().next()?;
        self.remove(*address, oldest).map(|close| close.cancel())
    }
}

impl Connections {
    /// The new connection must be closed if the token is cancelled.
    pub fn accept(&self, address: IpAddr) -> (Arc<ConnectionSlot>, CancellationToken) {
        let mut uncounted = self.0.lock();
        if uncounted.count >= MAX_UNCOUNTED_CONNECTIONS {
            uncounted.evict();
        }
        uncounted.accepted += 1;
        uncounted.count += 1;
        let (number, evicted) = (uncounted.accepted, CancellationToken::new());
        let own = uncounted.by_address.entry(address).or_default();
        own.insert(number, evicted.clone());
        let slot = ConnectionSlot {
            uncounted: self.0.clone(),
            address,
            number,
            share: OnceLock::new(),
        };
        (Arc::new(slot), evicted)
    }
}

/// What a connection takes up. It ends with the connection, not with its calls.
pub struct ConnectionSlot {
    uncounted: Arc<Mutex<Uncounted>>,
    address: IpAddr,
    number: u64,
    /// Its first principal's share, or None if that principal had no room.
    share: OnceLock<Option<Share>>,
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.uncounted.lock().remove(self.address, self.number);
    }
}

/// What a request's handler knows about its connection.
#[derive(Clone)]
pub struct Connection {
    pub local: SocketAddr,
    /// The connection has ended, and not because the server is shutting down.
    pub hung_up: CancellationToken,
    slot: Weak<ConnectionSlot>,
}

impl Connection {
    pub fn new(local: SocketAddr, slot: &Arc<ConnectionSlot>) -> Self {
        Self {
            local,
            hung_up: CancellationToken::new(),
            slot: Arc::downgrade(slot),
        }
    }

    /// Whether its principal had no room for it. It then serves one request.
    pub fn is_overflow(&self) -> bool {
        (self.slot()).is_some_and(|slot| matches!(slot.share.get(), Some(None)))
    }

    /// Whatever takes the socket over must hold this. None once the connection has ended.
    pub fn slot(&self) -> Option<Arc<ConnectionSlot>> {
        self.slot.upgrade()
    }

    pub fn count_for(&self, principal: &Principal, admission: &Admission) {
        if let Some(slot) = self.slot() {
            slot.share.get_or_init(|| {
                let share = admission.take(Resource::Connections, principal)?;
                slot.uncounted.lock().remove(slot.address, slot.number);
                Some(share)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_connections_from_one_address_closes_only_its_own_oldest() {
        let connections = Connections::default();
        let modest = connections.accept([127, 0, 0, 2].into());
        let flood = Vec::from_iter(
            (0..2 * MAX_UNCOUNTED_CONNECTIONS).map(|_| connections.accept([127, 0, 0, 1].into())),
        );
        assert!(!modest.1.is_cancelled());
        let first_open = flood.iter().position(|(_, it)| !it.is_cancelled());
        assert_eq!(first_open, Some(MAX_UNCOUNTED_CONNECTIONS + 1));
        drop((modest, flood));
        assert!(connections.0.lock().by_address.is_empty());
    }
}
