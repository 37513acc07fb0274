//! Signing off a run, and checking its signatures against the record.

use std::collections::{BTreeMap, BTreeSet};

use fabric_access::Caller;
use fabric_control_core::state::{AccessChange, Change, signature};
use fabric_evidence::signature::{
    CheckedSignature, Covered, RUN_SIGNED, SignatureCheck, SignatureState, SignedRun, is_signable,
};
use fabric_facade::methods::{ListSignatures, SearchEvidence, SignRun, SignatureList};
use fabric_facade::{AdminRequest, Handler, invalid_param};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, CommandId, DeviceId, Digest, Labels, MhsError};

use super::Searches;
use crate::member::recorder::Recorder;
use crate::search::Search;
use crate::store::{Record, StoreError};

const MAX_RECEIPTS: usize = 1_000_000;
const MAX_SIGNATURES: usize = 100;

/// All that the record has under a run's labels, newest first.
#[derive(Default)]
struct Found {
    /// Each one's `seq`, and the digest of its body.
    receipts: Vec<(u64, Digest)>,
    signatures: Vec<SignatureCheck>,
    /// Those of the benches' receipts.
    devices: BTreeSet<DeviceId>,
    /// The oldest receipt that has not been archived.
    first_seq: u64,
}

fn find(record: &Record, search: &Search, labels: Labels, top: u64) -> Result<Found, StoreError> {
    let query = SearchEvidence {
        labels,
        ..SearchEvidence::default()
    };
    let (mut found, mut cursor) = (Found::default(), Some(top));
    while let Some(top) = cursor.filter(|_| found.receipts.len() <= MAX_RECEIPTS) {
        let walked = search.walk(record, &query, &|_| true, top, &mut |seq, body| {
            let Ok(receipt) = serde_json::from_str::<Receipt>(body) else {
                return;
            };
            let check = SignatureCheck::of(&receipt);
            (found.signatures).extend(check.filter(|it| *it.labels() == query.labels));
            if is_signable(&receipt) {
                found
                    .receipts
                    .push((seq, Digest::of_bytes(body.as_bytes())));
            }
            if receipt.vendor.fabric.bench.is_some() {
                found.devices.insert(receipt.device_id);
            }
        })?;
        cursor = walked.cursor;
        found.first_seq = walked.first_seq.unwrap_or_default();
    }
    Ok(found)
}

fn labels_of(plan_id: Option<CommandId>, labels: Labels) -> Result<Labels, MhsError> {
    match (plan_id, labels.is_empty()) {
        (Some(id), true) => {
            let plan = BTreeMap::from([("plan".to_owned(), id.to_string())]);
            Labels::try_from(plan).map_err(|why| invalid_param("plan_id", &why))
        }
        (None, false) => Ok(labels),
        _ => Err(invalid_param("labels", "name either a plan or some labels")),
    }
}

impl Searches {
    async fn signatures(&self, caller: &Caller, labels: Labels) -> Result<SignatureList, MhsError> {
        let reader = self.reader(caller);
        let gaps = self.gaps(self.benches(&reader, None)).await;
        let top = self.top(None)?;
        let finding = self.read(move |record, search| find(record, search, labels, top));
        let mut found = finding.await?;
        let seen = found.devices.iter().filter(|id| reader.sees(id)).count();
        if seen == 0 && !reader.reads_all {
            // As in a search, the caller does not learn that there is such a run.
            found = Found::default();
        } else if seen < found.devices.len() {
            let message = "the run has receipts of a device that you may not read";
            return Err(MhsError::new(Code::Forbidden, message).reason("run_hidden"));
        }
        if found.receipts.len() > MAX_RECEIPTS {
            let message = format!("a signature covers at most {MAX_RECEIPTS} receipts");
            let error = MhsError::new(Code::OperationLimit, message);
            return Err(error.remedy("Sign it in parts, by a further label."));
        }
        let mut covers = None;
        for &(seq, body) in found.receipts.iter().rev() {
            covers = Some(Covered::extend(covers, seq, body));
            (found.signatures.iter_mut()).for_each(|check| check.see(seq, body));
        }
        let restored_at = self.cluster.state().facility()?.restored_at;
        let checks = found.signatures.into_iter().rev();
        let signatures = checks.map(|check| check.finish(found.first_seq, restored_at));
        Ok(SignatureList {
            covers,
            signatures: signatures.collect(),
            gaps,
        })
    }

    fn is_running(&self, labels: &Labels) -> bool {
        let plans = self.cluster.state().plans;
        let mut live = plans.values().filter(|plan| plan.is_live());
        live.any(|plan| {
            let id = plan.spec.id.to_string();
            let own = || {
                plan.spec
                    .session
                    .labels
                    .iter()
                    .chain([("plan", id.as_str())])
            };
            labels.iter().all(|label| own().any(|it| it == label))
        })
    }
}

impl Handler<ListSignatures> for Searches {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        asked: ListSignatures,
    ) -> Result<SignatureList, MhsError> {
        let labels = labels_of(asked.plan_id, asked.labels)?;
        self.signatures(request.caller, labels).await
    }
}

impl Handler<SignRun> for Searches {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: SignRun,
    ) -> Result<CheckedSignature, MhsError> {
        let refuse = |reason, message| MhsError::new(Code::InvalidParams, message).reason(reason);
        let (caller, labels) = (request.caller, labels_of(params.plan_id, params.labels)?);
        // Scopes are how a person lends a token to a program.
        if !caller.principal.is_person() || caller.credential().scopes.is_some() {
            let message = "only a person signs, and with a token that has no scopes";
            let error = MhsError::new(Code::Forbidden, message).reason("person_required");
            return Err(error.remedy("Have the person who answers for the run sign it."));
        }
        let run = self.signatures(caller, labels.clone()).await?;
        let Some(covers) = run.covers else {
            let error = refuse("no_data", format!("no receipt has {labels}"));
            return Err(error.remedy("`labfabric data` lists the runs."));
        };
        if self.is_running(&labels) {
            let error = refuse(
                "run_not_ended",
                "the run has a plan that has not ended".to_owned(),
            );
            return Err(error.remedy("Sign it when that has ended."));
        }
        if covers.digest != params.digest {
            let message = format!("the run's receipts now give the digest {}", covers.digest);
            return Err(
                refuse("run_changed", message).remedy("Look at the run again, and then sign.")
            );
        }
        if run.signatures.len() >= MAX_SIGNATURES {
            let message = format!("the run already has {MAX_SIGNATURES} signatures");
            return Err(MhsError::new(Code::OperationLimit, message));
        }

        let change = match self.cluster.state().sign_in_to_spend(caller)? {
            Some(at) => Change::Access(AccessChange::SpendSignIn(caller.holder.clone(), at)),
            None => Change::Note,
        };
        let signed = SignedRun {
            labels,
            covers,
            signature: signature(caller, params.meaning, self.cluster.now()),
            reason: params.reason,
            gaps: run.gaps,
        };
        let recorder = Recorder::new(self.cluster.clone());
        let mut receipt = recorder.receipt(&caller.principal, RUN_SIGNED, &signed);
        receipt.vendor.fabric.labels = signed.labels.clone();
        recorder.commit(change, &receipt).await?;
        Ok(CheckedSignature {
            receipt_id: receipt.receipt_id,
            signer: caller.principal.id.clone(),
            signed,
            state: SignatureState::Matches,
            later: 0,
        })
    }
}
