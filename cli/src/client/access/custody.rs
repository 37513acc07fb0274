//! `labfabric arm`, `disarm` and `lockout`.

use fabric_facade::methods::{ArmDevice, LockOutDevice};
use fabric_facade::parse_param;
use fabric_schemas::custody::OperatorNote;

use super::{Connection, Context, Outcome, output};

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
        let context = Context::at(&self.connection)?;
        let device = context.device(&self.device).await?;
        let answer = context
            .ask(ArmDevice {
                device_id: device.clone(),
                armed,
                reason: parse_param("reason", &self.reason)?,
            })
            .await?;
        context.show_change(&answer, &answer.pending, |_| {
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
        let context = Context::at(connection)?;
        let device = context.device(device).await?;
        let lock = LockOutDevice {
            device_id: device.clone(),
            locked: !self.lift,
            reason: parse_param("reason", reason)?,
            operator: self.of.clone(),
        };
        let answer = context.ask(lock).await?;
        context.show_change(&answer, &answer.pending, |answer| {
            let lockouts = &answer.lockouts;
            if lockouts.is_empty() {
                return output::line(format!("no longer locked out: {}", device.path()));
            }
            output::line(format!("locked out: {}", device.path()));
            let by = |tag: &OperatorNote| ("by", format!("{}: {}", tag.by, tag.reason));
            output::facts(lockouts.iter().map(by));
            output::not_certified();
        })
    }
}
