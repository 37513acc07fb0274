//! `labfabric arm`, `disarm` and `lockout`.

use serde_json::json;

use super::{Connection, Desk, Outcome, items, output, word};

#[derive(clap::Args)]
pub struct Arm {
    device: String,
    /// Why: the record keeps it, and whoever is refused is told
    #[arg(long)]
    reason: String,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Args)]
pub struct Lockout {
    /// Lift your lockout
    #[arg(long)]
    lift: bool,
    /// With --lift, lift this operator's instead
    #[arg(long, value_name = "OPERATOR", requires = "lift")]
    of: Option<String>,
    #[command(flatten)]
    pub of_device: Arm,
}

impl Arm {
    pub async fn run(&self, armed: bool) -> Outcome {
        let desk = Desk::at(&self.connection)?;
        let device = desk.device(&self.device).await?;
        let params = json!({"device_id": device, "armed": armed, "reason": self.reason});
        desk.show(&desk.ask("devices.arm", params).await?, |_| {
            let done = if armed { "armed" } else { "disarmed" };
            output::line(format!("{done}: {}", device.path()));
        })
    }
}

impl Lockout {
    pub async fn run(&self) -> Outcome {
        let Arm {
            device,
            reason,
            connection,
        } = &self.of_device;
        let desk = Desk::at(connection)?;
        let device = desk.device(device).await?;
        let params = json!({"device_id": device, "locked": !self.lift, "operator": self.of, "reason": reason});
        desk.show(&desk.ask("devices.lockout", params).await?, |answer| {
            let lockouts = items(&answer["lockouts"]);
            if lockouts.is_empty() {
                return output::line(format!("no longer locked out: {}", device.path()));
            }
            output::line(format!("locked out: {}", device.path()));
            let by = |tag: &serde_json::Value| {
                (
                    "by",
                    format!("{}: {}", word(&tag["by"]), word(&tag["reason"])),
                )
            };
            output::facts(lockouts.iter().map(by));
            output::not_certified();
        })
    }
}
