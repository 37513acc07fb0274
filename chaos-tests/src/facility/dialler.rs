//! Which process made a connection. It is encrypted, so the kernel is asked who owns its other end.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::PathBuf;

use super::Host;

/// The kernel's list can skip a line while sockets come and go.
const MAX_READINGS: usize = 3;

/// None if the connection is gone already, or is none of `pids`'.
pub fn identify(from: SocketAddr, to: SocketAddr, pids: &BTreeMap<Host, u32>) -> Option<Host> {
    let ends = format!("{} {}", spelled(from)?, spelled(to)?);
    let inode = (0..MAX_READINGS).find_map(|_| inode(&ends))?;
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let owns = |pid: u32| {
        let open = fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten();
        (open.flatten()).any(|fd| fs::read_link(fd.path()).is_ok_and(|target| target == socket))
    };
    let owner = pids.iter().find(|(_, pid)| owns(**pid));
    owner.map(|(host, _)| *host)
}

fn inode(ends: &str) -> Option<String> {
    let table = BufReader::new(File::open("/proc/net/tcp").ok()?);
    let mut lines = table.lines().map_while(Result::ok);
    let line = lines.find(|line| line.contains(ends))?;
    line.split_whitespace().nth(9).map(str::to_owned)
}

fn spelled(address: SocketAddr) -> Option<String> {
    let SocketAddr::V4(address) = address else {
        return None;
    };
    let ip = u32::from_ne_bytes(address.ip().octets());
    Some(format!("{ip:08X}:{:04X}", address.port()))
}
