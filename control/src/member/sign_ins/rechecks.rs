//! Asks the provider again about people who have signed in, so that a removed group is noticed.
//!
//! Only a bearer token opens its sign-in's refresh token. So a member can ask only about the
//! sign-ins that have called it since it started. It does so ahead of time, for as long as calls
//! come or a session or plan rests on the sign-in.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fabric_control_core::state::{Confirmation, SignIn, SignInChange, Token};
use fabric_facade::sign_in::unconfirmed;
use fabric_oidc::{OidcError, Provider, Refreshed, SealingKey};
use fabric_schemas::{MhsError, TokenId};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::ledger::{Ledger, confirmation};

/// How long a call waits for the provider.
const WAIT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A recheck is at most four requests of 10 s, and must end within its claim.
const CLAIM_NEEDED: Duration = Duration::from_secs(45);
const MAX_OPEN_RECHECKS: usize = 32;

/// What the provider has said and raft has yet to take.
#[derive(Clone)]
struct Verdict {
    said: Option<Confirmation>,
    /// Why the sign-in ends, if it does.
    ends: Option<&'static str>,
    /// False if all that came was the next refresh token.
    is_whole: bool,
}

struct Watch {
    id: TokenId,
    key: SealingKey,
    used_at: Mutex<Instant>,
    /// The latest recheck brought no answer, so work under way does not wait for the next.
    has_failed: AtomicBool,
    /// Locked for as long as a recheck runs.
    unrecorded: Arc<tokio::sync::Mutex<Option<Verdict>>>,
}

pub struct Rechecks {
    provider: Arc<Provider>,
    ledger: Ledger,
    /// At most one for each sign-in of the state.
    watches: Mutex<HashMap<TokenId, Arc<Watch>>>,
    running: TaskTracker,
    places: Semaphore,
}

impl Rechecks {
    pub fn new(provider: &Arc<Provider>, ledger: &Ledger) -> Self {
        Self {
            provider: provider.clone(),
            ledger: ledger.clone(),
            watches: Mutex::default(),
            running: TaskTracker::new(),
            places: Semaphore::new(MAX_OPEN_RECHECKS),
        }
    }

    pub fn note_use(&self, id: &TokenId, bearer: &str) {
        let mut watches = self.watches.lock();
        let watch = watches.entry(id.clone()).or_insert_with(|| {
            Arc::new(Watch {
                id: id.clone(),
                key: SealingKey::of(bearer),
                used_at: Mutex::new(Instant::now()),
                has_failed: AtomicBool::new(false),
                unrecorded: Arc::default(),
            })
        });
        *watch.used_at.lock() = Instant::now();
    }

    /// Returns once the state has the provider's answer, or there is none to be had in time.
    pub async fn await_recheck(self: &Arc<Self>, id: &TokenId, has_work: bool) {
        let Some(watch) = self.watches.lock().get(id).cloned() else {
            return;
        };
        if has_work && watch.has_failed.load(Ordering::Relaxed) {
            return;
        }
        let rechecked = async {
            let turn = watch.unrecorded.clone().lock_owned().await;
            self.begin(watch.clone(), turn);
            drop(watch.unrecorded.lock().await);
        };
        if timeout(WAIT, rechecked).await.is_err() {
            watch.has_failed.store(true, Ordering::Relaxed);
        }
    }

    pub async fn keep_rechecking(self: Arc<Self>) {
        let bound = self.provider.settings().recheck();
        loop {
            sleep(LONGEST_PAUSE.min(bound / 8)).await;
            let watches: Vec<_> = self.watches.lock().values().cloned().collect();
            for watch in watches {
                let Ok(turn) = watch.unrecorded.clone().try_lock_owned() else {
                    continue;
                };
                let is_in_use = |token: &Token| {
                    let is_called = watch.used_at.lock().elapsed() < bound;
                    is_called || turn.is_some() || self.ledger.has_work(token)
                };
                match self.ledger.live(&watch.id).filter(is_in_use) {
                    Some(_) => self.begin(watch, turn),
                    None => drop(self.watches.lock().remove(&watch.id)),
                }
            }
        }
    }

    pub async fn finish(&self) {
        self.running.close();
        let _ = timeout(WAIT, self.running.wait()).await;
    }

    /// It has a task of its own, because a refresh token is spent once its request has left.
    fn begin(self: &Arc<Self>, watch: Arc<Watch>, mut turn: OwnedMutexGuard<Option<Verdict>>) {
        if self.running.is_closed() || turn.is_none() && self.due(&watch.id).is_none() {
            return;
        }
        let this = self.clone();
        self.running.spawn(async move {
            let outcome = this.recheck(&watch, &mut turn).await;
            let had_failed = watch.has_failed.swap(outcome.is_err(), Ordering::Relaxed);
            if let (Err(error), false) = (outcome, had_failed) {
                tracing::warn!(token = %watch.id, %error, "a sign-in could not be confirmed");
            }
        });
    }

