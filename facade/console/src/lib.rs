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
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../web/", $name)))),*]
    };
}

/// Each file's name and text.
static FILES: &[(&str, &str)] = embed![
    "access/grants.js",
    "access/leases.js",
    "access/list.js",
    "access/page.js",
    "access/tokens.js",
    "account.js",
    "alarms.js",
    "api.js",
    "asking.js",
    "device/commands.js",
    "device/controls.js",
    "device/envelope.js",
    "device/fields.js",
    "device/output.js",
    "device/page.js",
    "device/plot.js",
    "device/readings.js",
    "device/session.js",
    "evidence/chain.js",
    "evidence/page.js",
    "evidence/receipt.js",
    "evidence/search.js",
    "evidence/table.js",
    "facility.js",
    "forms.js",
    "html.js",
    "icon.svg",
    "inbox/approval.js",
    "inbox/input.js",
    "inbox/outcome.js",
    "inbox/page.js",
    "inbox/plan.js",
    "index.html",
    "layout.css",
    "main.js",
    "overview/benches.js",
    "overview/page.js",
    "repeat.js",
    "reset.js",
    "route.js",
    "shell.js",
    "sign-in.js",
    "stop.js",
    "store.js",
    "text.js",
    "theme.css",
    "vendor/hooks.js",
    "vendor/htm.js",
    "vendor/licences.txt",
    "vendor/preact.js",
    "vendor/uplot.css",
    "vendor/uplot.js",
    "widgets.js",
];

/// The response for one of the console's files, or None if it has no such file.
pub fn file(name: &str) -> Option<Response> {
    let (_, text) = FILES.iter().find(|(known, _)| *known == name)?;
    let headers = [
        (header::CONTENT_TYPE, media_type(name)),
        (header::CONTENT_SECURITY_POLICY, POLICY),
    ];
    Some((headers, *text).into_response())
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
    use std::collections::BTreeSet;
    use std::fs;
    use std::path::Path;

    use super::FILES;

    #[test]
    fn every_file_of_the_console_is_embedded() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("web");
        let (mut unvisited, mut found) = (vec![root.clone()], BTreeSet::new());
        while let Some(path) = unvisited.pop() {
            let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
            if path.is_dir() {
                unvisited.extend(fs::read_dir(&path).unwrap().map(|it| it.unwrap().path()));
            } else if !name.ends_with(".d.ts") {
                found.insert(name.to_owned());
            }
        }
        let embedded: BTreeSet<_> = FILES.iter().map(|(name, _)| name.to_string()).collect();
        assert_eq!(embedded, found);
    }
}
