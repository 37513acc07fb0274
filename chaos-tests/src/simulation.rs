//! The real cores of benches and members, on virtual time. One seed always gives one history.
//!
//! The callers, the faults and the checker are those of a run with real processes. What the cores
//! stand on is modelled here, and each layer uses only those above it:
//!
//! | Module | Models |
//! |---|---|
//! | `executor` | Time, scheduling, and processes that freeze or die at any step |
//! | `network`, `world` | Connections, machines and their clocks |
//! | `disk`, `instrument`, `bench` | What a bench's core runs on |
//! | `store`, `log`, `cluster`, `member`, `uplink`, `lineage` | Raft, and what members and benches say to each other |
//! | `runtime`, `received`, `local`, `api`, `leader` | The endpoints, and what runs plans through them |
//! | `founding`, `runbook`, `export`, `facility` | A whole facility, as a trial's testbed |

mod api;
mod bench;
mod cluster;
mod disk;
mod executor;
mod export;
mod facility;
mod founding;
mod instrument;
mod leader;
mod lineage;
mod local;
mod log;
mod member;
mod network;
mod received;
mod runbook;
mod runtime;
mod store;
mod uplink;
mod world;

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::Digest;
use fastrand::Rng;

use self::facility::Simulated;
use self::world::World;
use crate::check::Observed;
use crate::facility::Size;
use crate::schedule::pick;
use crate::testbed::{Testbed, persist};
use crate::timeline;
use crate::trial::Trial;

/// The seed also chooses the facility's size, and how busy its callers are.
pub fn run(seed: u64, duration: Duration) -> anyhow::Result<Observed> {
    let mut rng = Rng::with_seed(seed);
    let size = Size {
        members: pick(&mut rng, &[1, 3, 3]),
        benches: rng.u8(2..=3),
    };
    let job_every = Duration::from_millis(pick(&mut rng, &[10, 25, 60, 150]));
    let world = World::new(size, rng);
    #[expect(
        clippy::arc_with_non_send_sync,
        reason = "real trials share theirs among threads"
    )]
    let facility = Arc::new(Simulated::start(&world, job_every)?);
    world.block_on(async {
        persist(&*facility, || facility.whole()).await?;
        let trial = Trial::on(facility.clone(), world.history.clone(), world.id_source()).await?;
        Ok(trial.run(seed, duration).await)
    })
}

/// Of every call, answer, fault and actuation with its time, and of every receipt in the record.
pub fn digest(observed: &Observed) -> Digest {
    let exports = observed
        .evidence
        .iter()
        .flat_map(|(exports, _)| exports.values());
    let heads: Vec<_> = exports
        .filter_map(|pages| Some(pages.last()?.head_digest))
        .collect();
    Digest::of_json(&(timeline::text(observed), heads))
}
