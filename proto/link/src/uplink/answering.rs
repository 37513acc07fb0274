//! One link, as the bench sees it: two lanes of requests, each answered in a task of its own.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::pb::bench_frame::Reply;
use fabric_proto::pb::member_frame::Request;
use fabric_proto::pb::{self, BenchFrame, MemberFrame, Nothing};
use fabric_proto::wire::{Wire, WireError, field};
use fabric_schemas::ids::random_bytes;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Code, MhsError, Name, Timestamp};
use fabric_trust::proof;
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Response, Status, Streaming};

use super::replies::Replies;
use super::{Bench, Client, MAX_OPEN_CALLS};
use crate::find::{Found, Source};
use crate::wire::{HANDSHAKE_TIMEOUT, JOIN_TIMEOUT, MAX_FRAME_BYTES};
use crate::{Timing, tls, wire};

/// The time that a tail gets once its answer is ready, even if the call's deadline has passed.
const TAIL_WITHIN: Duration = Duration::from_millis(500);

struct Link {
    bench: Arc<Bench>,
    member: Name,
    /// The date of the latest issuing key that the member has proved.
    generation: Mutex<Timestamp>,
    id: u64,
    /// The zero of the clock that this link's frames carry.
    epoch: Instant,
    welcomed: CancellationToken,
    ended: CancellationToken,
}

/// Runs a link to its end, and says why it ended.
pub async fn link(bench: Arc<Bench>, found: Found) -> String {
    let link = Arc::new(Link {
        bench,
        member: found.name.clone(),
        generation: Mutex::new(found.generation),
        id: u64::from_ne_bytes(random_bytes()),
        epoch: Instant::now(),
        welcomed: CancellationToken::new(),
        ended: CancellationToken::new(),
    });
    let _end = link.ended.clone().drop_guard();
    let Err(reason) = link.run(found).await;
    reason
}

impl Link {
    async fn run(self: Arc<Self>, found: Found) -> Result<Infallible, String> {
        let client = |channel| Client::new(channel).max_decoding_message_size(MAX_FRAME_BYTES);
        let mut stops = client(self.bench.finder.dial_again(&found).await?);
        let mut calls = client(found.channel);
        let (replies, frames) = self.outgoing();
        let mut stop_lane = self.open(stops.stop_lane(frames), replies).await?;
        let (replies, frames) = self.outgoing();
        let mut call_lane = self.open(calls.call_lane(frames), replies).await?;
        let mut listing = None;
        loop {
            let ended = tokio::select! {
                ended = &mut stop_lane => ended,
                ended = &mut call_lane => ended,
                _ = self.bench.identity.await_revocation(|| *self.generation.lock()) => {
                    Ok(tls::REVOKED.to_owned())
                }
                () = self.welcomed.cancelled(), if listing.is_none() => {
                    tracing::info!(member = %self.member, address = found.address, "linked");
                    listing = Some(self.bench.linked.list(&self.member, calls.clone()));
                    continue;
                }
            };
            return Err(ended.unwrap_or_else(|error| error.to_string()));
        }
    }

    /// The frames to send. Each is stamped when the connection takes it, not when it is queued.
    fn outgoing(
        &self,
    ) -> (
        mpsc::Sender<BenchFrame>,
        tonic::Request<impl Stream<Item = BenchFrame> + use<>>,
    ) {
        let (replies, queued) = mpsc::channel(wire::QUEUED_FRAMES);
        let epoch = self.epoch;
        let frames = ReceiverStream::new(queued)
            .map(move |frame| BenchFrame {
                clock_ns: wire::nanos(epoch.elapsed()),
                host_time: Timestamp::now().as_ms(),
                ..frame
            })
            .take_until(self.ended.clone().cancelled_owned());
        let mut request = tonic::Request::new(frames);
        request.metadata_mut().insert(wire::LINK_ID, self.id.into());
        (replies, request)
    }

    async fn open(
        self: &Arc<Self>,
        opening: impl Future<Output = Result<Response<Streaming<MemberFrame>>, Status>>,
        replies: mpsc::Sender<BenchFrame>,
    ) -> Result<AbortOnDropHandle<String>, String> {
        let requests = timeout(HANDSHAKE_TIMEOUT, opening)
            .await
            .map_err(|_| "the member did not open the lane")?
            .map_err(|status| wire::explain(&status))?;
        let lane = self.clone().listen(requests.into_inner(), replies);
        Ok(AbortOnDropHandle::new(tokio::spawn(lane)))
    }

    async fn listen(
        self: Arc<Self>,
        mut requests: Streaming<MemberFrame>,
        replies: mpsc::Sender<BenchFrame>,
    ) -> String {
        let replies = Arc::new(Replies::new(replies));
        loop {
            let MemberFrame { id, request } = match requests.message().await {
                Ok(Some(frame)) => frame,
                Ok(None) => return "the member hung up".to_owned(),
                Err(status) => return wire::explain(&status),
            };
            if let Some(Request::Tick(tick)) = request {
                self.tick(tick);
                replies.answer_tick();
                continue;
            }
            let (link, replies) = (self.clone(), replies.clone());
            tokio::spawn(async move {
                let answer = link.answer(request, &replies).await;
                let reply = answer.unwrap_or_else(|error| Reply::Error(error.to_wire()));
                replies.send(id, reply).await;
            });
        }
    }

