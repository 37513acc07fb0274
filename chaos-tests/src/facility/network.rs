//! The wires between processes: a relay before each member, which can hold, delay or cut the bytes
//! of any one direction between any two hosts.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep_until};

use super::files::Addresses;
use super::{Host, Size, dialler};

const CHUNK_BYTES: usize = 16 * 1024;
const MAX_CHUNKS_IN_FLIGHT: usize = 256;

pub type Pids = Arc<Mutex<BTreeMap<Host, u32>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// As in a partition, nothing arrives and nothing fails. What was sent arrives once it heals.
    Held,
    Delayed(Duration),
}

/// One direction between two hosts.
struct Wire {
    flow: watch::Sender<Flow>,
    cut: Notify,
}

type Wires = Arc<BTreeMap<(Host, Host), Wire>>;

pub struct Network {
    wires: Wires,
    pids: Pids,
    _relays: JoinSet<()>,
}

impl Network {
    pub(super) async fn start(addresses: &Addresses, size: Size) -> anyhow::Result<Self> {
        let mut wires = BTreeMap::new();
        for from in size.hosts() {
            for to in size.hosts() {
                let (flow, cut) = (watch::Sender::new(Flow::Open), Notify::new());
                wires.insert((from, to), Wire { flow, cut });
            }
        }
        let (wires, pids, mut relays) = (Arc::new(wires), Pids::default(), JoinSet::new());
        for member in size.members() {
            let listener = TcpListener::bind(addresses.relay(member)).await?;
            let relay = Relay {
                member,
                link: addresses.link(member),
                wires: wires.clone(),
                pids: pids.clone(),
            };
            relays.spawn(relay.serve(listener));
        }
        Ok(Self {
            wires,
            pids,
            _relays: relays,
        })
    }

    pub(super) fn pids(&self) -> Pids {
        self.pids.clone()
    }

    pub fn set(&self, from: Host, to: Host, flow: Flow) {
        self.wires[&(from, to)].flow.send_replace(flow);
    }

    /// Ends the connections between two hosts, with whatever was on its way.
    pub fn cut(&self, one: Host, other: Host) {
        for ends in [(one, other), (other, one)] {
            self.wires[&ends].cut.notify_waiters();
        }
    }
}

#[derive(Clone)]
struct Relay {
    member: Host,
    link: SocketAddr,
    wires: Wires,
    pids: Pids,
}

impl Relay {
    async fn serve(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((stream, _)) => drop(connections.spawn(self.clone().connect(stream))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn connect(self, mut near: TcpStream) -> anyhow::Result<()> {
        let mut far = TcpStream::connect(self.link).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let (from, to, pids) = (
            near.peer_addr()?,
            near.local_addr()?,
            self.pids.lock().clone(),
        );
        let Some(dialler) = spawn_blocking(move || dialler::identify(from, to, &pids)).await?
        else {
            return Ok(());
        };
        let outward = &self.wires[&(dialler, self.member)];
        let inward = &self.wires[&(self.member, dialler)];
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
        tokio::select! {
            ended = outward.carry(near_in, far_out) => ended,
            ended = inward.carry(far_in, near_out) => ended,
            () = outward.cut.notified() => Ok(()),
        }
    }
}

impl Wire {
    async fn carry(&self, mut source: ReadHalf<'_>, mut sink: WriteHalf<'_>) -> anyhow::Result<()> {
        let (sending, mut in_flight) = mpsc::channel(MAX_CHUNKS_IN_FLIGHT);
        let take = async move {
            let mut buffer = vec![0; CHUNK_BYTES];
            while let Ok(count @ 1..) = source.read(&mut buffer).await {
                let chunk = (Instant::now(), buffer[..count].to_vec());
                sending.send(chunk).await?;
            }
            anyhow::Ok(())
        };
        let deliver = async {
            let mut flow = self.flow.subscribe();
            loop {
                let next = in_flight.recv().await;
                // The news of a connection's end does not cross a partition either.
                let passing = *flow.wait_for(|flow| *flow != Flow::Held).await?;
                let Some((sent, bytes)) = next else {
                    return anyhow::Ok(());
                };
                if let Flow::Delayed(delay) = passing {
                    sleep_until(sent + delay).await;
                }
                sink.write_all(&bytes).await?;
            }
        };
        tokio::try_join!(take, deliver).map(drop)
    }
}
