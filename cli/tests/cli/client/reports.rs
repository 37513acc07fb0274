//! Spreadsheets, reports and progress bars.

use std::fs::{self, File};
use std::io::Read;
use std::process::Stdio;

use nix::pty::{Winsize, openpty};
use serde_json::json;

use super::searching::fill;
use super::*;
use crate::harness::rpc;

const LABEL: &str = "</td><script>alert(1)</script>\",=1+1;=2+2 µ\u{202e}";
const INPUT: &str = "<img src=x onerror=alert(1)>\r\n=cmd|' /C calc'!A0\t&amp;";
const PRINCIPAL: &str = "=SUM(1)<b>";

#[test]
fn hostile_text_stays_text_in_a_spreadsheet_and_in_a_report() {
    let mut lab = Lab::start(Lab::SMALL);
    let folder = lab.scratch.path().to_owned();
    let here = |lab: &Lab, line: &str| run(typed(lab, "agent", line).current_dir(&folder));
    let load = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    write_as_a_stranger(&lab);
    fill(&lab, json!({"run": "42"}), 1100);

    here(&lab, "evidence search --label run=42 --out run-42.csv").success();
    here(&lab, "evidence search --label run=42 --out run-42.html").success();
    here(&lab, "evidence export --trust lab/ca.pem --out audit.html").success();
    let exported = printed(
        here(&lab, "evidence export --out all --format csv --json"),
        0,
    );
    assert_eq!(hostile_rows_are_inert(&load("run-42.csv")), 1101);
    assert_eq!(exported["receipts"], hostile_rows_are_inert(&load("all")));

    let (searched, audit) = (load("run-42.html"), load("audit.html"));
    assert_eq!(searched.matches("<tr><td>").count(), 1101);
    for report in [&searched, &audit] {
        for shown in [
            "&lt;/td&gt;&lt;script&gt;alert(1)&lt;/script&gt;&quot;,=1+1;=2+2 µ\\u{202e}",
            "&lt;img src=x onerror=alert(1)&gt;",
            "&amp;amp;",
            "=SUM(1)&lt;b&gt;",
            "MHS.SAFETY.NOT_CERTIFIED",
            "What was not verified",
        ] {
            assert!(report.contains(shown), "{shown}");
        }
        for live in ["<script", "<img", "<b>", "href", "url(", "\u{202e}"] {
            assert!(!report.contains(live), "{live}");
        }
        assert!(report.ends_with("</html>\n"));
    }
    let unverified = "No hash chain and no signature was checked";
    assert!(searched.contains(unverified) && !searched.contains("What was verified"));
    assert!(audit.contains("The bench b1 sealed") && !audit.contains(unverified));

    here(&lab, "evidence search --label run=42 --out lines").success();
    let is_receipt = |line| serde_json::from_str::<Value>(line).unwrap()["receipt_id"].is_string();
    assert_eq!(
        load("lines").lines().filter(|it| is_receipt(it)).count(),
        1101
    );

    for (line, bar) in [
        ("evidence export --out record.jsonl", "exporting"),
        (
            "evidence verify record.jsonl --trust lab/ca.pem",
            "verifying",
        ),
        ("evidence search --out lines", "searching"),
    ] {
        let drawn = at_a_terminal(typed(&lab, "agent", line).current_dir(&folder));
        assert!(drawn.contains(bar) && drawn.contains('░'), "{drawn:?}");
        assert_eq!(here(&lab, line).stderr, "");
    }

    let stranger = rcgen::KeyPair::generate().unwrap();
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let authority = authority.self_signed(&stranger).unwrap();
    fs::write(folder.join("other.pem"), authority.pem()).unwrap();
    let files = || fs::read_dir(&folder).unwrap().count();
    let before = files();
    here(&lab, "evidence export --trust other.pem --out audit.html").assert_failed(1, "NOT verify");
    lab.kill("c1");
    here(&lab, "evidence search --out audit.html").assert_failed(3, "no endpoint answered");
    assert!(load("audit.html") == audit && files() == before);
}

fn write_as_a_stranger(lab: &Lab) {
    let operator = lab.client("operator", "c1");
    let principal = json!({"principal": {"id": PRINCIPAL, "kind": "agent"}});
    let token = rpc(&operator, "x-fabric.tokens.create", principal).unwrap();
    let grant = json!({
        "id": "stranger", "principal": PRINCIPAL, "device": "*", "capability": "*",
        "ops": ["read", "write"], "effect": "allow",
    });
    rpc(&operator, "x-fabric.grants.add", grant).unwrap();
    let mut write = typed(lab, "agent", "write b1/register --label run=42 --label");
    write.args([format!("sample={LABEL}"), format!("label={INPUT}")]);
    run(write.env("MHS_TOKEN", token["token"].as_str().unwrap())).success();
}

/// Returns the number of rows.
fn hostile_rows_are_inert(text: &str) -> usize {
    let text = text.strip_prefix('\u{feff}').unwrap();
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let header = reader.headers().unwrap().clone();
    let rows: Vec<_> = reader.records().map(Result::unwrap).collect();
    assert_eq!(text.split_terminator("\r\n").count(), rows.len() + 1);
    for piece in rows.iter().flatten().flat_map(|cell| cell.split(';')) {
        assert!(!piece.starts_with(['=', '+', '-', '@', '\t']), "{piece}");
    }
    let column = |name| header.iter().position(|it| it == name).unwrap();
    let is_strangers =
        |row: &&csv::StringRecord| row[column("principal")] == format!("'{PRINCIPAL}");
    let mut writes = (rows.iter()).filter(|row| row[column("device_id")].ends_with("register"));
    let row = writes.find(is_strangers).unwrap();
    let document = |name| serde_json::from_str::<Value>(&row[column(name)]).unwrap();
    assert_eq!(document("labels")["sample"], LABEL.replace(";=", ";'="));
    assert_eq!(document("input")["label"], INPUT);
    rows.len()
}

/// What a command that succeeds draws on a terminal.
fn at_a_terminal(command: &mut Command) -> String {
    let size = Winsize {
        ws_row: 24,
        ws_col: 120,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let terminal = openpty(&size, None).unwrap();
    let command = command.env("TERM", "xterm").stdout(Stdio::null());
    let mut child = command.stderr(terminal.slave).spawn().unwrap();
    command.stderr(Stdio::null());
    // Another test's child may inherit this terminal, so its end cannot be waited for.
    let mut screen = File::from(terminal.master);
    nix::fcntl::fcntl(&screen, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    let mut drawn = Vec::new();
    let status = eventually(|| {
        let status = child.try_wait().unwrap();
        let _until_it_would_block = screen.read_to_end(&mut drawn);
        status.ok_or("it still runs")
    });
    assert!(status.success());
    String::from_utf8_lossy(&drawn).into_owned()
}
