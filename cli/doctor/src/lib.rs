//! The checks of `labfabric doctor`. They change nothing, and take no port, lock or serial line
//! from a process that is running.

mod certificates;
mod clocks;
mod disks;
mod finding;
mod outputs;
mod ports;
mod process;
mod quorum;
mod reach;
mod serial;

use std::path::Path;

use fabric_facade::client::Client;
use fabric_schemas::{MhsError, Timestamp};

pub use self::finding::{Check, Finding, Level};
use self::process::Process;
use self::quorum::ClusterView;

/// How the user said to reach the facility.
pub trait Connector {
    type Error: From<MhsError>;

    /// The addresses that the user named, or else the default one.
    fn urls(&self) -> Vec<String>;

    fn has_named_urls(&self) -> bool;

    /// A client of one address, with the user's token and CA.
    fn client_at(&self, url: &str) -> Result<Client, Self::Error>;
}

/// Checks the facility and, given its configuration file, one member or bench on this machine.
pub async fn examine<C: Connector>(
    config: Option<&Path>,
    connector: &C,
) -> Result<Vec<Finding>, C::Error> {
    let mut findings = match config.map(Process::load) {
        None => examine_facility(connector).await?,
        Some(Ok(process)) => examine_process(&process, connector).await?,
        Some(Err(mistake)) => {
            vec![Check::Config.problem(mistake, "Correct the file, and run doctor again.")]
        }
    };
    findings.sort_by_key(|finding| finding.check);
    Ok(findings)
}

async fn examine_facility<C: Connector>(connector: &C) -> Result<Vec<Finding>, C::Error> {
    let cluster = ClusterView::from_urls(connector, &connector.urls(), None).await?;
    Ok([vec![clocks::check(None, cluster.time)], cluster.findings].concat())
}

async fn examine_process<C: Connector>(
    process: &Process,
    connector: &C,
) -> Result<Vec<Finding>, C::Error> {
    let (is_running, mut findings) = ports::check(process).await;
    let cluster = match connector.has_named_urls() {
        true => ClusterView::from_urls(connector, &connector.urls(), Some(process)).await?,
        false => ClusterView::from_process(connector, process, is_running).await?,
    };
    let now = cluster
        .time
        .map_or_else(Timestamp::now, |time| time.facility);
    findings.push(process.check_config());
    findings.extend(certificates::check(process, now));
    findings.push(clocks::check(process.identity(), cluster.time));
    findings.extend(disks::check(process.data_dir()));
    findings.extend(reach::check(process, is_running, &cluster.online).await);
    findings.extend(process.bench().into_iter().flat_map(serial::check));
    findings.extend(cluster.findings);
    Ok(findings)
}
