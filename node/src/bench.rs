//! A bench's devices together, and the one door that every call comes through.

mod cuts;
mod lineage;
mod operations;
mod refit;
mod renaming;
mod withdrawal;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use fabric_facade::Directory;
use fabric_proto::bench::{ARTIFACT_CHUNK_BYTES, ArtifactChunk, BenchCall, EventBatch, Watch};
use fabric_schemas::receipt::Status;
use fabric_schemas::stop::{StopOrder, summarise};
use fabric_schemas::{Code, DeviceId, Digest, MhsError, RawJson, json};
use futures::future::join_all;
use parking_lot::RwLock;
use tokio::time::{Instant, timeout, timeout_at};

use crate::context::{Arrival, Context, GRACE};
use crate::device::{Device, Seat};
use crate::fitting::Fitting;
use crate::journal::{Entry, Filing, Recovered, write_failed};
use crate::recovery::recover;

const TIDY_EVERY: Duration = Duration::from_secs(1);
/// How long a shutdown waits for commands to end and devices to reach their safe state.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(8);
/// How long it then waits for the facility to take the last receipts. It outlasts an election.
const SHIPPING_PATIENCE: Duration = Duration::from_secs(5);

pub struct Bench {
    pub context: Arc<Context>,
    fitted: RwLock<Arc<Fitted>>,
    /// Of every device that the bench has or had. Whoever changes `fitted` holds it.
    seats: tokio::sync::Mutex<BTreeMap<DeviceId, Arc<Seat>>>,
}

/// The devices that are in service.
#[derive(Default)]
struct Fitted {
    devices: BTreeMap<DeviceId, Arc<Device>>,
    directory: Arc<Directory>,
}

impl Bench {
    pub async fn start(
        context: Context,
        recovered: Recovered,
        fittings: Vec<Fitting>,
    ) -> Arc<Self> {
        let context = Arc::new(context);
        let tidying = context.clone();
        let shutdown = context.shutdown.clone();
        context
            .tasks
            .spawn(shutdown.run_until_cancelled_owned(async move {
                loop {
                    tokio::time::sleep(TIDY_EVERY).await;
                    tidying.events.forget_ended();
                    tidying.sessions.forget_unused();
                    tidying.workload.forget_idle();
                }
            }));
        let bench = Self {
            fitted: RwLock::default(),
            seats: recover(&context, recovered).into(),
            context,
        };
        bench.fit_first(fittings).await;
        Arc::new(bench)
    }

    pub fn devices(&self) -> Vec<Arc<Device>> {
        self.fitted.read().devices.values().cloned().collect()
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.fitted.read().directory.clone()
    }

    /// Cancels running work to its safe state, records and ships that, and closes the journal.
    pub async fn shut_down(&self) {
        let context = &self.context;
        context.shutdown.cancel();
        context.tasks.close();
        if timeout(SHUTDOWN_PATIENCE, context.tasks.wait())
            .await
            .is_err()
        {
            tracing::warn!("some work has not ended; the next start will account for it");
        }
        if timeout(SHIPPING_PATIENCE, self.shipped()).await != Ok(true) {
            tracing::warn!("the facility's record lacks receipts; they follow at the next start");
        }
        context.parting.cancel();
        if timeout(SHUTDOWN_PATIENCE, context.journal.close())
            .await
            .is_err()
        {
            tracing::error!("the disk does not answer; the journal was not closed");
        }
    }

    /// True once the facility holds all that this bench has recorded; false if no member is linked.
    async fn shipped(&self) -> bool {
        let context = &self.context;
        // It follows every receipt that still waits for the disk.
        let mut last = context.journal.submit(Entry::checkpoint(), None);
        let is_written = last.written().await.is_ok();
        let end = *context.journal.head().borrow();
        let (mut recorded, mut alone) = (
            context.recorded.subscribe(),
            context.alone_since.subscribe(),
        );
        tokio::select! {
            biased;
            _ = recorded.wait_for(|head| head.seq >= end.seq) => is_written,
            _ = alone.wait_for(Option::is_some) => false,
        }
    }

