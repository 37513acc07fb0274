//! Reading a device until it shows what it was sent.

use std::time::Duration;

use fabric_envelope::contract::BindingContract;
use fabric_schemas::{Code, MhsError, Object};
use tokio::time::{Instant, sleep, sleep_until};

use crate::device::Device;
use crate::envelope::{Shown, read_back};

const POLL: Duration = Duration::from_millis(50);

/// Whether a reading can show all that a command sent.
pub fn is_verifiable(binding: &BindingContract, sent: &Object) -> bool {
    let readback = &binding.guards.readback;
    !sent.is_empty() && sent.keys().all(|field| readback.contains_key(field))
}

impl Device {
    /// Ends as soon as the device agrees. Otherwise the last reading before the timeout
    /// decides: a mismatch, or an error if there was no `GOOD` one.
    pub async fn await_readback(
        &self,
        binding: &BindingContract,
        sent: &Object,
    ) -> Result<Shown, MhsError> {
        let declared = binding.guards.readback.iter();
        let declared = declared.filter(|(field, _)| sent.contains_key(*field));
        let (settle_ms, timeout_ms) = declared.fold((0, 0), |(settle, timeout), (_, readback)| {
            (
                readback.settle_ms.max(settle),
                readback.timeout_ms.max(timeout),
            )
        });
        let began = Instant::now();
        let give_up = began + Duration::from_millis(timeout_ms);
        if settle_ms > 0 {
            sleep(Duration::from_millis(settle_ms)).await;
        }
        loop {
            let asked = Instant::now();
            let shown = self.sample(&binding.resource).await.and_then(|sample| {
                if sample.age > asked - began {
                    return Err(unusable("the only reading is older than the command"));
                }
                match read_back(binding, sent, &sample) {
                    Shown::Nothing(field) => Err(unusable(format!("{field} has no GOOD reading"))),
                    shown => Ok(shown),
                }
            });
            if shown == Ok(Shown::Sent) || Instant::now() >= give_up {
                return shown;
            }
            sleep_until(give_up.min(Instant::now() + POLL)).await;
        }
    }
}

fn unusable(message: impl Into<String>) -> MhsError {
    MhsError::new(Code::DeviceNotReady, message)
}
