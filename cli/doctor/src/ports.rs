//! Whether the process can listen where its file says, or is itself the one that does.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use fabric_link::probe;
use tokio::net::TcpSocket;

use crate::finding::{Check, Finding};
use crate::process::{Config, Process};

/// Also whether the process is running.
pub async fn check(process: &Process) -> (bool, Vec<Finding>) {
    let ports = match &process.config {
        Config::Member(it) => vec![
            ("api.listen", it.api.listen),
            ("link.listen", it.link_listen),
        ],
        Config::Bench(it) => vec![("listen", it.listen)],
    };
    let tried: Vec<_> = (ports.into_iter())
        .map(|(key, address)| (key, address, try_bind(address)))
        .collect();
    let is_running = tried.iter().any(|(.., bound)| bound.is_err()) && is_running(process).await;
    let judge = |(key, address, bound): (_, SocketAddr, io::Result<()>)| {
        let Err(error) = bound else {
            return Check::Ports.ok(format!("{address} (`{key}`) is free"));
        };
        let remedy = match error.kind() {
            ErrorKind::AddrInUse if is_running => {
                return Check::Ports.ok(format!("{address} (`{key}`) is served by this process"));
            }
            // Until it has joined, a member holds its ports and answers on neither.
            ErrorKind::AddrInUse if process.member().is_some() && process.identity().is_none() => {
                let message = format!("{address} (`{key}`) is in use, perhaps by this member");
                return Check::Ports.unchecked(message, "`ss -ltnp` shows who holds it.");
            }
            ErrorKind::AddrInUse => format!(
                "`ss -ltnp 'sport = :{}'` shows who holds it. End that, or change `{key}`.",
                address.port()
            ),
            ErrorKind::AddrNotAvailable => {
                format!("Set `{key}` to an address that this machine has; `ip address` lists them.")
            }
            _ => format!("Change `{key}`. Ports below 1024 need privileges."),
        };
        Check::Ports.problem(format!("cannot listen on {address}: {error}"), remedy)
    };
    (is_running, tried.into_iter().map(judge).collect())
}

/// It never listens, so a process that starts at this moment still gets its port.
fn try_bind(address: SocketAddr) -> io::Result<()> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)
}

async fn is_running(process: &Process) -> bool {
    match (&process.config, process.identity()) {
        (Config::Bench(bench), _) => fabric_node::is_running(&bench.data_dir),
        (Config::Member(member), Some(identity)) => {
            let address = from_here(member.link_listen).to_string();
            probe::member_at(identity, &address).await.as_ref() == Ok(identity.name())
        }
        (Config::Member(_), None) => false,
    }
}

/// Where this machine reaches a listener of its own.
pub fn from_here(mut listen: SocketAddr) -> SocketAddr {
    if listen.ip().is_unspecified() {
        listen.set_ip(match listen {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    listen
}
