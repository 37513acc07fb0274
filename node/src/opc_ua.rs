//! Looking after the certificate by which OPC UA servers know this bench.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fabric_drivers::OpcUaCertificate;
use fabric_schemas::Timestamp;
use fabric_schemas::alarm::{Alarm, AlarmKind};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::bench::Bench;
use crate::context::Context;
use crate::device_setup::OPC_UA_FOLDER;

/// Short, so that the alarm ends soon after an operator has put the next certificate in place.
const CHECK_EVERY: Duration = Duration::from_secs(60);

/// A driver renews it too, but only when it connects, and a session can last for a year.
pub async fn keep_certificate(bench: Arc<Bench>, data_dir: PathBuf) {
    loop {
        let pki_dir = data_dir.join(OPC_UA_FOLDER);
        let renewing = spawn_blocking(move || {
            if let Err(error) = OpcUaCertificate::renew(&pki_dir, Timestamp::now()) {
                tracing::warn!(%error, "the OPC UA certificate cannot be renewed");
            }
            OpcUaCertificate::read(&pki_dir)
        });
        let certificate = renewing.await.unwrap_or_default();
        bench.context.opc_ua_certificate.send_replace(certificate);
        sleep(CHECK_EVERY).await;
    }
}

pub fn alarm(context: &Context) -> Option<Alarm> {
    let certificate = (*context.opc_ua_certificate.borrow()).filter(|it| it.has_next)?;
    Some(Alarm {
        kind: AlarmKind::Certificate,
        part: String::new(),
        process: context.name.clone(),
        message: format!("its OPC UA certificate ends at {}", certificate.ends_at),
        remedy: format!(
            "Have each OPC UA server trust {OPC_UA_FOLDER}/own/next.der from the bench's data \
             folder, and then rename it to cert.der."
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::rig::Rig;

    #[tokio::test]
    async fn the_alarm_lasts_while_a_next_certificate_waits_to_be_trusted() {
        let (rig, ends_at) = (Rig::new(|_| {}).await, Timestamp::now());
        let alarms_with = |has_next| {
            let certificate = Some(OpcUaCertificate { ends_at, has_next });
            (rig.bench.context.opc_ua_certificate).send_replace(certificate);
            rig.bench.alarms()
        };
        assert!(rig.bench.alarms().is_empty());
        let alarms = alarms_with(true);
        assert!(alarms.len() == 1 && alarms[0].kind == AlarmKind::Certificate);
        assert!(alarms[0].message.contains(&ends_at.to_string()));
        assert!(alarms[0].remedy.contains("own/next.der"));
        assert!(alarms_with(false).is_empty());
    }
}
