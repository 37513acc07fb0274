//! The console: static files in the binary. They hold no data, so they need no token.

use axum::http::header;
use axum::response::{IntoResponse, Response};

/// Where [`PAGE`] is served.
pub const PAGE_ROUTE: &str = "/";
pub const PAGE: &str = "index.html";
/// Where each file is served, by its name.
pub const FILE_ROUTE: &str = "/console/{*file}";

/// Nothing inline, nothing from elsewhere, no text turned into markup, and no frame around it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// Each file's name and text.
static FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

/// The response for one of the console's files, or None if it has no such file. The page may call
/// its own origin and those in `connect`, and no other.
pub fn file(name: &str, connect: &[String]) -> Option<Response> {
    let (_, text) = FILES.iter().find(|(known, _)| *known == name)?;
    let headers = [
        (header::CONTENT_TYPE, media_type(name).to_owned()),
        (header::CONTENT_SECURITY_POLICY, policy(connect)),
    ];
    Some((headers, *text).into_response())
}

fn policy(connect: &[String]) -> String {
    // A policy has no way to name an IPv6 address.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-.:/".contains(c);
    let mut policy = format!("{POLICY}; connect-src 'self'");
    for origin in connect.iter().filter(|it| it.chars().all(is_plain)) {
        let socket = origin.replacen("http", "ws", 1);
        policy += &format!(" {origin} {socket}");
    }
    policy
}

fn media_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    }
}

#[cfg(test)]
mod tests {
    use super::policy;

    #[test]
    fn the_policy_names_members_and_takes_no_directive_from_them() {
        let urls = [
            "https://c2:7400",
            "http://[::1]:1",
            "https://c3; script-src *",
        ];
        let ending = "connect-src 'self' https://c2:7400 wss://c2:7400";
        assert!(policy(&urls.map(str::to_owned)).ends_with(ending));
    }
}
