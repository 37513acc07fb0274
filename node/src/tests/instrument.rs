//! An instrument that records whatever reaches it, and misbehaves on request.

use std::collections::{BTreeMap, VecDeque};

use async_trait::async_trait;
use fabric_drivers::{Driver, DriverError, Execution, Output, Sample};
use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{Description, InterlockState};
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
    /// It acts, and its answer comes in the same instant as its cancellation.
    EndsAsItIsCancelled,
    /// It acts, and the answer is lost.
    ActsUnheard,
    Panics,
    Gives(Output),
}

#[derive(Default)]
pub struct Panel {
    pub state: Object,
    pub actuations: Vec<Value>,
    pub script: VecDeque<Next>,
    pub stops: usize,
    pub door: Option<InterlockState>,
}

pub struct Instrument {
    description: Description,
    pub panel: Mutex<Panel>,
    finished: Semaphore,
}

impl Instrument {
    pub fn new(description: Description) -> Self {
        let state = json!({ "level": 0.0, "ready": true, "doses": 0 });
        let panel = Panel {
            state: serde_json::from_value(state).unwrap(),
            door: Some(InterlockState::Closed),
            ..Panel::default()
        };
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
        panel.actuations.push(command.input().clone());
        let is_set = |(field, _): &(&String, &Value)| panel.state.contains_key(*field);
        let set = command.fields().iter().filter(is_set);
        let set: Object = set.map(|(field, to)| (field.clone(), to.clone())).collect();
        if set.is_empty() {
            panel.state["doses"] = (panel.state["doses"].as_u64().unwrap() + 1).into();
        }
        panel.state.extend(set);
        Ok(panel.script.pop_front())
    }
}

#[async_trait]
impl Driver for Instrument {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, _: &ResourceId) -> Result<Sample, DriverError> {
        Ok(self.panel.lock().state.clone().into())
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
        self.panel.lock().stops += 1;
        Ok(())
    }

    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        let door = self.panel.lock().door;
        door.map(|state| ("door".to_owned(), state))
            .into_iter()
            .collect()
    }
}
