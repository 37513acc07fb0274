//! While a plan runs, the leader renews its session and feeds its devices' watchdogs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fabric_proto::bench::BenchCall;
use fabric_schemas::DeviceId;
use fabric_schemas::time::millis;

use super::io::{Exchange, Io};
use super::protocol::{ApiCall, Request};
use crate::state::PlanSpec;

const RENEW_EVERY: Duration = Duration::from_secs(10);
const RENEW_AGAIN_AFTER: Duration = Duration::from_secs(1);
const MIN_FEED_EVERY: Duration = Duration::from_millis(10);
const FEED_WITHIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct KeepAlive {
    heartbeat: Exchange,
    /// With the `watchdog_ms` that each is paced for.
    feeds: BTreeMap<DeviceId, (u64, Exchange)>,
}

impl KeepAlive {
    pub fn poll(&mut self, spec: &Arc<PlanSpec>, io: &mut Io) {
        let heartbeat = || Request::CallApi(spec.clone(), ApiCall::Heartbeat);
        while let Some(renewed) = self.heartbeat.poll(io, heartbeat) {
            let pause = renewed.map_or(RENEW_AGAIN_AFTER, |_| RENEW_EVERY);
            self.heartbeat.pause(pause, io);
        }
        self.feed_watchdogs(spec, io);
    }

    /// A watchdog cannot wait for raft, so it hears from the leader directly. A leader without
    /// authority may have missed a cancel, and stays silent.
    fn feed_watchdogs(&mut self, spec: &PlanSpec, io: &mut Io) {
        let cx = io.cx;
        let session = cx.state.sessions.get(&spec.session.id);
        let remaining = session.and_then(|it| it.remaining(cx.leader_time).ok());
        let Some(remaining) = remaining.filter(|_| cx.has_authority) else {
            return self.feeds.clear();
        };
        // A bench that restarts or reloads may add or shorten a watchdog while the plan runs.
        for id in &spec.acted_on {
            let device = cx.state.directory.get(id);
            let watchdog_ms = device.and_then(|it| it.description.watchdog_ms);
            let (Some(bench), Some(watchdog_ms)) = (id.bench(), watchdog_ms) else {
                self.feeds.remove(id);
                continue;
            };
            let (paced_for, exchange) = self.feeds.entry(id.clone()).or_default();
            if *paced_for != watchdog_ms {
                *paced_for = watchdog_ms;
                *exchange = Exchange::default();
            }
            let feed = || Request::CallBench {
                bench: bench.clone(),
                call: BenchCall::SessionRenewed {
                    session_id: spec.session.id.clone(),
                    remaining_ms: millis(remaining),
                },
                deadline: cx.now + FEED_WITHIN,
            };
            // A failure needs no handling: the watchdog then takes its device to the safe state.
            while exchange.poll(io, feed).is_some() {
                let every = Duration::from_millis(watchdog_ms / 3);
                exchange.pause(every.max(MIN_FEED_EVERY), io);
            }
        }
    }
}