    fn tick(&self, tick: pb::Tick) {
        if let Some(Ok(time)) = tick.facility_time.map(FacilityTime::from_wire) {
            self.bench.clock.observe(time);
        }
        self.bench.clock.observe_record(tick.record_seq);
        let source = Source::Roster(self.member.clone());
        self.bench.finder.learn(source, tick.member_addresses);
    }

    async fn send_tail(&self, replies: &Replies, deadline: Instant) -> Result<(), MhsError> {
        let (service, key) = (&*self.bench.service, self.bench.identity.signing_key());
        let deadline = deadline.max(Instant::now() + TAIL_WITHIN);
        replies.send_tail(service, key, deadline).await
    }

    /// Whoever stops an instrument, or makes it safe, must hear the result, even without the tail.
    async fn try_to_send_tail(&self, replies: &Replies) {
        if let Err(error) = self.send_tail(replies, Instant::now()).await {
            tracing::warn!(member = %self.member, "{}", error.message);
        }
    }

    async fn answer(&self, request: Option<Request>, replies: &Replies) -> Result<Reply, MhsError> {
        let service = &self.bench.service;
        Ok(match request {
            Some(Request::Call(call)) => Reply::Call(self.call(call, replies).await?),
            Some(Request::Stop(order)) => {
                let order = field("stop", order).map_err(wire::unreadable)?;
                let stopped = service.stop(order).await;
                self.try_to_send_tail(replies).await;
                Reply::Stopped(wire::check_size(stopped.to_wire())?)
            }
            Some(Request::Head(_)) => Reply::Head(service.head().await.to_wire()),
            Some(Request::Hello(_)) => Reply::Hello(wire::check_size(service.hello().to_wire())?),
            Some(Request::Welcome(welcome)) => {
                let welcome = field("welcome", welcome).map_err(wire::unreadable)?;
                service.welcome(welcome).await;
                self.welcomed.cancel();
                Reply::Welcomed(Nothing {})
            }
            Some(Request::Prove(proof)) => {
                self.take_proof(&proof).await?;
                Reply::Proved(Nothing {})
            }
            Some(Request::Tick(_)) | None => {
                return Err(wire::unreadable(WireError::unknown_kind()));
            }
        })
    }

    async fn take_proof(&self, proof: &pb::MemberProof) -> Result<(), MhsError> {
        let own = &self.bench.identity;
        let shown = proof::check(proof, &self.member, own);
        let shown = shown.map_err(|why| MhsError::new(Code::Unauthenticated, why.to_string()))?;
        {
            // First, or the revocation that the proof brings would end this very link.
            let mut proved = self.generation.lock();
            *proved = shown.generation.max(*proved);
        }
        own.revoke_before(shown.revoked_before);
        let renewed = timeout(JOIN_TIMEOUT, own.await_renewal()).await;
        renewed.map_err(|_| MhsError::new(Code::Unavailable, "its certificate is not renewed yet"))
    }

    async fn call(&self, frame: pb::Call, replies: &Replies) -> Result<pb::BenchReply, MhsError> {
        if !self.welcomed.is_cancelled() {
            let message = "the bench has not yet learned the facility's stops";
            return Err(MhsError::new(Code::DeviceNotReady, message));
        }
        let call: BenchCall = field("call", frame.call).map_err(wire::unreadable)?;
        let permit = (!call.is_urgent()).then(|| self.bench.open_calls.try_acquire());
        let _permit = permit.transpose().map_err(|_| {
            let message = format!("the bench is running {MAX_OPEN_CALLS} calls, its limit");
            MhsError::new(Code::Overloaded, message)
        })?;
        let instant = |ns| self.epoch + Duration::from_nanos(ns);
        let timing = Timing {
            sent: instant(frame.sent_ns).min(Instant::now()),
            deadline: instant(frame.deadline_ns),
        };
        let arrived = timing
            .sent
            .checked_sub(Duration::from_nanos(frame.waited_ns));
        let Some(arrived) = arrived else {
            let error = WireError::invalid("it is longer ago than this host's clock reaches");
            return Err(error.within("waited_ns").into());
        };
        let origin = Origin {
            arrived: arrived.into(),
            token_id: field("token_id", frame.token_id)?,
        };
        let may_actuate = call.may_actuate();
        let is_urgent = call.is_urgent() || call.is_stop();
        let reply = self.bench.service.call(call, origin, timing).await?;
        match reply.tells_of_receipts() {
            true if is_urgent => self.try_to_send_tail(replies).await,
            true => self.send_tail(replies, timing.deadline).await?,
            false => {}
        }
        // An answer that is too large to send must not read as a refusal to act.
        wire::check_size(reply.to_wire()).map_err(|error| match may_actuate {
            true => MhsError::new(Code::OutcomeUnknown, &error.message),
            false => error,
        })
    }
}
