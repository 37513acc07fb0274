//! One link, as the member sees it.

use std::fmt;
use std::future::ready;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::pb::bench_frame::Reply;
use fabric_proto::pb::member_frame::Request;
use fabric_proto::pb::{BenchFrame, MemberFrame, Nothing, Tick};
use fabric_proto::reply::BenchReply;
use fabric_proto::wire::{Wire, WireError};
use fabric_proto::{Hello, Tail, Welcome, pb};
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, MhsError, Name, Timestamp, json};
use fabric_trust::{Identity, Peer, proof};
use futures::StreamExt;
use futures::stream::{BoxStream, once};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::lane::{Lane, Outcome};
use super::offset::Offset;
use crate::{MemberService, wire};

/// A bench answers by the deadline. This is the time that its answer gets to travel.
const GRACE: Duration = Duration::from_secs(1);

pub type Frames = BoxStream<'static, Result<MemberFrame, Status>>;

/// A member's link to one bench. Clones are equal; a new link to the same bench is not.
#[derive(Clone)]
pub struct BenchLink(Arc<Shared>);

struct Shared {
    peer: Arc<Peer>,
    lanes: [Lane; 2],
    offset: Mutex<Offset>,
    /// The bench's wall clock in its latest frame, with its monotonic one.
    host_time: Mutex<(Timestamp, u64)>,
    welcomed: CancellationToken,
    closed: CancellationToken,
    reason: OnceLock<String>,
}

#[derive(Clone, Copy)]
pub(super) enum LaneKind {
    Calls,
    Stops,
}

/// A lane that waits for its connection.
pub(super) struct Unattached {
    pub link: BenchLink,
    kind: LaneKind,
    queued: mpsc::Receiver<MemberFrame>,
}

impl BenchLink {
    /// The call lane and the stop lane of a new link.
    pub(super) fn lanes(peer: Arc<Peer>, closed: CancellationToken) -> (Unattached, Unattached) {
        let ((calls, queued_calls), (stops, queued_stops)) = (Lane::new(), Lane::new());
        let link = Self(Arc::new(Shared {
            peer,
            lanes: [calls, stops],
            offset: Mutex::default(),
            host_time: Mutex::default(),
            welcomed: CancellationToken::new(),
            closed,
            reason: OnceLock::new(),
        }));
        let lane = |kind, queued| Unattached {
            link: link.clone(),
            kind,
            queued,
        };
        (
            lane(LaneKind::Calls, queued_calls),
            lane(LaneKind::Stops, queued_stops),
        )
    }

    pub fn peer(&self) -> &Peer {
        &self.0.peer
    }

    pub fn name(&self) -> &Name {
        &self.0.peer.name
    }

    /// What the wall clock of the bench's host shows now, or a little less.
    pub fn host_time(&self) -> Timestamp {
        let (shown, shown_ns) = *self.0.host_time.lock();
        let now_ns = self.0.offset.lock().bench_ns(Instant::now());
        shown.plus(Duration::from_nanos(now_ns.saturating_sub(shown_ns)))
    }

    /// Whether the bench has acted on its welcome, and the link is open still.
    pub fn is_ready(&self) -> bool {
        self.0.welcomed.is_cancelled() && !self.is_closed()
    }

    /// Waits until the link is ready, or (false) closed.
    pub async fn ready(&self) -> bool {
        let welcomed = self.0.welcomed.cancelled();
        self.0.closed.run_until_cancelled(welcomed).await;
        self.is_ready()
    }

    /// Without an answer, the error is `MHS.OUTCOME.UNKNOWN` if the call may have arrived and may
    /// actuate, and `MHS.DEVICE.OFFLINE` otherwise.
    pub async fn call(
        &self,
        call: &BenchCall,
        origin: Origin,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        self.send_call(call, BenchCall::to_wire, origin, deadline)
            .await
    }

