//! The HTTP binding (TPT-010 to TPT-020).

mod artifacts;
mod body;
mod certificate;
mod connections;
mod events;
mod guard;
mod listener;
mod mcp;
mod metrics;
mod refusal;
mod routes;
mod sign_in;
mod watch;
mod ws;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{MethodRouter, get, post};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::certificate::{ApiCertificate, ServedTls};
use self::guard::AllowedNames;
use self::mcp::Hosts;
use crate::dispatch::Dispatcher;
use fabric_facade::rpc::BACKUP_PATH;
use fabric_facade::sign_in::SIGN_IN_PATH;
use fabric_facade::{Endpoint, Role};

const RPC_PATH: &str = "/mhs/v1/rpc";
const EVENTS_PATH: &str = "/mhs/v1/events";
const WS_PATH: &str = "/mhs/v1/ws";
const WATCH_PATH: &str = "/x-fabric/v1/watch";
const MCP_PATH: &str = "/mcp";
/// Every path that is served.
pub const ROUTES: [&str; 18] = [
    RPC_PATH,
    EVENTS_PATH,
    WS_PATH,
    WATCH_PATH,
    MCP_PATH,
    "/mhs/v1/schema/{*reference}",
    "/mhs/v1/artifacts/{digest}",
    "/metrics",
    "/metrics/targets",
    BACKUP_PATH,
    "/.well-known/mhs.json",
    "/healthz",
    "/readyz",
    fabric_console::PAGE_ROUTE,
    fabric_console::FILE_ROUTE,
    SIGN_IN_PATH,
    sign_in::METADATA_PATH,
    "/.well-known/oauth-protected-resource",
];

#[derive(Clone, Default)]
pub struct ServeOptions {
    /// Required unless the listener is on loopback.
    pub tls: Option<ServedTls>,
    /// Names that a request's `Host` may have, besides loopback and the listener's own address.
    pub allowed_hosts: Vec<String>,
    /// Web pages that may call the API, such as `https://console.example`.
    pub allowed_origins: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub struct Tls {
    /// The server's certificate, then any intermediates.
    pub certificate_pem: String,
    pub key_pem: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(
        "{0} is not a loopback address, so the API needs TLS there: \
         give it a certificate and key, or listen on 127.0.0.1 (MHS.AUTH.TRANSPORT_INSECURE)"
    )]
    Insecure(SocketAddr),
    #[error("the API's certificate and key cannot be used: {0}")]
    Tls(String),
    #[error("the API's socket failed: {0}")]
    Socket(#[from] std::io::Error),
}

/// What every route shares.
struct Site {
    dispatcher: Dispatcher,
    allowed: AllowedNames,
    /// WebSockets outlive the HTTP connections that they began as.
    sockets: TaskTracker,
    /// None at a bench, which serves no MCP.
    hosts: Option<Hosts>,
    shutdown: CancellationToken,
}

/// Serves `endpoint` until `shutdown` is cancelled and the calls in flight have been answered.
pub async fn serve(
    endpoint: Arc<dyn Endpoint>,
    listener: TcpListener,
    options: ServeOptions,
    shutdown: CancellationToken,
) -> Result<(), ServeError> {
    let tls = options.tls_for(listener.local_addr()?)?;
    let drained = CancellationToken::new();
    let (transports, hosts): (&[_], _) = match endpoint.role() {
        Role::Member(_) => (&["http", "sse", "ws", "mcp"], Some(Hosts::default())),
        Role::Bench(_) => (&["http", "sse", "ws"], None),
    };
    let site = Arc::new(Site {
        dispatcher: Dispatcher::new(endpoint, transports),
        allowed: AllowedNames {
            scheme: if tls.is_some() { "https" } else { "http" },
            allowed_hosts: options.allowed_hosts,
            allowed_origins: options.allowed_origins,
        },
        sockets: TaskTracker::new(),
        hosts,
        shutdown: drained.clone(),
    });
    let admitted = from_fn_with_state(site.clone(), guard::admit);
    // In the order of `ROUTES`.
    let handlers: [MethodRouter<Arc<Site>>; ROUTES.len()] = [
        post(routes::rpc),
        get(events::stream).route_layer(admitted.clone()),
        get(ws::upgrade).route_layer(admitted.clone()),
        get(watch::upgrade).route_layer(admitted.clone()),
        post(mcp::serve),
        get(routes::schema).route_layer(admitted.clone()),
        get(artifacts::fetch).route_layer(admitted.clone()),
        get(metrics::text).route_layer(admitted.clone()),
        get(metrics::targets).route_layer(admitted.clone()),
        get(routes::backup).route_layer(admitted),
        get(routes::descriptor).route_layer(from_fn(guard::offload)),
        get("alive\n"),
        get(routes::ready),
        get(routes::console_page),
        get(routes::console_file),
        get(sign_in::provider).post(sign_in::step),
        get(sign_in::metadata),
        get(sign_in::metadata),
    ];
    let router = (ROUTES.into_iter().zip(handlers))
        .fold(Router::new(), |router, (path, handler)| {
            router.route(path, handler)
        })
        .method_not_allowed_fallback(routes::wrong_method)
        .fallback(routes::unknown_path)
        .layer(from_fn_with_state(site.clone(), guard::check_origin))
        .with_state(site.clone());
    let drain = async {
        shutdown.cancelled().await;
        site.dispatcher.admission.drain().await;
        drained.cancel();
        site.sockets.close();
        site.sockets.wait().await;
    };
    tokio::join!(drain, listener::run(listener, tls, router, drained.clone()));
    Ok(())
}

impl ServeOptions {
    fn tls_for(&self, address: SocketAddr) -> Result<Option<ServedTls>, ServeError> {
        match &self.tls {
            Some(tls) => Ok(Some(tls.clone())),
            None if address.ip().to_canonical().is_loopback() => Ok(None),
            None => Err(ServeError::Insecure(address)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_served_without_tls() {
        let plain = |address: &str| ServeOptions::default().tls_for(address.parse().unwrap());
        for address in ["127.0.0.1:7400", "127.8.0.1:7400", "[::1]:7400"] {
            assert!(plain(address).is_ok(), "{address}");
        }
        for address in ["0.0.0.0:7400", "[::]:7400", "192.0.2.1:7400"] {
            assert!(
                matches!(plain(address), Err(ServeError::Insecure(_))),
                "{address}"
            );
        }
    }
}
