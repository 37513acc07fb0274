//! What a member serves to a bench: its link, and its questions to the cluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_proto::Hello;
use fabric_proto::pb::{self, BenchFrame, Nothing, Tick};
use fabric_proto::wire::Wire;
use fabric_schemas::{Code, EndpointId, MhsError, Name};
use fabric_trust::Peer;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Request, Response, Status, Streaming};

use super::link::{BenchLink, Frames, LaneKind, Unattached};
use crate::wire::benches_server::Benches;
use crate::{MemberService, Peers, wire};

/// For each step of the handshake: the bench's hello, the member's welcome, and the bench's reply.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// A little less than the ping interval, so that an idle link needs no pings besides.
const TICK_INTERVAL: Duration = wire::PING_INTERVAL.saturating_sub(Duration::from_millis(200));

/// Links that have their stop lane and await their call lane: at most one for each bench.
pub type HalfOpen = Mutex<HashMap<Name, (AsciiMetadataValue, Unattached)>>;

#[derive(Clone)]
pub struct BenchHandler {
    pub caller: Arc<Peer>,
    pub peers: Peers,
    pub service: Arc<dyn MemberService>,
    pub half_open: Arc<HalfOpen>,
}

type Opening = Request<Streaming<BenchFrame>>;
type Responded<T> = Result<Response<T>, Status>;

#[async_trait]
impl Benches for BenchHandler {
    type StopLaneStream = Frames;
    type CallLaneStream = Frames;

    async fn stop_lane(&self, request: Opening) -> Responded<Frames> {
        let id = link_id(&request)?;
        let closed = self.peers.0.cancel.child_token();
        let (calls, stops) = BenchLink::lanes(self.caller.clone(), closed);
        let name = self.caller.name.clone();
        if let Some((_, earlier)) = self.half_open.lock().insert(name, (id, calls)) {
            earlier.link.close("the bench began another link");
        }
        Ok(Response::new(
            stops.attach(request.into_inner(), self.service.clone()),
        ))
    }

    async fn call_lane(&self, request: Opening) -> Responded<Frames> {
        let id = link_id(&request)?;
        let mut half_open = self.half_open.lock();
        let mut matching =
            half_open.extract_if(|name, (begun, _)| *name == self.caller.name && *begun == id);
        let (_, (_, calls)) = matching
            .next()
            .ok_or_else(|| Status::failed_precondition("this link has no stop lane"))?;
        tokio::spawn(self.clone().run(calls.link.clone()));
        Ok(Response::new(
            calls.attach(request.into_inner(), self.service.clone()),
        ))
    }

    async fn recorded(&self, _: Request<Nothing>) -> Responded<pb::Head> {
        respond(self.service.recorded(&self.caller).await)
    }

    async fn append(&self, batch: Request<pb::SealedBatch>) -> Responded<pb::Appended> {
        respond(self.service.append(&self.caller, read(batch)?).await)
    }

    async fn sessions(&self, ids: Request<pb::SessionIds>) -> Responded<pb::SessionStates> {
        respond(self.service.sessions(&self.caller, read(ids)?).await)
    }

    async fn consult(&self, question: Request<pb::Question>) -> Responded<pb::MemberReply> {
        respond(self.service.consult(&self.caller, read(question)?).await)
    }
}

impl BenchHandler {
    async fn run(self, link: BenchLink) {
        // The welcome follows on the same lane, so the bench knows the facility's time by then.
        link.tick(LaneKind::Calls, self.tick());
        let handshake = async {
            match self.handshake(&link).await {
                Ok(()) => tracing::info!(bench = %link.name(), "a bench linked"),
                Err(error) => link.close(&format!("refused: {error}. {}", error.remediation)),
            }
        };
        let ticking = async {
            while timeout(TICK_INTERVAL, link.closed()).await.is_err() {
                link.tick(LaneKind::Stops, self.tick());
                link.tick(LaneKind::Calls, self.tick());
            }
        };
        tokio::join!(handshake, ticking);
        tracing::debug!(bench = %link.name(), reason = link.reason(), "a bench's link ended");
    }

    async fn handshake(&self, link: &BenchLink) -> Result<(), MhsError> {
        let hello = link.hello(Instant::now() + HELLO_TIMEOUT).await?;
        check_own(&hello, &self.peers.0.identity.endpoint_id(), link.name())?;
        let welcome = timeout(HELLO_TIMEOUT, self.service.hello(link.clone(), hello))
            .await
            .map_err(|_| MhsError::new(Code::Unavailable, "the member is not ready"))??;
        // This bench's clock may just have settled the time.
        link.tick(LaneKind::Calls, self.tick());
        link.welcome(&welcome, Instant::now() + HELLO_TIMEOUT).await
    }

    fn tick(&self) -> Tick {
        Tick {
            facility_time: self.peers.0.clock.known().map(|time| time.to_wire()),
            member_addresses: self.peers.addresses(),
            record_seq: self.service.record_seq(),
        }
    }
}

/// A bench may offer only its own chain and its own devices.
fn check_own(hello: &Hello, facility: &EndpointId, bench: &Name) -> Result<(), MhsError> {
    let forbidden = |what: String| {
        let message = format!("bench {bench} of {facility} offered {what}");
        Err(MhsError::new(Code::Forbidden, message)
            .remedy("Give each bench its own data folder and its own join token."))
    };
    if hello.genesis.endpoint_id != *facility || hello.genesis.bench.as_ref() != Some(bench) {
        return forbidden("a chain that is not its own".to_owned());
    }
    let prefix = format!("{facility}/{bench}/");
    let mut devices = hello.manifests.iter().map(|manifest| &manifest.device_id);
    match devices.find(|device| !device.as_str().starts_with(&prefix)) {
        Some(device) => forbidden(format!("the device {device}, which is not its own")),
        None => Ok(()),
    }
}

fn link_id(request: &Opening) -> Result<AsciiMetadataValue, Status> {
    let id = request.metadata().get(wire::LINK_ID).cloned();
    id.ok_or_else(|| Status::invalid_argument("a lane needs a link id"))
}

fn read<W, T: Wire<W>>(request: Request<W>) -> Result<T, Status> {
    T::from_wire(request.into_inner()).map_err(|error| wire::refuse(wire::unreadable(error)))
}

fn respond<W>(answer: Result<impl Wire<W>, MhsError>) -> Responded<W> {
    Ok(Response::new(answer.map_err(wire::refuse)?.to_wire()))
}
