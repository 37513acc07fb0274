//! A member's link port. The caller's certificate selects the one service that it can reach.

mod benches;
mod lane;
mod link;
mod offset;

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;
use tonic::body::Body;

use self::benches::{BenchHandler, HalfOpen};
pub use self::link::BenchLink;
use crate::joining::JoiningHandler;
use crate::peers::ForMember;
use crate::tls;
use crate::wire::benches_server::BenchesServer;
use crate::wire::joining_server::JoiningServer;
use crate::wire::members_server::MembersServer;
use crate::wire::{HANDSHAKE_TIMEOUT, JOIN_TIMEOUT, MAX_FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT};
use crate::{MemberService, Peers, version};
use fabric_proto::Role;
use fabric_trust::Peer;

/// Connections that have proved no certificate yet. More wait in the listener's backlog.
const MAX_ANONYMOUS_CONNECTIONS: usize = 128;
const MAX_APPLICATION_BYTES: usize = 4096;
/// Calls in flight on one connection.
const JOINER_STREAMS: u32 = 1;
const BENCH_STREAMS: u32 = 64;
const MEMBER_STREAMS: u32 = 4096;
/// The usual reason why `accept` fails is a lack of file descriptors, which takes time to pass.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Failure = Box<dyn Error + Send + Sync>;

struct LinkPort {
    peers: Peers,
    service: Arc<dyn MemberService>,
    half_open: Arc<HalfOpen>,
}

/// Serves joiners, benches and other members until the token that `peers` holds is cancelled.
pub async fn serve_member(listener: TcpListener, peers: Peers, service: Arc<dyn MemberService>) {
    let cancel = peers.0.cancel.clone();
    let port = Arc::new(LinkPort {
        peers,
        service,
        half_open: Arc::default(),
    });
    let anonymous_slots = Arc::new(Semaphore::new(MAX_ANONYMOUS_CONNECTIONS));
    let accepting = async {
        while let Ok(anonymous_slot) = anonymous_slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((tcp, from)) => {
                    let port = port.clone();
                    tokio::spawn(cancel.clone().run_until_cancelled_owned(async move {
                        if let Err(error) = port.serve(tcp, anonymous_slot).await {
                            tracing::debug!(%from, %error, "a connection to the link port failed");
                        }
                    }));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a link");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    };
    cancel.run_until_cancelled(accepting).await;
}

impl LinkPort {
    async fn serve(
        &self,
        tcp: TcpStream,
        anonymous_slot: OwnedSemaphorePermit,
    ) -> Result<(), Failure> {
        tcp.set_nodelay(true)?;
        let stream = timeout(HANDSHAKE_TIMEOUT, self.peers.0.acceptor.accept(tcp)).await??;
        if !version::is_agreed(stream.get_ref().1) {
            return Err("the caller named no link version".into());
        }
        let own = &self.peers.0.identity;
        let Some(shown) = tls::shown(stream.get_ref().1)? else {
            let (ca, service) = (own.ca().fingerprint(), self.service.clone());
            let server = JoiningServer::new(JoiningHandler { ca, service })
                .max_decoding_message_size(MAX_APPLICATION_BYTES);
            return timeout(JOIN_TIMEOUT, serve_http2(stream, server, JOINER_STREAMS)).await?;
        };
        drop(anonymous_slot);
        let caller = Arc::new(shown.holder()?);
        // A bench is known by its own key, so it outlives the key that certified it.
        let shut_out = async {
            own.await_revocation(|| shown.generation).await;
            if caller.role == Role::Bench && self.service.lists(&caller) {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            () = shut_out => Err(tls::REVOKED.into()),
            served = self.serve_holder(stream, caller.clone()) => served,
        }
    }

    async fn serve_holder(
        &self,
        stream: TlsStream<TcpStream>,
        caller: Arc<Peer>,
    ) -> Result<(), Failure> {
        let (peers, service) = (self.peers.clone(), self.service.clone());
        match caller.role {
            Role::Bench => {
                let server = BenchesServer::new(BenchHandler {
                    caller,
                    peers,
                    service,
                    half_open: self.half_open.clone(),
                });
                let server = server.max_decoding_message_size(MAX_FRAME_BYTES);
                serve_http2(stream, server, BENCH_STREAMS).await
            }
            Role::Control => {
                let server = MembersServer::new(ForMember {
                    caller,
                    peers,
                    service,
                });
                let server = server.max_decoding_message_size(MAX_FRAME_BYTES);
                serve_http2(stream, server, MEMBER_STREAMS).await
            }
        }
    }
}

async fn serve_http2<S>(
    stream: TlsStream<TcpStream>,
    server: S,
    streams: u32,
) -> Result<(), Failure>
where
    S: tower::Service<
            hyper::Request<Incoming>,
            Response = hyper::Response<Body>,
            Error = Infallible,
        >,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_concurrent_streams(streams)
        // After this process was paused, callers may have reset every call that waits in the
        // socket. By default hyper takes that many resets for an attack, and closes the connection.
        .max_pending_accept_reset_streams(streams as usize)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(server));
    Ok(connection.await?)
}
