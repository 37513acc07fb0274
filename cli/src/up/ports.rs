//! The ports that the processes of `up` listen on.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

use anyhow::{Context, bail};
use fabric_schemas::ids::random_bytes;

use crate::Exit;

/// How far from the first port each kind begins.
pub const MEMBER_API: u16 = 0;
pub const BENCH_API: u16 = 10;
pub const MEMBER_LINK: u16 = 50;
pub const MAX_FIRST: u16 = u16::MAX - MEMBER_LINK - super::MAX_CONTROLS;

/// Below the ports that Linux and macOS lend to outgoing connections, one of which
/// could otherwise take a killed process's port before it is started again.
const UNLENT: Range<u16> = 10_000..32_768;
const MAX_DRAWS: usize = 1000;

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
                    UNLENT.start + u16::from_le_bytes(random_bytes()) % (UNLENT.end - UNLENT.start)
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
                Err(_) if self.first != 0 => bail!(Exit::AddressInUse(format!(
                    "{address} is in use; stop what listens there, or pass `--port 0` for free ports"
                ))),
                Err(_) => {}
            }
        }
        bail!("found no free port in {UNLENT:?}; name one with `--port`")
    }
}
