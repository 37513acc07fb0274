//! `x-fabric.commands.*`: finding out what a command did, and settling what nobody knows.

use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::reason::Reason;
use fabric_schemas::{CommandId, DeviceId, MhsError, RawJson, json};
use serde::{Deserialize, Serialize};

use super::call::{Coverage, benches};
use super::{Call, Outcome};

pub async fn get(call: &Call<'_>) -> Outcome {
    let (device, command) = named_command(call)?;
    call.forward(&device, BenchCall::GetCommand(command)).await
}

pub async fn reconcile(call: &Call<'_>) -> Outcome {
    let (device, command) = named_command(call)?;
    call.forward(&device, BenchCall::Reconcile(command)).await
}

pub async fn resolve(call: &Call<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        applied: bool,
        reason: Reason,
    }
    let (device, command) = named_command(call)?;
    let Params { applied, reason } = call.params()?;
    // It lifts a hold, so it needs a token that is known to be still valid.
    call.authority()?;
    let resolve = BenchCall::Resolve {
        command,
        applied,
        reason: reason.to_string(),
    };
    call.forward(&device, resolve).await
}

pub async fn list(call: &Call<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Subject {
        device_id: DeviceId,
    }
    #[derive(Serialize)]
    struct Listed {
        commands: Vec<RawJson>,
        #[serde(rename = "x-fabric")]
        coverage: Coverage,
    }
    let devices = match call.named_device()? {
        Some(id) => vec![call.readable_device(&id)?],
        None => call.readable_devices(),
    };
    let ids = || devices.iter().map(|device| &device.device_id);
    let list = |_: &_| BenchCall::ListUnsettled;
    let answers = call.ask_each::<Vec<RawJson>>(benches(ids()), call.briefly(), list);
    let answers = answers.await.some()?;
    let coverage = answers.coverage();
    let mut commands: Vec<_> = answers.given.into_values().flatten().collect();
    commands.retain(|receipt| {
        serde_json::from_str::<Subject>(receipt.get())
            .is_ok_and(|subject| ids().any(|id| *id == subject.device_id))
    });
    Ok(json::to_raw(&Listed { commands, coverage }))
}

fn named_command(call: &Call<'_>) -> Result<(DeviceId, CommandRef), MhsError> {
    #[derive(Deserialize)]
    struct Params {
        device_id: DeviceId,
        command_id: CommandId,
    }
    let params: Params = call.params()?;
    // Whoever could send the command can ask what became of it.
    let known = call.endpoint.devices().contains_key(&params.device_id);
    if !(known && call.caller.may_use(&params.device_id)) {
        call.readable_device(&params.device_id)?;
    }
    let command = CommandRef {
        principal: call.caller.principal.clone(),
        device_id: params.device_id.clone(),
        command_id: params.command_id,
    };
    Ok((params.device_id, command))
}
