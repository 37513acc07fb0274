//! Catching up with the leader, and the authority that doing so confers.
//!
//! To catch up, a member asks the leader, which has a quorum acknowledge it and names its commit
//! index; the member then applies up to there. Its lease counts from the moment that it *asked*,
//! on its own monotonic clock, so no delay in a socket or a paused process can stretch it.

use std::time::Duration;

use fabric_schemas::{Code, MhsError};
use openraft::async_runtime::WatchReceiver;
use openraft::{LinearizerOption, ReadPolicy};
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, backoff, no_quorum};
use crate::peer::{self, Confirmed, Request};

pub const AUTHORITY_LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const ROUND_WITHIN: Duration = Duration::from_secs(3);

impl Cluster {
    pub fn authority(&self) -> Result<(), MhsError> {
        self.check_copy()?;
        if self
            .caught_up
            .borrow()
            .is_some_and(|at| at.elapsed() < AUTHORITY_LEASE)
        {
            return Ok(());
        }
        self.running()?;
        Err(no_quorum())
    }

    /// Waits until this member's copy holds everything that was committed before the call.
    /// Callers share one round with the leader, however many they are.
    pub async fn catch_up(&self, within: Duration) -> Result<(), MhsError> {
        self.check_copy()?;
        let (asked, mut caught_up) = (Instant::now(), self.caught_up.subscribe());
        self.catch_up_wanted.notify_one();
        let waited = timeout(within, caught_up.wait_for(|at| *at >= Some(asked))).await;
        waited.map(drop).map_err(|_| no_quorum())?;
        self.check_copy()
    }

    /// Renews the lease for as long as raft runs. A failed disk ends raft, and so does an entry that
    /// this version does not understand. The process stays up, because it can still stop instruments.
    pub async fn keep_lease(&self) {
        let mut had_authority = false;
        let mut backoff = backoff();
        let failure = loop {
            if let Err(failure) = self.running() {
                break failure;
            }
            let asked = Instant::now();
            if self.round(asked + ROUND_WITHIN).await.is_ok() {
                self.caught_up.send_replace(Some(asked));
                backoff.reset();
                let _ = timeout(RENEW_EVERY, self.catch_up_wanted.notified()).await;
            } else {
                sleep(backoff.next_delay()).await;
            }
            match (had_authority, self.authority().is_ok()) {
                (false, true) => tracing::info!("in touch with a quorum; taking commands"),
                (true, false) => tracing::warn!("no quorum; serving only reads and stops"),
                _ => continue,
            }
            had_authority = !had_authority;
        };
        // The lease ends at once. The others still see this member as linked, and would take its
        // silence after a write to mean that it has applied the write.
        self.caught_up.send_replace(None);
        match self.check_copy() {
            Ok(()) => tracing::error!("{}", failure.message),
            // It left raft on purpose, and may yet repair itself without an operator's restart.
            Err(fault) => tracing::warn!("this member has stopped voting: {}", fault.message),
        }
    }

    async fn round(&self, deadline: Instant) -> Result<(), MhsError> {
        let asking = self.with_leader(async |leader| {
            if leader == self.name {
                return self.confirm().await;
            }
            peer::ask(&self.peers, &leader, &Request::Confirm, ROUND_WITHIN).await
        });
        let Confirmed {
            index,
            leader_time,
            is_time_agreed,
        } = asking.await?;
        let applied = self.until(deadline, |view| view.applied >= index).await;
        applied.then_some(()).ok_or_else(no_quorum)?;
        // Only now: if the time has been set back, the state's expiries have moved with it.
        self.follow_time(leader_time, is_time_agreed);
        Ok(())
    }

    /// The leader's side of a catch-up.
    pub async fn confirm(&self) -> Result<Confirmed, MhsError> {
        let fresh_quorum =
            LinearizerOption::from(ReadPolicy::ReadIndex).with_wait_timeout(ROUND_WITHIN);
        // The outer deadline also covers a leader that is stuck in a write to its disk.
        let read = timeout(ROUND_WITHIN, self.raft.get_read_linearizer(fresh_quorum));
        let Ok(Ok(read)) = read.await else {
            return Err(no_quorum());
        };
        let (leader_time, is_time_agreed) = self.lead_time().await;
        Ok(Confirmed {
            index: read.read_log_id().index(),
            leader_time,
            is_time_agreed,
        })
    }

    fn running(&self) -> Result<(), MhsError> {
        let running = self.raft.metrics().borrow_watched().running_state.clone();
        running.map_err(|cause| {
            let message = format!("this member has left the cluster until it restarts: {cause}");
            let error = MhsError::new(Code::Unavailable, message).reason("raft_ended");
            error.remedy("Use another member. Repair this one's disk or upgrade it, as the cause says, and restart it.")
        })
    }
}
