//! A whole bench with its real journal, tasks and threads, on a disk in memory. The rules that
//! need none of those are tested in `fabric-node-core`, on virtual time.

mod crashes;
mod damage;
#[path = "../core/src/tests/fixtures.rs"]
#[allow(dead_code, reason = "the core's tests use the rest")]
mod fixtures;
mod full_disk;
mod instrument;
mod operations;
mod order;
pub mod rig;
mod stops;
mod subscriptions;

use fabric_node_core::Rules;
