//! `labfabric tokens`.

use fabric_access::Scope;
use fabric_schemas::principal::PrincipalKind;
use serde_json::{Value, json};

use super::{Desk, Outcome, output, seconds, wire_word, word};

#[derive(clap::Subcommand)]
pub enum Tokens {
    /// Issue a token, and print it this once. A new principal has no grants
    Create {
        /// Whom it stands for, such as agent:screening or operator:night-shift
        principal: String,
        /// agent, service, human or operator
        #[arg(long, default_value = "agent", value_parser = wire_word::<PrincipalKind>)]
        kind: PrincipalKind,
        /// How long it lasts, such as 8h or 30d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        ttl: Option<u64>,
        /// All that it may be used for: OP[:DEVICE[:CAPABILITY]], such as read or write:b1/*
        #[arg(long = "scope", value_name = "SCOPE")]
        scopes: Vec<Scope>,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
    /// List the tokens, without their secrets
    List,
    /// Revoke a token. With a principal's last one, its sessions end
    Revoke {
        /// The id that `tokens list` shows (tok_…)
        // Text, because a parser's error would print a token that was given by mistake.
        token_id: String,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
}

impl Tokens {
    pub async fn run(&self, desk: &Desk) -> Outcome {
        match self {
            Self::Create {
                principal,
                kind,
                ttl,
                scopes,
                reason,
            } => {
                let params = json!({
                    "principal": {"id": principal, "kind": kind},
                    "ttl_s": ttl,
                    "scopes": (!scopes.is_empty()).then_some(scopes),
                    "reason": reason,
                });
                desk.show(&desk.ask("tokens.create", params).await?, |created| {
                    output::line(word(&created["token"]));
                    output::note(format!(
                        "This is {}, and it is not shown again. `labfabric grants add` gives {principal} rights.",
                        word(&created["token_id"])
                    ));
                })
            }
            Self::List => {
                let header = ["ID", "PRINCIPAL", "KIND", "SCOPES", "ENDS"];
                desk.show_list(
                    &desk.ask("tokens.list", json!({})).await?,
                    "tokens",
                    header,
                    row,
                )
            }
            Self::Revoke { token_id, reason } => {
                let params = json!({"token_id": token_id, "reason": reason});
                desk.show(&desk.ask("tokens.revoke", params).await?, |revoked| {
                    output::line(format!(
                        "revoked: {token_id} of {}",
                        word(&revoked["principal"])
                    ));
                })
            }
        }
    }
}

fn row(token: &Value) -> [String; 5] {
    let ends = match (&token["revoked_at"], &token["expires_at"]) {
        (Value::Null, Value::Null) => "never".to_owned(),
        (Value::Null, at) => word(at),
        (at, _) => format!("revoked {}", word(at)),
    };
    let principal = &token["principal"];
    let [id, name, kind, scopes] = [
        &token["token_id"],
        &principal["id"],
        &principal["kind"],
        &token["scopes"],
    ]
    .map(word);
    [id, name, kind, scopes, ends]
}
