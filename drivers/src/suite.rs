//! What every [`Driver`](crate::Driver) must do. A new driver adds a line at the end.

use std::any::Any;
use std::future::poll_fn;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;

use fabric_schemas::manifest::Mode;
use fabric_schemas::{CapabilityId, ResourceId};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::faults::Fault;
use crate::rig::{Outcome, Rig, eventually, patiently};
use crate::simulated::{Psu, Pump};
use crate::{Driver, DriverError, Execution, Profile, virtual_lab};

struct Subject {
    rig: Rig,
    capability: &'static str,
    /// The input of a short command that changes the state, for 1, 2, 3 and so on in turn.
    nth: fn(u32) -> Value,
    /// False for a command that only measures.
    has_effect: bool,
    /// Whether the instrument says how much it did.
    reports_its_work: bool,
    /// The input of one that takes longer than any test.
    endless: Option<Value>,
    /// The instrument, where that is apart from the driver.
    _instrument: Option<Box<dyn Any>>,
}

impl Subject {
    fn new(driver: Arc<dyn Driver>, capability: &'static str, nth: fn(u32) -> Value) -> Self {
        Self {
            rig: Rig::new(driver),
            capability,
            nth,
            has_effect: true,
            reports_its_work: false,
            endless: None,
            _instrument: None,
        }
    }

    /// The outcome of the `n`th command, and whether the state changed.
    async fn act(&self, n: u32) -> (Outcome, bool) {
        let before = self.rig.state_hash().await;
        let outcome = self.rig.call(self.capability, (self.nth)(n)).await;
        (outcome, self.rig.state_hash().await != before)
    }

    async fn assert_works(&self, n: u32) {
        let (outcome, changed) = self.act(n).await;
        let output = outcome.unwrap();
        assert_eq!(changed, self.has_effect);
        if self.capability != CapabilityId::CONFIGURE {
            let id = CapabilityId::literal(self.capability);
            let binding = self.rig.contract.resolve(&id, None).unwrap();
            binding.check_output(&output.value).unwrap();
        }
    }
}

async fn it_reports_what_it_declares(subject: Subject) {
    let driver = &subject.rig.driver;
    let reported = driver.interlocks().await;
    let declared = &driver.description().safety.interlocks;
    assert_eq!(reported.len(), declared.len());
    assert!(declared.iter().all(|each| reported.contains_key(&each.id)));
    assert!(driver.read(&ResourceId::literal("absent")).await.is_err());
    subject.assert_works(1).await;
}

async fn a_cancelled_command_actuates_nothing(subject: Subject) {
    let rig = &subject.rig;
    let before = rig.state_hash().await;
    let cancel = CancellationToken::new();
    cancel.cancel();
    let command = rig.check(subject.capability, (subject.nth)(1));
    let execution = Execution::new(cancel, drop);
    let outcome = rig.driver.execute(&command, &execution).await;
    assert_eq!(outcome, Err(DriverError::Cancelled));
    assert_eq!(rig.state_hash().await, before);
}

async fn a_stop_may_be_repeated_and_commands_work_after_it(subject: Subject) {
    let rig = &subject.rig;
    subject.assert_works(1).await;
    rig.driver.stop().await.unwrap();
    let stopped = rig.state_hash().await;
    let (first, second) = tokio::join!(rig.driver.stop(), rig.driver.stop());
    assert_eq!((first, second), (Ok(()), Ok(())));
    assert_eq!(rig.state_hash().await, stopped);
    subject.assert_works(2).await;
}

async fn a_dropped_read_disturbs_nothing(subject: Subject) {
    for polls in 1..5 {
        let before = subject.rig.state_hash().await;
        let mut read = Box::pin(subject.rig.read());
        for _ in 0..polls {
            if poll_fn(|cx| Poll::Ready(read.as_mut().poll(cx).is_ready())).await {
                break;
            }
            tokio::task::yield_now().await;
        }
        drop(read);
        assert_eq!(subject.rig.state_hash().await, before);
        subject.assert_works(polls).await;
    }
}

async fn a_long_command_can_be_watched_and_cancelled(subject: Subject) {
    let rig = &subject.rig;
    let before = rig.state_hash().await;
    let (running, cancel) = rig.start(subject.capability, subject.endless.clone().unwrap());
    eventually(async || rig.state_hash().await != before).await;
    cancel.cancel();
    assert_eq!(running.await.unwrap(), Err(DriverError::Cancelled));
    rig.driver.stop().await.unwrap();
    subject.assert_works(1).await;
}

