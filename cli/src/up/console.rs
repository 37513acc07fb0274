//! The link that opens the console.

use std::io::{self, IsTerminal};
use std::time::Duration;

use fabric_facade::methods::{CreateToken, Hello};
use fabric_up::{Facility, founding};
use tokio::time::timeout;

const TOKEN_HOURS: u64 = 12;
const ISSUE_WITHIN: Duration = Duration::from_secs(10);

/// How to open the console of the member at `url`.
///
/// Only a terminal is shown a token, because other output is often kept as a log. The token is in
/// the link's fragment, which a browser does not send.
pub async fn invitation(facility: &Facility, url: &str) -> String {
    if io::stdout().is_terminal()
        && let Ok(Some(token)) = timeout(ISSUE_WITHIN, issue(facility)).await
    {
        return format!(
            "Open the console. For {TOKEN_HOURS} hours, this link signs in as the operator:\n\n  \
             {url}/#token={token}"
        );
    }
    let file = facility.folder().at(founding::OPERATOR_TOKEN);
    format!("Open the console, and sign in with the token in {file}:\n\n  {url}/")
}

/// A token of its own, so that the lasting one stays out of scrollback and browsers.
async fn issue(facility: &Facility) -> Option<String> {
    let operator = facility.client(founding::OPERATOR_TOKEN).ok()?;
    let greeting = operator.send(Hello::default()).await.ok()?;
    let reason = "the console's link, printed by `labfabric up`".to_owned();
    let create = CreateToken {
        principal: greeting.parties?.principal,
        ttl_s: Some(TOKEN_HOURS * 3600),
        scopes: None,
        reason: reason.try_into().ok(),
    };
    Some(operator.send(create).await.ok()?.token)
}
