//! Callers that the identity provider vouches for.
//!
//! A person signs in once and gets an ordinary token. `rechecks` then keeps its groups current. An
//! MCP host brings the provider's own access tokens, which `agents` ties to one lasting sign-in.

mod agents;
mod ledger;
mod rechecks;

use std::sync::Arc;

use fabric_access::{Caller, Standing};
use fabric_control_core::state::{SignInChange, Token};
use fabric_control_methods::runtime::Runtime;
use fabric_control_methods::sessions::Sessions;
use fabric_facade::sign_in::{self, AS_AGENT, Progress, Step, unconfirmed};
use fabric_oidc::{Polled, Provider, SealingKey, SignedIn, is_jwt};
use fabric_schemas::secrets::{generate_token, token_hash};
use fabric_schemas::{Code, MhsError, TokenId};
use tokio::sync::Semaphore;

use self::agents::Agents;
use self::ledger::{Ledger, SIGNED_IN, SIGNED_OUT, confirmation};
use self::rechecks::Rechecks;
use super::access::Rights;
use super::tasks::Tasks;
use crate::cluster::Cluster;

/// Anybody can take a step, and each makes a request to the provider.
const MAX_OPEN_STEPS: usize = 32;

/// The person's token, even if their agent brought it.
fn own_token(bearer: &str) -> &str {
    bearer.strip_suffix(AS_AGENT).unwrap_or(bearer)
}

pub struct SignIns {
    provider: Arc<Provider>,
    ledger: Ledger,
    sessions: Sessions,
    agents: Agents,
    rechecks: Arc<Rechecks>,
    steps: Semaphore,
}

impl SignIns {
    pub fn start(
        provider: Provider,
        cluster: &Arc<Cluster>,
        runtime: &Runtime,
        rights: &Rights,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let (provider, ledger) = (Arc::new(provider), Ledger::new(cluster, rights));
        let rechecks = Arc::new(Rechecks::new(&provider, &ledger));
        tasks.spawn(rechecks.clone().keep_rechecking());
        tasks.spawn_on(&provider, |it| async move {
            it.keep_keys(|error| tracing::warn!(%error, "nobody can sign in"))
                .await;
        });
        Arc::new(Self {
            agents: Agents::new(&provider, &ledger, tasks),
            sessions: Sessions::new(runtime),
            steps: Semaphore::new(MAX_OPEN_STEPS),
            provider,
            ledger,
            rechecks,
        })
    }

    pub fn describe(&self) -> sign_in::Provider {
        let settings = self.provider.settings();
        sign_in::Provider {
            issuer: settings.issuer.clone(),
            mcp_audiences: settings.mcp_audiences.clone(),
            mcp_scopes: settings.mcp_scopes.clone(),
        }
    }

    pub fn other_provider() -> MhsError {
        let message = "you signed in with an identity provider that this member does not use";
        let error = MhsError::new(Code::Unauthenticated, message).reason("wrong_issuer");
        error.remedy("Sign in again, or use a token.")
    }

    pub async fn authenticate_at_once(&self, bearer: &str) -> Result<Caller, MhsError> {
        let mut caller = match is_jwt(bearer) {
            true => self.agents.authenticate_at_once(bearer).await?,
            false => self.sessions.authenticate(bearer).await?,
        };
        let (Some(person), Some(id)) = (&caller.principal.person, &caller.credential().token_id)
        else {
            return Ok(caller);
        };
        if person.issuer != self.provider.settings().issuer {
            caller.standing = Standing::Expired(Self::other_provider());
        } else if !is_jwt(bearer) {
            self.rechecks.note_use(id, own_token(bearer));
        }
        Ok(caller)
    }

    /// For a caller whose standing is `Due`. It is not any more, or this fails.
    pub async fn confirm(&self, bearer: &str) -> Result<Caller, MhsError> {
        if is_jwt(bearer) {
            return self.agents.record(bearer).await;
        }
        let token = (self.ledger.by_bearer(own_token(bearer))).ok_or_else(unconfirmed)?;
        let has_work = self.ledger.has_work(&token);
        self.rechecks.await_recheck(&token.token_id, has_work).await;
        let mut caller = self.sessions.authenticate(bearer).await?;
        match caller.standing {
            Standing::Due if has_work => caller.standing = Standing::Unconfirmed,
            Standing::Due => return Err(unconfirmed()),
            _ => {}
        }
        Ok(caller)
    }

