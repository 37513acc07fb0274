//! The methods that arm, disarm and lock out a device.

use std::sync::Arc;

use fabric_control_core::state::OrderChange;
use fabric_control_methods::orders::Orders;
use fabric_facade::methods::{ArmDevice, CustodyChanged, LockOutDevice};
use fabric_facade::{AdminRequest, Handler, invalid_param};
use fabric_schemas::custody::Arming;
use fabric_schemas::principal::check_pattern;
use fabric_schemas::{DeviceId, MhsError};
use serde::Serialize;

use super::recorder::Recorder;
use crate::cluster::Cluster;

const ARMED: &str = "x-cap.labfabric.armed.v1";
const DISARMED: &str = "x-cap.labfabric.disarmed.v1";
const LOCKED_OUT: &str = "x-cap.labfabric.locked_out.v1";
const LOCKOUT_LIFTED: &str = "x-cap.labfabric.lockout_lifted.v1";

pub struct Custody {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    orders: Orders,
}

impl Custody {
    pub fn new(cluster: &Arc<Cluster>, orders: &Orders) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            orders: orders.clone(),
        }
    }

    async fn change_custody(
        &self,
        request: &AdminRequest<'_>,
        device: &DeviceId,
        change: OrderChange,
        class: &'static str,
        input: impl Serialize,
    ) -> Result<CustodyChanged, MhsError> {
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, class, input);
        let pending = self
            .orders
            .commit(change, &receipt, device.bench().into_iter().collect())
            .await?;
        let state = self.cluster.state();
        let custody = device
            .bench()
            .and_then(|name| state.benches.get(&name)?.custody.get(device));
        let lockouts = custody.map_or(&[][..], |custody| &custody.lockouts);
        Ok(CustodyChanged {
            device_id: device.clone(),
            lockouts: lockouts.to_vec(),
            pending,
        })
    }
}

impl Handler<ArmDevice> for Custody {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: ArmDevice,
    ) -> Result<CustodyChanged, MhsError> {
        let arming = Arming {
            armed: params.armed,
            instance_id: self.cluster.state().device(&params.device_id)?.instance_id,
            tag: self.recorder.tag(request.caller, params.reason.clone()),
        };
        let class = if params.armed { ARMED } else { DISARMED };
        let change = OrderChange::Arm(params.device_id.clone(), arming);
        self.change_custody(request, &params.device_id, change, class, &params)
            .await
    }
}

impl Handler<LockOutDevice> for Custody {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: LockOutDevice,
    ) -> Result<CustodyChanged, MhsError> {
        let device = params.device_id.clone();
        self.cluster.state().device(&device)?;
        let (change, class) = match (params.locked, &params.operator) {
            (true, None) => {
                let tag = self.recorder.tag(request.caller, params.reason.clone());
                (OrderChange::LockOut(device, tag), LOCKED_OUT)
            }
            (true, Some(_)) => {
                return Err(invalid_param(
                    "operator",
                    "a lockout is in its own operator's name",
                ));
            }
            (false, named) => {
                let whose = named.as_ref().unwrap_or(&request.caller.principal.id);
                check_pattern(whose).map_err(|why| invalid_param("operator", &why))?;
                (OrderChange::Unlock(device, whose.clone()), LOCKOUT_LIFTED)
            }
        };
        self.change_custody(request, &params.device_id, change, class, &params)
            .await
    }
}
