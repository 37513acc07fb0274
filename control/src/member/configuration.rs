//! The methods for what operators set on the facility as a whole: its settings, its time, its
//! extension profiles and its conformance report. The record holds each profile whole, with its key.

use std::sync::Arc;
use std::time::Duration;

use fabric_config::settings::Settings;
use fabric_conformance_report::Report;
use fabric_control_core::state::{Change, Maintenance};
use fabric_control_methods::approvals::Approvals;
use fabric_facade::methods::{
    GetSettings, PinExtension, PinnedExtension, RecordConformance, RecordedReport, SetSettings,
    SetTime, TimeSet, UnpinExtension, UnpinnedExtension,
};
use fabric_facade::{AdminRequest, Handler, features, invalid_param, refuse_tokens};
use fabric_schemas::secrets::holds_token;
use fabric_schemas::{Code, MhsError, json};

use super::recorder::Recorder;
use super::stamps;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};

const SETTINGS_SET: &str = "x-cap.labfabric.settings_set.v1";
const TIME_SET: &str = "x-cap.labfabric.time_set.v1";
const PINNED: &str = "x-cap.labfabric.extension_pinned.v1";
const UNPINNED: &str = "x-cap.labfabric.extension_unpinned.v1";
const RECORDED: &str = "x-cap.labfabric.conformance_recorded.v1";

/// How far the time that an operator names may be from the members' clocks.
const MAX_TIME_ERROR: Duration = Duration::from_secs(60);

/// The second person must be able to read them all.
const MAX_ACCOUNTS_BYTES: usize = 16 * 1024;

pub struct Configuration {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    approvals: Approvals,
    has_provider: bool,
}

impl Configuration {
    pub fn new(cluster: &Arc<Cluster>, approvals: &Approvals, has_provider: bool) -> Self {
        Self {
            has_provider,
            approvals: approvals.clone(),
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
        }
    }
}

impl Handler<GetSettings> for Configuration {
    async fn handle(&self, _: &AdminRequest<'_>, _: GetSettings) -> Result<Settings, MhsError> {
        Ok(self.cluster.state().facility()?.settings.clone())
    }
}

/// What the new settings take on trust about people, in words. None if one operator may set them.
fn loosened(held: &Settings, new: &Settings) -> Option<String> {
    let accounts = new.operator_accounts.iter();
    let added = accounts.filter(|(name, it)| held.operator_accounts.get(*name) != Some(it));
    let mut acts = Vec::from_iter(added.map(|(name, account)| {
        let (subject, issuer) = (&account.subject, &account.issuer);
        format!("count {name:?} as {subject:?} at {issuer:?}, and as nobody else there")
    }));
    if held.fresh_sign_in && !new.fresh_sign_in {
        acts.push("take approvals and signatures with no fresh sign-in".to_owned());
    }
    (!acts.is_empty()).then(|| acts.join(", and to "))
}

impl Handler<SetSettings> for Configuration {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        SetSettings(settings): SetSettings,
    ) -> Result<Settings, MhsError> {
        if let Some(time_stamps) = &settings.time_stamps {
            stamps::Authority::of(time_stamps)?;
        }
        if json::canonical(&settings.operator_accounts).len() > MAX_ACCOUNTS_BYTES {
            let cause = format!("they may take {MAX_ACCOUNTS_BYTES} bytes");
            return Err(invalid_param("operator_accounts", &cause));
        }
        refuse_tokens(request.params)?;
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let held = self.cluster.state().facility()?.settings.clone();
        if settings.fresh_sign_in && !held.fresh_sign_in && !self.has_provider {
            let cause = "this member has no identity provider, so nobody could approve or sign";
            let remedy = "First add `[sign_in]` to every member's file; see docs/sign-in.md.";
            return Err(invalid_param("fresh_sign_in", cause).remedy(remedy));
        }
        if let Some(act) = loosened(&held, &settings) {
            (self.approvals)
                .require_second_person(request.caller, &act, json::to_value(&settings))
                .await?;
        }
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, SETTINGS_SET, &settings);
        self.recorder
            .commit(
                Change::Maintenance(Maintenance::Set(settings.clone())),
                &receipt,
            )
            .await?;
        Ok(settings)
    }
}

/// The time goes on following the members' clocks, so it can be set only to what they show. That
/// the operator names the same time guards against a wrong clock and a wrong entry alike.
impl Handler<SetTime> for Configuration {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: SetTime,
    ) -> Result<TimeSet, MhsError> {
        let to = self.cluster.time_of_majority().await.ok_or_else(|| {
            let message = "this member cannot read the clocks of a majority of the members";
            MhsError::new(Code::Unavailable, message).reason("no_quorum")
        })?;
        if to.since(params.time).max(params.time.since(to)) > MAX_TIME_ERROR {
            let message = format!("the members' clocks say {to}, and not {}", params.time);
            return Err(MhsError::new(Code::InvalidParams, message)
                .reason("clocks_disagree")
                .remedy("Set the clocks of the members' machines first."));
        }
        let set = TimeSet {
            from: self.cluster.now(),
            to,
            reason: params.reason,
        };
        let change = Change::Maintenance(Maintenance::SetTime(to));
        let by = &request.caller.principal;
        self.recorder.record(by, change, TIME_SET, &set).await?;
        Ok(set)
    }
}

impl Handler<PinExtension> for Configuration {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        PinExtension(pin): PinExtension,
    ) -> Result<PinnedExtension, MhsError> {
        let offered = features(&self.cluster.state().directory, request.transports);
        let mut required = pin.profile.requires.iter();
        if let Some(lacking) = required.find(|feature| !offered.contains(&feature.as_str())) {
            let lacking = json::abridge(lacking, 80);
            let offered = offered.join(", ");
            let message = format!("it requires {lacking:?}, and this facility offers {offered}");
            return Err(MhsError::new(Code::UnsupportedFeature, message).reason("feature_missing"));
        }
        refuse_tokens(request.params)?;
        pin.profile.verify(&pin.signed_by).map_err(|why| {
            MhsError::new(Code::InvalidParams, format!("the profile: {why}"))
                .reason("extension_unverified")
                .remedy("Ask the organisation for its signed profile and its public key.")
        })?;
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, PINNED, &pin);
        let pinned = PinnedExtension {
            uri: pin.profile.uri.clone(),
            version: pin.profile.version.clone(),
        };
        let command = Change::Maintenance(Maintenance::Pin(Box::new(pin)));
        self.recorder.commit(command, &receipt).await?;
        Ok(pinned)
    }
}

impl Handler<UnpinExtension> for Configuration {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: UnpinExtension,
    ) -> Result<UnpinnedExtension, MhsError> {
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, UNPINNED, &params);
        let command = Change::Maintenance(Maintenance::Unpin(params.uri.clone(), params.major));
        self.recorder.commit(command, &receipt).await?;
        Ok(UnpinnedExtension {
            uri: params.uri,
            major: params.major,
        })
    }
}

impl Handler<RecordConformance> for Configuration {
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
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, RECORDED, &summary);
        let command = Change::Maintenance(Maintenance::Report(document));
        self.recorder.commit(command, &receipt).await?;
        Ok(summary)
    }
}
