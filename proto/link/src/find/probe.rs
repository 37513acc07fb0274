//! Searches for members once, as a process would. It links to none and announces nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_config::Mdns;
use fabric_schemas::Name;
use fabric_trust::Identity;

use super::{dial, mdns};
use crate::{FacilityClock, LinkError, tls};

/// The member of this facility that answers at `address`, or why none does.
pub async fn member_at(identity: &Identity, address: &str) -> Result<Name, String> {
    let clock = FacilityClock::new(identity.issued());
    let connector = tls::connector(identity.ca().fingerprint(), None, clock);
    let found = dial(&connector.map_err(|error| error.to_string())?, address).await?;
    Ok(found.name)
}

/// The addresses that members announce within `patience`, by the name that they claim.
/// A process that has not joined has no `identity`, and hears every facility.
pub async fn announced(
    identity: Option<&Identity>,
    interfaces: Mdns,
    patience: Duration,
) -> Result<BTreeMap<Name, Vec<String>>, LinkError> {
    let ca = identity.map(|identity| identity.ca().fingerprint());
    mdns::listen_for_members(interfaces, ca, patience).await
}

/// The addresses that the process's join token named, which it dials beside its seeds.
pub fn remembered(identity: &Identity) -> &[String] {
    identity.seeds()
}