    /// A sign-in is asked about when half of its time has gone.
    fn due(&self, id: &TokenId) -> Option<(Token, SignIn)> {
        let token = self.ledger.live(id)?;
        let sign_in = token.sign_in.as_deref()?.clone();
        let said = &sign_in.confirmation;
        let half = said.good_until.since(said.at) / 2;
        (said.at.plus(half) <= self.ledger.cluster.now()).then_some((token, sign_in))
    }

    async fn recheck(
        &self,
        watch: &Watch,
        unrecorded: &mut Option<Verdict>,
    ) -> Result<(), MhsError> {
        let _place = self.places.acquire().await;
        if unrecorded.is_none() {
            let Some((_, sign_in)) = self.due(&watch.id) else {
                return Ok(());
            };
            if let Err(error) = self.claim(&watch.id, &sign_in).await {
                return self
                    .await_other_member(&watch.id, &sign_in)
                    .await
                    .ok_or(error);
            }
            // Until the claim, another member may have spent the refresh token and stored the next.
            let Some((token, sign_in)) = self.due(&watch.id) else {
                return Ok(());
            };
            *unrecorded = Some(self.ask(watch, &token, sign_in.confirmation).await?);
        }
        let (Some(verdict), Some(token)) = (unrecorded.clone(), self.ledger.live(&watch.id)) else {
            return Ok(());
        };
        if let Some(said) = verdict.said {
            let change = SignInChange::Confirm(watch.id.clone(), said.clone());
            self.ledger.confirm(&token, said, change).await?;
        }
        if let Some(why) = verdict.ends {
            self.ledger.revoke(&watch.id, why).await?;
        }
        *unrecorded = None;
        verdict.is_whole.then_some(()).ok_or_else(unconfirmed)
    }

    async fn claim(&self, id: &TokenId, sign_in: &SignIn) -> Result<(), MhsError> {
        let cluster = &self.ledger.cluster;
        cluster.authority()?;
        let now = cluster.now();
        match sign_in.claim.as_ref().filter(|it| it.until > now) {
            Some(claim) if claim.member != cluster.name => Err(unconfirmed()),
            Some(claim) if claim.until > now.plus(CLAIM_NEEDED) => Ok(()),
            _ => {
                let (member, at) = (cluster.name.clone(), sign_in.confirmation.at);
                (self
                    .ledger
                    .write(SignInChange::Claim(id.clone(), member, at)))
                .await
            }
        }
    }

    /// None if no other member has recorded an answer in time.
    async fn await_other_member(&self, id: &TokenId, former: &SignIn) -> Option<()> {
        let cluster = &self.ledger.cluster;
        cluster.authority().ok()?;
        let is_answered = |token: &Token| {
            let at = token.sign_in.as_ref().map(|it| it.confirmation.at);
            token.revoked_at.is_some() || at != Some(former.confirmation.at)
        };
        let answered = cluster.until(Instant::now() + WAIT, |view| {
            view.state.access.token(id).ok().is_none_or(is_answered)
        });
        answered.await.then_some(())
    }

    async fn ask(
        &self,
        watch: &Watch,
        token: &Token,
        former: Confirmation,
    ) -> Result<Verdict, MhsError> {
        let ends = |why| Verdict {
            said: None,
            ends: Some(why),
            is_whole: true,
        };
        let Some(held) = watch.key.open(&former.refresh_token) else {
            return Ok(ends("its refresh token cannot be read"));
        };
        // From before the question, so that the bound holds however slow the answer is.
        let now = self.ledger.cluster.now();
        let Refreshed {
            refresh_token,
            account,
        } = match self.provider.refresh(held, now).await {
            Err(OidcError::Refused(_)) => {
                return Ok(ends("the identity provider ended the sign-in"));
            }
            refreshed => refreshed?,
        };
        let refresh_token = watch.key.seal(&refresh_token);
        let account = match account {
            Ok(account) if token.principal.person.as_ref() == Some(&account.person) => account,
            Ok(_) => return Ok(ends("the identity provider answered about somebody else")),
            Err(error) => {
                tracing::warn!(token = %watch.id, %error, "a sign-in's groups cannot be read");
                let said = Some(Confirmation {
                    refresh_token,
                    ..former
                });
                return Ok(Verdict {
                    said,
                    ends: None,
                    is_whole: false,
                });
            }
        };
        let mut said = Confirmation {
            signed_in_at: former.signed_in_at,
            refresh_token,
            ..confirmation(&account, now, self.provider.settings().recheck())
        };
        // A principal never changes its kind, so a new operator is one from their next sign-in.
        let ends = match account.principal() {
            Err(_) => Some("the person is no longer in a group that may sign in"),
            Ok(now) if token.principal.is_operator() && !now.is_operator() => {
                Some("the person is no longer an operator")
            }
            Ok(_) => None,
        };
        if ends.is_some() {
            // No call may pass between this entry and the revocation.
            said.good_until = former.good_until;
        }
        Ok(Verdict {
            said: Some(said),
            ends,
            is_whole: true,
        })
    }
}
