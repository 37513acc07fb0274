//! A device's safety envelope: its description and the site's limits, compiled into checks.
//! Nothing here does I/O.

pub mod contract;
pub mod foreign;
pub mod instrument;
pub mod reference;
pub mod site_limits;
