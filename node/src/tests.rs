//! A whole bench on a disk in memory, judged by what reaches its instrument.

mod crashes;
mod full_disk;
mod instrument;
mod latches;
mod limits;
mod operations;
mod order;
mod orders;
mod owners;
mod permits;
mod renaming;
mod retries;
pub mod rig;
mod stops;
mod subscriptions;
mod switching_off;
mod trips;
mod unknowns;
