//! The process's own certificate and keys, and the certificate of a member's API.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use fabric_config::{ApiConfig, TlsConfig};
use fabric_schemas::Timestamp;
use fabric_server::Tls;
use fabric_trust::{Authority, Identity};

use crate::finding::{Check, Finding};
use crate::process::Process;

const CHECK: Check = Check::Certificates;
const DAY: Duration = Duration::from_secs(86_400);
/// A process that is in touch renews far sooner after the time has come.
const RENEWAL_SLACK: Duration = DAY;
/// Time enough to get another certificate from an institution.
const API_NOTICE: Duration = DAY.saturating_mul(30);
const SECRETS: [&str; 4] = [
    "identity.key",
    "identity.json",
    "authority.json",
    "local.token",
];

pub fn check(process: &Process, now: Timestamp) -> Vec<Finding> {
    let role = process.role();
    let mut findings = vec![match &process.identity {
        Ok(Some(identity)) => check_life(identity, now),
        Ok(None) => CHECK.warning(
            "it has no certificate, because it has not joined a facility",
            format!("Start it once with a token from `labfabric join-token {role} NAME`."),
        ),
        Err(error) => CHECK.problem(error, "Check too that doctor runs as the process's user."),
    }];
    if Authority::load(process.data_dir()).is_ok_and(|it| it.is_some_and(|key| key.is_root())) {
        findings.push(CHECK.warning(
            "this member holds the root key, so its theft could not be undone, and backups are not encrypted",
            "Run `labfabric ca rotate` once with --take-from and its data folder; see docs/keys.md.",
        ));
    }
    let secrets = SECRETS.map(|name| process.data_dir().join(name));
    findings.extend(secrets.iter().filter_map(|path| check_secret(path)));
    if let Some(api) = process.member().map(|member| &member.api) {
        findings.extend(api.tls.iter().flat_map(|tls| check_api(api, tls, now)));
    }
    findings
}

fn check_life(identity: &Identity, now: Timestamp) -> Finding {
    let (issued, expires) = (identity.issued_at(), identity.expires_at());
    let renewal = issued.plus(expires.since(issued) / 3);
    let name = identity.name();
    if now >= expires {
        CHECK.problem(
            format!("the certificate of {name} expired at {expires}, so no member links to it"),
            "Start it where it can reach a member. It renews by itself, unless it was retired or removed.",
        )
    } else if now > renewal.plus(RENEWAL_SLACK) {
        CHECK.warning(
            format!("the certificate of {name} was due for renewal at {renewal}, and expires at {expires}"),
            "It renews by itself while it runs and reaches a quorum. Start it, or read its log.",
        )
    } else {
        CHECK.ok(format!("the certificate of {name} holds until {expires}"))
    }
}

fn check_secret(path: &Path) -> Option<Finding> {
    let mode = fs::metadata(path).ok()?.permissions().mode();
    let path = path.display();
    (mode & 0o077 != 0).then(|| {
        let message = format!("{path} is a secret, and its mode is {:o}", mode & 0o777);
        CHECK.warning(message, format!("Run `chmod 600 {path}`."))
    })
}

fn check_api(api: &ApiConfig, tls: &TlsConfig, now: Timestamp) -> Vec<Finding> {
    const REPLACE: &str = "Put a new certificate and its key in the files of `api.tls`.";
    let tls = Tls {
        certificate_pem: tls.certificate_pem.clone(),
        key_pem: tls.key_pem.clone(),
    };
    let certificate = match tls.certificate() {
        Ok(certificate) => certificate,
        Err(error) => return vec![CHECK.problem(error, REPLACE)],
    };
    let (from, until) = (certificate.valid_from, certificate.expires_at);
    let mut findings = vec![if now >= until {
        CHECK.problem(format!("the API's certificate expired at {until}"), REPLACE)
    } else if now < from {
        let message = format!("the API's certificate is not valid before {from}");
        CHECK.problem(message, "Check this machine's clock, or wait until then.")
    } else if until.since(now) < API_NOTICE {
        CHECK.warning(format!("the API's certificate expires at {until}"), REPLACE)
    } else {
        CHECK.ok(format!("the API's certificate holds until {until}"))
    }];
    let uncovered = (api.allowed_hosts.iter()).filter(|host| !certificate.covers(host));
    findings.extend(uncovered.map(|host| {
        CHECK.warning(
            format!("the API's certificate does not name {host}, so clients that call it so fail"),
            "Get a certificate with that name, or take the name out of `api.allowed_hosts`.",
        )
    }));
    findings
}
