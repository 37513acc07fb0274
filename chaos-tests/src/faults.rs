//! Doing things to the facility, and undoing them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_drivers::faults::Fault;
use fabric_fault_points::{DiskState, Order};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::sleep;

use crate::facility::{Device, Facility, Flow, Host};
use crate::history::{Event, History};
use crate::request::Request;
use crate::testbed::{Clock, Testbed};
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
    /// Kills it and empties its disk. It stays down until an operator admits it.
    Wipe(Host),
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
            Self::Wipe(host) => write!(f, "wipe the disk of {host}"),
            Self::Freeze(host) => write!(f, "SIGSTOP {host}"),
            Self::Thaw(host) => write!(f, "SIGCONT {host}"),
            Self::Tell(host, order) => write!(f, "{host}: {order}"),
            Self::Wire(from, to, flow) => write!(f, "{from} to {to}: {flow:?}"),
            Self::CutLinks(one, other) => write!(f, "cut the links of {one} and {other}"),
            Self::Instrument(device, fault) => write!(f, "{device}: {fault:?}"),
        }
    }
}

impl<T: Testbed> Trial<T> {
    pub fn apply(&self, step: Step) {
        self.note(Event::Step(step));
        self.facility.apply(step);
    }

    /// Carries out events that are sorted by their time from now, and returns after `length`.
    /// [`Self::inject`] sees to the instruments' faults.
    pub async fn play(&self, script: &[(Duration, Event)], length: Duration) {
        let began = self.now();
        for (at, event) in script.iter().filter(|(at, _)| *at < length) {
            self.sleep_until(began + *at).await;
            match event {
                Event::Step(step) => self.apply(*step),
                other => self.note(other.clone()),
            }
        }
        self.sleep_until(began + length).await;
    }

    /// Calls for each instrument fault of the script at its time. A call to a frozen bench may
    /// outlast the script, so healing must not wait for this.
    pub async fn inject(&self, script: &[(Duration, Event)], length: Duration) {
        let mut calls = FuturesUnordered::new();
        for (at, event) in script.iter().filter(|(at, _)| *at < length) {
            if let Event::Step(Step::Instrument(device, fault)) = *event {
                calls.push(async move {
                    self.sleep(*at).await;
                    let request = Request::Inject(device, fault, self.new_id());
                    self.callers.call(device.host(), request).await;
                });
            }
        }
        while calls.next().await.is_some() {}
    }

    /// Ends every fault. It does not wait for the facility to recover.
    pub fn heal(&self) {
        self.note(Event::Healed);
        let (facility, hosts) = (&self.facility, self.size().hosts());
        for &host in &hosts {
            for &other in &hosts {
                facility.apply(Step::Wire(host, other, Flow::Open));
            }
            // The manual has a member restarted once its disk is sound. A bench needs no help.
            if host.is_member() && facility.has_had_bad_disk(host) {
                facility.apply(Step::Kill(host));
            }
            facility.apply(Step::Thaw(host));
            for order in [
                Order::Crash(None),
                Order::Disk(DiskState::Sound),
                Order::Clock(0),
            ] {
                facility.apply(Step::Tell(host, order));
            }
            facility.apply(Step::Start(host));
        }
    }
}

/// Starts processes again, as a service manager would.
pub async fn tend(facility: Arc<Facility>, history: Arc<History>) {
    loop {
        for host in facility.size.hosts() {
            match facility.process(host).tend() {
                Ok(Some(change)) => history.note(Instant::now(), Event::Process(host, change)),
                Ok(None) => {}
                // It is tried again. If it never starts, the facility does not recover.
                Err(error) => eprintln!("{error:#}"),
            }
        }
        sleep(TEND_EVERY).await;
    }
}
