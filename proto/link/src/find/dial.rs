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

/// Why no member of this facility answered at an address.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(
        "it does not speak link version {}; upgrade the older of the two",
        version::VERSION
    )]
    OtherVersion,
    #[error("it belongs to another facility")]
    OtherFacility,
    #[error("{}", tls::REVOKED)]
    Revoked,
    #[error("it did not answer the TLS handshake")]
    Silent,
    #[error("{0}")]
    Failed(String),
}

pub async fn dial(connector: &TlsConnector, address: &str) -> Result<Found, DialError> {
    let tcp = connect(address).await?;
    let handshake = timeout(HANDSHAKE_TIMEOUT, shake_hands(connector, address, tcp));
    handshake.await.map_err(|_| DialError::Silent)?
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

async fn shake_hands(
    connector: &TlsConnector,
    address: &str,
    tcp: TcpStream,
) -> Result<Found, DialError> {
    let host = ServerName::from(tcp.peer_addr()?.ip());
    let stream = connector.connect(host, tcp).await?;
    let shown = tls::shown(stream.get_ref().1).map_err(io::Error::other)?;
    let shown = shown.ok_or(io::Error::from(io::ErrorKind::PermissionDenied))?;
    let member = shown.holder().map_err(io::Error::other)?;
    if !version::is_agreed(stream.get_ref().1) {
        return Err(DialError::OtherVersion);
    }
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
        generation: shown.generation,
        address: address.to_owned(),
        channel,
    })
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        use rustls::Error::{AlertReceived, InvalidCertificate};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(InvalidCertificate(CertificateError::UnknownIssuer)) => Self::OtherFacility,
            Some(InvalidCertificate(CertificateError::Revoked)) => Self::Revoked,
            Some(AlertReceived(AlertDescription::NoApplicationProtocol)) => Self::OtherVersion,
            _ => Self::Failed(wire::root_cause(&error)),
        }
    }
}

/// A link ends with a sentence for the log.
impl From<DialError> for String {
    fn from(error: DialError) -> Self {
        error.to_string()
    }
}
