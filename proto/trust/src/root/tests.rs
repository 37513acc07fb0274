use fabric_proto::Role;

use super::*;
use crate::{Identity, proof};

const DAY: Duration = Duration::from_secs(86_400);

fn found() -> (RootKey, Authority, Timestamp) {
    let now = Timestamp::now();
    let (root, first) = RootKey::create(&Name::literal("lab"), now).unwrap();
    (root, first, now)
}

fn enrol(authority: &Authority, role: Role, name: &'static str) -> Identity {
    (authority.enrol(role, &Name::literal(name), Timestamp::now())).unwrap()
}

#[test]
fn the_root_keys_file_survives_an_editor_and_opens_what_any_issuing_key_encrypted() {
    let (root, first, now) = found();
    let saved = format!("\u{feff}{}", root.to_text().unwrap().replace('\n', " \r\n"));
    let read = RootKey::from_text(&saved).unwrap();
    assert_eq!(read.ca().pem, first.ca_pem());
    for authority in [first, read.new_issuing_key(now.plus(DAY)).unwrap()] {
        let recipient = authority.backup_recipient().unwrap();
        let mut file = recipient.encrypt(Vec::new()).unwrap();
        file.write_all(b"the record").unwrap();
        let file = file.finish().unwrap();
        let opened = io::read_to_string(read.decrypt(&file[..]).unwrap());
        assert_eq!(opened.unwrap(), "the record");
        assert!(found().0.decrypt(&file[..]).is_err());
    }
    assert!(RootKey::from_text(&root.ca().pem).is_none());
}

#[test]
fn only_the_root_key_makes_an_issuing_key_or_the_roots_signature() {
    let ((root, first, now), (other, foreign, _)) = (found(), found());
    let under_root = |it: &Authority, key: &Authority| {
        Authority::from_pem(first.ca_pem(), it.certificate_pem(), &key.key_pem())
    };
    assert!(under_root(&first, &first).is_ok());
    assert!(under_root(&foreign, &foreign).is_err() && under_root(&first, &foreign).is_err());
    // An issuing key has the root's subject, and can sign a certificate of the same shape.
    let thief = RootKey::from_pem(first.certificate_pem(), &first.key_pem()).unwrap();
    let forged = thief.new_issuing_key(now.plus(DAY)).unwrap();
    assert!(under_root(&forged, &forged).is_err());

    let holds = |by: &RootKey, text| root.ca().has_signed(text, &by.sign(b"one").unwrap());
    assert!(holds(&root, b"one") && !holds(&root, b"two"));
    assert!(!holds(&other, b"one") && !holds(&thief, b"one"));
}

#[test]
fn an_issuing_key_revokes_its_predecessors_and_never_a_successor() {
    let (root, first, now) = found();
    let second = root.new_issuing_key(now.plus(DAY)).unwrap();
    let bench = enrol(&first, Role::Bench, "b1");
    let accepts =
        |it: &Authority| bench.accept_member(&enrol(it, Role::Control, "c1").certificate());
    let boastful = first.clone().revoking_before(now.plus(9 * DAY));
    assert!(accepts(&boastful) && accepts(&second) && accepts(&first));
    assert!(accepts(&second.revoking_before(now.plus(DAY))));
    assert!(!accepts(&first) && !accepts(&boastful));
    assert!(bench.is_due(now));
}

#[test]
fn a_members_stolen_key_is_of_no_use_with_its_new_certificate() {
    let (root, first, now) = found();
    let (member, bench) = (
        enrol(&first, Role::Control, "c1"),
        enrol(&first, Role::Bench, "b1"),
    );
    let bench_key = bench.signing_key().verifying_key();
    let mut stolen = proof::prove(&member, &bench_key);
    let second = root.new_issuing_key(now.plus(DAY)).unwrap();
    assert!(member.renew(&second, now.into()).unwrap());

    let genuine = proof::prove(&member, &bench_key);
    let shown = proof::check(&genuine, member.name(), &bench).unwrap();
    assert_eq!(shown.generation, now.plus(DAY));
    assert_eq!(
        shown.holder().unwrap().key,
        member.signing_key().verifying_key()
    );
    stolen.certificate_pem = genuine.certificate_pem.clone();
    assert!(proof::check(&stolen, member.name(), &bench).is_err());
    assert!(proof::check(&genuine, member.name(), &enrol(&first, Role::Bench, "b2")).is_err());
}

#[test]
fn a_certificate_from_the_root_itself_cannot_take_the_roots_serial_number_for_a_date() {
    let (root, ..) = found();
    let ca = Certificate::from_pem(&root.ca().pem).unwrap().pem;
    let root_pem = &ca[ca.rfind("-----BEGIN").unwrap()..];
    let held = Authority::from_pem(root_pem, root_pem, &root.issuer.key().serialize_pem()).unwrap();
    assert!(held.is_root() && held.backup_recipient().is_none());
    let issued = enrol(&held, Role::Control, "c1").certificate_pem();
    let padded = Certificate::from_pem(&(issued + root_pem)).unwrap();
    assert!(padded.check_issued_by(root.ca()).is_err());
}
