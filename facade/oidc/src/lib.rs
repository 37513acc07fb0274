//! Signs people in with an OpenID Connect provider, and checks its tokens.
