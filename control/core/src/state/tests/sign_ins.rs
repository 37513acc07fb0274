//! Sign-ins: who may spend a refresh token, and what makes way in a full table.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::principal::{Person, Principal, PrincipalKind};
use fabric_schemas::secrets::token_hash;
use fabric_schemas::{Name, Timestamp, TokenId};

use crate::state::limits::{MAX_SIGN_INS_EACH, RECHECK_CLAIM};
use crate::state::{Access, Confirmation, SignInChange, Token};

fn at(seconds: u64) -> Timestamp {
    Timestamp::from_ms(seconds * 1000)
}

fn said(second: u64, groups: &[&str]) -> Confirmation {
    Confirmation {
        groups: groups.iter().map(|it| it.to_string()).collect(),
        at: at(second),
        good_until: at(second + 300),
        signed_in_at: None,
        refresh_token: Vec::new(),
    }
}

fn apply(access: &mut Access, change: SignInChange, now: Timestamp) -> bool {
    (access.change_sign_in(change, &BTreeSet::new(), now)).is_ok()
}

fn add(access: &mut Access, subject: &str, client: Option<&str>, said: Confirmation) -> TokenId {
    let mut principal = Principal::new(format!("person:{subject}"), PrincipalKind::Human);
    principal.person = Some(Arc::new(Person {
        id: principal.id.clone(),
        issuer: "https://login.example".to_owned(),
        subject: subject.to_owned(),
        name: subject.to_owned(),
    }));
    let (id, now) = (TokenId::generate(), said.at);
    let token = Token::signed_in(id.clone(), principal, client.map(str::to_owned), said);
    assert!(apply(
        access,
        SignInChange::Add(token_hash(&id.to_string()), token),
        now
    ));
    id
}

fn groups(access: &Access, id: &TokenId) -> Vec<String> {
    let sign_in = access.token(id).unwrap().sign_in.clone().unwrap();
    Vec::from_iter(sign_in.confirmation.groups)
}

#[test]
fn one_member_at_a_time_may_spend_a_refresh_token_and_only_the_newest() {
    let access = &mut Access::default();
    let id = add(access, "a", None, said(0, &[]));
    let claim = |member| SignInChange::Claim(id.clone(), Name::literal(member), at(0));
    assert!(apply(access, claim("c1"), at(10)));
    assert!(!apply(access, claim("c2"), at(11)));
    let lapsed = at(10).plus(RECHECK_CLAIM);
    assert!(apply(access, claim("c2"), lapsed));
    assert!(apply(
        access,
        SignInChange::Confirm(id.clone(), said(100, &[])),
        lapsed
    ));
    assert!(!apply(
        access,
        claim("c1"),
        lapsed.plus(Duration::from_secs(1))
    ));
}

#[test]
fn a_lost_group_leaves_all_of_the_persons_sign_ins_and_no_late_answer_brings_it_back() {
    let access = &mut Access::default();
    let own = add(access, "a", None, said(0, &["x", "y"]));
    let agents = add(access, "a", Some("host"), said(1, &["x", "y"]));
    let anothers = add(access, "b", None, said(2, &["x", "y"]));
    for answer in [said(20, &["x"]), said(10, &["x", "y"])] {
        assert!(apply(
            access,
            SignInChange::Confirm(own.clone(), answer),
            at(21)
        ));
    }
    let left = [own, agents, anothers].map(|id| groups(access, &id).len());
    assert_eq!(left, [1, 1, 2]);
    assert!(access.rights_version > 0);
}

#[test]
fn a_new_sign_in_brings_the_older_ones_up_to_date() {
    let access = &mut Access::default();
    let own = add(access, "a", None, said(0, &["x", "y"]));
    let agents = add(access, "a", Some("host"), said(1, &["only here", "x"]));
    assert_eq!(groups(access, &own), ["x", "y"]);
    add(access, "a", None, said(20, &["banned", "y"]));
    assert_eq!(groups(access, &own), ["banned", "y"]);
    assert_eq!(groups(access, &agents), ["banned", "only here"]);
    assert!(access.rights_version > 0);
}

#[test]
fn an_agent_keeps_one_sign_in_under_its_newest_token() {
    let access = &mut Access::default();
    let first = add(access, "a", Some("host"), said(0, &["x"]));
    let newest = add(access, "a", Some("host"), said(60, &["y"]));
    assert_eq!(access.tokens.len(), 1);
    assert_eq!(
        access.tokens[&token_hash(&newest.to_string())].token_id,
        first
    );
    assert_eq!(groups(access, &first), ["y"]);
}

#[test]
fn somebody_who_keeps_signing_in_displaces_only_their_own_oldest() {
    let access = &mut Access::default();
    let anothers = add(access, "b", None, said(0, &[]));
    let own = Vec::from_iter((1..100).map(|second| add(access, "a", None, said(second, &[]))));
    assert!(access.token(&anothers).is_ok());
    let (gone, kept) = own.split_at(own.len() - MAX_SIGN_INS_EACH);
    assert!(gone.iter().all(|id| access.token(id).is_err()));
    assert!(kept.iter().all(|id| access.token(id).is_ok()));
}
