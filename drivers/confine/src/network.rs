//! Which sockets a confined process may have.

use std::collections::BTreeSet;

use landlock::{AccessNet, NetPort, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr};
use landlock::{RulesetError, Scope};

/// The kernel can limit ports, but not hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// The TCP ports that it may connect to.
    pub ports: BTreeSet<u16>,
    pub any_port: bool,
    /// It may accept connections.
    pub listen: bool,
    pub udp: bool,
    pub unix: bool,
    pub can: bool,
    pub bluetooth: bool,
}

impl Network {
    pub(crate) fn has_tcp(&self) -> bool {
        self.any_port || self.listen || !self.ports.is_empty()
    }

    /// What a ruleset does not handle stays allowed.
    pub(crate) fn restrict(&self, mut ruleset: Ruleset) -> Result<Ruleset, RulesetError> {
        if !self.any_port {
            ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
        }
        if !self.listen {
            ruleset = ruleset.handle_access(AccessNet::BindTcp)?;
        }
        if !self.unix {
            ruleset = ruleset.scope(Scope::AbstractUnixSocket)?;
        }
        Ok(ruleset)
    }

    pub(crate) fn allow(
        &self,
        mut ruleset: RulesetCreated,
    ) -> Result<RulesetCreated, RulesetError> {
        for port in self.ports.iter().filter(|_| !self.any_port) {
            ruleset = ruleset.add_rule(NetPort::new(*port, AccessNet::ConnectTcp))?;
        }
        // Some clients bind to any free port before they connect. They still cannot listen on it.
        if !self.listen {
            ruleset = ruleset.add_rule(NetPort::new(0, AccessNet::BindTcp))?;
        }
        Ok(ruleset)
    }
}
