//! A relay between a driver and its instrument, which misbehaves on demand.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::Address;
use crate::port::{self, SerialSettings};
use crate::simulated::pty;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MQTT_PORT: u16 = 1883;
const OPC_UA_PORT: u16 = 4840;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// A request never arrives.
    LostRequest,
    /// It arrives, and its reply does not.
    LostReply,
    /// It arrives, and its reply is nonsense. Requests are never altered: they would act.
    GarbledReply,
    /// It arrives, and no reply gets back from then on.
    Silence,
}

#[derive(Default)]
struct Line {
    /// The damage, and how many requests pass before it.
    waiting: Option<(Damage, u32)>,
    /// What happens to replies.
    present: Option<Damage>,
    has_struck: bool,
}

pub struct Cable {
    /// Where the driver connects.
    pub address: Address,
    line: Arc<Mutex<Line>>,
    _relay: AbortOnDropHandle<()>,
}

impl Cable {
    /// Fails with [`io::ErrorKind::Unsupported`] for TLS, whose certificate names the real host,
    /// and for an address that only an adapter understands.
    pub(crate) async fn lay(
        to: &Address,
        serial: SerialSettings,
        folder: &Path,
    ) -> io::Result<Self> {
        let line = Arc::<Mutex<Line>>::default();
        let shared = line.clone();
        let (station, to) = (to.station(), to.port());
        let (address, relay) = match to {
            Address::Serial(_) => {
                let far = port::open(to, &serial, CONNECT_TIMEOUT).await?;
                let (link, near) = pty::open(&folder.join("cable.tty"))?;
                let address = link.address();
                let relay = async move {
                    let (_link, mut near) = (link, near);
                    let near = tokio::io::join(&mut near.commands, &mut near.replies);
                    let _unplugged = carry(near, far, &shared).await;
                };
                (address, tokio::spawn(relay))
            }
            Address::Other(_) => return Err(io::ErrorKind::Unsupported.into()),
            _ => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
                let (near, far) = detour(to, listener.local_addr()?.port())?;
                (near, tokio::spawn(accept(listener, far, shared)))
            }
        };
        let address = match station {
            Some(station) => Address::Shared(address.into(), station.clone()),
            None => address,
        };
        let _relay = AbortOnDropHandle::new(relay);
        Ok(Self {
            address,
            line,
            _relay,
        })
    }

    pub fn damage(&self, damage: Damage, after_requests: u32) {
        self.line.lock().waiting = Some((damage, after_requests));
    }

    /// Ends the fault, and returns whether it had been triggered.
    pub fn mend(&self) -> bool {
        std::mem::take(&mut *self.line.lock()).has_struck
    }
}

/// The address as it is through a relay at `port`, and where that relay connects.
fn detour(to: &Address, port: u16) -> io::Result<(Address, Address)> {
    let Address::Url(url) = to else {
        return Ok((Address::Tcp(format!("127.0.0.1:{port}")), to.clone()));
    };
    let usual = match url.scheme() {
        "http" => 80,
        "mqtt" => MQTT_PORT,
        "opc.tcp" => OPC_UA_PORT,
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    let (scheme, host) = (url.scheme(), url.host_str().unwrap_or_default());
    let near = format!("{scheme}://127.0.0.1:{port}{}", url.path()).parse();
    let far = Address::Tcp(format!("{host}:{}", url.port().unwrap_or(usual)));
    Ok((near.map_err(io::Error::other)?, far))
}

async fn accept(listener: TcpListener, far: Address, line: Arc<Mutex<Line>>) {
    let mut connections = JoinSet::new();
    while let Ok((near, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let (far, line) = (far.clone(), line.clone());
        connections.spawn(async move {
            near.set_nodelay(true)?;
            let far = port::open(&far, &SerialSettings::default(), CONNECT_TIMEOUT).await?;
            carry(near, far, &line).await
        });
    }
}

/// Whatever the driver writes in one go counts as a request.
async fn carry(
    mut near: impl AsyncRead + AsyncWrite + Unpin,
    mut far: impl AsyncRead + AsyncWrite + Unpin,
    line: &Mutex<Line>,
) -> io::Result<()> {
    let (mut request, mut reply) = (vec![0; 65_536], vec![0; 65_536]);
    loop {
        tokio::select! {
            read = near.read(&mut request) => match read? {
                0 => return Ok(()),
                n if line.lock().passes_request() => far.write_all(&request[..n]).await?,
                _ => {}
            },
            read = far.read(&mut reply) => match read? {
                0 => return Ok(()),
                n if line.lock().passes_reply(&mut reply[..n]) => near.write_all(&reply[..n]).await?,
                _ => {}
            },
        }
    }
}

impl Line {
    fn passes_request(&mut self) -> bool {
        self.present.take_if(|damage| *damage != Damage::Silence);
        match &mut self.waiting {
            Some((damage, 0)) => {
                (self.present, self.has_struck) = (Some(*damage), true);
                self.waiting = None;
            }
            Some((_, later)) => *later -= 1,
            None => {}
        }
        self.present != Some(Damage::LostRequest)
    }

    fn passes_reply(&self, reply: &mut [u8]) -> bool {
        if self.present == Some(Damage::GarbledReply) {
            let inner = reply.iter_mut().filter(|byte| !b"\r\n".contains(byte));
            inner.for_each(|byte| *byte = b'~');
        }
        !matches!(self.present, Some(Damage::LostReply | Damage::Silence))
    }
}
