//! Opens a member's data folder, joining first if need be, and serves until told to stop.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fabric_config::ControlConfig;
use fabric_control_core::state::PublicKey;
use fabric_link::{FacilityClock, Peers};
use fabric_oidc::Provider;
use fabric_proto::Role;
use fabric_schemas::backoff::Backoff;
use fabric_server::{ServeOptions, ServedTls};
use fabric_trust::{Identity, JoinToken};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::ControlError;
use crate::cluster::Cluster;
use crate::keys::{Keys, load_authority};
use crate::member::api_certificate::{keep_reloading, pair_of};
use crate::member::{Departure, Member, MemberGauges};
use crate::search::{Keeper, Search};
use crate::store::{Store, blocking, recovery, spare};

/// The pause before a repair grows with each one, in case the repairs do not help.
const FIRST_REPAIR_AFTER: Duration = Duration::from_millis(500);
const LONGEST_REPAIR_AFTER: Duration = Duration::from_secs(3600);

/// Whether a member that has joined still has all its files. It opens no store and no port.
pub fn check(config: &ControlConfig) -> Result<(), ControlError> {
    let folder = &config.data_dir;
    match Enrolment::of(config, None) {
        Err(ControlError::NotJoined(_)) => Ok(()),
        Err(error) => Err(error),
        Ok(_) => {
            load_authority(folder)?;
            Store::missing_file(folder).map_or(Ok(()), |file| Err(ControlError::LostData(file)))
        }
    }
}

/// Runs a member until `shutdown` is cancelled. Only a member that has not joined uses `token`.
pub async fn run(
    config: ControlConfig,
    mut token: Option<JoinToken>,
    shutdown: CancellationToken,
) -> Result<(), ControlError> {
    let pair = config.api.tls.as_ref().map(pair_of);
    let tls = pair.as_ref().map(ServedTls::new).transpose()?;
    let mut repair_pauses = Backoff::random(FIRST_REPAIR_AFTER, LONGEST_REPAIR_AFTER);
    loop {
        match serve(
            &config,
            &tls,
            token.take(),
            &shutdown,
            repair_pauses.next_delay(),
        )
        .await?
        {
            None => return Ok(()),
            Some(Departure::Dismissed(why)) => return Err(ControlError::Dismissed(why)),
            Some(Departure::Readmitted) => {
                tracing::warn!(
                    "this member has been readmitted, and starts again without its damaged files"
                );
            }
        }
    }
}

/// Runs a member under one identity. None if it was told to shut down.
async fn serve(
    config: &ControlConfig,
    tls: &Option<ServedTls>,
    token: Option<JoinToken>,
    shutdown: &CancellationToken,
    repair_pause: Duration,
) -> Result<Option<Departure>, ControlError> {
    // Links and raft outlast the API, whose last calls need them.
    let running = CancellationToken::new();
    let _ends_with_us = running.clone().drop_guard();
    let starting = shutdown.run_until_cancelled(start(config, token, &running));
    let Some((member, api)) = starting.await.transpose()? else {
        return Ok(None);
    };
    let address = api.local_addr().map_err(|cause| ControlError::Listen {
        address: config.api.listen,
        cause,
    })?;
    let urls = config.api_urls(address.port());
    let allowed_origins = [urls.as_slice(), &config.api.allowed_origins].concat();
    let key = PublicKey::from(&member.identity.signing_key().verifying_key());
    let cluster = member.cluster.clone();
    (member.tasks).spawn(async move { cluster.publish_api_urls(key, urls).await });
    if let Some((files, served)) = config.api.tls.clone().zip(tls.clone()) {
        let reloading = keep_reloading(files, served, member.cluster.clone());
        member.tasks.spawn(reloading);
    }
    let options = ServeOptions {
        tls: tls.clone(),
        allowed_hosts: config.api.allowed_hosts.clone(),
        allowed_origins,
    };
    let gauges = Arc::new(MemberGauges {
        cluster: member.cluster.clone(),
        benches: member.benches.clone(),
        identity: member.identity.clone(),
        folder: config.data_dir.clone(),
        api_tls: tls.clone(),
    });
    fabric_telemetry::metrics::watch(Arc::<MemberGauges>::downgrade(&gauges));
    let closing = shutdown.child_token();
    let serving = async {
        let _closes = closing.clone().drop_guard();
        fabric_server::serve(member.api.clone(), api, options, closing.clone()).await
    };
    let departure = async {
        let _closes = closing.clone().drop_guard();
        closing
            .run_until_cancelled(member.departure(repair_pause))
            .await
    };
    let (served, departure) = tokio::join!(serving, departure);
    member.record_before_exit().await;
    member.cluster.resign().await;
    member.finish().await;
    served?;
    Ok(departure)
}

/// Starts everything but the API, whose socket it returns.
pub(crate) async fn start(
    config: &ControlConfig,
    token: Option<JoinToken>,
    shutdown: &CancellationToken,
) -> Result<(Member, TcpListener), ControlError> {
    let folder = &config.data_dir;
    let provider = config.sign_in.clone().map(Provider::new).transpose();
    let provider = provider.map_err(|error| ControlError::Refused(error.into()))?;
    let repaired = {
        let folder = folder.clone();
        blocking(move || recovery::finish_repair(&folder))
    };
    repaired.await.map_err(ControlError::in_folder(folder))?;
    let enrolment = Enrolment::of(config, token)?;
    // The databases are made before the identity, so an identity without them means a loss.
    let open = match enrolment {
        Enrolment::Joined(_) => recovery::open_or_stand_in,
        Enrolment::Invited(_) => Store::open,
    };
    let store = {
        let folder = folder.clone();
        blocking(move || open(&folder))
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
    let keys = Arc::new(Keys::load(folder, identity.clone())?);

    let stored_time = store.machine.views().borrow().state.facility_time();
    let clock = FacilityClock::new(stored_time.max(identity.issued()));
    let saving = identity.keep_saved(folder);
    // It may have ended between saving a new issuing key and saving its certificate from that.
    keys.renew(clock.read())?;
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
        &keys,
        cluster,
        log,
        &file_store,
        &search,
        config.history,
        provider,
        shutdown.clone(),
    );
    let member = member.map_err(ControlError::in_folder(folder))?;
    member.tasks.spawn(saving);
    let keeper = Keeper::new(search, machine, folder);
    member.tasks.spawn_to_end(keeper.run(shutdown.clone()));
    member.tasks.spawn_to_end(fabric_link::serve_member(
        links,
        peers,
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
    fn of(config: &ControlConfig, token: Option<JoinToken>) -> Result<Self, ControlError> {
        let folder = &config.data_dir;
        match (spare::load_key(folder, Identity::load)?, token) {
            (Some(identity), _) if identity.role() != Role::Control => {
                let (what, name) = ("data folder", identity.name().clone());
                Err(ControlError::NotAMember { what, name })
            }
            (Some(identity), _) => Ok(Self::Joined(Box::new(identity))),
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
