//! Paging through `mhs.evidence.export`.

use fabric_evidence::Bundle;
use fabric_schemas::{Code, DeviceId, MhsError, RawJson, ReceiptId, json};
use serde::{Deserialize, Serialize};

use super::{BULK_PATIENCE, Client, parse};

/// One page of an export.
pub struct Page {
    /// Exactly as the endpoint sent it.
    pub text: RawJson,
    pub bundle: Bundle,
}

/// An export in progress. It holds no page: the caller takes each in turn.
pub struct Export<'a> {
    client: &'a Client,
    next: Option<Query>,
}

#[derive(Serialize)]
struct Query {
    #[serde(skip_serializing_if = "Option::is_none")]
    device_id: Option<DeviceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    since_receipt: Option<ReceiptId>,
    sign: bool,
}

impl Client {
    /// The endpoint's whole chain, or that of `device_id`'s bench, with every page signed.
    pub fn export(&self, device_id: Option<DeviceId>) -> Export<'_> {
        let next = Some(Query {
            device_id,
            since_receipt: None,
            sign: true,
        });
        Export { client: self, next }
    }
}

impl Export<'_> {
    /// The next page, or None after the last. After an error it may be called again.
    pub async fn next_page(&mut self) -> Result<Option<Page>, MhsError> {
        let Some(query) = &mut self.next else {
            return Ok(None);
        };
        let params = json::to_value(query);
        let text = (self.client)
            .call_raw("mhs.evidence.export", params, BULK_PATIENCE)
            .await?;
        let bundle: Bundle = parse(&text)?;
        if bundle.fabric.more {
            query.since_receipt = Some(last_receipt(&bundle, query.since_receipt)?);
        } else {
            self.next = None;
        }
        Ok(Some(Page { text, bundle }))
    }
}

fn last_receipt(page: &Bundle, since: Option<ReceiptId>) -> Result<ReceiptId, MhsError> {
    #[derive(Deserialize)]
    struct Named {
        receipt_id: ReceiptId,
    }
    let last = page.receipts.last().map(parse::<Named>).transpose()?;
    last.map(|last| last.receipt_id)
        .filter(|last| Some(*last) != since)
        .ok_or_else(|| {
            let message = "a page of evidence says that more follows, but brings nothing new";
            MhsError::new(Code::TransportProtocol, message)
        })
}
