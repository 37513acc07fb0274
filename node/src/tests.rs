//! A whole bench on a disk in memory, judged by what reaches its instrument.

mod crashes;
mod instrument;
mod limits;
mod operations;
mod order;
mod orders;
mod permits;
mod retries;
pub mod rig;
mod stops;
mod subscriptions;
mod unknowns;
