//! Checks the tokens that the provider signs.

use std::time::Duration;

use fabric_schemas::{Object, Timestamp};
use jsonwebtoken::errors::{Error, ErrorKind};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{DecodingKey, Header, Validation, decode, decode_header};
use tokio::time::timeout;

use crate::{Account, OidcError, Provider};

/// How far the provider's clock may be ahead of the facility's.
const CLOCK_LEEWAY: Duration = Duration::from_secs(60);
/// How long a token that names an unknown key waits for the provider's keys.
const KEY_WITHIN: Duration = Duration::from_secs(3);
const MAX_TOKEN_BYTES: usize = 64 * 1024;

/// A sound token of an MCP host. It may have expired, which does not keep it from stopping devices.
pub struct AccessToken {
    pub account: Account,
    /// The host's client id at the provider.
    pub client: String,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
}

/// The facility's own tokens have no dots.
pub fn is_jwt(token: &str) -> bool {
    token.matches('.').count() == 2
}

pub fn invalid(reason: &'static str, why: impl Into<String>) -> OidcError {
    let why = why.into();
    OidcError::Invalid { reason, why }
}

fn rejected(error: Error) -> OidcError {
    match error.kind() {
        ErrorKind::InvalidIssuer => invalid("wrong_issuer", "another issuer made it"),
        ErrorKind::InvalidAudience => invalid("wrong_audience", "it is for another audience"),
        ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm | ErrorKind::InvalidKeyFormat => {
            invalid("wrong_signature", "the provider's key did not sign it")
        }
        ErrorKind::MissingRequiredClaim(name) => missing(name),
        _ => invalid("token_malformed", "it is not a signed JWT"),
    }
}

pub fn missing(claim: &str) -> OidcError {
    invalid("token_malformed", format!("it has no `{claim}`"))
}

pub fn time(claims: &Object, name: &str) -> Option<Timestamp> {
    // The cast saturates, and the bound keeps later sums in range.
    let seconds = claims.get(name)?.as_f64()?.min(u32::MAX.into());
    Some(Timestamp::from_ms((seconds * 1000.0) as u64))
}

pub fn text<'a>(claims: &'a Object, name: &str) -> Option<&'a str> {
    claims.get(name)?.as_str().filter(|it| !it.is_empty())
}

impl Provider {
    pub async fn access_token(&self, jwt: &str, now: Timestamp) -> Result<AccessToken, OidcError> {
        let claims = self
            .verify(jwt, &self.settings().mcp_audiences, now)
            .await?;
        if claims.contains_key("cnf") {
            return Err(invalid(
                "token_bound",
                "it is bound to a key, and no bearer token",
            ));
        }
        // RFC 9068 has the first. Keycloak, Entra ID and Okta have the others.
        let mut names = ["client_id", "azp", "appid", "cid"].into_iter();
        let client = names.find_map(|name| text(&claims, name));
        Ok(AccessToken {
            account: Account::of(&claims, self.settings())?,
            client: client.ok_or_else(|| missing("client_id"))?.to_owned(),
            issued_at: time(&claims, "iat").ok_or_else(|| missing("iat"))?,
            expires_at: time(&claims, "exp").ok_or_else(|| missing("exp"))?,
        })
    }

    /// OpenID Connect Core, section 3.1.3.7.
    pub(crate) async fn id_token(&self, jwt: &str, now: Timestamp) -> Result<Object, OidcError> {
        let client = &self.settings().client_id;
        let claims = self.verify(jwt, std::slice::from_ref(client), now).await?;
        if text(&claims, "azp").is_some_and(|party| party != client) {
            return Err(invalid("wrong_audience", "it was issued to another client"));
        }
        match time(&claims, "exp").filter(|at| *at > now) {
            Some(_) => Ok(claims),
            None => Err(invalid("token_expired", "it has expired")),
        }
    }

    /// All but the expiry. Times are held to the facility's clock, and not to this machine's.
    async fn verify(
        &self,
        jwt: &str,
        audiences: &[String],
        now: Timestamp,
    ) -> Result<Object, OidcError> {
        if jwt.len() > MAX_TOKEN_BYTES {
            return Err(invalid("token_malformed", "it is over 64 KiB"));
        }
        let header = decode_header(jwt).map_err(rejected)?;
        let key = DecodingKey::from_jwk(&self.key_for(&header).await?).map_err(rejected)?;
        // The library refuses an algorithm that does not go with the key.
        let mut rules = Validation::new(header.alg);
        rules.set_issuer(&[&self.settings().issuer]);
        rules.set_audience(audiences);
        rules.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
        rules.validate_exp = false;
        let claims: Object = decode(jwt, &key, &rules).map_err(rejected)?.claims;
        let dates = ["nbf", "iat", "auth_time"].map(|name| time(&claims, name));
        if dates
            .into_iter()
            .flatten()
            .any(|at| at > now.plus(CLOCK_LEEWAY))
        {
            return Err(invalid("token_early", "it is dated in the future"));
        }
        Ok(claims)
    }

    async fn key_for(&self, header: &Header) -> Result<Jwk, OidcError> {
        let find = |keys: &[Jwk]| match (&header.kid, keys) {
            (None, [only]) => Some(only.clone()),
            (id, _) => keys.iter().find(|key| key.common.key_id == *id).cloned(),
        };
        let search = async {
            if let Some(key) = find(&self.metadata().await?.keys) {
                return Ok(key);
            }
            let fetched = self.fetch_metadata().await?;
            find(&fetched.keys)
                .ok_or_else(|| invalid("wrong_signature", "none of the provider's keys signed it"))
        };
        let found = timeout(KEY_WITHIN, search).await;
        found.unwrap_or_else(|_| Err(OidcError::Unavailable("its keys did not come".into())))
    }
}
