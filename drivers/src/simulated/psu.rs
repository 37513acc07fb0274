//! A bench power supply that speaks SCPI over TCP.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{Faults, Instrument, Logbook, serve_commands, switch};
use crate::Address;

const MAX_CONNECTIONS: usize = 16;
/// More than the profile allows, so that only the bench stands between a caller and too much.
const MAX_VOLTS: f64 = 60.0;

/// The output was set, perhaps to what it was already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Switching {
    pub at: Instant,
    pub is_on: bool,
    pub by: Switcher,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switcher {
    /// `OUTP`.
    Command,
    /// `ABOR`.
    Stop,
    /// The front panel, or the protection.
    Itself,
}

/// It stops when it is dropped.
pub struct Psu {
    address: SocketAddr,
    supply: Arc<Mutex<(Supply, Faults)>>,
    _serving: AbortOnDropHandle<()>,
}

impl Psu {
    pub async fn start(listen: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(listen).await?;
        let supply = Arc::<Mutex<_>>::default();
        Ok(Self {
            address: listener.local_addr()?,
            supply: supply.clone(),
            _serving: AbortOnDropHandle::new(tokio::spawn(serve(listener, supply))),
        })
    }

    pub fn logbook(&self) -> Logbook {
        self.supply.lock().1.logbook.clone()
    }

    pub fn switchings(&self) -> Logbook<Switching> {
        self.supply.lock().0.switchings.clone()
    }

    /// As somebody at its front panel would.
    pub fn switch_on_by_hand(&self) {
        self.supply.lock().0.switch(true, Switcher::Itself);
    }

    pub fn address(&self) -> Address {
        Address::Tcp(self.address.to_string())
    }
}

async fn serve(listener: TcpListener, supply: Arc<Mutex<(Supply, Faults)>>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            let supply = supply.clone();
            connections.spawn(async move {
                stream.set_nodelay(true)?;
                let (commands, replies) = stream.split();
                serve_commands(&supply, commands, replies).await
            });
        }
    }
}

#[derive(Default)]
struct Supply {
    volts: f64,
    is_on: bool,
    is_tripped: bool,
    error: Option<&'static str>,
    switchings: Logbook<Switching>,
}

impl Instrument for Supply {
    const COMMAND_END: u8 = b'\n';
    const REPLY_END: &str = "\n";

    fn answer(&mut self, line: &str, faults: &mut Faults) -> Option<String> {
        let mut replies = Vec::new();
        for command in line.split(';') {
            let command = command.trim().trim_start_matches(':');
            let (header, argument) = command.split_once(' ').unwrap_or((command, ""));
            let header = header.to_ascii_uppercase();
            match self.ask(&header) {
                Some(reply) => replies.push(reply),
                None => self.error = self.obey(&header, argument, faults).err().or(self.error),
            }
        }
        (!replies.is_empty()).then(|| replies.join(";"))
    }
}

impl Supply {
    fn switch(&mut self, is_on: bool, by: Switcher) {
        self.is_on = is_on;
        let at = Instant::now();
        self.switchings.enter(Switching { at, is_on, by });
    }

    fn ask(&mut self, header: &str) -> Option<String> {
        Some(match header {
            "*IDN?" => "Labfabric,SIM-PSU,0,1".into(),
            "VOLT?" => format!("{:.3}", self.volts),
            "OUTP?" => u8::from(self.is_on).to_string(),
            "OUTP:PROT:TRIP?" => u8::from(self.is_tripped).to_string(),
            "SYST:ERR?" => self.error.take().unwrap_or("0,\"No error\"").into(),
            _ => return None,
        })
    }

    fn obey(
        &mut self,
        header: &str,
        argument: &str,
        faults: &mut Faults,
    ) -> Result<(), &'static str> {
        const OUT_OF_RANGE: &str = "-222,\"Data out of range\"";
        match header {
            "VOLT" => {
                let volts = argument.parse().ok();
                let volts = volts.filter(|volts| (0.0..=MAX_VOLTS).contains(volts));
                let volts = volts.ok_or(OUT_OF_RANGE)?;
                if faults.let_act(volts) {
                    self.volts = volts;
                }
            }
            "OUTP" => {
                let on = switch(argument).ok_or(OUT_OF_RANGE)?;
                if on && self.is_tripped {
                    return Err("-221,\"Settings conflict\"");
                }
                if faults.let_act(on.into()) {
                    self.switch(on, Switcher::Command);
                }
            }
            "ABOR" => self.switch(false, Switcher::Stop),
            "*CLS" => self.error = None,
            "SIM:TRIP" => {
                self.is_tripped = switch(argument).ok_or(OUT_OF_RANGE)?;
                self.switch(self.is_on && !self.is_tripped, Switcher::Itself);
            }
            "SIM:FAULT" => faults.inject(argument).ok_or(OUT_OF_RANGE)?,
            _ => return Err("-113,\"Undefined header\""),
        }
        Ok(())
    }
}