    /// Lets the requests to the provider end, whose answers must not be lost.
    pub async fn finish(&self) {
        self.rechecks.finish().await;
    }

    pub async fn step(&self, step: Step, bearer: Option<&str>) -> Result<Progress, MhsError> {
        let _place = self.steps.try_acquire().map_err(|_| {
            let message = format!("this member already has {MAX_OPEN_STEPS} sign-ins under way");
            MhsError::new(Code::Overloaded, message)
        })?;
        let (provider, now) = (&self.provider, self.ledger.cluster.now());
        match step {
            Step::Authorize {
                redirect_uri,
                fresh,
            } => {
                let begun = provider.authorize(&redirect_uri, fresh).await?;
                Ok(Progress::Redirect {
                    url: begun.url,
                    state: begun.state,
                    verifier: begun.verifier,
                })
            }
            Step::Redeem {
                redirect_uri,
                code,
                verifier,
            } => {
                // A code serves once, so it is not spent where the sign-in could not be recorded.
                self.ledger.cluster.authority()?;
                let signed_in = provider.redeem(&redirect_uri, code, verifier, now).await?;
                self.admit(signed_in, bearer).await
            }
            Step::Device { fresh } => {
                let code = provider.device_code(fresh).await?;
                Ok(Progress::Code {
                    url: code.url,
                    user_code: code.user_code,
                    device_code: code.device_code,
                    interval_s: code.interval.as_secs(),
                    expires_in_s: code.expires_in.as_secs(),
                })
            }
            Step::Poll {
                device_code,
                interval_s,
            } => {
                self.ledger.cluster.authority()?;
                match provider.poll(device_code, interval_s, now).await? {
                    Polled::Done(signed_in) => self.admit(signed_in, bearer).await,
                    Polled::AgainIn(pause) => Ok(Progress::Pending {
                        interval_s: pause.as_secs(),
                    }),
                }
            }
            Step::SignOut => self.sign_out(bearer.unwrap_or_default()).await,
        }
    }

    /// Somebody who signs in again keeps their token, and with it their sessions.
    async fn admit(&self, signed_in: SignedIn, held: Option<&str>) -> Result<Progress, MhsError> {
        let SignedIn {
            account,
            refresh_token,
        } = signed_in;
        let principal = account.principal()?;
        let is_own = |token: &Token| {
            let is_signed_in = token.sign_in.as_ref().is_some_and(|it| !it.signed_out);
            is_signed_in && token.revoked_at.is_none() && token.principal == principal
        };
        let renewed =
            held.and_then(|bearer| Some((bearer, self.ledger.by_bearer(bearer).filter(is_own)?)));
        let (bearer, id) = match &renewed {
            Some((bearer, token)) => ((*bearer).to_owned(), token.token_id.clone()),
            None => (generate_token(), TokenId::generate()),
        };
        let now = self.ledger.cluster.now();
        let mut said = confirmation(&account, now, self.provider.settings().recheck());
        said.signed_in_at = account.signed_in_at;
        said.refresh_token = SealingKey::of(&bearer).seal(&refresh_token);
        let token = Token::signed_in(id.clone(), principal.clone(), None, said.clone());
        let change = match renewed {
            Some(_) => SignInChange::Confirm(id, said),
            None => SignInChange::Add(token_hash(&bearer), token.clone()),
        };
        self.ledger.record(&token, change, SIGNED_IN).await?;
        Ok(Progress::SignedIn {
            token: bearer,
            principal,
        })
    }

    async fn sign_out(&self, bearer: &str) -> Result<Progress, MhsError> {
        let caller = self.sessions.authenticate(bearer).await?;
        let token = (self.ledger.by_bearer(bearer))
            .filter(|it| it.sign_in.is_some() && caller.principal.is_person())
            .ok_or_else(|| {
                let message = "this token does not come from a person's sign-in";
                MhsError::new(Code::Forbidden, message).remedy("An operator can revoke it.")
            })?;
        let change = SignInChange::SignOut(token.token_id.clone());
        self.ledger.record(&token, change, SIGNED_OUT).await?;
        Ok(Progress::SignedOut)
    }
}
