//! Carries out the coordinator's actions on real links, raft and the disk.

use std::sync::Arc;
use std::time::Instant;

use fabric_control_core::coordinator::{Action, Event, HeldStop, LinkId, ProposalPurpose};
use fabric_control_core::state::bench_offline;
use fabric_link::BenchLink;
use fabric_proto::bench::Origin;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{MhsError, Name, ReceiptId};
use tokio::time::sleep_until;

use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::member::recorder::Recorder;
use crate::peer::{self, Reply, Request};
use crate::store::{LogStore, blocking};

pub(super) struct ActionRunner {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    log: LogStore,
}

impl ActionRunner {
    pub fn new(cluster: Arc<Cluster>, log: LogStore) -> Self {
        Self {
            recorder: Recorder::new(cluster.clone()),
            cluster,
            log,
        }
    }

    /// The event that answers the action. `open` is the link that it names, unless that has closed.
    pub async fn perform(&self, action: Action, open: Option<BenchLink>) -> Option<Event> {
        let open = |id: &LinkId| open.as_ref().ok_or_else(|| bench_offline(&id.bench));
        Some(match action {
            Action::Answer(..) => return None,
            Action::SetTimer(at, timer) => {
                sleep_until(at.into()).await;
                Event::Timer(timer)
            }
            Action::StopBench {
                link,
                order,
                call,
                deadline,
            } => Event::BenchStopped {
                result: async { open(&link)?.stop(&order, deadline.into()).await }.await,
                link,
                stop: order.id,
                call,
            },
            Action::CallBench {
                link,
                purpose,
                call,
                deadline,
            } => {
                let origin = Origin::unasked(Instant::now());
                let result = async {
                    // Orders, revocations and the head of the chain all come from this member's copy.
                    self.cluster.check_copy()?;
                    open(&link)?.call(&call, origin, deadline.into()).await
                };
                let result = result.await;
                Event::BenchAnswered {
                    link,
                    purpose,
                    result,
                }
            }
            Action::Probe { link, deadline } => {
                let head = async { open(&link)?.head(deadline.into()).await };
                let is_alive = head.await.is_ok();
                Event::Probed { link, is_alive }
            }
            Action::RepeatHello { link, deadline } => {
                let hello = async { open(&link)?.hello(deadline.into()).await };
                let result = hello.await.map(Box::new);
                Event::HelloRepeated { link, result }
            }
            Action::CloseLink { link, reason } => {
                open(&link).ok()?.close(&reason);
                return None;
            }
            Action::Relay {
                call,
                member,
                bench,
                order,
                deadline,
            } => {
                let request = Request::StopBench(bench.clone(), order);
                let result = self.ask(&member, &request, deadline).await;
                Event::Relayed {
                    call,
                    bench,
                    result,
                }
            }
            Action::Offer {
                member,
                stop,
                deadline,
            } => {
                let request = Request::Offer(Box::new(HeldStop::clone(&stop)));
                Event::OfferAnswered {
                    is_taken: self.ask::<()>(&member, &request, deadline).await.is_ok(),
                    id: stop.id(),
                    member,
                }
            }
            Action::Store { put, remove } => Event::Stored {
                is_durable: self.store(put, remove).await,
            },
            Action::FindHeldStop { id, stop, catch_up } => {
                let caught_up = catch_up && self.cluster.catch_up(CATCH_UP_WITHIN).await.is_ok();
                Event::HeldStopFound {
                    id,
                    caught_up,
                    result: self.recorder.find_stop(id, stop).await,
                }
            }
            Action::LookUpCheckpoint { link, checkpoint } => Event::CheckpointLookedUp {
                digest: self.cluster.digest_at(checkpoint.seq).await,
                link,
                checkpoint,
            },
            Action::SortBenchStops {
                link,
                stops,
                deadline,
            } => self.sort(link, stops, deadline).await,
            Action::Propose { purpose, proposal } => {
                let result = match purpose {
                    ProposalPurpose::Description(_) => {
                        self.cluster.write_everywhere(&proposal).await
                    }
                    _ => self.cluster.write(&proposal).await,
                };
                Event::Proposed { purpose, result }
            }
        })
    }

    async fn ask<T: TryFrom<Reply>>(
        &self,
        member: &Name,
        request: &Request,
        deadline: Instant,
    ) -> Result<T, MhsError> {
        let within = deadline.saturating_duration_since(Instant::now());
        peer::ask(&self.cluster.peers, member, request, within).await
    }

    async fn store(&self, put: Vec<Arc<HeldStop>>, remove: Vec<ReceiptId>) -> bool {
        let log = self.log.clone();
        let written = blocking(move || {
            for stop in &put {
                log.set_stop(stop.id(), Some(stop))?;
            }
            let mut remove = remove.into_iter();
            remove.try_for_each(|id| log.set_stop(id, None::<&HeldStop>))
        });
        let failed = |error: &_| tracing::error!(%error, "a facility stop could not be stored");
        written.await.inspect_err(failed).is_ok()
    }

    async fn sort(&self, link: LinkId, stops: Vec<StopOrder>, deadline: Instant) -> Event {
        if self.cluster.leader().is_some() {
            let within = deadline.saturating_duration_since(Instant::now());
            let _caught_up_or_not = self.cluster.catch_up(within).await;
        }
        let (mut committed, mut uncommitted) = (Vec::new(), Vec::new());
        for order in stops {
            match self.recorder.has_stop(order.id).await {
                Ok(true) => committed.push(order.id),
                _ => uncommitted.push(order),
            }
        }
        Event::BenchStopsSorted {
            link,
            committed,
            uncommitted,
        }
    }
}
