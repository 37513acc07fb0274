//! Who counts as another person, and what a sign-in may sign.

use fabric_access::Holder;
use fabric_config::settings::Account;

use super::*;

const PROVIDER: &str = "https://id.example";

fn named(name: &str) -> Option<Holder> {
    Some(Holder::named(name))
}

fn account(subject: &str, issuer: &str) -> Option<Holder> {
    Some(Holder {
        name: subject.to_owned(),
        issuer: Some(issuer.to_owned()),
    })
}

impl Lab {
    /// Whether the two pass dual control, which must also be whether one may approve the other's request.
    fn are_two(&mut self, one: &Option<Holder>, other: &Option<Holder>) -> bool {
        let dual = self.ask_as(None, 2);
        let first = self.approve_as(&dual, "operator:x", one.clone(), None);
        assert_eq!(first, Outcome::Done);
        let second = self.approve_as(&dual, "operator:y", other.clone(), None);
        let own = self.ask_as(one.clone(), 1);
        let of_own = self.approve_as(&own, "operator:y", other.clone(), None);
        if second == Outcome::Done {
            assert_eq!(of_own, Outcome::Done);
            return true;
        }
        assert!(refusal(second).has_reason("second_operator_required"));
        assert!(refusal(of_own).has_reason("own_request"));
        false
    }
}

#[test]
fn two_names_are_two_people_only_if_one_authority_tells_them_apart() {
    let mut lab = Lab::new();
    let (day, night) = (named("operator:day"), named("operator:night"));
    let (first, second) = (account("1", PROVIDER), account("2", PROVIDER));
    assert!(lab.are_two(&day, &night) && lab.are_two(&first, &second));
    assert!(!lab.are_two(&day, &day) && !lab.are_two(&first, &first));
    assert!(!lab.are_two(&day, &second));
    assert!(!lab.are_two(&first, &account("2", "https://other.example")));

    let own = Account {
        issuer: PROVIDER.to_owned(),
        subject: "1".to_owned(),
    };
    lab.run(Change::Maintenance(Maintenance::Set(Settings {
        operator_accounts: BTreeMap::from([
            ("operator:day".to_owned(), own.clone()),
            ("operator:spare".to_owned(), own),
        ]),
        ..Settings::default()
    })));
    assert!(lab.are_two(&day, &second) && lab.are_two(&second, &day));
    assert!(!lab.are_two(&day, &first) && !lab.are_two(&night, &second));
    assert!(lab.are_two(&day, &night));
    assert!(!lab.are_two(&day, &named("operator:spare")));
}

#[test]
fn the_first_releases_entries_apply_as_they_did_and_count_as_its_one_operator() {
    let mut lab = Lab::new();
    let (whole, half) = (lab.ask_as(None, 2), lab.ask_as(None, 2));
    for (approval, by) in [
        (&whole, "operator:x"),
        (&whole, "operator:y"),
        (&half, "operator:x"),
    ] {
        assert_eq!(lab.approve_as(approval, by, None, None), Outcome::Done);
    }
    let again = lab.approve_as(&half, "operator:y", named("operator:local"), None);
    assert!(refusal(again).has_reason("second_operator_required"));
    let added = lab.approve_as(&half, "operator:y", named("operator:y"), None);
    assert_eq!(added, Outcome::Done);
}

#[test]
fn a_sign_in_signs_once_and_only_while_it_is_fresh() {
    let mut lab = Lab::new();
    let sign = |lab: &mut Lab, subject: &str, at| {
        let approval = lab.ask_as(None, 1);
        lab.approve_as(&approval, "person:p", account(subject, PROVIDER), Some(at))
    };
    let (then, later) = (lab.now, lab.now.plus(Duration::from_secs(1)));
    assert_eq!(sign(&mut lab, "1", then), Outcome::Done);
    assert!(refusal(sign(&mut lab, "1", then)).has_reason("fresh_sign_in_required"));
    assert_eq!(sign(&mut lab, "2", then), Outcome::Done);
    assert_eq!(sign(&mut lab, "1", later), Outcome::Done);

    lab.now = later.plus(Duration::from_secs(301));
    assert!(refusal(sign(&mut lab, "3", later)).has_reason("fresh_sign_in_required"));
    let now = lab.now;
    assert_eq!(sign(&mut lab, "3", now), Outcome::Done);
    assert_eq!(lab.machine.state.access.spent_sign_ins.len(), 1);
}
