//! One connection: TCP, TLS, HTTP/2.

use std::future::ready;
use std::io;
use std::time::Duration;

use futures::future::select_ok;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::transport::Endpoint;

use super::Found;
use crate::wire::{self, HANDSHAKE_TIMEOUT, PING_INTERVAL, PING_TIMEOUT};
use crate::{tls, version};

/// An address that swallows packets is still tried this often.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn dial(connector: &TlsConnector, address: &str) -> Result<Found, String> {
    let tcp = connect(address).await.map_err(|error| error.to_string())?;
    timeout(HANDSHAKE_TIMEOUT, shake_hands(connector, address, tcp))
        .await
        .map_err(|_| "it did not answer the TLS handshake")?
        .map_err(|error| explain(&error))
}

/// Tries all of a host name's addresses at once.
async fn connect(address: &str) -> io::Result<TcpStream> {
    let attempts: Vec<_> = lookup_host(address)
        .await?
        .map(|address| Box::pin(TcpStream::connect(address)))
        .collect();
    if attempts.is_empty() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    let (tcp, _) = timeout(CONNECT_TIMEOUT, select_ok(attempts)).await??;
    tcp.set_nodelay(true)?;
    Ok(tcp)
}

async fn shake_hands(connector: &TlsConnector, address: &str, tcp: TcpStream) -> io::Result<Found> {
    let host = ServerName::from(tcp.peer_addr()?.ip());
    let stream = connector.connect(host, tcp).await?;
    let member = tls::peer(stream.get_ref().1).map_err(io::Error::other)?;
    let member = member.ok_or(io::ErrorKind::PermissionDenied)?;
    let generation = tls::generation(stream.get_ref().1);
    let version = version::agreed(stream.get_ref().1);
    let version = version.ok_or_else(|| io::Error::other(version::mismatch()))?;
    // The channel gets this one stream. If it could reconnect, it might reach another member.
    let mut stream = Some(TokioIo::new(stream));
    let only_once = tower::service_fn(move |_| {
        ready(
            stream
                .take()
                .ok_or(io::Error::from(io::ErrorKind::NotConnected)),
        )
    });
    let channel = Endpoint::from_static("http://member")
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .connect_with_connector(only_once)
        .await
        .map_err(io::Error::other)?;
    Ok(Found {
        name: member.name,
        generation,
        version,
        address: address.to_owned(),
        channel,
    })
}

fn explain(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "it belongs to another facility".to_owned()
        }
        Some(rustls::Error::InvalidCertificate(CertificateError::Revoked)) => {
            "it is from before the facility was restored from a backup".to_owned()
        }
        Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
            version::mismatch()
        }
        _ => wire::root_cause(error),
    }
}
