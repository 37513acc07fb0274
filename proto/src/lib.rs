//! What benches and members say to each other. Nothing here does I/O.

pub mod bench;
pub mod orders;
pub mod rehearsal;
