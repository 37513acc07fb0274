//! Calls go to the core, except those that only fetch what the runtime holds: subscribers' queues,
//! metrics, artifacts, recordings and history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_drivers::{Driver, Recording};
use fabric_node_core::Route;
use fabric_node_core::{
    Answer, Arrival, Event, Installed, Interlocks, Precheck, Prepared, Twin, summarise,
};
use fabric_proto::bench::{
    ArtifactChunk, BenchCall, EventBatch, OperationSummary, Watch, WatchTally,
};
use fabric_proto::reply::BenchReply;
use fabric_schemas::SubscriptionId;
use fabric_schemas::events::Stream;
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, DeviceId, Digest, MhsError, Object, RawJson, ResourceId, SessionId};
use futures::FutureExt;
use tokio::sync::Semaphore;

use super::drivers::contained;
use super::{Bench, Outcome, reports, unanswered};

/// Of a session's ended operations, a list shows this many of the newest.
const MAX_LISTED: usize = 1000;
/// A twin stops this long before its call's deadline, and says how far it has come.
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

impl Bench {
    pub async fn call(&self, call: BenchCall, arrival: Arrival) -> Result<BenchReply, MhsError> {
        let events = &self.context.events;
        Ok(match call {
            BenchCall::Read {
                device_id,
                resource,
                revision: Some(revision),
            } => self.seek(&device_id, &resource, revision)?.into(),
            BenchCall::Compare(lineage) => self.compare(lineage).await?.into(),
            BenchCall::Witness(_) => self.witness(call, arrival).await?,
            BenchCall::SignCheckpoint => Box::new(self.sign_checkpoint()?).into(),
            BenchCall::ListOperations { session_id } => self.operations(session_id).await?.into(),
            BenchCall::Watch(watch) => self.watch(&watch, arrival).map(drop)?.into(),
            BenchCall::TakeEvents { watch, attachment } => match self.watch(&watch, arrival)? {
                true => BenchReply::from(EventBatch {
                    interrupted: true,
                    ..EventBatch::default()
                }),
                false => {
                    let (id, deadline) = (&watch.subscription_id, arrival.deadline.into());
                    events.take(id, attachment, deadline).await?.into()
                }
            },
            BenchCall::Unwatch { subscription_id } => self.unwatch(subscription_id).into(),
            BenchCall::Alarms => self.alarms().into(),
            BenchCall::Recover(order) => self.recover(order).await?.into(),
            BenchCall::QueryHistory(selection) => {
                let is_for_member = arrival.route == Route::Cluster;
                (self
                    .context
                    .history()?
                    .query(selection, is_for_member)
                    .await?)
                    .into()
            }
            BenchCall::CloseHistory => self.context.history()?.close(self).await?.into(),
            BenchCall::ReadHistory { digest, offset } => {
                self.context.history()?.read(digest, offset).await?.into()
            }
            BenchCall::HistoryKept(files) => {
                self.context.history()?.note_shipped(files).await?.into()
            }
            BenchCall::Metrics => fabric_telemetry::metrics::scrape()?.into(),
            BenchCall::Artifact {
                owner,
                device_id,
                digest,
                offset,
            } => (self.artifact(owner, device_id, digest, offset).await?).into(),
            call => self.decide(call, arrival).await?,
        })
    }

    pub(super) async fn decide(
        &self,
        call: BenchCall,
        arrival: Arrival,
    ) -> Result<BenchReply, MhsError> {
        let prepared = match &call {
            BenchCall::Command(command) if !call.is_stop() => {
                let installed = self.installed.read().get(&command.device_id).cloned();
                Prepared {
                    trace: Some(reports::begin_trace(command)),
                    precheck: installed.map(|it| Box::new(Precheck::new(command, &it))),
                }
            }
            _ => Prepared::default(),
        };
        if matches!(call, BenchCall::SafetyStatus { .. }) {
            self.submit(Event::JournalHealth(self.context.journal.is_healthy()));
        }
        let answer = self.ask(|id| Event::Call {
            id,
            call,
            arrival,
            prepared,
        });
        match answer.await {
            Ok(Answer::Twin(twin)) => run_twin(*twin, arrival.deadline).await,
            answer => reply_in(answer),
        }
    }

    /// A stop of this bench alone.
    pub async fn stop_alone(
        &self,
        order: StopOrder,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let answer = self.ask(|id| Event::BenchStop {
            id,
            order,
            deadline,
        });
        reply_in(answer.await)?.try_into()
    }

    /// This bench's part in a stop that the cluster keeps.
    pub async fn stop_with_facility(&self, order: StopOrder) -> Vec<DeviceStop> {
        match self.ask(|id| Event::FacilityStop { id, order }).await {
            Ok(Answer::Stopped(results)) => results,
            _ => Vec::new(),
        }
    }

    /// For the gauges. Nothing is decided from it.
    pub async fn read_interlocks(&self, id: &DeviceId) -> Interlocks {
        let Ok((_, driver)) = self.device(id) else {
            return Interlocks::new();
        };
        (contained(driver.interlocks().map(Ok)).await).unwrap_or_default()
    }

