//! Sign-ins in the cluster's state, and their receipts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::{
    AccessChange, Change, Confirmation, Proposal, SignInChange, Token,
};
use fabric_control_methods::runtime::Replica;
use fabric_facade::methods::RevokeToken;
use fabric_oidc::Account;
use fabric_schemas::reason::Reason;
use fabric_schemas::secrets::token_hash;
use fabric_schemas::{MhsError, Timestamp, TokenId};
use serde::Serialize;

use crate::cluster::Cluster;
use crate::member::access::Rights;
use crate::member::recorder::Recorder;

pub const SIGNED_IN: &str = "x-cap.labfabric.signed_in.v1";
pub const SIGNED_OUT: &str = "x-cap.labfabric.signed_out.v1";
const GROUPS_CHANGED: &str = "x-cap.labfabric.groups_changed.v1";

/// What the provider said `at` that time. It has no time of sign-in and no refresh token yet.
pub fn confirmation(account: &Account, at: Timestamp, good_for: Duration) -> Confirmation {
    Confirmation {
        groups: account.groups.clone(),
        at,
        good_until: at.plus(good_for),
        signed_in_at: None,
        refresh_token: Vec::new(),
    }
}

#[derive(Clone)]
pub struct Ledger {
    pub cluster: Arc<Cluster>,
    recorder: Recorder,
    rights: Rights,
}

impl Ledger {
    pub fn new(cluster: &Arc<Cluster>, rights: &Rights) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            rights: rights.clone(),
        }
    }

    pub fn by_bearer(&self, bearer: &str) -> Option<Token> {
        let access = self.cluster.state().access;
        access.tokens.get(&token_hash(bearer)).cloned()
    }

    /// None if it has been revoked or forgotten.
    pub fn live(&self, id: &TokenId) -> Option<Token> {
        let access = self.cluster.state().access;
        let token = access.token(id).ok();
        token.filter(|it| it.revoked_at.is_none()).cloned()
    }

    pub fn has_work(&self, token: &Token) -> bool {
        let state = self.cluster.state();
        let mut at_work = state.tokens_at_work(self.cluster.now());
        at_work.any(|id| *id == token.token_id)
    }

    /// A change that is not worth a receipt.
    pub async fn write(&self, change: SignInChange) -> Result<(), MhsError> {
        let replica: Arc<dyn Replica> = self.cluster.clone();
        let proposal = Proposal::new(
            replica.new_id(),
            Change::Access(AccessChange::SignIn(change)),
        );
        self.cluster.write(&proposal).await.map(drop)
    }

    /// The receipt is in the name of the token's principal, and shows the token as it is given.
    pub async fn record(
        &self,
        token: &Token,
        change: SignInChange,
        class: &'static str,
    ) -> Result<(), MhsError> {
        #[derive(Serialize)]
        struct Input<'a> {
            token_id: &'a TokenId,
            groups: Option<&'a BTreeSet<String>>,
            signed_in_at: Option<Timestamp>,
        }
        let said = token.sign_in.as_ref().map(|it| &it.confirmation);
        let input = Input {
            token_id: &token.token_id,
            groups: said.map(|it| &it.groups),
            signed_in_at: said.and_then(|it| it.signed_in_at),
        };
        let change = Change::Access(AccessChange::SignIn(change));
        let recorded = self.recorder.record(&token.principal, change, class, input);
        recorded.await.map(drop)
    }

    /// Makes a change that gives `held` the confirmation `said`. Only other groups get a receipt.
    pub async fn confirm(
        &self,
        held: &Token,
        said: Confirmation,
        change: SignInChange,
    ) -> Result<(), MhsError> {
        if (held.sign_in.as_ref()).is_some_and(|it| it.confirmation.groups == said.groups) {
            return self.write(change).await;
        }
        let shown = Token::signed_in(held.token_id.clone(), held.principal.clone(), None, said);
        self.record(&shown, change, GROUPS_CHANGED).await
    }

    /// Ends a sign-in, and all that rests on it.
    pub async fn revoke(&self, id: &TokenId, why: &str) -> Result<(), MhsError> {
        let params = RevokeToken {
            token_id: id.clone(),
            reason: Reason::try_from(why.to_owned()).ok(),
        };
        let by = self.recorder.own_principal();
        self.rights.revoke(&by, params).await.map(drop)
    }
}