    pub fn device(&self, id: &DeviceId) -> Result<Arc<Device>, MhsError> {
        self.fitted.read().devices.get(id).cloned().ok_or_else(|| {
            let message = format!("the bench {} has no device {id}", self.context.name);
            MhsError::new(Code::DeviceUnknown, message)
        })
    }

    pub async fn call(&self, call: BenchCall, arrival: Arrival) -> Result<RawJson, MhsError> {
        let (context, deadline) = (&self.context, arrival.deadline);
        match call {
            BenchCall::Command(command) => self.command(*command, arrival).await,
            BenchCall::UntoldCuts(owner) => reply(self.untold_cuts(&owner)),
            BenchCall::CutsTold(owner, cuts) => {
                self.mark_told(&owner, &cuts);
                reply(())
            }
            BenchCall::Read {
                device_id,
                resource,
                revision,
            } => reply(
                self.device(&device_id)?
                    .read(&resource, revision, deadline)
                    .await?,
            ),
            BenchCall::Preview {
                device_id,
                capability_id,
                resource,
                input,
            } => reply(
                self.device(&device_id)?
                    .preview(&capability_id, &resource, input)?,
            ),
            BenchCall::Rehearse(it) => {
                reply(self.device(&it.device_id)?.rehearse(*it, deadline).await)
            }
            BenchCall::Orders { orders, durably } => {
                let tickets: Vec<_> = (self.devices().iter())
                    .map(|device| device.obey(&orders, arrival))
                    .collect();
                for mut ticket in tickets.into_iter().filter(|_| durably) {
                    let written = timeout_at(deadline, ticket.written()).await;
                    written.unwrap_or_else(|_| Err(write_failed()))?;
                }
                reply(())
            }
            BenchCall::Publish {
                device_id,
                by,
                event,
                extension,
            } => {
                let device = self.device(&device_id)?;
                device.publish(by, &event, extension, deadline).await
            }
            BenchCall::Revoke(tokens) => reply(context.journal.revoke(tokens).await?),
            BenchCall::RightsVersion(told) => reply(self.note_rights_version(told).await?),
            BenchCall::Withdraw(lost) => reply(self.withdraw(&lost, deadline).await?),
            BenchCall::Compare(lineage) => reply(self.compare(lineage).await?),
            BenchCall::SafetyStatus {
                device_ids,
                permits,
            } => {
                let devices: Result<Vec<_>, _> =
                    device_ids.iter().map(|id| self.device(id)).collect();
                reply(
                    join_all(
                        devices?
                            .iter()
                            .map(|device| device.status(&permits, deadline)),
                    )
                    .await,
                )
            }
            BenchCall::Stop { device_id, order } => Ok(self
                .device(&device_id)?
                .stop(&order, None, deadline)
                .await?
                .answer
                .clone()),
            BenchCall::Reset {
                device_id,
                by,
                command_id,
                epoch,
            } => {
                self.device(&device_id)?
                    .reset(by, command_id, epoch, arrival)
                    .await
            }
            BenchCall::Safe {
                device_id,
                by,
                command_id,
            } => {
                self.device(&device_id)?
                    .switch_off(by, command_id, arrival)
                    .await
            }
            BenchCall::Snapshot { device_id } => {
                reply(self.device(&device_id)?.snapshot(deadline).await?)
            }
            BenchCall::Restore {
                device_id,
                by,
                command_id,
                snapshot,
            } => {
                self.device(&device_id)?
                    .restore(by, command_id, snapshot, arrival)
                    .await
            }
            BenchCall::GetOperation {
                principal,
                operation_id,
            } => self.operation(&principal, &operation_id).await,
            BenchCall::ListOperations { session_id } => reply(self.operations(session_id).await?),
            BenchCall::CancelOperation {
                principal,
                operation_id,
                reason,
            } => {
                self.cancel(&principal, &operation_id, reason, deadline)
                    .await
            }
            BenchCall::GetCommand(asked) => {
                Ok(self.device(&asked.device_id)?.command(&asked).await?.raw)
            }
            BenchCall::Reconcile(asked) => {
                self.device(&asked.device_id)?
                    .reconcile(&asked, deadline)
                    .await
            }
            BenchCall::Resolve {
                command,
                applied,
                reason,
            } => {
                self.device(&command.device_id)?
                    .resolve(&command, applied, &reason)
                    .await
            }
            BenchCall::ListUnsettled => reply(self.unsettled().await?),
            BenchCall::SessionRenewed {
                session_id,
                remaining_ms,
            } => {
                context.sessions.renew(&session_id, remaining_ms, arrival);
                reply(())
            }
            BenchCall::SessionClosed { session_id, end } => {
                reply(self.close_session(session_id, end, arrival).await?)
            }
            BenchCall::Watch(watch) => reply(self.watch(&watch, arrival).map(drop)?),
            BenchCall::TakeEvents { watch, attachment } => match self.watch(&watch, arrival)? {
                true => reply(EventBatch {
                    interrupted: true,
                    ..EventBatch::default()
                }),
                false => reply(
                    context
                        .events
                        .take(&watch.subscription_id, attachment, deadline)
                        .await?,
                ),
            },
            BenchCall::Unwatch { subscription_id } => {
                reply(context.events.unwatch(&subscription_id))
            }
            BenchCall::Metrics => reply(fabric_telemetry::metrics::scrape()?),
            BenchCall::Artifact {
                owner,
                device_id,
                digest,
                offset,
            } => reply(self.artifact(owner, device_id, digest, offset).await?),
        }
    }

