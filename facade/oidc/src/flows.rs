//! The ways to a person's tokens: a code with PKCE, the device flow, and a refresh token.

use std::future::pending;
use std::ops::RangeInclusive;
use std::time::Duration;

use fabric_config::is_confidential;
use fabric_schemas::{Object, Timestamp};
use oauth2::basic::{
    BasicErrorResponse, BasicRevocationErrorResponse, BasicTokenIntrospectionResponse,
    BasicTokenType,
};
use oauth2::{
    AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet,
    EndpointNotSet, EndpointSet, ErrorResponse, ExtraTokenFields, PkceCodeChallenge,
    PkceCodeVerifier, RedirectUrl, RefreshToken, RequestTokenError, Scope,
    StandardDeviceAuthorizationResponse, StandardRevocableToken, StandardTokenResponse,
    TokenResponse,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;

use crate::account::groups_claim;
use crate::tokens::{invalid, missing, text};
use crate::{Account, OidcError, Provider};

/// RFC 7636, section 4.1.
const VERIFIER_BYTES: RangeInclusive<usize> = 43..=128;
/// Not 0, which some providers turn into `prompt=login`, and then lose in the device flow.
const FRESH_MAX_AGE: &str = "1";
const MAX_INTERVAL_S: u64 = 60;
const MAX_REFRESH_TOKEN_BYTES: usize = 16 * 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct IdToken {
    id_token: Option<String>,
}

impl ExtraTokenFields for IdToken {}

type Tokens = StandardTokenResponse<IdToken, BasicTokenType>;

/// The last five say which of the provider's addresses it has: for authorization, devices,
/// introspection, revocation and tokens.
type Client = oauth2::Client<
    BasicErrorResponse,
    Tokens,
    BasicTokenIntrospectionResponse,
    StandardRevocableToken,
    BasicRevocationErrorResponse,
    EndpointSet,
    EndpointMaybeSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointSet,
>;

pub struct Authorization {
    pub url: String,
    pub state: String,
    pub verifier: String,
}

pub struct DeviceCode {
    pub url: String,
    pub user_code: String,
    pub device_code: String,
    pub interval: Duration,
    pub expires_in: Duration,
}

pub struct SignedIn {
    pub account: Account,
    pub refresh_token: String,
}

pub enum Polled {
    AgainIn(Duration),
    Done(SignedIn),
}

pub struct Refreshed {
    /// The former one may be spent, so this must be kept even if `account` is an error.
    pub refresh_token: String,
    pub account: Result<Account, OidcError>,
}

fn failed<E: ErrorResponse + 'static>(error: RequestTokenError<OidcError, E>) -> OidcError {
    match error {
        RequestTokenError::ServerResponse(refusal) => OidcError::Refused(refusal.to_string()),
        RequestTokenError::Request(error) => error,
        other => OidcError::Unavailable(other.to_string()),
    }
}

fn redirect_url(text: &str) -> Result<RedirectUrl, OidcError> {
    RedirectUrl::new(text.to_owned())
        .map_err(|_| invalid("request_malformed", "`redirect_uri` is not a URL"))
}

fn refresh_token(tokens: &Tokens) -> Option<String> {
    let token = tokens.refresh_token()?.secret();
    (token.len() <= MAX_REFRESH_TOKEN_BYTES).then(|| token.clone())
}

impl Provider {
    pub async fn authorize(&self, redirect: &str, fresh: bool) -> Result<Authorization, OidcError> {
        let client = self
            .client()
            .await?
            .set_redirect_uri(redirect_url(redirect)?);
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        // With the challenge as its nonce, the verifier is all that the browser has to keep.
        let mut request = (client.authorize_url(CsrfToken::new_random))
            .add_scopes(self.scopes())
            .add_extra_param("nonce", challenge.as_str().to_owned())
            .set_pkce_challenge(challenge);
        for (name, value) in &self.settings().parameters {
            request = request.add_extra_param(name, value);
        }
        if fresh {
            request = request.add_extra_param("max_age", FRESH_MAX_AGE);
        }
        let (url, state) = request.url();
        if !is_confidential(&url) {
            return Err(OidcError::Unavailable("its page is not https://".into()));
        }
        Ok(Authorization {
            url: url.into(),
            state: state.into_secret(),
            verifier: verifier.into_secret(),
        })
    }

    pub async fn redeem(
        &self,
        redirect: &str,
        code: String,
        verifier: String,
        now: Timestamp,
    ) -> Result<SignedIn, OidcError> {
        if !VERIFIER_BYTES.contains(&verifier.len()) {
            return Err(invalid(
                "request_malformed",
                "`verifier` has the wrong length",
            ));
        }
        let client = self
            .client()
            .await?
            .set_redirect_uri(redirect_url(redirect)?);
        let verifier = PkceCodeVerifier::new(verifier);
        let nonce = PkceCodeChallenge::from_code_verifier_sha256(&verifier);
        let request =
            (client.exchange_code(AuthorizationCode::new(code))).set_pkce_verifier(verifier);
        let tokens = request.request_async(&self.http).await.map_err(failed)?;
        self.signed_in(&tokens, Some(nonce.as_str()), now).await
    }

