//! MCP hosts that bring the provider's access tokens.
//!
//! All the tokens of one person at one host are one sign-in, so the agent keeps its sessions,
//! leases and plans from one token to the next. The newest says what its groups are.

use std::sync::Arc;
use std::time::Duration;

use fabric_access::{Caller, Standing};
use fabric_control_core::state::{Confirmation, SignInChange, Token};
use fabric_oidc::Provider;
use fabric_schemas::secrets::token_hash;
use fabric_schemas::{Code, MhsError, Timestamp, TokenId};

use super::ledger::{Ledger, SIGNED_IN, confirmation};
use crate::member::tasks::Tasks;

/// How long an expired access token can still stop devices. To get a new one, its host would have
/// to wait for the provider.
const STOPS_AFTER_EXPIRY: Duration = Duration::from_secs(86_400);
/// An access token's groups are as old as it is, so it serves no longer than this, or than
/// `recheck_s` if that is more. Providers' usual lifetimes are shorter, and hosts renew by those.
const LONGEST_LIFE: Duration = Duration::from_secs(2 * 3600);
const MAX_CLIENT_BYTES: usize = 2048;

pub struct Agents {
    provider: Arc<Provider>,
    ledger: Ledger,
    tasks: Tasks,
}

/// What an access token comes to.
struct Presented {
    /// The sign-in as the state has it, or else as it will have it.
    token: Token,
    /// This and the next are of this access token, which may not be the sign-in's newest.
    issued_at: Timestamp,
    good_until: Timestamp,
    /// Present if the state has yet to hear of it.
    news: Option<Confirmation>,
    /// The sign-in that the state has.
    held: Option<Token>,
}

impl Agents {
    pub fn new(provider: &Arc<Provider>, ledger: &Ledger, tasks: &Tasks) -> Self {
        Self {
            provider: provider.clone(),
            ledger: ledger.clone(),
            tasks: tasks.clone(),
        }
    }

    /// It needs neither the provider nor a quorum, unless the token's key is new to this member.
    pub async fn authenticate_at_once(&self, jwt: &str) -> Result<Caller, MhsError> {
        let presented = self.present(jwt).await?;
        let (state, now) = (self.ledger.cluster.state(), self.ledger.cluster.now());
        let mut caller = state
            .access
            .caller(&presented.token, state.directory.clone(), now)?;
        // The person may have left since. If not, the provider gives the host a new token.
        let person = presented.token.principal.person.as_deref();
        let revoked_at = person.and_then(|it| state.access.last_revocation(it));
        let good_until = match revoked_at {
            Some(at) if at > presented.issued_at => at.min(presented.good_until),
            _ => presented.good_until,
        };
        if good_until <= now {
            let message = format!("the access token was good until {good_until}");
            let error = MhsError::new(Code::TokenExpired, message).remedy("Get a new one.");
            if good_until.plus(STOPS_AFTER_EXPIRY) <= now {
                return Err(error);
            }
            caller.standing = Standing::Expired(error);
        } else if presented.news.is_some() {
            caller.standing = Standing::Due;
        }
        Ok(caller)
    }

    /// Has raft record an access token that is new.
    pub async fn record(&self, jwt: &str) -> Result<Caller, MhsError> {
        let Presented {
            token, news, held, ..
        } = self.present(jwt).await?;
        if let Some(said) = news {
            self.ledger.cluster.authority()?;
            let change = SignInChange::Add(token_hash(jwt), token.clone());
            match held {
                Some(held) => self.ledger.confirm(&held, said, change).await?,
                None => self.ledger.record(&token, change, SIGNED_IN).await?,
            }
        }
        let caller = self.authenticate_at_once(jwt).await?;
        match &caller.standing {
            Standing::Current => Ok(caller),
            Standing::Expired(error) => Err(error.clone()),
            _ => Err(MhsError::new(
                Code::Unavailable,
                "this member has yet to apply the sign-in",
            )),
        }
    }

    async fn present(&self, jwt: &str) -> Result<Presented, MhsError> {
        let known = |token: &Token, said: &Confirmation| Presented {
            token: token.clone(),
            issued_at: said.at,
            good_until: said.good_until,
            news: None,
            held: None,
        };
        // One that the cluster has checked needs no key, so it serves at a member that started
        // while the provider was down.
        if let Some(token) = self.ledger.by_bearer(jwt)
            && let Some(sign_in) = &token.sign_in
        {
            return Ok(known(&token, &sign_in.confirmation));
        }
        let now = self.ledger.cluster.now();
        let given = self.provider.access_token(jwt, now).await?;
        if given.client.len() > MAX_CLIENT_BYTES {
            return Err(MhsError::new(
                Code::Unauthenticated,
                "the client's id is too long",
            ));
        }
        let life = LONGEST_LIFE.max(self.provider.settings().recheck());
        let mut said = confirmation(&given.account, given.issued_at, life);
        said.good_until = said.good_until.min(given.expires_at);

        let access = self.ledger.cluster.state().access;
        let held = access
            .agent_of(&given.account.person, &given.client)
            .cloned();
        if let Some(held) = held.as_ref().filter(|it| !is_news(&said, it)) {
            given.account.principal()?;
            return Ok(known(held, &said));
        }
        let held = held.filter(|it| it.revoked_at.is_none());
        let principal = given.account.agent(&given.client).inspect_err(|_| {
            if let Some(held) = &held {
                self.shut_out(held.token_id.clone());
            }
        })?;
        let (id, principal) = match &held {
            Some(held) => (held.token_id.clone(), held.principal.clone()),
            None => (TokenId::generate(), principal),
        };
        Ok(Presented {
            token: Token::signed_in(id, principal, Some(given.client), said.clone()),
            issued_at: said.at,
            good_until: said.good_until,
            news: Some(said),
            held,
        })
    }

    fn shut_out(&self, id: TokenId) {
        let ledger = self.ledger.clone();
        self.tasks.spawn(async move {
            let why = "the person is no longer in a group that may sign in";
            if let Err(error) = ledger.revoke(&id, why).await {
                tracing::warn!(token = %id, %error, "an agent's sign-in could not be revoked");
            }
        });
    }
}

/// Whether `said` is later than all that is known of the sign-in. Tokens are dated to the second,
/// and of two from the same second, one that lacks a group counts as the later.
fn is_news(said: &Confirmation, held: &Token) -> bool {
    let Some(former) = held.sign_in.as_ref().map(|it| &it.confirmation) else {
        return false;
    };
    match held.revoked_at {
        Some(at) => said.at > at,
        None if said.at == former.at => {
            said.groups != former.groups && said.groups.is_subset(&former.groups)
        }
        None => said.at > former.at,
    }
}
