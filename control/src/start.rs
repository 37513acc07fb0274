//! Opens a member's data folder, joining first if need be, and serves until told to stop.

use std::net::SocketAddr;
use std::sync::Arc;

use fabric_config::ControlConfig;
use fabric_link::{FacilityClock, Peers};
use fabric_proto::Role;
use fabric_server::{ServeOptions, Tls};
use fabric_trust::{Authority, Identity, JoinToken};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::ControlError;
use crate::cluster::Cluster;
use crate::member::{Member, MemberGauges};
use crate::search::{Keeper, Search};
use crate::store::{Store, blocking};

/// Whether a member that has joined still has all its files. It opens no store and no port.
pub fn check(config: &ControlConfig) -> Result<(), ControlError> {
    let folder = &config.data_dir;
    match Enrolment::of(config, None) {
        Err(ControlError::NotJoined(_)) => Ok(()),
        Err(error) => Err(error),
        Ok(_) if Authority::load(folder)?.is_some() => Ok(()),
        Ok(_) => Err(ControlError::LostIdentity(folder.clone())),
    }
}

/// Runs a member until `shutdown` is cancelled. Only a member that has not joined uses `token`.
pub async fn run(
    config: ControlConfig,
    token: Option<JoinToken>,
    shutdown: CancellationToken,
) -> Result<(), ControlError> {
    // Links and raft outlast the API, whose last calls need them.
    let running = CancellationToken::new();
    let _ends_with_us = running.clone().drop_guard();
    let starting = shutdown.run_until_cancelled(start(&config, token, &running));
    let Some((member, api)) = starting.await.transpose()? else {
        return Ok(());
    };
    let options = ServeOptions {
        tls: config.api.tls.map(|tls| Tls {
            certificate_pem: tls.certificate_pem,
            key_pem: tls.key_pem,
        }),
        allowed_hosts: config.api.allowed_hosts,
        allowed_origins: config.api.allowed_origins,
    };
    let certificate = options.tls.as_ref().and_then(|tls| tls.certificate().ok());
    let gauges = Arc::new(MemberGauges {
        cluster: member.cluster.clone(),
        benches: member.benches.clone(),
        identity: member.identity.clone(),
        folder: config.data_dir,
        api_expires_at: certificate.map(|it| it.expires_at),
    });
    fabric_telemetry::metrics::watch(Arc::<MemberGauges>::downgrade(&gauges));
    let closing = shutdown.child_token();
    let serving = async {
        let _closes = closing.clone().drop_guard();
        fabric_server::serve(member.api.clone(), api, options, closing.clone()).await
    };
    let dismissal = async {
        let _closes = closing.clone().drop_guard();
        closing.run_until_cancelled(member.dismissal()).await
    };
    let (served, dismissal) = tokio::join!(serving, dismissal);
    member.record_last_notices().await;
    member.cluster.resign().await;
    member.finish().await;
    served?;
    dismissal.map_or(Ok(()), |why| Err(ControlError::Dismissed(why)))
}

/// Starts everything but the API, whose socket it returns.
pub(crate) async fn start(
    config: &ControlConfig,
    token: Option<JoinToken>,
    shutdown: &CancellationToken,
) -> Result<(Member, TcpListener), ControlError> {
    let folder = &config.data_dir;
    let enrolment = Enrolment::of(config, token)?;
    let store = {
        let folder = folder.clone();
        blocking(move || Store::open(&folder))
    };
    let store = store.await.map_err(ControlError::in_folder(folder))?;
    // The ports are bound before joining, so that one which is in use does not waste the token.
    let api = listen(config.api.listen).await?;
    let links = listen(config.link_listen).await?;

    let identity = match enrolment {
        Enrolment::Joined(identity) => *identity,
        Enrolment::Invited(token) => {
            let vote = store.log.vote().map_err(ControlError::in_folder(folder))?;
            if vote.is_some() {
                return Err(ControlError::LostIdentity(folder.clone()));
            }
            fabric_link::join(folder, &token, &config.discovery, shutdown).await?
        }
    };
    let authority = Authority::load(folder)?;
    let authority = authority.ok_or_else(|| ControlError::LostIdentity(folder.clone()))?;

    let stored_time = store.machine.views().borrow().state.time;
    let clock = FacilityClock::new(stored_time.max(identity.issued_at()));
    let authority = authority.in_generation(identity.generation());
    let saving = identity.keep_saved(folder);
    let address = links.local_addr().map_err(|cause| ControlError::Listen {
        address: config.link_listen,
        cause,
    })?;
    let peers = Peers::start(
        identity.clone(),
        clock.clone(),
        config.discovery.clone(),
        address,
        config.advertise.clone(),
        shutdown.clone(),
    )?;
    let (log, file_store) = (store.log.clone(), store.file_store.clone());
    let machine = store.machine.clone();
    let cluster = Cluster::start(&identity, store, peers.clone(), clock).await?;
    let search = Search::default();
    let member = Member::start(
        identity,
        &authority,
        cluster,
        log,
        &file_store,
        &search,
        shutdown.clone(),
    );
    let member = member.map_err(ControlError::in_folder(folder))?;
    member.tasks.spawn(saving);
    let keeper = Keeper::new(search, machine, folder);
    member.tasks.spawn_to_end(keeper.run(shutdown.clone()));
    member.tasks.spawn_to_end(fabric_link::serve_member(
        links,
        peers,
        authority,
        member.service.clone(),
    ));
    tracing::info!(member = %member.cluster.name, links = %address, "the control member has started");
    Ok((member, api))
}

enum Enrolment {
    Joined(Box<Identity>),
    Invited(Box<JoinToken>),
}

impl Enrolment {
    /// The databases are made before the identity, so an identity without them means a loss.
    fn of(config: &ControlConfig, token: Option<JoinToken>) -> Result<Self, ControlError> {
        let folder = &config.data_dir;
        match (Identity::load(folder)?, token) {
            (Some(identity), _) if identity.role() != Role::Control => {
                let (what, name) = ("data folder", identity.name().clone());
                Err(ControlError::NotAMember { what, name })
            }
            (Some(identity), _) => match Store::missing_file(folder) {
                None => Ok(Self::Joined(Box::new(identity))),
                Some(missing) => {
                    let name = identity.name().clone();
                    Err(ControlError::LostData { name, missing })
                }
            },
            (None, Some(token)) if token.role != Role::Control => {
                let (what, name) = ("join token", token.name);
                Err(ControlError::NotAMember { what, name })
            }
            (None, Some(token)) => Ok(Self::Invited(Box::new(token))),
            (None, None) => Err(ControlError::NotJoined(folder.clone())),
        }
    }
}

async fn listen(address: SocketAddr) -> Result<TcpListener, ControlError> {
    let bound = TcpListener::bind(address).await;
    bound.map_err(|cause| ControlError::Listen { address, cause })
}
