//! Evidence that is sound, but not the whole record.

use std::fs;

use super::*;

#[test]
fn a_part_of_the_record_never_passes_for_the_whole() {
    let mut lab = Lab::start(Lab::SMALL);
    let folder = lab.scratch.path().to_owned();
    let here = |lab: &Lab, line: &str| run(typed(lab, "agent", line).current_dir(&folder));
    let verify = |lab: &Lab, page: &Value, options: &str| {
        fs::write(folder.join("page"), page.to_string()).unwrap();
        here(
            lab,
            &format!("evidence verify page --trust lab/ca.pem{options}"),
        )
    };
    let client = lab.client("agent", "c1");
    let export = |params| rpc(&client, "mhs.evidence.export", params).unwrap();
    let ask = |params| rpc(&client, "mhs.evidence.verify", params).unwrap()["x-fabric"].take();
    agent(&lab, "write b1/register value=1").success();
    assert_shows(verify(&lab, &export(json!({})), ""), 0, &["Verified"]);
    assert_eq!(ask(json!({}))["partial"], false);

    let mut page = export(json!({"limit": 1, "sign": true}));
    let says = [
        "Verified only a part",
        "More receipts followed",
        "--partial",
    ];
    assert_shows(verify(&lab, &page, ""), 5, &says);
    assert_eq!(printed(verify(&lab, &page, " --json"), 5)["partial"], true);
    assert_shows(verify(&lab, &page, " --partial"), 0, &["PARTIAL"]);
    assert_eq!(ask(json!({"bundle": page}))["partial"], true);

    page["x-fabric"]["more"] = false.into();
    verify(&lab, &page, " --partial").assert_failed(1, "is not what c1 signed");
    page["x-fabric"]["signature"].take();
    page["bundle_version"] = "1.0.0".into();
    verify(&lab, &page, " --partial").assert_failed(1, "was removed");
    page["signature"].take();
    assert_shows(verify(&lab, &page, ""), 5, &["No signature says"]);

    lab.kill("b1");
    let lacks_b1 = ["b1 could not be asked", "NOT the whole record"];
    for line in [
        "evidence export --out record",
        "evidence verify record --trust lab/ca.pem",
        "evidence export --out audit.html --trust lab/ca.pem",
        "evidence search --out found.csv",
    ] {
        assert_shows(here(&lab, line), 5, &lacks_b1);
        assert_shows(here(&lab, &format!("{line} --partial")), 0, &lacks_b1[..1]);
    }
    let report = fs::read_to_string(folder.join("audit.html")).unwrap();
    assert!(report.contains("Only a part of the record was verified"));
    let own = ask(json!({}));
    assert!(own["partial"] == true && own["gaps"].to_string().contains(lacks_b1[0]));
}
