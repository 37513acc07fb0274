//! The members that are linked now.

use std::collections::{BTreeMap, BTreeSet};

use fabric_schemas::Name;
use parking_lot::Mutex;
use tokio::sync::watch;

/// A watcher that sees a name can get its link: it is inserted first, and removed last.
pub struct Linked<T> {
    links: Mutex<BTreeMap<Name, T>>,
    names: watch::Sender<BTreeSet<Name>>,
}

impl<T> Default for Linked<T> {
    fn default() -> Self {
        Self {
            links: Mutex::default(),
            names: watch::Sender::default(),
        }
    }
}

impl<T: Clone> Linked<T> {
    /// Lists the link until the result is dropped.
    pub fn list(&self, name: &Name, link: T) -> Listing<'_, T> {
        self.links.lock().insert(name.clone(), link);
        self.names.send_if_modified(|all| all.insert(name.clone()));
        Listing(self, name.clone())
    }

    pub fn get(&self, name: &Name) -> Option<T> {
        self.links.lock().get(name).cloned()
    }

    pub fn names(&self) -> watch::Receiver<BTreeSet<Name>> {
        self.names.subscribe()
    }
}

pub struct Listing<'a, T>(&'a Linked<T>, Name);

impl<T> Drop for Listing<'_, T> {
    fn drop(&mut self) {
        let Self(linked, name) = self;
        linked.names.send_if_modified(|all| all.remove(name));
        linked.links.lock().remove(name);
    }
}