    /// A test stands in for a later version by encoding the call differently.
    pub(crate) async fn send_call(
        &self,
        call: &BenchCall,
        encode: fn(&BenchCall) -> pb::BenchCall,
        origin: Origin,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        let sent = Instant::now();
        let message = wire::check_size(encode(call))?;
        if !self.is_ready() && timeout_at(deadline, self.ready()).await != Ok(true) {
            return Err(self.unsent());
        }
        let (sent_ns, waited_ns) = self.0.offset.lock().stamps(origin.arrived.into(), sent);
        let request = Request::Call(pb::Call {
            call: Some(message),
            sent_ns,
            waited_ns,
            token_id: origin.token_id.map(|id| id.to_string()),
            deadline_ns: sent_ns.saturating_add(wire::nanos(deadline - sent)),
        });
        let kind = match call.is_urgent() {
            true => LaneKind::Stops,
            false => LaneKind::Calls,
        };
        let pick = |reply| match reply {
            Reply::Call(reply) => Some(BenchReply::from_wire(reply)),
            _ => None,
        };
        let reply = self
            .ask(kind, request, call.may_actuate(), deadline, pick)
            .await;
        reply.map_err(|error| wire::name_if_unknown(error, self.name(), call.wire_name()))
    }

    /// Stops every device of the bench. It does not wait for the link to be ready.
    pub async fn stop(
        &self,
        order: &StopOrder,
        deadline: Instant,
    ) -> Result<Vec<DeviceStop>, MhsError> {
        let request = Request::Stop(order.to_wire());
        let pick = |reply| match reply {
            Reply::Stopped(reply) => Some(Wire::from_wire(reply)),
            _ => None,
        };
        self.ask(LaneKind::Stops, request, true, deadline, pick)
            .await
    }

    /// The bench's newest durable receipt. It does not wait for the link to be ready.
    pub async fn head(&self, deadline: Instant) -> Result<Head, MhsError> {
        let request = Request::Head(Nothing {});
        let pick = |reply| match reply {
            Reply::Head(reply) => Some(Wire::from_wire(reply)),
            _ => None,
        };
        self.ask(LaneKind::Calls, request, false, deadline, pick)
            .await
    }

    /// Shows the bench this member's present certificate. It returns once the bench refuses the
    /// issuing keys which that revokes, and has renewed its own.
    pub async fn prove(&self, own: &Identity, deadline: Instant) -> Result<(), MhsError> {
        let request = Request::Prove(proof::prove(own, &self.peer().key));
        let pick = |reply| matches!(reply, Reply::Proved(_)).then_some(Ok(()));
        self.ask(LaneKind::Calls, request, false, deadline, pick)
            .await
    }

    /// The bench logs the reason, and dials again.
    pub fn close(&self, reason: &str) {
        self.0.reason.get_or_init(|| json::abridge(reason, 1000));
        self.0.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.0.closed.is_cancelled()
    }

    pub async fn closed(&self) {
        self.0.closed.cancelled().await;
    }

    pub(super) fn reason(&self) -> &str {
        self.0
            .reason
            .get()
            .map_or("the member is shutting down", String::as_str)
    }

    /// What the bench says of itself now. It may be asked again while the link lasts.
    pub async fn hello(&self, deadline: Instant) -> Result<Hello, MhsError> {
        let request = Request::Hello(Nothing {});
        let pick = |reply| match reply {
            Reply::Hello(reply) => Some(Wire::from_wire(reply)),
            _ => None,
        };
        self.ask(LaneKind::Calls, request, false, deadline, pick)
            .await
    }

    pub(super) async fn welcome(
        &self,
        welcome: &Welcome,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        let request = Request::Welcome(wire::check_size(welcome.to_wire())?);
        let pick = |reply| matches!(reply, Reply::Welcomed(_)).then_some(Ok(()));
        self.ask(LaneKind::Calls, request, false, deadline, pick)
            .await?;
        self.0.welcomed.cancel();
        Ok(())
    }

