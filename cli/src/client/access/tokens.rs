//! `labfabric tokens`.

use fabric_access::Scope;
use fabric_facade::methods::{CreateToken, ListTokens, RevokeToken, TokenView};
use fabric_facade::parse_param;
use fabric_schemas::principal::{Principal, PrincipalKind};

use super::{Context, Outcome, list, output, seconds, wire_word, word};

#[derive(clap::Subcommand)]
pub enum Tokens {
    /// Issue a token, and print it this once. It counts as you. A new principal has no grants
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
    pub async fn run(&self, context: &Context) -> Outcome {
        match self {
            Self::Create {
                principal,
                kind,
                ttl,
                scopes,
                reason,
            } => {
                let create = CreateToken {
                    principal: Principal::new(principal, *kind),
                    ttl_s: *ttl,
                    scopes: (!scopes.is_empty()).then(|| scopes.clone()),
                    reason: parse_param("reason", reason)?,
                };
                let created = context.ask(create).await.map_err(|mut failure| {
                    if failure.error.has_reason("kind_mismatch") {
                        let named = principal.split(':').next().unwrap_or_default();
                        let remedy = format!("Give `--kind {named}`, or choose another name.");
                        failure.error = failure.error.remedy(remedy);
                    }
                    failure
                })?;
                context.show(&created, |created| {
                    output::line(&created.token);
                    output::note(format!(
                        "This is {}, and it is not shown again. `labfabric grants add` gives {principal} rights.",
                        created.token_id
                    ));
                })
            }
            Self::List => {
                let header = ["ID", "PRINCIPAL", "KIND", "SCOPES", "ENDS", "COUNTS AS"];
                context.show(&context.ask(ListTokens {}).await?, |answer| {
                    list("tokens", header, answer.tokens.iter().map(row))
                })
            }
            Self::Revoke { token_id, reason } => {
                let revoke = RevokeToken {
                    token_id: parse_param("token_id", token_id)?,
                    reason: parse_param("reason", reason)?,
                };
                let revoked = context.ask(revoke).await?;
                context.show_change(&revoked, &revoked.pending, |revoked| {
                    output::line(format!(
                        "revoked: {token_id} of {}",
                        revoked.revocation.principal
                    ));
                })
            }
        }
    }
}

fn row(token: &TokenView) -> [String; 6] {
    let ends = match (token.revoked_at, token.expires_at) {
        (Some(at), _) => format!("revoked {at}"),
        (None, Some(at)) => at.to_string(),
        (None, None) if token.signed_out => "signed out".to_owned(),
        (None, None) if token.groups.is_some() => "with its sign-in".to_owned(),
        (None, None) => "never".to_owned(),
    };
    [
        word(&token.token_id),
        word(&token.principal.id),
        word(&token.principal.kind),
        word(&token.scopes),
        ends,
        token.holder.to_string(),
    ]
}
