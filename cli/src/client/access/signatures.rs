//! `labfabric sign`, and the sign-in that a signature may need.

use fabric_evidence::signature::Meaning;
use fabric_facade::methods::{ListSignatures, SignRun};
use fabric_facade::{Document, IntoRequest, Readable, parse_param};
use fabric_schemas::{Code, CommandId, Digest, MhsError};

use super::{Connection, Context, Failure, Outcome, output, wire_word};
use crate::client::labels;
use crate::client::login::sign_in_again;

#[derive(clap::Args)]
#[command(
    group(clap::ArgGroup::new("run").required(true)),
    after_help = "Example: labfabric sign --label run=42 --as review\n\
                  Without --as, it shows the run's signatures and its digest."
)]
pub struct Sign {
    /// The run of this plan
    #[arg(long, value_name = "ID", group = "run")]
    plan: Option<CommandId>,
    /// What was done under this label; may be repeated, and all must fit
    #[arg(long = "label", value_name = "KEY=VALUE", group = "run")]
    labels: Vec<String>,
    /// What your signature means: authorship, review, approval or responsibility
    #[arg(long = "as", value_name = "MEANING", value_parser = wire_word::<Meaning>)]
    meaning: Option<Meaning>,
    /// Sign only if the run still has this digest, as in the report that you read
    #[arg(long, requires = "meaning", value_parser = wire_word::<Digest>)]
    digest: Option<Digest>,
    /// A remark, for the record
    #[arg(long, requires = "meaning")]
    reason: Option<String>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Sign {
    pub async fn run(&self) -> Outcome {
        let context = Context::at(&self.connection)?;
        let run = ListSignatures {
            plan_id: self.plan,
            labels: labels::parse(&self.labels)?,
        };
        let held = context.ask(run.clone()).await?;
        let Some(covers) = held.covers else {
            let error = MhsError::new(Code::OperationUnknown, "this run has no receipt");
            let error = error.reason("no_data");
            return Err(error.remedy("`labfabric data` lists the runs.").into());
        };
        for gap in &held.gaps {
            output::note(format!("note: {gap}."));
        }
        let Some(meaning) = self.meaning else {
            return context.show(&held, |held| {
                let receipts = output::count(covers.receipts, "receipt");
                output::line(format!("{receipts}, with the digest {}", covers.digest));
                for signature in &held.signatures {
                    output::line(format!("signed: {signature}"));
                }
                if held.signatures.is_empty() {
                    output::line("Nobody has signed it.");
                }
            });
        };
        let sign = SignRun {
            plan_id: run.plan_id,
            labels: run.labels,
            digest: self.digest.unwrap_or(covers.digest),
            meaning,
            reason: parse_param("reason", &self.reason)?,
        };
        let signed = signing(&context, &self.connection, sign).await?;
        context.show(&signed, |signed| output::line(format!("signed: {signed}")))
    }
}

/// Makes a call that signs something. If the facility wants a fresh sign-in, the person signs in first.
pub async fn signing<R: Readable>(
    context: &Context,
    connection: &Connection,
    request: impl IntoRequest<Result = R> + Clone,
) -> Result<Document<R>, Failure> {
    match context.client.send(request.clone().verbatim()).await {
        Err(error) if error.has_reason("fresh_sign_in_required") => {
            output::note(format!("note: {}.", error.message));
            sign_in_again(connection).await?;
            context.ask(request).await
        }
        answer => Ok(answer?),
    }
}
