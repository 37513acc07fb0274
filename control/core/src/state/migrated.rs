//! Entries that release 0.1.0 wrote leave the state as that release did.
//!
//! A member that was behind at the upgrade, or that joins later, applies them with this build. It
//! must end up like the members that applied them before the upgrade.

use std::sync::Arc;

use fabric_access::session::Session;

use super::{Effects, RowKey, State};

impl State {
    /// Clears what that release did not keep. Its entries come before all others in the log, so
    /// only the one that was just applied can have set any of it.
    pub(super) fn clear_later_additions(&mut self, effects: &mut Effects) {
        for key in effects.changed.clone() {
            match key {
                RowKey::Access => Arc::make_mut(&mut self.access).rights_version = 0,
                RowKey::Cuts => self.cuts = Arc::default(),
                RowKey::Bench(name) => {
                    self.alter_bench(&name, effects, |bench| bench.ended_leases.clear());
                }
                _ => {}
            }
        }
        if self.sessions.iter().any(|it| it.abandoned.is_some()) {
            let sessions = self.sessions.iter().map(|session| Session {
                abandoned: None,
                ..Session::clone(session)
            });
            self.sessions = Arc::new(sessions.collect());
        }
    }
}
