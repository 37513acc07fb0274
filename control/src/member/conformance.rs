//! Keeping the facility's conformance report.

use std::sync::Arc;

use fabric_conformance_report::Report;
use fabric_control_core::state::{Change, Maintenance};
use fabric_facade::Errand;
use fabric_schemas::secrets::holds_token;
use fabric_schemas::{Code, MhsError};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Member, answer};

const RECORDED: &str = "x-cap.labfabric.conformance_recorded.v1";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    report: Arc<Value>,
}

impl Member {
    pub(super) async fn record_report(&self, errand: &Errand<'_>) -> Answer {
        let Params { report: document } = errand.params()?;
        let refuse = |why: String| MhsError::new(Code::InvalidParams, format!("the report: {why}"));
        let report = Report::check(&document).map_err(refuse)?;
        let (ours, subject) = (&self.cluster.endpoint_id, report.subject.id.as_str());
        if ours.as_str() != subject && !self.cluster.state().directory.contains_key(subject) {
            return Err(refuse(format!("it is not about {ours}, or a device of it")));
        }
        if holds_token(&document) {
            return Err(refuse("it holds a token".to_owned()));
        }
        let summary = json!({"report_digest": report.report_digest, "claim": report.badge()});
        let receipt = self.account(&errand.caller.principal, RECORDED, &summary);
        let command = Change::Maintenance(Maintenance::Report(document));
        self.enact(command, &receipt).await?;
        answer(summary)
    }
}
