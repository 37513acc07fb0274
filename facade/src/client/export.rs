//! Paging through `mhs.evidence.export`.

use fabric_evidence::Bundle;
use fabric_schemas::{Code, DeviceId, MhsError, RawJson, ReceiptId};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Client;
use crate::methods::ExportEvidence;
use crate::{IntoRequest, decode_raw};

/// One page of an export.
pub struct Page {
    /// Exactly as the endpoint sent it.
    pub text: RawJson,
    pub bundle: Bundle,
}

/// An export in progress. It holds no page: the caller takes each in turn.
pub struct Export<'a> {
    client: &'a Client,
    next: Option<ExportEvidence>,
}

impl Client {
    /// The endpoint's whole chain, or that of `device_id`'s bench, with every page signed.
    pub fn export(&self, device_id: Option<DeviceId>) -> Export<'_> {
        let next = Some(ExportEvidence {
            device_id,
            sign: true,
            ..ExportEvidence::default()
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
        let request = query.clone().into_request();
        let (name, params) = (request.method.name(), request.params.into());
        let text = self.client.call_raw(name, params).await?;
        let bundle: Bundle = decode_raw(&text)?;
        if bundle.fabric.more {
            query.since_receipt = Some(last_receipt(&bundle, query.since_receipt)?);
        } else {
            self.next = None;
        }
        Ok(Some(Page { text, bundle }))
    }
}

fn last_receipt(page: &Bundle, since: Option<ReceiptId>) -> Result<ReceiptId, MhsError> {
    #[derive(Deserialize, JsonSchema)]
    struct Named {
        receipt_id: ReceiptId,
    }
    let last = page.receipts.last().map(decode_raw::<Named>).transpose()?;
    last.map(|last| last.receipt_id)
        .filter(|last| Some(*last) != since)
        .ok_or_else(|| {
            let message = "a page of evidence says that more follows, but brings nothing new";
            MhsError::new(Code::TransportProtocol, message)
        })
}
