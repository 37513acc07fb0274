//! An instrument that records whatever reaches it, and misbehaves on request.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use async_trait::async_trait;
use fabric_drivers::{Driver, DriverError, Execution, Output, Sample};
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{Description, InterlockState, Quality};
use fabric_schemas::receipt::Progress;
use fabric_schemas::{Object, ResourceId};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

/// What the next command meets.
#[derive(Debug)]
pub enum Next {
    /// It acts, then waits for [`Instrument::finish`] or its cancellation.
    Lingers,
    /// Like that, but deaf to cancellation.
    Hangs,
    /// It acts, and its answer comes in the same instant as its cancellation.
    EndsAsItIsCancelled,
    /// It acts, and the answer is lost.
    ActsUnheard,
    /// It acts, and the instrument is then unplugged.
    ActsAndVanishes,
    /// It acts, and another field changes with that.
    AlsoSets(&'static str, Value),
    /// It is acknowledged and ignored.
    Ignored,
    Errs(DriverError),
    Panics,
    Gives(Output),
}

#[derive(Default)]
pub struct Panel {
    pub state: Object,
    pub actuations: Vec<Value>,
    pub script: VecDeque<Next>,
    pub stops: usize,
    pub stop_fails: bool,
    pub offline: bool,
    pub door: Option<InterlockState>,
    pub quality: BTreeMap<String, Quality>,
    pub age: Duration,
    /// Its own latch, which a stop engages and a release lifts.
    pub is_latched: bool,
    /// A release waits for [`Instrument::finish`].
    pub release_lingers: bool,
    pub releases: usize,
}

pub struct Instrument {
    description: Description,
    pub panel: Mutex<Panel>,
    finished: Semaphore,
}

impl Instrument {
    pub fn new(description: Description) -> Self {
        let state = json!({ "level": 0.0, "ready": true, "doses": 0 });
        let mut panel = Panel {
            state: serde_json::from_value(state).unwrap(),
            door: Some(InterlockState::Closed),
            ..Panel::default()
        };
        let safe_values = description.fabric.safe_values.values().flatten();
        (panel.state).extend(safe_values.map(|(field, safe)| (field.clone(), safe.clone())));
        Self {
            description,
            panel: Mutex::new(panel),
            finished: Semaphore::new(0),
        }
    }

    pub fn next(&self, next: Next) {
        self.panel.lock().script.push_back(next);
    }

    pub fn finish(&self) {
        self.finished.add_permits(1);
    }

    pub fn actuations(&self) -> usize {
        self.panel.lock().actuations.len()
    }

    pub fn stops(&self) -> usize {
        self.panel.lock().stops
    }

    fn act(&self, command: &Checked, execution: &Execution) -> Result<Option<Next>, DriverError> {
        let mut panel = self.panel.lock();
        if execution.is_cancelled() {
            return Err(DriverError::Cancelled);
        }
        if panel.offline {
            return Err(DriverError::Unreachable("unplugged".into()));
        }
        let next = panel.script.pop_front();
        match next {
            Some(Next::Errs(error)) => return Err(error),
            Some(Next::Ignored) => return Ok(None),
            Some(Next::ActsAndVanishes) => panel.offline = true,
            _ => {}
        }
        panel.actuations.push(command.input().clone());
        let is_set = |(field, _): &(&String, &Value)| panel.state.contains_key(*field);
        let set = command.fields().iter().filter(is_set);
        let set: Object = set.map(|(field, to)| (field.clone(), to.clone())).collect();
        if set.is_empty() {
            panel.state["doses"] = (panel.state["doses"].as_u64().unwrap() + 1).into();
        }
        panel.state.extend(set);
        if let Some(Next::AlsoSets(field, to)) = &next {
            panel.state[*field] = to.clone();
        }
        Ok(next)
    }
}

#[async_trait]
impl Driver for Instrument {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, _: &ResourceId) -> Result<Sample, DriverError> {
        let panel = self.panel.lock();
        if panel.offline {
            return Err(DriverError::Unreachable("unplugged".into()));
        }
        Ok(Sample {
            state: panel.state.clone(),
            quality: panel.quality.clone(),
            age: panel.age,
        })
    }

    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        let finished = async { self.finished.acquire().await.unwrap().forget() };
        match self.act(command, execution)? {
            Some(Next::Lingers) => {
                execution.report(Progress {
                    percent: Some(40.0),
                    ..Progress::default()
                });
                tokio::select! {
                    () = finished => {}
                    () = execution.cancelled() => return Err(DriverError::Cancelled),
                }
            }
            Some(Next::Hangs) => finished.await,
            Some(Next::EndsAsItIsCancelled) => {
                let cancelled = || Handle::current().block_on(execution.cancelled());
                tokio::task::block_in_place(cancelled);
            }
            Some(Next::ActsUnheard) => return Err(DriverError::Unknown("no reply".into())),
            Some(Next::Panics) => panic!("a bug in the driver"),
            Some(Next::Gives(output)) => return Ok(output),
            _ => {}
        }
        Ok(json!({}).into())
    }

    async fn stop(&self) -> Result<(), DriverError> {
        let mut panel = self.panel.lock();
        panel.stops += 1;
        if panel.stop_fails || panel.offline {
            return Err(DriverError::Unknown("no reply to the stop".into()));
        }
        panel.is_latched = true;
        let safe_values = self.description.fabric.safe_values.values();
        panel.state.extend(
            safe_values
                .flatten()
                .map(|(field, safe)| (field.clone(), safe.clone())),
        );
        Ok(())
    }

    async fn release(&self) -> Result<(), DriverError> {
        self.panel.lock().releases += 1;
        if self.panel.lock().release_lingers {
            self.finished.acquire().await.unwrap().forget();
        }
        self.panel.lock().is_latched = false;
        Ok(())
    }

    async fn outputs_so_far(&self, _: &Checked) -> Object {
        Object::from_iter([("dosed".to_owned(), 2.into())])
    }

    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        let door = self.panel.lock().door;
        door.map(|state| ("door".to_owned(), state))
            .into_iter()
            .collect()
    }
}
