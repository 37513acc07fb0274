//! A dosing pump that speaks lines over a serial port.

use std::io;
use std::path::Path;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::pty::{self, Link};
use super::{Faults, Instrument, Logbook, serve_commands};
use crate::Address;

/// It stops when it is dropped.
pub struct Pump {
    link: Link,
    logbook: Logbook,
    _serving: AbortOnDropHandle<()>,
}

impl Pump {
    /// Makes `link` the name of its port, in place of any symbolic link that is there.
    pub async fn start(link: &Path) -> io::Result<Self> {
        let (link, cable) = pty::open(link)?;
        let faults = Faults::default();
        let logbook = faults.logbook.clone();
        let serving = tokio::spawn(async move {
            let mut cable = cable;
            let pump = Mutex::new((Mechanism::default(), faults));
            if let Err(error) = serve_commands(&pump, &mut cable.commands, &mut cable.replies).await
            {
                tracing::error!(%error, "the simulated pump lost its port");
            }
        });
        Ok(Self {
            link,
            logbook,
            _serving: AbortOnDropHandle::new(serving),
        })
    }

    pub fn logbook(&self) -> Logbook {
        self.logbook.clone()
    }

    pub fn address(&self) -> Address {
        self.link.address()
    }
}

#[derive(Default)]
struct Mechanism {
    doses: u64,
    latest: Option<Dose>,
}

struct Dose {
    started: Instant,
    volume_ul: f64,
    flow_ul_per_s: f64,
}

impl Dose {
    fn moved_ul(&self) -> f64 {
        (self.started.elapsed().as_secs_f64() * self.flow_ul_per_s).min(self.volume_ul)
    }
}

impl Instrument for Mechanism {
    const COMMAND_END: u8 = b'\r';
    const REPLY_END: &str = "\r\n";

    fn answer(&mut self, command: &str, faults: &mut Faults) -> Option<String> {
        let moved = self.latest.as_ref().map_or(0.0, Dose::moved_ul);
        let is_running = (self.latest.as_ref()).is_some_and(|dose| moved < dose.volume_ul);
        let taken = match command.split(' ').collect::<Vec<_>>()[..] {
            ["ID?"] => return Some("LABFABRIC SIM-PUMP 1".into()),
            ["STATUS?"] => {
                let (state, doses) = (if is_running { "RUN" } else { "IDLE" }, self.doses);
                return Some(format!("{state} doses={doses} moved={moved}"));
            }
            ["DOSE", ..] if is_running => return Some("BUSY".into()),
            ["DOSE", "FWD" | "REV", volume, flow] => self.dose(volume, flow, faults),
            ["STOP"] => {
                if let Some(dose) = &mut self.latest {
                    dose.volume_ul = moved;
                }
                Some(())
            }
            ["FAULT", arguments] => faults.inject(arguments),
            _ => None,
        };
        Some(taken.map_or("ERR bad command", |()| "OK").into())
    }
}

impl Mechanism {
    fn dose(&mut self, volume: &str, flow: &str, faults: &mut Faults) -> Option<()> {
        let amount = |text: &str| text.parse().ok().filter(|n| (0.0..1e9).contains(n));
        let dose = Dose {
            started: Instant::now(),
            volume_ul: amount(volume)?,
            flow_ul_per_s: amount(flow).filter(|flow| *flow > 0.0)?,
        };
        self.latest = faults.let_act(dose.volume_ul).then_some(dose);
        self.doses += u64::from(self.latest.is_some());
        Some(())
    }
}
