use super::*;

impl Lab {
    fn report(&mut self, process: &str, seed: u8, version: u32) -> Outcome {
        self.run(Change::ReportVersion {
            process: name(process),
            key: key(seed),
            version,
        })
    }

    fn cluster_version(&self) -> u32 {
        self.machine.state.versions.cluster()
    }
}

#[test]
fn the_cluster_version_rises_with_its_last_process_and_never_falls() {
    let mut lab = Lab::new();
    lab.report("c1", 1, 3);
    assert_eq!(lab.cluster_version(), 1);
    // Until then, an upgrade can be undone.
    assert_eq!(lab.report("c1", 1, 1), Outcome::Done);
    lab.report("b1", 2, 2);
    assert_eq!(lab.cluster_version(), 1);
    lab.report("c1", 1, 3);
    lab.restart();
    assert_eq!(lab.cluster_version(), 2);

    let too_old = refusal(lab.report("b1", 2, 1));
    assert_eq!(too_old.message, "b1 has version 1, and the cluster needs 2");
    let token = lab.invite(Role::Bench, "b2");
    assert!(refusal(lab.admit(token, Role::Bench, "b2", 3)).has_reason("version_too_old"));
    assert_eq!(lab.cluster_version(), 2);
}

#[test]
fn a_report_under_another_key_counts_for_nothing() {
    let mut lab = Lab::new();
    lab.report("c1", 1, 2);
    assert_eq!(lab.report("b1", 9, 2), Outcome::Unchanged);
    assert_eq!(lab.cluster_version(), 1);
}

#[test]
fn an_old_process_holds_the_cluster_back_until_it_has_left() {
    let mut lab = Lab::new();
    let token = lab.invite(Role::Control, "c2");
    lab.admit(token, Role::Control, "c2", 3);
    lab.run(Change::NoteVoters(
        [key(1).node_id(), key(3).node_id()].into(),
    ));
    lab.report("c1", 1, 3);
    lab.report("b1", 2, 2);
    lab.run(Change::Maintenance(Maintenance::RemoveMember(name("c2"))));
    assert_eq!(lab.cluster_version(), 1);
    lab.run(Change::NoteVoters([key(1).node_id()].into()));
    assert_eq!(lab.cluster_version(), 2);
    lab.run(Change::Maintenance(Maintenance::Retire(name("b1"), key(2))));
    assert_eq!(lab.cluster_version(), 3);
}

#[test]
fn a_feature_is_refused_by_name_until_every_process_has_it() {
    let mut lab = Lab::new();
    lab.report("c1", 1, 2);
    let refusal = lab
        .machine
        .state
        .require(Feature::HeadComparison)
        .unwrap_err();
    let message = "head_comparison needs cluster version 2, and the cluster has 1";
    assert_eq!(refusal.message, message);
    assert_eq!(refusal.details["waits_for"], serde_json::json!(["b1"]));
    lab.report("b1", 2, 2);
    lab.machine.state.require(Feature::HeadComparison).unwrap();
}
