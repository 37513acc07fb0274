//! Links between control members: the side that dials, and the side that answers.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_proto::pb::Addresses;
use fabric_proto::pb::cluster::{PeerRequest, Reply};
use fabric_schemas::Name;
use fabric_trust::{Identity, Peer};
use futures::StreamExt;
use futures::stream::{BoxStream, select};
use prost::Message;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use crate::find::{Finder, Found, MAX_ADDRESSES, Source};
use crate::linked::Linked;
use crate::wire::members_client::MembersClient;
use crate::wire::members_server::Members;
use crate::wire::{HANDSHAKE_TIMEOUT, MAX_FRAME_BYTES};
use crate::{Discovery, FacilityClock, LinkError, MemberService, PeerError, tls, wire};

/// How many addresses a member gives for itself.
const MAX_OWN_ADDRESSES: usize = 8;

/// This member's links to the others, by name. It finds them, and announces this one.
#[derive(Clone)]
pub struct Peers(pub(crate) Arc<Cluster>);

pub(crate) struct Cluster {
    pub identity: Identity,
    pub clock: FacilityClock,
    pub acceptor: TlsAcceptor,
    pub cancel: CancellationToken,
    finder: Arc<Finder>,
    own_addresses: Vec<String>,
    /// The addresses that each member gave for itself. Only these are passed on. One that came
    /// from a third member is dialled but not repeated, so a stale address cannot circulate.
    greeted: watch::Sender<BTreeMap<Name, Vec<String>>>,
    linked: Linked<Lanes>,
}

#[derive(Clone)]
struct Lanes {
    address: String,
    calls: MembersClient<Channel>,
    stops: MembersClient<Channel>,
}

impl Peers {
    /// `listen` is where [`serve_member`](crate::serve_member) listens. Others are told
    /// `advertise` instead, if it is given.
    pub fn start(
        identity: Identity,
        clock: FacilityClock,
        discovery: Discovery,
        listen: SocketAddr,
        advertise: Option<String>,
        cancel: CancellationToken,
    ) -> Result<Self, LinkError> {
        let mut finder = Finder::for_holder(&identity, clock.clone(), &discovery)?;
        finder.announce(&identity, listen)?;
        let finder = Arc::new(finder);
        let peers = Self(Arc::new(Cluster {
            acceptor: tls::acceptor(&identity, clock.clone())?,
            identity,
            clock,
            cancel: cancel.clone(),
            finder: finder.clone(),
            own_addresses: advertise.map_or_else(|| addresses_of(listen), |one| Ok(vec![one]))?,
            greeted: watch::Sender::default(),
            linked: Linked::default(),
        }));
        let dialling = peers.clone();
        let link = move |found| {
            let peers = dialling.clone();
            async move {
                let Err(reason) = peers.link(found).await;
                reason
            }
        };
        tokio::spawn(
            cancel.run_until_cancelled_owned(async move { finder.keep_linked(link).await }),
        );
        Ok(peers)
    }

    /// The other members that can be reached now.
    pub fn linked(&self) -> watch::Receiver<BTreeSet<Name>> {
        self.0.linked.names()
    }

    /// Where this member's link to another leads.
    pub fn address_of(&self, member: &Name) -> Option<String> {
        self.0.linked.get(member).map(|lanes| lanes.address)
    }

    /// This member's addresses, then the others'.
    pub fn addresses(&self) -> Vec<String> {
        let greeted = self.0.greeted.borrow();
        let all = self
            .0
            .own_addresses
            .iter()
            .chain(greeted.values().flatten());
        all.take(MAX_ADDRESSES).cloned().collect()
    }

    pub async fn call(
        &self,
        to: &Name,
        request: PeerRequest,
        within: Duration,
    ) -> Result<Reply, PeerError> {
        let mut lanes = self.lanes_for(to, &request)?;
        answer(lanes.calls.call(request), within).await
    }

    /// As [`call`](Self::call), on a connection that no other message can block.
    pub async fn urgent(
        &self,
        to: &Name,
        request: PeerRequest,
        within: Duration,
    ) -> Result<Reply, PeerError> {
        let mut lanes = self.lanes_for(to, &request)?;
        answer(lanes.stops.urgent(request), within).await
    }

    fn lanes_for(&self, to: &Name, request: &PeerRequest) -> Result<Lanes, PeerError> {
        wire::check_length(request.encoded_len()).map_err(PeerError::Refused)?;
        self.0.linked.get(to).ok_or(PeerError::Unreachable)
    }

