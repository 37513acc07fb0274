//! A bench as a state machine. It has no socket, disk, clock, lock or thread.
//!
//! A runtime gives [`Bench::handle`] an [`Event`] and the time, and carries out the [`Action`]s
//! that come back. The result of each driver call and journal request returns as another event.
//! The real bench and the simulation both run this code, so a seed can explore every order in which
//! a command, a stop, a release and a crash can meet.
//!
//! Everything that takes time is an enum of phases with a `step` or `poll` method. It returns `None`
//! while it waits, and names the time that it waits for through [`context::Context::is_due`].
//! After each event the affected devices are stepped until nothing moves. So a phase states what it
//! waits for, and nobody has to remember to wake it.
//!
//! Each layer uses only those above it:
//!
//! | Module | Holds |
//! |---|---|
//! | `envelope` | The checks, as functions of a device's ledger, a command and what was just read |
//! | `event`, `action`, `journal`, `config`, `precheck` | The interface to the runtime |
//! | `context` | What all devices share: the time, sessions, capacity, and the actions so far |
//! | `device` | One device's parts: its record, instrument, open commands, locks and stop path |
//! | `safety` | The safe state, emergency stops, trips and owners |
//! | `work` | Whatever claims a command id: commands, resets, switch-offs and restores |
//! | `query` | Reads, statuses, and settling unknown outcomes |
//! | `monitor` | What is done unasked: start-up, interlocks, the watchdog, retries, sampling, alarms |
//! | `machine` | One device with everything that is under way on it |
//! | `bench` | All devices: routing, calls that span them, reloads and recovery |

mod action;
mod bench;
mod config;
mod context;
mod device;
mod envelope;
mod event;
mod journal;
mod machine;
mod monitor;
mod precheck;
mod query;
mod safety;
#[cfg(test)]
mod tests;
mod work;

pub use self::action::Sampled;
pub use self::action::{Action, Answer, Changes, CommandReport, DriverCall, DriverRequest, Report};
pub use self::bench::{Bench, DeviceView};
pub use self::config::{DeviceConfig, DriverId, Identity, Installed};
pub use self::context::GRACE;
pub use self::envelope::{Interlocks, Ledger, Rules, Twin};
pub use self::event::{Arrival, CallId, DriverReply, Event, HashedOutput, Now, Prepared};
pub use self::event::{Mending, Recovery};
pub use self::event::{Route, Trace};
pub use self::journal::damaged;
pub use self::journal::{Continuity, Entry, Filing, Intent, JournalReply, Query, Recorded};
pub use self::journal::{Recovered, RequestId, Write, write_failed};
pub use self::precheck::Precheck;
pub use self::query::summarise;
