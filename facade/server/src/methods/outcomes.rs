//! `x-fabric.commands.*`: finding out what a command did, and resolving an unknown outcome.

use fabric_facade::methods::{
    CommandList, GetCommand, ListCommands, ReconcileCommand, ResolveCommand,
};
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::{CommandId, DeviceId, MhsError, RawJson};
use serde::Deserialize;

use super::call::benches;
use super::{Answer, Call, Serve};

impl Serve for GetCommand {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let command = command_ref(call, &self.device_id, self.command_id)?;
        call.forward(&self.device_id, BenchCall::GetCommand(command))
            .await
    }
}

impl Serve for ReconcileCommand {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let command = command_ref(call, &self.device_id, self.command_id)?;
        call.forward(&self.device_id, BenchCall::Reconcile(command))
            .await
    }
}

impl Serve for ResolveCommand {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let command = command_ref(call, &self.device_id, self.command_id)?;
        // It lifts a hold, so it needs a token that is known to be still valid.
        call.authority()?;
        let resolve = BenchCall::Resolve {
            command,
            applied: self.applied,
            reason: self.reason.to_string(),
        };
        call.forward(&self.device_id, resolve).await
    }
}

impl Serve for ListCommands {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        #[derive(Deserialize)]
        struct Subject {
            device_id: DeviceId,
        }
        let devices = match self.device_id {
            Some(id) => vec![call.readable_device(&id)?],
            None => call.readable_devices(),
        };
        let ids = || devices.iter().map(|device| &device.device_id);
        let list = |_: &_| BenchCall::ListUnsettled;
        let answers = call.ask_each::<Vec<RawJson>>(benches(ids()), call.brief_deadline(), list);
        let answers = answers.await.some()?;
        let coverage = answers.coverage();
        let mut commands: Vec<_> = answers.given.into_values().flatten().collect();
        commands.retain(|receipt| {
            serde_json::from_str::<Subject>(receipt.get())
                .is_ok_and(|subject| ids().any(|id| *id == subject.device_id))
        });
        Ok(CommandList { commands, coverage }.into())
    }
}

fn command_ref(
    call: &Call<'_>,
    device: &DeviceId,
    command_id: CommandId,
) -> Result<CommandRef, MhsError> {
    // Whoever could send the command can ask what became of it.
    let is_known = call.endpoint.devices().contains_key(device);
    if !(is_known && call.caller.may_use(device)) {
        call.readable_device(device)?;
    }
    Ok(CommandRef {
        principal: call.caller.principal.clone(),
        device_id: device.clone(),
        command_id,
    })
}
