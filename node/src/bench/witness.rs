//! The checkpoint of the facility chain that the core keeps: its alarm, and the bench's signature.

use fabric_evidence::{Checkpoint, Statement};
use fabric_node_core::Arrival;
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_schemas::alarm::Alarm;
use fabric_schemas::{Code, MhsError};

use super::Bench;

impl Bench {
    /// The bench's own log says it too, because the members may be the culprits.
    pub(super) async fn witness(
        &self,
        offer: BenchCall,
        arrival: Arrival,
    ) -> Result<BenchReply, MhsError> {
        let before = self.witness_alarm();
        let reply = self.decide(offer, arrival).await;
        match (before, self.witness_alarm()) {
            (None, Some(alarm)) => tracing::error!("ALARM: {alarm}"),
            (Some(alarm), None) => {
                tracing::warn!("an operator has acknowledged that {}", alarm.message)
            }
            _ => {}
        }
        reply
    }

    pub(super) fn witness_alarm(&self) -> Option<Alarm> {
        let kept = self.inspect(|core| core.witnessed())?;
        kept.alarm(&self.context.name)
    }

    pub fn sign_checkpoint(&self) -> Result<Checkpoint, MhsError> {
        let kept = self.inspect(|core| core.witnessed());
        let (kept, own) = kept.zip(self.context.identity.as_ref()).ok_or_else(|| {
            let message = "no member has given this bench a checkpoint yet";
            MhsError::new(Code::Unavailable, message)
        })?;
        let statement = Statement::new(own.endpoint_id(), kept.chain, kept.head, kept.at);
        Ok(statement.sign(own.signing_key(), own.certificate_pem()))
    }
}
