//! A whole bench on virtual time, judged by what reaches its instrument.

mod alarms;
pub mod fixtures;
mod instrument;
mod kept;
mod latches;
mod limits;
mod operations;
mod orders;
mod owners;
mod permits;
mod races;
mod ramps;
mod reads;
mod recoveries;
mod reloads;
mod renaming;
mod retries;
mod rig;
mod sampling;
mod stops;
mod switching_off;
mod trips;
mod unknowns;
mod witness;
mod world;
mod writes;

use crate::Rules;