    fn device(&self, id: &DeviceId) -> Result<(Arc<Installed>, Arc<dyn Driver>), MhsError> {
        let state = self.state.lock();
        let mut installed = state.core.devices().map(|it| it.installed);
        let found = installed.find(|it| it.id() == id);
        let found = found.and_then(|it| Some((it.clone(), state.drivers.get(it.config.driver)?)));
        found.ok_or_else(|| {
            let message = format!("the bench {} has no device {id}", self.context.name);
            MhsError::new(Code::DeviceUnknown, message)
        })
    }

    fn unwatch(&self, id: SubscriptionId) -> WatchTally {
        let mut tally = WatchTally::default();
        self.spawn(self.step(|state| {
            tally = self.context.events.unwatch(&id);
            self.handle(state, Event::Unsubscribed(id))
        }));
        tally
    }

    /// True if the subscription is new to this bench. Its queue and its entry in the core come and
    /// go in one step, so that neither is left without the other.
    fn watch(&self, watch: &Watch, arrival: Arrival) -> Result<bool, MhsError> {
        let subscribed = Event::Subscribed(watch.clone(), arrival);
        let mut is_new = Ok(false);
        self.spawn(self.step(|state| {
            is_new = self.context.events.watch(watch);
            match is_new {
                Ok(_) => self.handle(state, subscribed),
                Err(_) => Vec::new(),
            }
        }));
        let is_new = is_new?;
        if is_new {
            for id in BTreeSet::from_iter(watch.selectors.iter().map(|it| &it.device_id)) {
                if let Ok((device, driver)) = self.device(id)
                    && let Some(recording) = driver.recording()
                {
                    self.play(&device, recording, watch);
                }
            }
        }
        Ok(is_new)
    }

    /// Plays a replay device's recording to a new subscription (FID-024).
    fn play(&self, device: &Installed, recording: &Recording, watch: &Watch) {
        let publish = |event| (self.context.events).publish(event, Some(&watch.subscription_id));
        let now = self.context.now();
        for (revision, frame) in recording {
            for (resource, state) in frame {
                publish(device.state_event(Stream::State, resource, state, *revision, now));
            }
        }
        let mut end = device.event(Stream::Control, Object::new().into(), now);
        end.kind = Some("replay_end".to_owned());
        publish(end);
    }

    /// PROTO-035a.
    fn seek(
        &self,
        id: &DeviceId,
        resource: &ResourceId,
        revision: u64,
    ) -> Result<Reading, MhsError> {
        let (device, driver) = self.device(id)?;
        device.check_resource(resource)?;
        let recording = driver.recording().ok_or_else(|| {
            let message = "only a replay device can be read at an earlier revision";
            MhsError::new(Code::InvalidParams, message).reason("not_replay")
        })?;
        let state = recording.get(&revision).and_then(|it| it.get(resource));
        let state = state.ok_or_else(|| not_recorded(recording, revision))?;
        Ok(device.reading(resource, state.clone().into(), revision, self.context.now()))
    }

    async fn operations(&self, session: SessionId) -> Result<Vec<OperationSummary>, MhsError> {
        // The open ones first: an operation is open until the journal has it.
        let open = self.inspect(|core| core.open_operations(&session));
        let journal = &self.context.journal;
        let ended = journal.read(move |view| view.operations_of(&session, MAX_LISTED, summarise));
        let all = open.into_iter().chain(ended.await?);
        let by_id = BTreeMap::from_iter(all.map(|it| (it.operation_id.clone(), it)));
        Ok(by_id.into_values().collect())
    }

    async fn artifact(
        &self,
        owner: Option<String>,
        device_id: DeviceId,
        digest: Digest,
        offset: u64,
    ) -> Result<ArtifactChunk, MhsError> {
        let former = self.context.former_journals.lock().clone();
        let mut journals = vec![&self.context.journal];
        journals.extend(former.iter().map(Arc::as_ref));
        for journal in journals {
            let found = journal.artifact(owner.clone(), device_id.clone(), digest, offset);
            if let Some(chunk) = found.await? {
                return Ok(chunk);
            }
        }
        Err(fabric_facade::unknown_artifact(digest))
    }
}

/// One twin works at a time, so preflights take at most one core from the bench.
async fn run_twin(twin: Twin, deadline: Instant) -> Result<BenchReply, MhsError> {
    static TURN: Semaphore = Semaphore::const_new(1);
    let turn = TURN.acquire().await;
    let is_late = move || Instant::now() + TIME_TO_ANSWER >= deadline;
    let findings = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        twin.preflight(is_late)
    });
    Ok(findings.await.map_err(|_| unanswered())?.into())
}

fn reply_in(answer: Outcome) -> Result<BenchReply, MhsError> {
    match answer? {
        Answer::Reply(reply) => Ok(*reply),
        _ => Err(unanswered()),
    }
}

fn not_recorded(recording: &Recording, revision: u64) -> MhsError {
    let earlier = recording.range(..revision).rev().take(16);
    let nearby = earlier.chain(recording.range(revision..).take(16));
    let message = format!("revision {revision} was not recorded");
    MhsError::new(Code::ResourceUnknown, message)
        .detail("first", recording.keys().next())
        .detail("last", recording.keys().next_back())
        .detail("revisions", BTreeSet::from_iter(nearby.map(|(at, _)| at)))
        .remedy("Ask for one of the recorded revisions; `details` has the nearest.")
}
