//! Connections: TLS and their timeouts.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures::FutureExt;
use hyper::Method;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::connections::{Connection, ConnectionSlot, Connections};
use super::{ServeError, ServedTls, Tls};
use fabric_facade::limits::{MAX_HEADER_BYTES, SOCKET_TIMEOUT};

/// What a connection buffers in each direction, beside what counts for its principal.
const BUFFER_BYTES: usize = 2 * MAX_HEADER_BYTES;
/// Connections that wait to be accepted. Past it, the kernel makes a newcomer wait for a second,
/// and in a burst of connections that newcomer may be a stop.
const BACKLOG: i32 = 4096;
/// How long answers in progress may take once the server is told to end.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// How long the rest of a refused request is read and thrown away.
const LINGER: Duration = Duration::from_secs(2);
/// The pause after a failed accept, which is mostly a lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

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
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => "the key is not the certificate's".to_owned(),
            other => other.to_string(),
        })
        .map_err(ServeError::Tls)?;
    Ok(TlsAcceptor::from(Arc::new(config)))
}

pub fn pem(text: &str) -> &[u8] {
    text.trim_start_matches('\u{feff}').as_bytes()
}

pub async fn run(
    listener: TcpListener,
    tls: Option<ServedTls>,
    router: Router,
    shutdown: CancellationToken,
) {
    if let Err(error) = socket2::SockRef::from(&listener).listen(BACKLOG) {
        tracing::warn!(%error, "the queue of new connections keeps its default length");
    }
    let connections = Connections::default();
    let mut tasks = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            () = shutdown.cancelled() => break,
            Some(_) = tasks.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "could not accept a connection");
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let (slot, evicted) = connections.accept(peer.ip());
        let acceptor = tls.as_ref().map(ServedTls::acceptor);
        let served = serve_connection(socket, slot, acceptor, router.clone(), shutdown.clone());
        tasks.spawn(async move {
            if let Some(Err(error)) = evicted.run_until_cancelled(served).await {
                tracing::debug!(%error, "a connection ended badly");
            }
        });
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
    let connection = Connection::new(socket.local_addr()?, &slot);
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
    let hung_up = connection.hung_up.clone();
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        let may_act = request.method() == Method::POST;
        let answered = router.clone().oneshot(request).map(|Ok(response)| response);
        // A call is its own task from the moment that it is parsed: a caller who sends a stop and
        // hangs up has still sent a stop. Any other request ends with its connection.
        match may_act {
            true => tokio::spawn(answered).left_future(),
            false => answered.map(Ok).right_future(),
        }
    });
    let mut served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(SOCKET_TIMEOUT)
        .max_header_size(MAX_HEADER_BYTES)
        .max_buf_size(BUFFER_BYTES)
        // An answer is then held, and counted, until it is written. Otherwise it would be copied.
        .writev(true)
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
