//! The compatibility matrix: what was tested against what, in Markdown.

use fabric_conformance_report::{DISCLAIMER, Verdict};
use fabric_source::Mistake;

use crate::record::report_path;
use crate::search::hit;
use crate::{Index, text};

/// `base` is the index, as the page that holds the matrix reaches it.
pub async fn matrix(index: &Index, base: &str) -> Result<String, Mistake> {
    let mut page = format!(
        "# Compatibility\n\n`labfabric registry matrix` writes this page from the claims of `{}`. A claim that says \"self-tested\" is \
         self-issued. A test against a simulator does not show that the physical instrument behaves alike.\n\n{DISCLAIMER}\n\n\
         | Subject | Protocol | Tested against | Claim and report | Tests passed | Trust |\n|---|---|---|---|---|---|\n",
        index.own.id()
    );
    for claim in index
        .records
        .iter()
        .filter(|record| record.kind() == "claim")
    {
        let Some(checked) = index.checked_report(claim).await else {
            continue;
        };
        let (report, subject) = (checked?.report, &claim.0["subject"]["id"]);
        // As of its own date, so that the page does not change by itself.
        let hit = hit(index, claim, report.environment.date).await;
        let (title, protocol) = match index.find("adapter", subject) {
            Some(it) => (
                format!("{} ({})", text(subject), text(&it.0["title"])),
                text(&it.0["family"]),
            ),
            None => (
                format!("The endpoint {}", text(subject)),
                "OpenMHS over HTTP",
            ),
        };
        let count = |wanted: &[Verdict]| {
            report
                .tests
                .iter()
                .filter(|it| wanted.contains(&it.status))
                .count()
        };
        let untestable = report.tests.iter().filter(|it| !it.applies()).count();
        let mut passed = format!(
            "{} of {}",
            count(&[Verdict::Pass]),
            report.tests.len() - untestable
        );
        if untestable > 0 {
            passed += &format!("; {untestable} more do not apply");
        }
        page += &format!(
            "| {} | {} | {} | [{}]({}/{}) | {passed} | {} |\n",
            cell(&title),
            cell(protocol),
            cell(report.environment.notes.as_deref().unwrap_or("hardware")),
            cell(text(&hit.conformance["badge"])),
            base.trim_end_matches('/'),
            report_path(report.report_digest),
            hit.trust,
        );
    }
    Ok(page)
}

/// A publisher's text, as nothing but text.
pub fn cell(text: &str) -> String {
    let escape = |it: char| match it {
        '\\' | '|' | '[' | ']' | '<' | '>' | '`' | '*' | '&' => format!("\\{it}"),
        _ if it.is_control() => " ".to_owned(),
        _ => it.to_string(),
    };
    text.chars().map(escape).collect()
}