async fn each_fault_hits_once_and_is_never_taken_for_success(subject: Subject) {
    for (fault, n) in Fault::ALL.into_iter().zip((1..).step_by(2)) {
        subject.rig.inject(fault, true).await;
        let (outcome, changed) = subject.act(n).await;
        assert_eq!(changed, fault.acts() && subject.has_effect, "{fault:?}");
        match fault {
            Fault::Stuck if subject.reports_its_work => {
                assert!(
                    matches!(outcome, Err(DriverError::Failed(..))),
                    "{outcome:?}"
                );
            }
            // Only a readback, which is the bench's, can tell.
            Fault::Stuck => assert!(outcome.is_ok(), "{outcome:?}"),
            _ => assert!(matches!(outcome, Err(DriverError::Unknown(_))), "{fault:?}"),
        }
        subject.assert_works(n + 1).await;
    }
}

async fn a_fault_spares_stops_and_can_be_withdrawn(subject: Subject) {
    subject.rig.inject(Fault::LostCommand, true).await;
    subject.rig.driver.stop().await.unwrap();
    subject.rig.inject(Fault::LostCommand, false).await;
    subject.assert_works(1).await;
}

fn bundled(name: &str, address: crate::Address) -> Arc<dyn Driver> {
    let profile = Profile::load(name, Path::new("")).unwrap();
    profile.driver(address, Mode::Simulated).unwrap()
}

async fn psu() -> Subject {
    let psu = Psu::start(([127, 0, 0, 1], 0).into()).await.unwrap();
    let driver = bundled("psu", psu.address());
    Subject {
        _instrument: Some(Box::new(psu)),
        ..Subject::new(driver, CapabilityId::CONFIGURE, |n| json!({"voltage": n}))
    }
}

async fn pump() -> Subject {
    let folder = tempfile::tempdir().unwrap();
    let pump = Pump::start(&folder.path().join("pump")).await.unwrap();
    let driver = bundled("pump", pump.address());
    // So small that it is over before anything can ask.
    let dose = |_| json!({"volume": 1e-9, "flow_rate": 1000, "direction": "forward"});
    Subject {
        endless: Some(json!({"volume": 1000, "flow_rate": 1, "direction": "reverse"})),
        reports_its_work: true,
        _instrument: Some(Box::new((pump, folder))),
        ..Subject::new(driver, "cap.actuation.pump.v1", dose)
    }
}

fn in_process(kind: &str, capability: &'static str, nth: fn(u32) -> Value) -> Subject {
    Subject::new(virtual_lab::build(kind).unwrap(), capability, nth)
}

async fn register() -> Subject {
    in_process("register", CapabilityId::CONFIGURE, |n| json!({"value": n}))
}

async fn laser() -> Subject {
    in_process("laser", "cap.optics.set_power.v1", |n| json!({"power": n}))
}

async fn stage() -> Subject {
    Subject {
        endless: Some(json!({"position": 100, "speed": 1})),
        ..in_process(
            "stage",
            "x-cap.labfabric.move.v1",
            |n| json!({"position": n}),
        )
    }
}

async fn thermo() -> Subject {
    Subject {
        has_effect: false,
        ..in_process("thermo", "cap.measure.temperature.v1", |_| json!({}))
    }
}

async fn world() -> Subject {
    in_process("world", "cap.world.step.v1", |n| json!({"ticks": n}))
}

macro_rules! suite {
    ($subject:ident $(, $feature:ident)*) => {
        mod $subject {
            suite!(@tests $subject
                it_reports_what_it_declares
                a_cancelled_command_actuates_nothing
                a_stop_may_be_repeated_and_commands_work_after_it
                a_dropped_read_disturbs_nothing);
            $(suite!(@$feature $subject);)*
        }
    };
    (@long $subject:ident) => {
        suite!(@tests $subject a_long_command_can_be_watched_and_cancelled);
    };
    (@faults $subject:ident) => {
        suite!(@tests $subject
            each_fault_hits_once_and_is_never_taken_for_success
            a_fault_spares_stops_and_can_be_withdrawn);
    };
    (@tests $subject:ident $($test:ident)*) => {$(
        #[tokio::test]
        async fn $test() {
            super::patiently(super::$test(super::$subject().await)).await;
        }
    )*};
}

suite!(psu, faults);
suite!(pump, long, faults);
suite!(register);
suite!(laser);
suite!(stage, long, faults);
suite!(thermo, faults);
suite!(world);
