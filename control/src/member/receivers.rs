//! `x-fabric.receivers.*`.

use std::sync::Arc;

use fabric_control_core::state::{Change, ReceiverChange, unknown_receiver};
use fabric_facade::methods::{
    ListReceivers, ReceiverList, RemoveReceiver, SetReceiver, TestReceiver, TestedReceiver,
};
use fabric_facade::{AdminRequest, Handler, invalid_param, parse_params, refuse_tokens};
use fabric_notify::HandedOver;
use fabric_schemas::alarm::Severity;
use fabric_schemas::glob::glob;
use fabric_schemas::notify::{Notification, Receiver, Topic};
use fabric_schemas::{Code, MhsError, json};

use super::recorder::Recorder;
use crate::cluster::Cluster;

const SET: &str = "x-cap.labfabric.receiver_set.v1";
const REMOVED: &str = "x-cap.labfabric.receiver_removed.v1";
const TESTED: &str = "x-cap.labfabric.receiver_tested.v1";
const MAX_ESCALATION_MS: u64 = 86_400_000;

pub struct Receivers {
    cluster: Arc<Cluster>,
    recorder: Recorder,
}

impl Receivers {
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
        }
    }

    fn list(&self) -> ReceiverList {
        let entries = self.cluster.state().receivers;
        let receivers = entries.values().map(|it| it.receiver.clone()).collect();
        ReceiverList { receivers }
    }

    /// A route that could never match would leave somebody waiting for a mail that does not come.
    fn check_route(&self, receiver: &Receiver) -> Result<(), MhsError> {
        let state = self.cluster.state();
        let processes = state.benches.keys().chain(state.roster.members.keys());
        let devices = state.directory.keys().map(|id| id.path());
        let known = Vec::from_iter(devices.chain(processes.map(|name| name.as_str())));
        let mut patterns = receiver.devices.iter();
        if let Some(idle) = patterns.find(|pattern| !known.iter().any(|it| glob(pattern, it))) {
            let idle = json::abridge(idle, 80);
            let cause = format!("`{idle}` matches no device; write it as `b1/oven` or `b1/*`");
            return Err(invalid_param("devices", &cause));
        }
        let Some(after_ms) = receiver.escalate_after_ms else {
            return Ok(());
        };
        if after_ms > MAX_ESCALATION_MS {
            return Err(invalid_param("escalate_after_ms", "it is a day at most"));
        }
        match (receiver.topics.iter()).all(|it| matches!(it, Topic::Alarms | Topic::Approvals)) {
            true => Ok(()),
            false => Err(invalid_param(
                "topics",
                "only alarms and approvals escalate",
            )),
        }
    }
}

impl Handler<SetReceiver> for Receivers {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        _: SetReceiver,
    ) -> Result<ReceiverList, MhsError> {
        // Read by itself, a receiver refuses a parameter that is misspelt.
        let receiver: Receiver = parse_params(request.params)?;
        refuse_tokens(request.params)?;
        self.check_route(&receiver)?;
        fabric_notify::check(&receiver).await.map_err(|failure| {
            MhsError::new(Code::InvalidParams, failure.to_string()).reason("receiver_invalid")
        })?;
        let change = Change::Receiver(ReceiverChange::Set(Box::new(receiver.clone())));
        let by = &request.caller.principal;
        self.recorder.record(by, change, SET, &receiver).await?;
        Ok(self.list())
    }
}

impl Handler<RemoveReceiver> for Receivers {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RemoveReceiver,
    ) -> Result<ReceiverList, MhsError> {
        let change = Change::Receiver(ReceiverChange::Remove(params.name.clone()));
        let by = &request.caller.principal;
        self.recorder.record(by, change, REMOVED, &params).await?;
        Ok(self.list())
    }
}

impl Handler<ListReceivers> for Receivers {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        _: ListReceivers,
    ) -> Result<ReceiverList, MhsError> {
        Ok(self.list())
    }
}

impl Handler<TestReceiver> for Receivers {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: TestReceiver,
    ) -> Result<TestedReceiver, MhsError> {
        let (name, by) = (params.name.clone(), &request.caller.principal);
        let entry = self.cluster.state().receivers.get(&name).cloned();
        let entry = entry.ok_or_else(|| unknown_receiver(&name))?;
        let receipt = self.recorder.receipt(by, TESTED, &params);
        self.recorder.commit(Change::Note, &receipt).await?;
        let test = [Notification {
            receipt_id: receipt.receipt_id,
            at: receipt.accepted_at,
            topic: Topic::Alarms,
            event: Notification::TEST.to_owned(),
            severity: Severity::Info,
            id: name.to_string(),
            device_ids: Vec::new(),
            summary: format!("A test of the receiver {name}, asked for by {}", by.id),
            guidance: "Nothing needs to be done.".to_owned(),
        }];
        let (facility, mut handed) = (&self.cluster.endpoint_id, HandedOver::default());
        let sent = fabric_notify::send(&entry.receiver, facility, &test, &mut handed).await;
        let sent_by = self.cluster.name.clone();
        sent.map_err(|failure| {
            let message = format!("{sent_by} could not deliver the test to {name}: {failure}");
            MhsError::new(Code::PreconditionUnmet, message).reason("not_delivered")
        })?;
        Ok(TestedReceiver { name, sent_by })
    }
}
