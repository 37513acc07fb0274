//! An extension profile's event. It is told only once it is on record, and touches no instrument.

use fabric_proto::bench::Actor;
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::extension::Use;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, MhsError, RawJson};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::Device;
use crate::journal::{Filing, write_failed};

impl Device {
    pub async fn publish(
        &self,
        by: Actor,
        name: &str,
        extension: Use,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let class = CapabilityId::literal(CapabilityId::EVENT);
        let mut payload = json!({"event": name, "extension": extension});
        let mut receipt = (self.bench).begin(self.act(by, class.clone(), payload.clone()));
        (receipt.status, receipt.ended_at) = (Status::Completed, Some(receipt.accepted_at));
        let mut ticket = self.update(|live| self.chain(live, &receipt, Filing::Note));
        let chained = timeout_at(deadline, ticket.chained()).await;
        let answer = chained.unwrap_or_else(|_| Err(write_failed()))?;
        payload["receipt_id"] = json!(receipt.receipt_id);
        let event = Event {
            capability_id: Some(class),
            ..self.event(Stream::Events, payload)
        };
        self.bench.events.publish(event, None);
        Ok(answer)
    }
}
