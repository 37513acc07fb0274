//! A running member, put together from its parts.
//!
//! `endpoint` serves callers and `service` serves benches and other members. Both only pass each
//! call to the handler of its area. A handler holds the parts that it needs, and none refers back
//! to the whole. `benches` and `plans` are the runtimes of the core's two state machines. The
//! handlers for sessions, permits, leases and plans are in `fabric-control-methods`.

mod access;
mod admissions;
mod alarms;
pub mod api_certificate;
mod archive;
mod artifacts;
mod backup;
mod benches;
mod chains;
mod collector;
mod configuration;
mod copier;
mod custody;
mod cuts;
mod departures;
mod dismissal;
mod endpoint;
mod export;
mod gauges;
mod history;
mod misspelt;
mod notices;
mod notifier;
mod pages;
mod people;
mod plans;
mod quotas;
mod receivers;
mod recorder;
mod repair;
mod rotation;
mod router;
mod scrub;
mod search;
mod service;
mod sign_ins;
mod spares;
mod stamps;
mod status;
mod tasks;
mod transfers;
mod versions;
mod withdrawal;

use std::sync::Arc;
use std::time::Duration;

use fabric_config::HistoryLimits;
use fabric_control_methods::approvals::Approvals;
use fabric_control_methods::leases::Leases;
use fabric_control_methods::orders::Orders;
use fabric_control_methods::plans::{Decisions, Plans};
use fabric_control_methods::runtime::Runtime;
use fabric_control_methods::sessions::Sessions;
use fabric_oidc::Provider;
use fabric_trust::Identity;
use tokio_util::sync::CancellationToken;

use self::access::Rights;
use self::admissions::Admissions;
use self::archive::Archive;
use self::artifacts::Artifacts;
use self::backup::Backups;
use self::benches::Benches;
use self::chains::Chains;
use self::collector::Collector;
use self::configuration::Configuration;
use self::custody::Custody;
use self::cuts::Cuts;
use self::departures::Departures;
use self::dismissal::await_dismissal;
use self::endpoint::{Api, Handlers};
use self::export::Exports;
pub use self::gauges::MemberGauges;
use self::history::{Histories, Keeper};
use self::notices::Notices;
use self::notifier::keep_notifying;
use self::people::People;
use self::plans::{PlanLeader, Preflights};
use self::quotas::Quotas;
use self::receivers::Receivers;
use self::repair::Repair;
use self::rotation::Rotations;
use self::router::Router;
use self::scrub::{FileScrub, keep_scrubbing_databases};
use self::search::{Searches, Tables};
use self::service::LinkService;
use self::sign_ins::SignIns;
use self::spares::Spares;
use self::tasks::Tasks;
use self::transfers::Transfers;
use self::versions::report_own_version;
use self::withdrawal::Withdrawals;
use crate::cluster::Cluster;
use crate::keys::Keys;
use crate::search::Search;
use crate::store::{FileChecks, FileStore, LogStore, StoreError};

pub struct Member {
    pub cluster: Arc<Cluster>,
    pub identity: Identity,
    pub tasks: Tasks,
    pub benches: Benches,
    pub api: Arc<Api>,
    pub service: Arc<LinkService>,
    notices: Arc<Notices>,
    repair: Repair,
}

/// Why a member cannot go on under its present identity.
#[derive(Debug, PartialEq)]
pub enum Departure {
    Dismissed(String),
    /// It must start again, which gives it its new identity.
    Readmitted,
}

