//! Encrypts a refresh token under the bearer token of its sign-in, which members do not store.

use fabric_schemas::ids::random_bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

#[derive(Clone)]
pub struct SealingKey(LessSafeKey);

impl SealingKey {
    pub fn of(bearer_token: &str) -> Self {
        let secret = Salt::new(HKDF_SHA256, b"labfabric").extract(bearer_token.as_bytes());
        let key = secret.expand(&[b"refresh token"], &CHACHA20_POLY1305);
        let key = key.expect("one key is within what HKDF can give");
        Self(LessSafeKey::new(UnboundKey::from(key)))
    }

    pub fn seal(&self, refresh_token: &str) -> Vec<u8> {
        let (nonce, mut sealed) = (
            random_bytes::<NONCE_LEN>(),
            refresh_token.as_bytes().to_vec(),
        );
        (self.0)
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::empty(),
                &mut sealed,
            )
            .expect("a token is within what the cipher can take");
        [&nonce[..], &sealed].concat()
    }

    pub fn open(&self, sealed: &[u8]) -> Option<String> {
        let (nonce, rest) = sealed.split_first_chunk::<NONCE_LEN>()?;
        let (nonce, mut rest) = (Nonce::assume_unique_for_key(*nonce), rest.to_vec());
        let opened = self.0.open_in_place(nonce, Aad::empty(), &mut rest).ok()?;
        String::from_utf8(opened.to_vec()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bearer_token_opens_what_it_sealed() {
        let sealed = SealingKey::of("lf_a").seal("refresh");
        assert_eq!(SealingKey::of("lf_a").open(&sealed).unwrap(), "refresh");
        assert_eq!(SealingKey::of("lf_b").open(&sealed), None);
        assert_eq!(SealingKey::of("lf_a").open(&sealed[..5]), None);
    }
}
