//! What one connection, stream or message holds of a resource that principals share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use fabric_facade::limits::SMALL_MESSAGE_BYTES;
use fabric_facade::rpc::out_of_memory;
use fabric_schemas::MhsError;
use fabric_schemas::principal::Principal;
use parking_lot::Mutex;

use super::State;
use super::scheduler::{Resource, Scheduler};

/// What a JSON object takes once it is parsed: the first node of its map.
const OBJECT_BYTES: usize = 640;
/// The same for an array, and for each further member or item.
const VALUE_BYTES: usize = 64;

/// It counts for its principal until it is dropped.
pub struct Share {
    state: Arc<Mutex<State>>,
    resource: Resource,
    principal: Principal,
    /// It changes only under the lock of `state`.
    amount: AtomicUsize,
}

impl Share {
    /// It holds nothing yet.
    pub(super) fn new(state: Arc<Mutex<State>>, resource: Resource, principal: Principal) -> Self {
        Self {
            state,
            resource,
            principal,
            amount: AtomicUsize::new(0),
        }
    }

    /// An empty share of the same principal and resource.
    pub fn another(&self) -> Self {
        Self::new(self.state.clone(), self.resource, self.principal.clone())
    }

    pub fn amount(&self) -> usize {
        self.amount.load(Ordering::Relaxed)
    }

    /// Holds `amount` in all, if its principal has room for that.
    pub(super) fn try_resize(&self, amount: usize) -> bool {
        let scheduler = &mut self.state.lock().scheduler;
        let own = self.amount();
        let fits = amount <= own || scheduler.has_room(self.resource, &self.principal, own);
        if fits {
            self.resize_in(scheduler, amount);
        }
        fits
    }

    /// Holds `amount` in all, whether or not there is room: it is in use already.
    pub fn resize(&self, amount: usize) {
        self.resize_in(&mut self.state.lock().scheduler, amount);
    }

    fn resize_in(&self, scheduler: &mut Scheduler, amount: usize) {
        let before = self.amount.swap(amount, Ordering::Relaxed);
        scheduler.resize(self.resource, &self.principal.id, before, amount);
    }

    /// Holds so many `bytes` of memory in all. A small message is never refused: it may be a stop.
    pub fn reserve(&self, bytes: usize) -> Result<(), MhsError> {
        if bytes <= SMALL_MESSAGE_BYTES {
            self.resize(bytes);
            return Ok(());
        }
        (self.try_resize(bytes).then_some(())).ok_or_else(out_of_memory)
    }

    /// The same bytes, which count for this principal until whoever sends them drops them.
    pub fn track(&self, bytes: Bytes) -> Bytes {
        struct Tracked {
            bytes: Bytes,
            _share: Share,
        }
        impl AsRef<[u8]> for Tracked {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        let _share = self.another();
        _share.resize(bytes.len());
        Bytes::from_owner(Tracked { bytes, _share })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.amount() > 0 {
            self.resize(0);
        }
    }
}

/// About how much memory a JSON text takes together with its parsed form, which can be a hundred
/// times as large. Punctuation inside a string counts too, so it errs on the high side.
pub fn parsed_size(json: &[u8]) -> usize {
    let cost = |byte: &u8| match byte {
        b'{' => OBJECT_BYTES,
        b'[' | b',' => VALUE_BYTES,
        _ => 2,
    };
    json.iter().map(cost).sum()
}
