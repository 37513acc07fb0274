//! Doing things to the facility, and undoing them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fabric_drivers::faults::Fault;
use fabric_fault_points::{DiskState, Order};
use nix::sys::signal::Signal;
use tokio::time::{sleep, sleep_until};

use crate::facility::{Device, Facility, Flow, Host};
use crate::history::{Event, History};
use crate::request::Request;
use crate::trial::Trial;

const TEND_EVERY: Duration = Duration::from_millis(100);

/// Any step may follow any other: one that finds nothing to do does nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// It stays down until it is started.
    Kill(Host),
    /// Likewise. After a crash at a named point it starts again by itself.
    CutPower(Host),
    Start(Host),
    Freeze(Host),
    Thaw(Host),
    Tell(Host, Order),
    Wire(Host, Host, Flow),
    CutLinks(Host, Host),
    Instrument(Device, Fault),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kill(host) => write!(f, "SIGKILL {host}"),
            Self::CutPower(host) => write!(f, "cut the power of {host}"),
            Self::Start(host) => write!(f, "let {host} start"),
            Self::Freeze(host) => write!(f, "SIGSTOP {host}"),
            Self::Thaw(host) => write!(f, "SIGCONT {host}"),
            Self::Tell(host, order) => write!(f, "{host}: {order}"),
            Self::Wire(from, to, flow) => write!(f, "{from} to {to}: {flow:?}"),
            Self::CutLinks(one, other) => write!(f, "cut the links of {one} and {other}"),
            Self::Instrument(device, fault) => write!(f, "{device}: {fault:?}"),
        }
    }
}

impl Trial {
    pub fn apply(self: &Arc<Self>, step: Step) {
        self.history.note(Event::Step(step));
        let (process, network) = (|host| self.facility.process(host), &self.facility.network);
        match step {
            Step::Kill(host) => {
                process(host).want(false);
                process(host).kill();
            }
            Step::CutPower(host) => {
                process(host).want(false);
                process(host).order(Order::PowerCut);
                process(host).signal(Signal::SIGCONT);
            }
            Step::Start(host) => process(host).want(true),
            Step::Freeze(host) => process(host).signal(Signal::SIGSTOP),
            Step::Thaw(host) => process(host).signal(Signal::SIGCONT),
            Step::Tell(host, order) => process(host).order(order),
            Step::Wire(from, to, flow) => network.set(from, to, flow),
            Step::CutLinks(one, other) => network.cut(one, other),
            Step::Instrument(device, fault) => {
                let (trial, request) = (self.clone(), Request::Inject(device, fault));
                let inject = async move { trial.callers.call(device.host(), request).await };
                self.injections.spawn(inject);
            }
        }
    }

    /// Carries out events that are sorted by their time from now, and returns after `length`.
    pub async fn play(self: &Arc<Self>, script: &[(Duration, Event)], length: Duration) {
        let began = tokio::time::Instant::now();
        for (at, event) in script.iter().filter(|(at, _)| *at < length) {
            sleep_until(began + *at).await;
            match event {
                Event::Step(step) => self.apply(*step),
                other => self.history.note(other.clone()),
            }
        }
        sleep_until(began + length).await;
    }

    /// Ends every fault. It does not wait for the facility to recover.
    pub fn heal(&self) {
        self.history.note(Event::Healed);
        self.facility.network.open_all();
        for host in self.facility.size.hosts() {
            let process = self.facility.process(host);
            // The manual has a member restarted once its disk is sound. A bench needs no help.
            if host.is_member() && process.has_had_bad_disk() {
                process.kill();
            }
            process.signal(Signal::SIGCONT);
            for order in [
                Order::Crash(None),
                Order::Disk(DiskState::Sound),
                Order::Clock(0),
            ] {
                process.order(order);
            }
            process.want(true);
        }
    }
}

/// Starts processes again, as a service manager would.
pub async fn tend(facility: Arc<Facility>, history: Arc<History>) {
    loop {
        for host in facility.size.hosts() {
            match facility.process(host).tend() {
                Ok(Some(change)) => history.note(Event::Process(host, change)),
                Ok(None) => {}
                // It is tried again. If it never starts, the facility does not recover.
                Err(error) => eprintln!("{error:#}"),
            }
        }
        sleep(TEND_EVERY).await;
    }
}
