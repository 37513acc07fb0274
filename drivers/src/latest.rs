//! What a driver remembers of the latest command on each resource, for its receipt.

use std::collections::BTreeMap;

use fabric_envelope::contract::Checked;
use fabric_schemas::ResourceId;
use parking_lot::Mutex;

/// An instrument's counters describe only its latest work. So a driver forgets the earlier
/// command before it sends the next, and one dose is never reported with another's volume.
pub struct Latest<T>(Mutex<BTreeMap<ResourceId, (Checked, T)>>);

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Latest<T> {
    pub fn forget(&self, resource: &ResourceId) {
        self.0.lock().remove(resource);
    }

    pub fn remember(&self, command: &Checked, known: T) {
        let resource = command.resource().clone();
        self.0.lock().insert(resource, (command.clone(), known));
    }

    pub fn recall(&self, command: &Checked) -> Option<T> {
        let latest = self.0.lock();
        let (remembered, known) = latest.get(command.resource())?;
        (remembered == command).then(|| known.clone())
    }
}
