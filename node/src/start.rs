//! Starting a bench: whatever can be refused is, before a join token is spent.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use fabric_config::BenchConfig;
use fabric_evidence::{Genesis, key_id};
use fabric_link::{FacilityClock, LinkError, Uplink};
use fabric_proto::Role;
use fabric_schemas::{DeviceId, EndpointId, Name, Timestamp};
use fabric_server::ServeOptions;
use fabric_trust::{Identity, JoinToken};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::bench::Bench;
use crate::context::Context;
use crate::device_setup::fit;
use crate::former::FormerJournals;
use crate::gauges::BenchGauges;
use crate::history::History;
use crate::journal::{self, Journal, Recovered, file_disk};
use crate::local::LocalEndpoint;
use crate::reload::Reloader;
use crate::uplink::keep_in_touch;
use crate::{NodeError, joining, keys};

const LOCK_FILE: &str = "lock";

/// Loads every profile and applies the site limits. It writes nothing and opens no port.
pub fn check(config: &BenchConfig) -> Result<(), NodeError> {
    let (endpoint, bench) = match Identity::load(&config.data_dir).ok().flatten() {
        Some(identity) => (identity.endpoint_id(), identity.name().clone()),
        None => presumed_identity(config),
    };
    Ok(fit(config, &endpoint, &bench).map(drop)?)
}

/// A bench that has not joined has no name yet, so its site limits are taken at their word.
fn presumed_identity(config: &BenchConfig) -> (EndpointId, Name) {
    let named = config.site_limits.devices().find_map(|key| {
        let id: DeviceId = key.parse().ok()?;
        let endpoint = key.strip_suffix(id.path())?.strip_suffix('/')?;
        endpoint.parse().ok().zip(id.bench())
    });
    named.unwrap_or_else(|| {
        (
            EndpointId::literal("mhs://facility"),
            Name::literal("bench"),
        )
    })
}

