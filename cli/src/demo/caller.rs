//! The calls that the tour makes, as any client of the endpoint would.

use anyhow::{Context, ensure};
use fabric_facade::client::Client;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CommandId, SessionId};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const DEADLINE_MS: u64 = 10_000;

/// One principal with a session on every device.
pub struct Caller {
    pub client: Client,
    session_id: SessionId,
}

impl Caller {
    pub async fn open(client: Client) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Opened {
            session_id: SessionId,
        }
        let params = json!({
            "principal": {"id": "demo", "kind": "service"},
            "device_ids": [], "capabilities": [], "mode": "simulated", "ttl_s": 600,
        });
        let Opened { session_id } = client.call_as("mhs.session.open", params).await?;
        Ok(Self { client, session_id })
    }

    async fn on<T: DeserializeOwned>(
        &self,
        device: &str,
        method: &str,
        mut params: Value,
    ) -> anyhow::Result<T> {
        params["session_id"] = json!(self.session_id);
        params["device_id"] = json!(format!("mhs://demo/{device}"));
        params["deadline_ms"] = json!(DEADLINE_MS);
        let answer = self.client.call_as(method, params).await;
        answer.with_context(|| format!("{method} on {device}"))
    }

    pub async fn read(&self, device: &str, resource: &str, field: &str) -> anyhow::Result<f64> {
        let params = json!({"resource_id": resource});
        let answer: Value = self.on(device, "mhs.resource.read", params).await?;
        let number = answer["state"][field].as_f64();
        number.with_context(|| format!("{device} gave no {field}"))
    }

    pub async fn write(
        &self,
        device: &str,
        resource: &str,
        patch: Value,
    ) -> anyhow::Result<Receipt> {
        let command_id = CommandId::generate();
        let params = json!({"command_id": command_id, "resource_id": resource, "patch": patch});
        self.on(device, "mhs.resource.write", params).await
    }

    pub async fn dose(&self, pump: &str, volume_ul: u32, id: CommandId) -> anyhow::Result<Receipt> {
        let input = json!({"volume": volume_ul, "flow_rate": 1000, "direction": "forward"});
        let params =
            json!({"command_id": id, "capability_id": "cap.actuation.pump.v1", "input": input});
        self.on(pump, "mhs.command", params).await
    }

    pub async fn reset(&self, device: &str) -> anyhow::Result<Receipt> {
        let params = json!({"command_id": CommandId::generate()});
        self.on(device, "mhs.safety.reset", params).await
    }

    pub async fn stop_everything(&self, reason: &str) -> anyhow::Result<Receipt> {
        let params = json!({"command_id": CommandId::generate(), "reason": reason});
        Ok(self.client.call_as("mhs.safety.estop", params).await?)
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