    pub async fn device_code(&self, fresh: bool) -> Result<DeviceCode, OidcError> {
        let client = self.client().await?;
        let request = (client.exchange_device_code())
            .map_err(|_| OidcError::Refused("it does not offer the device flow".into()))?;
        let mut request = request.add_scopes(self.scopes());
        if fresh {
            request = request.add_extra_param("max_age", FRESH_MAX_AGE);
        }
        let given: StandardDeviceAuthorizationResponse =
            request.request_async(&self.http).await.map_err(failed)?;
        let with_code = given
            .verification_uri_complete()
            .map(|it| it.secret().clone());
        Ok(DeviceCode {
            url: with_code.unwrap_or_else(|| given.verification_uri().as_str().to_owned()),
            user_code: given.user_code().secret().clone(),
            device_code: given.device_code().secret().clone(),
            interval: given.interval(),
            expires_in: given.expires_in(),
        })
    }

    /// Asks once. The waiting is the caller's, so no request of a stranger stays open at a member.
    pub async fn poll(
        &self,
        device_code: String,
        interval_s: u64,
        now: Timestamp,
    ) -> Result<Polled, OidcError> {
        // The library reads only the code and the interval of this.
        let given = json!({
            "device_code": device_code,
            "interval": interval_s.clamp(1, MAX_INTERVAL_S),
            "user_code": "",
            "verification_uri": self.settings().issuer,
            "expires_in": MAX_INTERVAL_S,
        });
        let given: StandardDeviceAuthorizationResponse = serde_json::from_value(given)
            .map_err(|error| invalid("request_malformed", error.to_string()))?;
        let client = self.client().await?;
        let (pauses, mut paused) = mpsc::channel(1);
        let pause = move |interval: Duration| {
            let _ = pauses.try_send(interval);
            pending::<()>()
        };
        let request = client.exchange_device_access_token(&given);
        let tokens = tokio::select! {
            tokens = request.request_async(&self.http, pause, None) => tokens.map_err(failed)?,
            Some(interval) = paused.recv() => return Ok(Polled::AgainIn(interval)),
        };
        self.signed_in(&tokens, None, now).await.map(Polled::Done)
    }

    /// Only `invalid_grant` and `access_denied` are [`OidcError::Refused`]. A wrong client secret,
    /// say, is no word about the person, and must not end everybody's work.
    pub async fn refresh(&self, held: String, now: Timestamp) -> Result<Refreshed, OidcError> {
        let (client, held) = (self.client().await?, RefreshToken::new(held));
        let request = client.exchange_refresh_token(&held);
        let tokens = match request.request_async(&self.http).await {
            Err(RequestTokenError::ServerResponse(refusal))
                if !matches!(refusal.error().as_ref(), "invalid_grant" | "access_denied") =>
            {
                return Err(OidcError::Unavailable(refusal.to_string()));
            }
            answer => answer.map_err(failed)?,
        };
        let account = async {
            let claims = match &tokens.extra_fields().id_token {
                Some(jwt) => self.id_token(jwt, now).await?,
                None => Object::new(),
            };
            self.account(claims, &tokens).await
        };
        Ok(Refreshed {
            account: account.await,
            refresh_token: refresh_token(&tokens).unwrap_or_else(|| held.secret().clone()),
        })
    }

    async fn signed_in(
        &self,
        tokens: &Tokens,
        nonce: Option<&str>,
        now: Timestamp,
    ) -> Result<SignedIn, OidcError> {
        let jwt = tokens.extra_fields().id_token.as_ref();
        let claims = self
            .id_token(jwt.ok_or_else(|| missing("id_token"))?, now)
            .await?;
        if nonce.is_some() && text(&claims, "nonce") != nonce {
            return Err(invalid("wrong_nonce", "it answers another request"));
        }
        // Without one, a removed group would go unnoticed, or work would end with the ID token.
        let refresh_token = refresh_token(tokens).ok_or_else(|| {
            let why = "no refresh token came with it; allow the client `offline_access`";
            invalid("no_refresh_token", why)
        })?;
        Ok(SignedIn {
            account: self.account(claims, tokens).await?,
            refresh_token,
        })
    }

    /// Some providers leave the groups out of an ID token, and give them only as user info.
    async fn account(&self, mut claims: Object, tokens: &Tokens) -> Result<Account, OidcError> {
        let metadata = self.metadata().await?;
        if groups_claim(&claims, self.settings()).is_none()
            && let Some(url) = &metadata.userinfo_endpoint
        {
            let bearer = tokens.access_token().secret().as_str();
            let mut info: Object = self.http.get(url, Some(bearer)).await?;
            if (claims.get("sub")).is_some_and(|subject| Some(subject) != info.get("sub")) {
                return Err(invalid(
                    "wrong_subject",
                    "its user info is about somebody else",
                ));
            }
            info.extend(claims);
            claims = info;
        }
        Account::of(&claims, self.settings())
    }

    fn scopes(&self) -> Vec<Scope> {
        let others = self.settings().scopes.iter().filter(|it| *it != "openid");
        let all = ["openid".to_owned()].into_iter().chain(others.cloned());
        all.map(Scope::new).collect()
    }

    async fn client(&self) -> Result<Client, OidcError> {
        let metadata = self.metadata().await?;
        let client: Client = oauth2::Client::new(ClientId::new(self.settings().client_id.clone()))
            .set_auth_uri(metadata.authorization_endpoint.clone())
            .set_device_authorization_url_option(metadata.device_authorization_endpoint.clone())
            .set_token_uri(metadata.token_endpoint.clone());
        let Some(secret) = self.config.client_secret.clone() else {
            return Ok(client);
        };
        let methods = &metadata.token_endpoint_auth_methods_supported;
        let place = match methods.is_empty() || methods.iter().any(|it| it == "client_secret_basic")
        {
            true => AuthType::BasicAuth,
            false => AuthType::RequestBody,
        };
        Ok(client
            .set_client_secret(ClientSecret::new(secret))
            .set_auth_type(place))
    }
}