    async fn link(&self, found: Found) -> Result<Infallible, String> {
        let second = self.0.finder.dial_again(&found).await?;
        let (calls, on_calls) = self.meet(found.channel).await?;
        let (stops, on_stops) = self.meet(second).await?;
        let address = found.address.clone();
        let _listed = self.0.linked.list(
            &found.name,
            Lanes {
                address,
                calls,
                stops,
            },
        );
        tracing::info!(member = %found.name, address = found.address, "linked to a member");
        // A member that has the new key is linked again at once, and raft repeats what was lost.
        let revoked = self.0.identity.await_revocation(|| found.generation);
        let mut rosters = pin!(select(on_calls, on_stops).take_until(revoked));
        while let Some(roster) = rosters.next().await {
            let roster = roster.map_err(|status| wire::explain(&status))?;
            let source = Source::Roster(found.name.clone());
            self.0.finder.learn(source, roster.addresses);
        }
        Err("the member hung up, or its issuing key was replaced".to_owned())
    }

    /// The stream has no end but an error, which is how a dead connection is noticed.
    async fn meet(&self, channel: Channel) -> Result<(MembersClient<Channel>, Rosters), String> {
        let mut client = MembersClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES);
        let addresses = self.0.own_addresses.clone();
        let rosters = timeout(HANDSHAKE_TIMEOUT, client.meet(Addresses { addresses }))
            .await
            .map_err(|_| "it did not answer the greeting")?
            .map_err(|status| wire::explain(&status))?;
        Ok((client, rosters.into_inner().boxed()))
    }
}

type Rosters = BoxStream<'static, Result<Addresses, Status>>;

async fn answer(
    call: impl Future<Output = Result<Response<Reply>, Status>>,
    within: Duration,
) -> Result<Reply, PeerError> {
    match timeout(within, call).await.map_err(|_| PeerError::Lost)? {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(wire::refusal(&status).map_or(PeerError::Lost, PeerError::Refused)),
    }
}

/// The addresses at which a listener can be reached, loopback last.
fn addresses_of(listen: SocketAddr) -> Result<Vec<String>, LinkError> {
    if !listen.ip().is_unspecified() {
        return Ok(vec![listen.to_string()]);
    }
    let mut interfaces = if_addrs::get_if_addrs().map_err(LinkError::Interfaces)?;
    interfaces.retain(|found| found.ip().is_ipv4() || listen.is_ipv6() && !found.is_link_local());
    interfaces.sort_by_key(|found| (found.is_loopback(), found.ip()));
    let with_port = |found: &if_addrs::Interface| SocketAddr::new(found.ip(), listen.port());
    let addresses = interfaces.iter().take(MAX_OWN_ADDRESSES).map(with_port);
    Ok(addresses.map(|address| address.to_string()).collect())
}

/// What a member serves to another member.
#[derive(Clone)]
pub(crate) struct ForMember {
    pub caller: Arc<Peer>,
    pub peers: Peers,
    pub service: Arc<dyn MemberService>,
}

#[async_trait]
impl Members for ForMember {
    type MeetStream = Rosters;

    async fn meet(&self, request: Request<Addresses>) -> Result<Response<Rosters>, Status> {
        let mut addresses = request.into_inner().addresses;
        addresses.truncate(MAX_OWN_ADDRESSES);
        let (cluster, name) = (&self.peers.0, &self.caller.name);
        let source = Source::Greeting(name.clone());
        cluster.finder.learn(source, addresses.clone());
        cluster.finder.redial_now();
        cluster.greeted.send_modify(|greeted| {
            greeted.insert(name.clone(), addresses);
        });
        let peers = self.peers.clone();
        let rosters = WatchStream::new(cluster.greeted.subscribe()).map(move |_| {
            let addresses = peers.addresses();
            Ok(Addresses { addresses })
        });
        Ok(Response::new(rosters.boxed()))
    }

    async fn call(&self, request: Request<PeerRequest>) -> Result<Response<Reply>, Status> {
        let reply = self.service.peer(&self.caller, request.into_inner()).await;
        let reply = reply.and_then(wire::check_size).map_err(wire::refuse)?;
        Ok(Response::new(reply))
    }

    async fn urgent(&self, request: Request<PeerRequest>) -> Result<Response<Reply>, Status> {
        let this = self.clone();
        tokio::spawn(async move { this.call(request).await })
            .await
            .map_err(|error| Status::internal(error.to_string()))?
    }
}
