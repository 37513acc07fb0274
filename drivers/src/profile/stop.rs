//! Confirming a stop on the instrument's own word.
//!
//! That a stop's commands went out shows little. A write to an unplugged serial port succeeds,
//! an RS-485 adapter repeats what it sends, and a proxy or an adapter answers for itself.

use std::time::Duration;

use fabric_schemas::Code;
use fabric_schemas::manifest::same_value;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::file::{File, Property, Stop};
use crate::DriverError;
use crate::wire::{Line, Reading};

const SAFE_STATE_POLL: Duration = Duration::from_millis(50);

/// Where a profile lets the driver hear from the instrument after a stop, the best first.
enum Proof {
    /// It shows each `safe` value.
    SafeValues,
    /// It has answered the stop's own commands.
    Answer,
    /// It answers a query that follows them.
    Query,
    Identity,
    /// It answers a read of what the stop wrote, if only with a refusal.
    ReadBack,
}

impl Proof {
    fn of(file: &File, stop: &Stop) -> Option<Self> {
        let (protocol, ack) = (file.protocol(), stop.wire.ack.as_ref());
        let mut commands = stop.wire.send.iter();
        if file.safe_readings().next().is_some() {
            Some(Self::SafeValues)
        } else if commands
            .any(|command| protocol.is_answered(&command.to.written, command.ack.as_ref().or(ack)))
        {
            Some(Self::Answer)
        } else if !file.harmless_readings().is_empty() {
            Some(Self::Query)
        } else if protocol.identity().is_some() {
            Some(Self::Identity)
        } else {
            protocol.can_read_targets().then_some(Self::ReadBack)
        }
    }
}

/// To be called on the line that has just sent the stop's commands.
pub async fn confirm(
    file: &File,
    stop: &Stop,
    line: &mut Line,
    give_up: Instant,
) -> Result<(), DriverError> {
    let Some(proof) = Proof::of(file, stop) else {
        let message = "the stop was sent, and the profile has no way to hear from the instrument; \
                       add a property with a `safe` value, any property that it answers, or a \
                       `wire.ack` that differs from the command";
        return Err(DriverError::Unknown(message.into()));
    };
    let heard = match proof {
        Proof::SafeValues => return await_safe_values(file, line, give_up).await,
        Proof::Answer => Ok(()),
        Proof::Query => await_any_reading(file, line, give_up).await,
        Proof::Identity => line.identify_again().await,
        Proof::ReadBack => line.read_target(&stop.wire.send[0]).await,
    };
    heard.map_err(|error| DriverError::Unknown(format!("the stop was sent, and then {error}")))
}

/// An acknowledged stop is not yet a stopped instrument.
async fn await_safe_values(
    file: &File,
    line: &mut Line,
    give_up: Instant,
) -> Result<(), DriverError> {
    let safe: Vec<_> = file.safe_readings().collect();
    let fields: Vec<_> = safe.iter().map(|(p, _)| (p.kind, &p.wire)).collect();
    loop {
        let read = line.confirm(&fields).await;
        let read = read.map_err(|error| DriverError::Unknown(error.to_string()))?;
        let finding = |((property, safe), reading): (&(&Property, &Value), Reading)| match reading {
            Reading::Value(value) if same_value(safe, &value) => None,
            Reading::NoValue(why) | Reading::NoScale(why) => {
                Some(format!("{} is BAD: {why}", property.name))
            }
            Reading::Uncertain(_, why) => Some(format!("{} is UNCERTAIN: {why}", property.name)),
            other => Some(format!(
                "{} is {}, not {safe}",
                property.name,
                json!(other.value())
            )),
        };
        let Some(finding) = safe.iter().zip(read).find_map(finding) else {
            return Ok(());
        };
        if Instant::now() + SAFE_STATE_POLL >= give_up {
            let message = format!("after the stop, {finding}");
            return Err(DriverError::Failed(Code::SafeStateUnreached, message));
        }
        sleep(SAFE_STATE_POLL).await;
    }
}

/// Several are tried, because an instrument that is off may have no answer to some. A reading
/// with no value does not count: that is also what a gateway says of an absent instrument.
async fn await_any_reading(
    file: &File,
    line: &mut Line,
    give_up: Instant,
) -> Result<(), DriverError> {
    let mut trouble = DriverError::Unreachable("the instrument had no value to give".into());
    for reading in line.likeliest_first(file.harmless_readings()) {
        match line.confirm(&[reading]).await {
            Ok(read) if read.iter().all(|it| it.value().is_some()) => return Ok(()),
            Ok(_) => {}
            Err(error) => trouble = error,
        }
        if Instant::now() >= give_up {
            break;
        }
    }
    Err(trouble)
}