impl Member {
    #[allow(clippy::too_many_arguments, reason = "this is where the parts meet")]
    pub fn start(
        keys: &Arc<Keys>,
        cluster: Cluster,
        log: LogStore,
        file_store: &FileStore,
        search: &Search,
        history_limits: HistoryLimits,
        provider: Option<Provider>,
        shutdown: CancellationToken,
    ) -> Result<Self, StoreError> {
        let cluster = &Arc::new(cluster);
        let identity = keys.identity.clone();
        let tasks = Tasks::new(shutdown);
        let benches = &Benches::start(cluster.clone(), log.clone(), tasks.clone())?;
        let notices = &Arc::new(Notices::resume(cluster, file_store));
        let checks = FileChecks::new(&cluster.record, file_store, identity.ca_pem());
        let transfers = &Transfers::new(cluster, file_store, &checks);
        let rotations = &Rotations::new(cluster, benches, keys);
        let artifacts = &Arc::new(Artifacts::new(cluster, benches, transfers, file_store));
        let collector = &Collector::new(cluster, benches, notices);
        let keeper = Keeper::new(
            cluster,
            benches,
            transfers,
            file_store,
            &checks,
            history_limits,
        );
        let keeper = &Arc::new(keeper);
        let histories = &Histories::new(cluster, benches, collector, &checks, keeper);
        let cuts = &Arc::new(Cuts::new(cluster, benches));
        let runtime = &Runtime {
            cluster: cluster.clone(),
            benches: Arc::new(benches.clone()),
            notices: notices.clone(),
        };
        let approvals = &Approvals::new(runtime);
        let admissions = &Admissions::new(cluster, keys, approvals);
        let orders = &Orders::new(runtime);
        let leases = &Leases::new(runtime);
        let withdrawals = &Withdrawals::new(cluster, benches, leases);
        let router = &Arc::new(Router::new(
            cluster,
            benches,
            cuts,
            artifacts,
            histories,
            withdrawals,
        ));

        let searches = Searches::new(cluster, collector, notices, search);
        let rights = Rights::new(cluster, orders, withdrawals, approvals);
        let sign_ins = provider.map(|it| SignIns::start(it, cluster, runtime, &rights, &tasks));
        let handlers = Handlers {
            admissions: admissions.clone(),
            approvals: approvals.clone(),
            configuration: Configuration::new(cluster, approvals, sign_ins.is_some()),
            custody: Custody::new(cluster, orders),
            // A decision makes a receipt at the bench, which the router sees to the record.
            decisions: Decisions::new(&Runtime {
                benches: router.clone(),
                ..runtime.clone()
            }),
            departures: Departures::new(
                cluster, benches, collector, artifacts, transfers, histories,
            ),
            exports: Exports::new(cluster, benches, collector, &identity),
            histories: histories.clone(),
            leases: leases.clone(),
            people: People::new(cluster, identity.ca()),
            plans: Plans::new(runtime),
            preflight: Preflights::new(cluster, benches),
            quotas: Quotas::new(cluster),
            receivers: Receivers::new(cluster),
            rights,
            rotations: rotations.clone(),
            tables: Tables::new(&searches, histories),
            searches,
            sessions: Sessions::new(runtime),
        };
        let api = Arc::new(Api {
            cluster: cluster.clone(),
            identity: identity.clone(),
            benches: benches.clone(),
            router: router.clone(),
            notices: notices.clone(),
            backups: Backups::new(cluster, collector, artifacts, histories, keys, file_store),
            sign_ins,
            handlers,
        });
        let service = Arc::new(LinkService {
            cluster: cluster.clone(),
            tasks: tasks.clone(),
            benches: benches.clone(),
            admissions: admissions.clone(),
            rotations: rotations.clone(),
            chains: Chains::new(cluster, benches, collector, identity.ca()),
            transfers: transfers.clone(),
            withdrawals: withdrawals.clone(),
            #[cfg(test)]
            deaf_to: Default::default(),
        });

        tasks.spawn_on(cluster, |it| async move { it.keep_lease().await });
        tasks.spawn_on(cluster, |it| async move { it.keep_synced().await });
        tasks.spawn_on(cluster, |it| async move { it.keep_comparing_heads().await });
        tasks.spawn_on(
            cluster,
            |it| async move { it.keep_comparing_clocks().await },
        );
        tasks.spawn_on(cluster, |it| async move { it.keep_compact().await });
        tasks.spawn_on(cluster, |it| async move { it.reconcile_membership().await });
        tasks.spawn_on(
            cluster,
            |it| async move { it.keep_asking_conditions().await },
        );
        tasks.spawn_on(cluster, |it| async move { it.watch_for_damage().await });
        tasks.spawn(keep_scrubbing_databases(cluster.health.clone()));
        let scrub = FileScrub {
            cluster: cluster.clone(),
            file_store: file_store.clone(),
            checks,
        };
        tasks.spawn(scrub.keep_scrubbing());
        let spares = Spares {
            cluster: cluster.clone(),
            keys: keys.clone(),
            folder: file_store.folder().to_owned(),
        };
        tasks.spawn_to_end(spares.keep_fresh(tasks.clone()));
        tasks.spawn(report_own_version(cluster.clone(), identity.clone()));
        tasks.spawn(rotations.clone().keep_certified());
        tasks.spawn(notices.clone().keep_recording());
        tasks.spawn(notices.clone().keep_stored());
        tasks.spawn(keep_notifying(cluster.clone(), benches.clone()));
        tasks.spawn(artifacts.clone().keep_copying());
        tasks.spawn(keeper.clone().keep_copying());
        tasks.spawn(keeper.clone().keep_scrubbing());
        tasks.spawn(withdrawals.clone().keep_withdrawing());
        tasks.spawn(Archive::new(cluster, transfers, &identity, file_store).keep_archiving());
        tasks.spawn(Arc::new(PlanLeader::new(cluster, benches, cuts, api.clone())).run());
        let repair = Repair {
            cluster: cluster.clone(),
            keys: keys.clone(),
            log,
            folder: file_store.folder().to_owned(),
        };
        Ok(Self {
            repair,
            cluster: cluster.clone(),
            identity,
            tasks,
            benches: benches.clone(),
            api,
            service,
            notices: notices.clone(),
        })
    }

    /// Waits until this member has lost its place, or has been given a new one. A repair that
    /// becomes necessary begins after `repair_pause`.
    pub async fn departure(&self, repair_pause: Duration) -> Departure {
        let has_new_key = || self.repair.has_begun();
        tokio::select! {
            why = await_dismissal(&self.cluster, &self.identity, has_new_key) => {
                Departure::Dismissed(why)
            }
            repaired = self.repair.until_readmitted(repair_pause) => {
                repaired.map_or_else(Departure::Dismissed, |()| Departure::Readmitted)
            }
        }
    }

    /// Commits what only this process holds: the refusals that are still being counted, and the
    /// receipts that it has given and their benches have not shipped.
    pub async fn record_before_exit(&self) {
        if let Some(sign_ins) = &self.api.sign_ins {
            sign_ins.finish().await;
        }
        let ((), tails) = tokio::join!(
            self.notices.record_before_exit(),
            self.benches.record_tails()
        );
        if let Err(error) = tails {
            tracing::warn!(%error, "some receipts are left for their benches to ship");
        }
    }

    /// Ends the member's tasks and raft, and waits for them.
    pub async fn finish(&self) {
        self.tasks.finish().await;
        if let Err(error) = self.cluster.raft.shutdown().await {
            tracing::error!(%error, "raft did not end cleanly");
        }
        self.cluster.sync().await;
    }
}