    pub(super) fn tick(&self, kind: LaneKind, tick: Tick) {
        self.lane(kind).tick(tick);
    }

    fn lane(&self, kind: LaneKind) -> &Lane {
        &self.0.lanes[kind as usize]
    }

    /// `pick` reads the reply, and gives None for one of another kind than the request has.
    async fn ask<T>(
        &self,
        kind: LaneKind,
        request: Request,
        may_actuate: bool,
        deadline: Instant,
        pick: impl FnOnce(Reply) -> Option<Result<T, WireError>>,
    ) -> Result<T, MhsError> {
        let give_up = async {
            timeout_at(deadline + GRACE, self.closed()).await.ok();
        };
        let cause = match self.lane(kind).ask(request, give_up).await {
            Outcome::Unsent => return Err(self.unsent()),
            Outcome::Unanswered if self.is_closed() => "its link was lost".to_owned(),
            Outcome::Unanswered => "the deadline passed".to_owned(),
            Outcome::Answered(Some(Reply::Error(error))) => match error.parse() {
                Ok(refusal) => return Err(refusal),
                Err(unreadable) => unreadable.to_string(),
            },
            Outcome::Answered(reply) => match reply.and_then(pick) {
                Some(Ok(answer)) => return Ok(answer),
                Some(Err(unreadable)) => unreadable.to_string(),
                None => "its reply is of another kind".to_owned(),
            },
        };
        let code = match may_actuate {
            true => Code::OutcomeUnknown,
            false => Code::DeviceOffline,
        };
        let message = format!("bench {} gave no answer: {cause}", self.name());
        Err(MhsError::new(code, message).reason("bench_unanswered"))
    }

    fn unsent(&self) -> MhsError {
        let message = format!("bench {} cannot be reached; nothing was sent", self.name());
        MhsError::new(Code::DeviceOffline, message).reason("bench_unreachable")
    }

    async fn listen(
        self,
        kind: LaneKind,
        mut frames: Streaming<BenchFrame>,
        service: Arc<dyn MemberService>,
    ) {
        let reason = loop {
            match self.0.closed.run_until_cancelled(frames.message()).await {
                Some(Ok(Some(frame))) => {
                    // Before the reply is seen, so that the next call is stamped after it.
                    self.0.offset.lock().observe(frame.clock_ns, Instant::now());
                    *self.0.host_time.lock() =
                        (Timestamp::from_ms(frame.host_time), frame.clock_ns);
                    match frame.reply {
                        Some(Reply::Tail(tail)) => match Tail::from_wire(tail) {
                            Ok(tail) => service.hold(self.peer(), tail),
                            Err(unreadable) => break unreadable.within("tail").to_string(),
                        },
                        reply => self.lane(kind).deliver(frame.id, reply),
                    }
                }
                Some(Ok(None)) => break "the bench hung up".to_owned(),
                Some(Err(status)) => break wire::explain(&status),
                None => return,
            }
        };
        self.close(&reason);
    }
}

impl Unattached {
    /// Reads the bench's frames, and returns those to send it. The last says why the link closed.
    pub fn attach(
        self,
        incoming: Streaming<BenchFrame>,
        service: Arc<dyn MemberService>,
    ) -> Frames {
        let Self { link, kind, queued } = self;
        tokio::spawn(link.clone().listen(kind, incoming, service));
        let sender = link.clone();
        ReceiverStream::new(queued)
            .take_until(link.0.closed.clone().cancelled_owned())
            .filter(move |frame| ready(sender.lane(kind).mark_sent(frame)))
            .map(Ok)
            .chain(once(async move { Err(Status::aborted(link.reason())) }))
            .boxed()
    }
}

impl PartialEq for BenchLink {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for BenchLink {}

impl fmt::Debug for BenchLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "link to {}", self.name())
    }
}
