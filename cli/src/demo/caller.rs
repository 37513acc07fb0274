//! The calls that the tour makes, as any client of the endpoint would.

use anyhow::{Context, ensure};
use fabric_facade::client::Client;
use fabric_facade::methods::{
    EmergencyStop, OpenSession, ReadResource, ResetStop, SendCommand, WriteResource,
};
use fabric_facade::{IntoRequest, Readable};
use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, SessionId};
use serde_json::{Value, json};

fn id_of(device: &str) -> anyhow::Result<DeviceId> {
    Ok(format!("mhs://demo/{device}").parse()?)
}

/// One principal with a session on every device.
pub struct Caller {
    pub client: Client,
    session_id: SessionId,
}

impl Caller {
    pub async fn open(client: Client) -> anyhow::Result<Self> {
        let open = OpenSession {
            mode: Some(Mode::Simulated),
            ..OpenSession::default()
        };
        let session_id = client.send(open).await?.session_id;
        Ok(Self { client, session_id })
    }

    async fn on<R: Readable>(
        &self,
        device: &str,
        request: impl IntoRequest<Result = R>,
    ) -> anyhow::Result<R> {
        let request = request.in_session(&self.session_id);
        let method = request.method.name();
        let answer = self.client.send(request).await;
        answer.with_context(|| format!("{method} on {device}"))
    }

    pub async fn read(&self, device: &str, resource: &str, field: &str) -> anyhow::Result<f64> {
        let read = ReadResource::whole(&id_of(device)?, &resource.parse()?);
        let state = self.on(device, read).await?.state;
        let number = state.get(field).and_then(Value::as_f64);
        number.with_context(|| format!("{device} gave no {field}"))
    }

    pub async fn write(
        &self,
        device: &str,
        resource: &str,
        patch: Value,
    ) -> anyhow::Result<Receipt> {
        let patch = serde_json::from_value(patch)?;
        let write = WriteResource::new(
            &id_of(device)?,
            &resource.parse()?,
            patch,
            CommandId::generate(),
        );
        self.on(device, write).await
    }

    pub async fn dose(&self, pump: &str, volume_ul: u32, id: CommandId) -> anyhow::Result<Receipt> {
        let input = json!({"volume": volume_ul, "flow_rate": 1000, "direction": "forward"});
        let class = CapabilityId::literal("cap.actuation.pump.v1");
        let dose = SendCommand::new(&id_of(pump)?, &class, None, input, id);
        self.on(pump, dose).await
    }

    pub async fn reset(&self, device: &str) -> anyhow::Result<Receipt> {
        let reset = ResetStop {
            device_id: Some(id_of(device)?),
            command_id: None,
            additions: None,
        };
        self.on(device, reset).await
    }

    pub async fn stop_everything(&self, reason: &str) -> anyhow::Result<Receipt> {
        let stop = EmergencyStop {
            reason: Some(reason.to_owned()),
            command_id: Some(CommandId::generate()),
            ..EmergencyStop::default()
        };
        Ok(self.client.send(stop).await?)
    }

    /// The facility's whole history, one page a line.
    pub async fn export(&self) -> anyhow::Result<String> {
        let (mut export, mut text) = (self.client.export(None), String::new());
        while let Some(page) = export.next_page().await? {
            let pending = page.bundle.fabric.pending;
            ensure!(
                pending.is_empty(),
                "the receipts of {pending:?} are not all in"
            );
            text += page.text.get();
            text += "\n";
        }
        Ok(text)
    }
}
