//! The bench's side of its links: serving the members, and shipping evidence to them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ed25519_dalek::SigningKey;
use fabric_evidence::{MAX_BATCH_RECEIPTS, SealedBatch};
use fabric_fault_points::{CrashPoint, reach};
use fabric_link::{BenchService, Timing, Uplink};
use fabric_node_core::{Arrival, Event, Route};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::reply::BenchReply;
use fabric_proto::{Appended, Hello, Question, Welcome};
use fabric_schemas::backoff::Backoff;
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, MhsError};
use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::bench::Bench;
use crate::context::Context;
use crate::former::FormerJournals;
use crate::journal::Continuity;
use crate::sealing::seal;

const CHECK_SESSIONS_EVERY: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// The least time between two batches, unless many receipts or somebody waits. A batch costs
/// every member a sync and a signature's check, however few receipts it holds.
const GATHER_FOR: Duration = Duration::from_millis(100);
const FORK: &str = "fork";
const FORK_REMINDER: Duration = Duration::from_secs(60);

#[async_trait]
impl BenchService for Bench {
    fn hello(&self) -> Hello {
        let (devices, stops) = self.inspect(|core| {
            let devices = core.devices().map(|device| {
                let custody = device.ledger.standing.custody.clone();
                (device.installed.manifest.clone(), custody)
            });
            (Vec::from_iter(devices), core.uncommitted_stops())
        });
        Hello {
            version: fabric_proto::CLUSTER_VERSION,
            genesis: self.context.journal.genesis().clone(),
            manifests: devices.iter().map(|(it, _)| (**it).clone()).collect(),
            custody: (devices.into_iter())
                .map(|(manifest, custody)| (manifest.device_id.clone(), custody))
                .collect(),
            run: self.context.run,
            is_untold: *self.context.untold.borrow(),
            stops,
        }
    }

    /// The link need only wait for the latches, which are set before anything is awaited.
    async fn welcome(&self, welcome: Welcome) {
        if welcome.is_retired {
            self.fork();
        }
        self.submit(Event::Welcome {
            stops: welcome.stops,
            committed: welcome.committed,
        });
    }

    async fn call(
        &self,
        call: BenchCall,
        origin: Origin,
        timing: Timing,
    ) -> Result<BenchReply, MhsError> {
        let token = origin.token_id.filter(|_| !call.is_stop());
        let check_token =
            || (token.iter()).try_for_each(|it| self.inspect(|core| core.check_token(it)));
        check_token()?;
        let may_actuate = call.may_actuate();
        let arrival = Arrival {
            route: Route::Cluster,
            at_facility: origin.arrived,
            sent: timing.sent.into(),
            deadline: timing.deadline.into(),
        };
        let is_awaited = match &call {
            BenchCall::Command(command) => command.clearance.awaits_quorum,
            BenchCall::OrderAlarm { .. } => true,
            other => other.gives_receipt(),
        };
        let answer = Bench::call(self, call, arrival).await;
        if is_awaited {
            self.context.ship_now.notify_one();
        }
        // A poll for events can outlast its token. What has acted is answered all the same.
        if !may_actuate {
            check_token()?;
        }
        answer
    }

    async fn stop(&self, order: StopOrder) -> Vec<DeviceStop> {
        let stopped = self.stop_with_facility(order).await;
        self.context.ship_now.notify_one();
        stopped
    }

    async fn head(&self) -> Head {
        self.context.ship_now.notify_one();
        *self.context.journal.head().borrow()
    }

    fn unrecorded(&self) -> Range<u64> {
        let newest = self.context.journal.head().borrow().seq;
        match *self.context.continuity.borrow() {
            Continuity::Forked => newest..newest,
            _ if !self.context.journal.is_sound() => newest..newest,
            _ => self.context.recorded.borrow().seq.min(newest)..newest,
        }
    }

    async fn seal(&self, after: u64, key: &SigningKey) -> Result<SealedBatch, MhsError> {
        let batch = seal(&self.context.journal, after, key).await?;
        batch.ok_or_else(|| {
            let message = format!("the journal has no receipt after number {after}");
            MhsError::new(Code::Internal, message)
        })
    }
}

/// Runs until the bench shuts down.
pub async fn keep_in_touch(
    whole: Arc<Bench>,
    uplink: Uplink,
    key: SigningKey,
    former: FormerJournals,
) {
    let bench = &whole.context;
    let offered = CancellationToken::new();
    let lineage = async {
        // A new chain inherits from the record only once that has what the former journals hold.
        let mut continuity = bench.continuity.subscribe();
        let is_inheriting = || matches!(*bench.continuity.borrow(), Continuity::Inheriting(_));
        while is_inheriting() && !offered.is_cancelled() {
            offered.run_until_cancelled(continuity.changed()).await;
        }
        whole.tend_lineage(&uplink).await;
    };
    let duties = async {
        tokio::join!(
            follow_members(&whole, &uplink),
            follow_sessions(&whole, &uplink),
            tell_of_reloads(bench, &uplink),
            ship_evidence(&whole, &uplink, &key),
            former.keep_handed_over(bench, &uplink, &offered),
            lineage,
            whole.keep_inheriting(&uplink),
            whole.tend_damage(&uplink),
            bench.journal.keep_scrubbing(),
            OptionFuture::from(bench.history.as_ref().map(|it| it.keep_recording(&whole))),
        )
    };
    bench.parting.run_until_cancelled(duties).await;
}

