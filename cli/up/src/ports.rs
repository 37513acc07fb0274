//! The ports that the processes of `up` listen on.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

use anyhow::{Context, bail};
use fabric_schemas::ids::random_bytes;

/// How far from the first port each kind begins.
pub const MEMBER_API: u16 = 0;
pub const BENCH_API: u16 = 10;
pub const MEMBER_LINK: u16 = 50;
pub const MAX_FIRST_PORT: u16 = u16::MAX - MEMBER_LINK - crate::MAX_CONTROLS;

/// Below the ports that Linux and macOS lend to outgoing connections, one of which
/// could otherwise take a killed process's port before it is started again.
const BELOW_EPHEMERAL: Range<u16> = 10_000..32_768;
const MAX_DRAWS: usize = 1000;

/// A process cannot listen where it was told to.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct AddressInUse(pub String);

impl AddressInUse {
    /// Beyond the exit codes of CORE-137, so that whoever chose the port can choose again.
    pub const EXIT_CODE: u8 = 6;
}

pub struct Ports {
    /// 0 for any.
    first: u16,
    /// Keeps each port until all are chosen, so that none is chosen twice.
    held: Vec<TcpListener>,
}

impl Ports {
    pub fn starting_at(first: u16) -> Self {
        Self {
            first,
            held: Vec::new(),
        }
    }

    /// The address at `offset` from the first port, or any. It is free once `self` is dropped.
    pub fn take(&mut self, offset: u16) -> anyhow::Result<SocketAddr> {
        for _ in 0..MAX_DRAWS {
            let port = match self.first {
                0 => {
                    BELOW_EPHEMERAL.start
                        + u16::from_le_bytes(random_bytes())
                            % (BELOW_EPHEMERAL.end - BELOW_EPHEMERAL.start)
                }
                first => first + offset,
            };
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
            match TcpListener::bind(address) {
                Ok(listener) => {
                    self.held.push(listener);
                    return Ok(address);
                }
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                    return Err(error).with_context(|| format!("cannot listen on {address}"));
                }
                Err(_) if self.first != 0 => bail!(AddressInUse(format!(
                    "{address} is in use; stop what listens there, or pass `--port 0` for free ports"
                ))),
                Err(_) => {}
            }
        }
        bail!("found no free port in {BELOW_EPHEMERAL:?}; name one with `--port`")
    }
}