/// Runs a bench until `shutdown` is cancelled. It uses `token` unless it has joined since.
/// Each of `reloads` has it read its files again.
pub async fn run(
    config: BenchConfig,
    token: Option<JoinToken>,
    mut reloads: mpsc::Receiver<()>,
    shutdown: CancellationToken,
) -> Result<(), NodeError> {
    let folder = &config.data_dir;
    let _only_process = lock(folder)?;
    joining::finish_succession(folder)?;
    let joined = keys::load_identity(folder)?;
    let (role, facility, name) = match (&joined, &token) {
        (Some(identity), _) => (identity.role(), identity.facility(), identity.name()),
        (None, Some(token)) => (token.role, &token.facility, &token.name),
        (None, None) => return Err(NodeError::NotJoined(folder.clone())),
    };
    if role != Role::Bench {
        return Err(NodeError::NotABench(format!("the name `{name}`")));
    }
    let setups = fit(&config, &EndpointId::of(facility), name)?;
    let address = config.listen;
    let listener = TcpListener::bind(address).await;
    let listener = listener.map_err(|cause| NodeError::Listen { address, cause })?;
    let local_token = keys::local_token(folder)?;
    let identity = match joining::enrol(folder, joined, token, &config.discovery, &shutdown).await {
        Err(NodeError::Link(LinkError::Cancelled)) => return Ok(()),
        identity => identity?,
    };
    keys::check_identity(folder, &identity);

    let (journal, recovered) = open_journal(folder, &identity)?;
    let clock = FacilityClock::new(identity.issued());
    let name = identity.name().clone();
    let mut context = Context::new(name, clock.clone(), journal, shutdown.child_token());
    context.folder = Some(folder.to_path_buf());
    context.identity = Some(identity.clone());
    context.history = Some(History::start(&config, clock.clone()));
    context.continuity.send_replace(recovered.continuity);
    let bench = Bench::start(context, recovered, setups).await;
    // The ways in outlast the devices' shutdown, so that cancelled commands are still answered.
    let doors = CancellationToken::new();
    let _close_with_us = doors.clone().drop_guard();
    let serve = async {
        tokio::spawn(
            doors
                .clone()
                .run_until_cancelled_owned(identity.keep_saved(folder)),
        );
        let checking = keys::keep_checking(folder.clone(), identity.clone());
        tokio::spawn(doors.clone().run_until_cancelled_owned(checking));
        let discovery = config.discovery.clone();
        let uplink = Uplink::start(
            identity.clone(),
            clock,
            discovery,
            bench.clone(),
            doors.clone(),
        )?;
        let gauges = BenchGauges::keep(
            bench.clone(),
            uplink.clone(),
            identity.clone(),
            folder.clone(),
        );
        tokio::spawn(doors.clone().run_until_cancelled_owned(gauges));
        let renewal = crate::opc_ua::keep_certificate(bench.clone(), folder.clone());
        tokio::spawn(doors.clone().run_until_cancelled_owned(renewal));
        let key = identity.signing_key().clone();
        let former = FormerJournals::in_folder(folder, open_journal);
        tokio::spawn(keep_in_touch(bench.clone(), uplink, key, former));
        tracing::info!(bench = %identity.name(), local = %address, "the bench has started");
        let reloader = Arc::new(Reloader {
            bench: bench.clone(),
            config: config.clone(),
        });
        let mut endpoint = LocalEndpoint::new(bench.clone(), identity, &local_token);
        endpoint.reloader = Some(reloader.clone());
        tokio::spawn(
            bench
                .context
                .shutdown
                .clone()
                .run_until_cancelled_owned(async move {
                    while reloads.recv().await.is_some() {
                        let _logged = reloader.reload().await;
                    }
                }),
        );
        Ok(fabric_server::serve(
            Arc::new(endpoint),
            listener,
            ServeOptions::default(),
            doors.clone(),
        )
        .await?)
    };
    let serve = async {
        let served: Result<(), NodeError> = serve.await;
        bench.context.shutdown.cancel();
        served
    };
    let wind_down = async {
        bench.context.shutdown.cancelled().await;
        bench.shut_down().await;
        doors.cancel();
    };
    tokio::join!(serve, wind_down).0
}

/// The journal's own lock will not do: it is released while the journal reopens.
fn lock(folder: &Path) -> Result<File, NodeError> {
    let unusable = |cause| NodeError::Folder {
        path: folder.to_owned(),
        cause,
    };
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    let file = created.and_then(|()| File::create(folder.join(LOCK_FILE)));
    let file = file.map_err(unusable)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(NodeError::FolderInUse(folder.to_owned())),
        Err(TryLockError::Error(cause)) => Err(unusable(cause)),
    }
}

/// Whether a bench holds this data folder.
pub fn is_running(folder: &Path) -> bool {
    let lock = File::open(folder.join(LOCK_FILE));
    lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn open_journal(folder: &Path, identity: &Identity) -> Result<(Journal, Recovered), NodeError> {
    let path = folder.join(journal::DATABASE);
    let own = Genesis::of_bench(
        identity.endpoint_id(),
        Timestamp::now().max(identity.issued_at()),
        identity.name().clone(),
        key_id(&identity.signing_key().verifying_key()),
    );
    let (journal, recovered) = match Journal::open(file_disk(folder), own.clone()) {
        Ok(opened) => opened,
        Err(cause) => return Err(NodeError::Journal { path, cause }),
    };
    let found = journal.genesis();
    if (&found.endpoint_id, &found.bench, &found.key_id)
        != (&own.endpoint_id, &own.bench, &own.key_id)
    {
        return Err(NodeError::ForeignJournal(path));
    }
    // A new file outlives a power cut only once the folders that name it are synced.
    for folder in [folder.to_owned(), folder.join("..")] {
        let synced = File::open(&folder).and_then(|entries| entries.sync_all());
        synced.map_err(|cause| NodeError::Folder {
            path: folder,
            cause,
        })?;
    }
    Ok((journal, recovered))
}
