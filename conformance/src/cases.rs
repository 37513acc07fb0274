//! The tests. [`fabric_conformance_report::cases`] names each, and gives its level.

mod commands;
mod declared;
mod envelope;
mod events;
mod evidence;
mod faults;
mod protocol;
mod reading;
mod reproducing;
mod sessions;
mod stops;

use crate::Suite;
use crate::verdict::{Outcome, blocked};

pub async fn run(id: &str, suite: &Suite<'_>) -> Outcome {
    match id {
        "TCAP-001" => declared::manifests(suite).await,
        "CAP-008" => declared::classes(suite).await,
        "FID-010" => declared::fidelity(suite).await,
        "TPROTO-901" => protocol::observing_methods(suite).await,
        "PROTO-001" => protocol::strict_json(suite).await,
        "PROTO-002" => protocol::envelope(suite).await,
        "PROTO-004" => protocol::ids(suite).await,
        "PROTO-005" => protocol::notifications(suite).await,
        "PROTO-007" => protocol::batches(suite).await,
        "PROTO-010" => protocol::deadlines(suite).await,
        "PROTO-013" => protocol::versions(suite).await,
        "PROTO-017" => protocol::unknown_method(suite).await,
        "PROTO-043" => protocol::limits(suite).await,
        "PROTO-019" => declared::directory(suite).await,
        "PROTO-022" => declared::schemas(suite).await,
        "MODE-004" => declared::modes(suite).await,
        "CON-002" => declared::report(suite).await,
        "PROTO-023" => reading::state(suite).await,
        "TPT-020" => reading::latency(suite).await,
        "MODE-002" => sessions::mode(suite).await,
        "EVT-001" => events::subscription(suite).await,
        "EVT-005" => events::delivery(suite).await,
        "EVT-009" => events::limit(suite).await,
        "TPROTO-902" => protocol::acting_methods(suite).await,
        "SESS-001" => sessions::nothing_granted(suite).await,
        "SESS-006" => sessions::closing(suite).await,
        "SESS-008" => sessions::least_privilege(suite).await,
        "SESS-004" => sessions::expiry(suite).await,
        "OP-001" => commands::receipt(suite).await,
        "OP-003" => commands::replay(suite).await,
        "OP-004" => commands::reuse(suite).await,
        "OP-005" => commands::stale_revision(suite).await,
        "OP-007" => commands::revisions(suite).await,
        "PROTO-027" => commands::invalid_input(suite).await,
        "PROTO-025" => commands::unwritable(suite).await,
        "OP-011" => commands::cancel(suite).await,
        "OP-013" => faults::lost_reply(suite).await,
        "EVT-006" => events::backpressure(suite).await,
        "EVT-008" => events::gaps(suite).await,
        "TADPT-001" => faults::damaged_reads(suite).await,
        "TADPT-002" => faults::damaged_commands(suite).await,
        "TPROTO-903" => protocol::governing_methods(suite).await,
        "SAFE-050" => declared::disclosure(suite).await,
        "SAFE-001" => declared::safety_status(suite).await,
        "SAFE-045" => declared::independent_stop(suite).await,
        "SAFE-014" => envelope::limits(suite).await,
        "SAFE-030" => envelope::no_permit(suite).await,
        "SAFE-031" => envelope::permit(suite).await,
        "SAFE-011" => envelope::open_interlock(suite).await,
        "SAFE-012" => envelope::unknown_interlock(suite).await,
        "MODE-005" => envelope::replay_device(suite).await,
        "SAFE-040" => stops::latch(suite).await,
        "SAFE-041" => stops::reset_with_open_interlock(suite).await,
        "SAFE-042" => stops::nothing_resumes(suite).await,
        "SAFE-043" => stops::idle_reset(suite).await,
        "TADPT-003" => faults::unconfirmed_stop(suite).await,
        "EVID-001" => evidence::chain(suite).await,
        "EVID-010" => evidence::tampering(suite).await,
        "EVID-018" => evidence::retention(suite).await,
        "PROTO-035" => reproducing::snapshots(suite).await,
        "FID-025" => reproducing::determinism(suite).await,
        "SAFE-048" => stops::terminal(suite).await,
        _ => Err(blocked("this build has no such test")),
    }
}
