//! Keeping the facility's conformance report.

use fabric_conformance_report::Report;
use fabric_control_core::state::{Change, Maintenance};
use fabric_facade::methods::{RecordConformance, RecordedReport};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::secrets::holds_token;
use fabric_schemas::{Code, MhsError};

use super::Member;

const RECORDED: &str = "x-cap.labfabric.conformance_recorded.v1";

impl Handler<RecordConformance> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RecordConformance,
    ) -> Result<RecordedReport, MhsError> {
        let document = params.report;
        let refuse = |why: String| MhsError::new(Code::InvalidParams, format!("the report: {why}"));
        let report = Report::check(&document).map_err(refuse)?;
        let (ours, subject) = (&self.cluster.endpoint_id, report.subject.id.as_str());
        if ours.as_str() != subject && !self.cluster.state().directory.contains_key(subject) {
            return Err(refuse(format!("it is not about {ours}, or a device of it")));
        }
        if holds_token(&document) {
            return Err(refuse("it holds a token".to_owned()));
        }
        let summary = RecordedReport {
            report_digest: report.report_digest,
            claim: report.badge(),
        };
        let receipt = self.account(&request.caller.principal, RECORDED, &summary);
        let command = Change::Maintenance(Maintenance::Report(document));
        self.enact(command, &receipt).await?;
        Ok(summary)
    }
}