    /// True if the subscription is new to this bench.
    fn watch(&self, watch: &Watch, arrival: Arrival) -> Result<bool, MhsError> {
        let session = self.context.sessions.follow(&watch.by, arrival);
        let is_new = self.context.events.watch(watch, session)?;
        if is_new {
            let selected = |id: &DeviceId| watch.selectors.iter().any(|s| s.device_id == *id);
            for device in self.devices().iter().filter(|device| selected(device.id())) {
                device.play(watch);
            }
        }
        Ok(is_new)
    }

    async fn artifact(
        &self,
        owner: Option<String>,
        device_id: DeviceId,
        digest: Digest,
        offset: u64,
    ) -> Result<ArtifactChunk, MhsError> {
        let chunk = move |media_type: &str, bytes: &[u8]| {
            let rest = usize::try_from(offset).ok().and_then(|at| bytes.get(at..));
            let part = rest.unwrap_or_default().chunks(ARTIFACT_CHUNK_BYTES).next();
            ArtifactChunk {
                media_type: media_type.to_owned(),
                size_bytes: bytes.len() as u64,
                base64: base64::engine::general_purpose::STANDARD.encode(part.unwrap_or_default()),
            }
        };
        let journal = &self.context.journal;
        let found = journal.read(move |view| view.artifact(owner, &device_id, digest, chunk));
        (found.await?).ok_or_else(|| fabric_facade::unknown_artifact(digest))
    }

    /// A stop of this bench alone. Its summary stands under the first device that did not
    /// confirm, or else the first (CORE-076).
    pub async fn stop_alone(
        &self,
        order: &StopOrder,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let began = Instant::now();
        let devices = self.devices();
        let stopping = devices.iter().map(|device| {
            let stopped = device.stop(order, None, deadline);
            async {
                stopped
                    .await
                    .map_or_else(|error| device.entry(Some(error)), |s| s.entry())
            }
        });
        let entries = join_all(stopping).await;
        let first = entries
            .iter()
            .min_by_key(|entry| entry.status == Status::Completed);
        let first =
            first.ok_or_else(|| MhsError::new(Code::DeviceUnknown, "the bench has no devices"))?;
        let (context, mode) = (
            &self.context,
            self.device(&first.device_id)?.description().mode,
        );
        let act = order.act(context.endpoint_id.clone(), first.device_id.clone(), mode);
        let mut receipt = context.begin(act);
        summarise(&mut receipt, order.id, entries, began.elapsed());
        let entry = Entry::receipt(&receipt, Filing::Note, Vec::new());
        let mut ticket = context.journal.submit(entry, None);
        match timeout_at(Instant::now() + GRACE, ticket.chained()).await {
            Ok(Ok(chained)) => Ok(chained),
            _ => reply(receipt),
        }
    }
}

fn reply(answer: impl serde::Serialize) -> Result<RawJson, MhsError> {
    Ok(json::to_raw(&answer))
}
