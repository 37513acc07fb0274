//! Connections: TLS, their timeouts, and how many there may be.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{ServeError, Tls};
use crate::admission::{Admission, Place, Pool};
use fabric_facade::limits::{MAX_CONNECTIONS, MAX_HEADER_BYTES, SOCKET_TIMEOUT};

/// Connections past the limit that are held until their one request shows whether it is a stop.
const MAX_OVERFLOW: usize = 128;
/// How long answers in progress may take once the server is told to end.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// How long the rest of a refused request is read and thrown away.
const LINGER: Duration = Duration::from_secs(2);
/// The pause after a failed accept, which is mostly a lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What a request's handler knows about its connection.
#[derive(Clone)]
pub struct Connection {
    pub local: SocketAddr,
    past_limit: bool,
    /// The connection has ended, and not because the server is shutting down.
    pub hung_up: CancellationToken,
    slot: Weak<ConnectionSlot>,
}

/// What a connection takes up. It ends with the connection, not with its calls.
pub struct ConnectionSlot {
    place: Option<OwnedSemaphorePermit>,
    /// Its first principal's place, or None if that principal had none left.
    share: OnceLock<Option<Place>>,
}

impl Connection {
    /// Whether it is past the limit or past its principal's share, and so serves one request.
    pub fn is_overflow(&self) -> bool {
        self.past_limit || (self.slot()).is_some_and(|slot| matches!(slot.share.get(), Some(None)))
    }

    /// Whatever takes the socket over must hold this. None once the connection has ended.
    pub fn slot(&self) -> Option<Arc<ConnectionSlot>> {
        self.slot.upgrade()
    }

    pub fn count_for(&self, principal: &str, admission: &Admission) {
        if let Some(slot) = self.slot().filter(|_| !self.past_limit) {
            slot.share
                .get_or_init(|| admission.take_place(Pool::Connections, principal));
        }
    }
}

pub fn acceptor(tls: &Tls) -> Result<TlsAcceptor, ServeError> {
    let chain = CertificateDer::pem_slice_iter(pem(&tls.certificate_pem))
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| ServeError::Tls(format!("the certificate is not PEM: {error}")))?;
    let key = PrivateKeyDer::from_pem_slice(pem(&tls.key_pem))
        .map_err(|error| ServeError::Tls(format!("the key is not a PEM private key: {error}")))?;
    #[expect(deprecated, reason = "ring is the provider that builds without cmake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| ServeError::Tls(error.to_string()))?;
    Ok(TlsAcceptor::from(Arc::new(config)))
}

pub fn pem(text: &str) -> &[u8] {
    text.trim_start_matches('\u{feff}').as_bytes()
}

pub async fn run(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    shutdown: CancellationToken,
) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut overflow = VecDeque::<AbortHandle>::new();
    let mut tasks = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            () = shutdown.cancelled() => break,
            Some(_) = tasks.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let socket = match accepted {
            Ok((socket, _)) => socket,
            Err(error) => {
                tracing::warn!(%error, "could not accept a connection");
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let place = places.clone().try_acquire_owned().ok();
        let past_limit = place.is_none();
        let slot = ConnectionSlot {
            place,
            share: OnceLock::new(),
        };
        let served = serve_connection(
            socket,
            Arc::new(slot),
            tls.clone(),
            router.clone(),
            shutdown.clone(),
        );
        let task = tasks.spawn(async move {
            if let Err(error) = served.await {
                tracing::debug!(%error, "a connection ended badly");
            }
        });
        if past_limit {
            // The newest always gets in, so that idle connections cannot shut out a stop.
            overflow.retain(|task| !task.is_finished());
            overflow.push_back(task);
            if overflow.len() > MAX_OVERFLOW
                && let Some(oldest) = overflow.pop_front()
            {
                oldest.abort();
            }
        }
    }
    drop(listener);
    let drained = async { while tasks.join_next().await.is_some() {} };
    if timeout(SHUTDOWN_GRACE, drained).await.is_err() {
        tracing::debug!(
            open = tasks.len(),
            "closing connections that are still in use"
        );
    }
}

async fn serve_connection(
    socket: TcpStream,
    slot: Arc<ConnectionSlot>,
    tls: Option<TlsAcceptor>,
    router: Router,
    shutdown: CancellationToken,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    // Ends a connection whose peer has vanished or has stopped reading.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(SOCKET_TIMEOUT))?;
    let connection = Connection {
        local: socket.local_addr()?,
        past_limit: slot.place.is_none(),
        hung_up: CancellationToken::new(),
        slot: Arc::downgrade(&slot),
    };
    match tls {
        None => serve_http(socket, connection, router, shutdown).await,
        Some(tls) => {
            let socket = timeout(SOCKET_TIMEOUT, tls.accept(socket)).await??;
            serve_http(socket, connection, router, shutdown).await
        }
    }
}

async fn serve_http(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    connection: Connection,
    router: Router,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let (keep_alive, hung_up) = (!connection.past_limit, connection.hung_up.clone());
    // Each request is its own task from the moment that it is parsed: a caller who sends
    // a stop and hangs up has still sent a stop.
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        let answered = tokio::spawn(router.clone().oneshot(request));
        async { answered.await.map(|Ok(response)| response) }
    });
    let mut served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(SOCKET_TIMEOUT)
        .max_header_size(MAX_HEADER_BYTES)
        .keep_alive(keep_alive)
        .serve_connection(TokioIo::new(socket), service)
        .with_upgrades();
    let Some(outcome) = shutdown.run_until_cancelled(&mut served).await else {
        Pin::new(&mut served).graceful_shutdown();
        return served.await.map_err(io::Error::other);
    };
    hung_up.cancel();
    outcome.map_err(io::Error::other)?;
    let Some(mut socket) = served.into_parts().map(|parts| parts.io.into_inner()) else {
        return Ok(());
    };
    // Closing on unread bytes resets the connection, and the caller would never see its refusal.
    timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await??;
    Ok(())
}