async fn follow_members(bench: &Bench, uplink: &Uplink) {
    let mut members = uplink.members();
    loop {
        let is_linked = !members.borrow_and_update().is_empty();
        bench.set_linked(is_linked);
        if members.changed().await.is_err() {
            return;
        }
    }
}

/// Renewals and closes are pushed. Asking makes up for a push that found the bench away.
async fn follow_sessions(bench: &Bench, uplink: &Uplink) {
    loop {
        sleep(CHECK_SESSIONS_EVERY).await;
        let asked = Instant::now();
        let followed = bench.inspect(|core| core.followed_sessions(asked));
        if followed.is_empty() {
            continue;
        }
        let states = uplink.sessions(followed).await.unwrap_or_default();
        let states = states.into_iter().collect();
        bench.submit(Event::SessionStates { asked, states });
    }
}

/// The links stay as they are, so that no other device's command loses its answer.
async fn tell_of_reloads(bench: &Context, uplink: &Uplink) {
    let mut untold = bench.untold.subscribe();
    while untold.wait_for(|untold| *untold).await.is_ok() {
        if uplink.consult::<()>(&Question::Redescribe).await.is_err() {
            sleep(SLOWEST_RETRY).await;
            continue;
        }
        // Another reload may have come meanwhile.
        bench
            .untold
            .send_modify(|still| *still = untold.has_changed().unwrap_or(false));
    }
}

async fn ship_evidence(whole: &Bench, uplink: &Uplink, key: &SigningKey) {
    let bench = &whole.context;
    let mut recorded = None;
    let mut backoff = Backoff::random(FIRST_RETRY, SLOWEST_RETRY);
    let mut members = uplink.members();
    let mut linked = uplink.members();
    while linked.wait_for(|linked| !linked.is_empty()).await.is_ok() {
        if !bench.journal.is_sound() {
            bench.journal.until_sound().await;
            recorded = None;
        }
        let mut head = bench.journal.head();
        let shipped = match recorded {
            Some(recorded) => tokio::select! {
                biased;
                // A new link may be to a cluster that was restored, whose record is shorter.
                _ = members.changed() => uplink.recorded().await,
                () = head.wait_for(|head| *head != recorded).map(drop) => {
                    ship_batch(bench, uplink, key, recorded).await
                }
            },
            None => uplink.recorded().await,
        };
        recorded = shipped.as_ref().ok().copied();
        match shipped {
            Ok(head) => {
                bench.recorded.send_replace(head);
                backoff.reset();
                gather(bench, head).await;
            }
            // A gap that damage has left is no fork.
            Err(_) if !bench.journal.is_sound() => {}
            Err(error) if error.code == Code::ChainBroken => {
                if error.has_reason(FORK) {
                    whole.fork();
                }
                tracing::error!("evidence is not being shipped: {}", error.message);
                sleep(FORK_REMINDER).await;
            }
            Err(error) => {
                if !error.retryable {
                    let remedy = &error.remediation;
                    tracing::warn!(%error, remedy, "the cluster did not take this bench's evidence");
                }
                sleep(backoff.next_delay()).await;
            }
        }
    }
}

async fn gather(bench: &Context, recorded: Head) {
    let waiting = bench
        .journal
        .head()
        .borrow()
        .seq
        .saturating_sub(recorded.seq);
    if waiting < MAX_BATCH_RECEIPTS as u64 / 2 {
        let _either_way = timeout(GATHER_FOR, bench.ship_now.notified()).await;
    }
}

/// Ships one batch of the receipts beyond `recorded`, and returns the record's new end.
async fn ship_batch(
    bench: &Context,
    uplink: &Uplink,
    key: &SigningKey,
    recorded: Head,
) -> Result<Head, MhsError> {
    let batch = seal(&bench.journal, recorded.seq, key).await?;
    let batch = batch.filter(|batch| batch.after == recorded);
    let batch = batch.ok_or_else(|| forked(recorded))?;
    reach(CrashPoint::AfterSeal);
    let appended = uplink.append(batch).await?;
    reach(CrashPoint::AfterAppend);
    match appended {
        Appended::Recorded(head) | Appended::Gap(head) => Ok(head),
        Appended::Fork(head) => Err(forked(head)),
    }
}

fn forked(recorded: Head) -> MhsError {
    let message = format!(
        "the facility holds {} receipts of this bench that its journal does not continue; \
         its disk was wiped, restored or cloned",
        recorded.seq
    );
    MhsError::new(Code::ChainBroken, message).reason(FORK)
}
