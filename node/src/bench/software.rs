//! Passes on to the core which libraries each adapter has loaded.

use fabric_drivers::Software;
use fabric_node_core::Event;
use fabric_schemas::{Name, json};
use tokio::sync::watch::Receiver;

use super::{Bench, submit_to};
use crate::device_setup::DeviceSetup;

type Watches = Vec<(Name, Receiver<Option<Software>>)>;

pub fn watches(setups: &[DeviceSetup]) -> Watches {
    let watch = |setup: &DeviceSetup| Some((setup.name.clone(), setup.software.clone()?));
    setups.iter().filter_map(watch).collect()
}

/// Each task ends when its driver is dropped.
pub fn follow(bench: &Bench, watches: Watches) {
    for (name, mut reports) in watches {
        let id = bench.context.endpoint_id.device(&bench.context.name, &name);
        let bench = bench.me.clone();
        tokio::spawn(async move {
            while reports.changed().await.is_ok() {
                let software = json::to_value(&*reports.borrow_and_update());
                submit_to(&bench, Event::Software(id.clone(), software));
            }
        });
    }
}
