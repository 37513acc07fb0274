//! A TCP relay whose connections a test can freeze or cut.

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::facility::until;

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Open,
    /// Nothing passes, and neither end is told.
    Frozen,
    Cut,
}

pub struct Relay {
    /// For each connection, in the order of their arrival.
    flows: watch::Sender<Vec<Flow>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    /// A link's first connection is its call lane, and its second its stop lane.
    pub const CALL_LANE: usize = 0;
    pub const STOP_LANE: usize = 1;

    pub fn start(listener: TcpListener, target: &str) -> Self {
        let flows = watch::Sender::new(Vec::new());
        let (accepted, target) = (flows.clone(), target.to_owned());
        let accepting = tokio::spawn(async move {
            for n in 0.. {
                let (near, _) = listener.accept().await.unwrap();
                accepted.send_modify(|flows| flows.push(Flow::Open));
                if let Ok(far) = TcpStream::connect(&target).await {
                    tokio::spawn(carry(near, far, accepted.subscribe(), n));
                }
            }
        });
        Self {
            flows,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    pub async fn until_used(&self) {
        until(self.flows.subscribe(), |flows| !flows.is_empty()).await;
    }

    pub fn set(&self, connection: usize, flow: Flow) {
        self.flows.send_modify(|flows| flows[connection] = flow);
    }
}

async fn carry(
    mut near: TcpStream,
    mut far: TcpStream,
    mut flows: watch::Receiver<Vec<Flow>>,
    n: usize,
) {
    near.set_nodelay(true).and(far.set_nodelay(true)).ok();
    tokio::select! {
        biased;
        _ = flows.wait_for(|flows| flows[n] != Flow::Open) => {}
        _ = copy_bidirectional(&mut near, &mut far) => return,
    }
    flows.wait_for(|flows| flows[n] == Flow::Cut).await.ok();
}
