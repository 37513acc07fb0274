//! The methods that arm, disarm and lock out a device.

use fabric_access::Caller;
use fabric_control_core::state::OrderChange;
use fabric_facade::methods::{ArmDevice, CustodyChanged, LockOutDevice};
use fabric_facade::{AdminRequest, Handler, invalid_param, unknown_device};
use fabric_schemas::custody::{Arming, Tag};
use fabric_schemas::principal::check_pattern;
use fabric_schemas::reason::Reason;
use fabric_schemas::{DeviceId, InstanceId, MhsError};
use serde::Serialize;

use super::Member;

const ARMED: &str = "x-cap.labfabric.armed.v1";
const DISARMED: &str = "x-cap.labfabric.disarmed.v1";
const LOCKED_OUT: &str = "x-cap.labfabric.locked_out.v1";
const LOCKOUT_LIFTED: &str = "x-cap.labfabric.lockout_lifted.v1";

impl Member {
    pub(super) fn tag(&self, caller: &Caller, reason: Reason) -> Tag {
        let (by, at) = (caller.principal.id.clone(), self.cluster.now());
        Tag { by, at, reason }
    }

    pub(super) fn instance_of(&self, device: &DeviceId) -> Result<InstanceId, MhsError> {
        let directory = self.cluster.state().directory;
        let known = directory.get(device).map(|manifest| manifest.instance_id);
        known.ok_or_else(|| unknown_device(device))
    }

    async fn change_custody(
        &self,
        request: &AdminRequest<'_>,
        device: &DeviceId,
        change: OrderChange,
        class: &'static str,
        input: impl Serialize,
    ) -> Result<CustodyChanged, MhsError> {
        let receipt = self.account(&request.caller.principal, class, input);
        let pending = self
            .order(change, &receipt, device.bench().into_iter().collect())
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

impl Handler<ArmDevice> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: ArmDevice,
    ) -> Result<CustodyChanged, MhsError> {
        let arming = Arming {
            armed: params.armed,
            instance_id: self.instance_of(&params.device_id)?,
            tag: self.tag(request.caller, params.reason.clone()),
        };
        let class = if params.armed { ARMED } else { DISARMED };
        let change = OrderChange::Arm(params.device_id.clone(), arming);
        self.change_custody(request, &params.device_id, change, class, &params)
            .await
    }
}

impl Handler<LockOutDevice> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: LockOutDevice,
    ) -> Result<CustodyChanged, MhsError> {
        let device = params.device_id.clone();
        self.instance_of(&device)?;
        let (change, class) = match (params.locked, &params.operator) {
            (true, None) => {
                let tag = self.tag(request.caller, params.reason.clone());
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
