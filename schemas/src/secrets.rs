//! Tokens: making them, and keeping one that was pasted in the wrong place out of errors, logs
//! and the record.

use serde_json::Value;

use crate::Digest;
use crate::ids::random_bytes;

const WHOLE_DIGITS: usize = 64;
/// An error may quote only the start of a token, so this many digits already count as one.
const TELLING_DIGITS: usize = 16;

/// A new bearer token: 256 random bits. Only its [`token_hash`] is ever stored.
pub fn generate_token() -> String {
    format!("lf_{}", hex::encode(random_bytes::<32>()))
}

pub fn token_hash(token: &str) -> Digest {
    Digest::of_bytes(token.as_bytes())
}

fn ends_word(c: char) -> bool {
    !c.is_ascii_alphanumeric() && !"_-.".contains(c)
}

/// Whether `word` holds a join token, or a bearer token with at least so many of its `digits`.
fn is_secret(word: &str, digits: usize) -> bool {
    let has_digits = |rest: &str| rest.bytes().take_while(u8::is_ascii_hexdigit).count() >= digits;
    word.split("lf_").skip(1).any(has_digits) || word.contains("lfjoin") && word.len() > 24
}

/// `text` without the bearer and join tokens that someone may have pasted into it.
pub fn redact(text: &str) -> String {
    let pieces = text.split_inclusive(ends_word);
    pieces.fold(String::new(), |shown, piece| {
        let word = piece.trim_end_matches(ends_word);
        let kept = match is_secret(word, TELLING_DIGITS) {
            true => "[token]",
            false => word,
        };
        shown + kept + &piece[word.len()..]
    })
}

/// [`redact`], for every text and every member's name in `value`.
pub fn redact_value(value: Value) -> Value {
    match value {
        Value::String(text) => redact(&text).into(),
        Value::Array(items) => items.into_iter().map(redact_value).collect(),
        Value::Object(members) => (members.into_iter())
            .map(|(name, member)| (redact(&name), redact_value(member)))
            .collect(),
        other => other,
    }
}

/// Whether a whole token stands anywhere in `value`. A sample's name such as
/// `shelf_2026122609000001` is not taken for one.
pub fn holds_token(value: &Value) -> bool {
    let is_in = |text: &str| (text.split(ends_word)).any(|word| is_secret(word, WHOLE_DIGITS));
    match value {
        Value::String(text) => is_in(text),
        Value::Array(items) => items.iter().any(holds_token),
        Value::Object(members) => {
            (members.iter()).any(|(name, member)| is_in(name) || holds_token(member))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::secrets::generate_token;

    #[test]
    fn a_token_that_was_pasted_into_text_is_not_repeated() {
        let token = generate_token();
        let text = format!("no \"{token}\" nor x{}…; half_full stays", &token[..30]);
        assert_eq!(
            redact(&text),
            "no \"[token]\" nor [token]…; half_full stays"
        );
        assert_eq!(redact("lfjoin1.eyJ2ZXJzaW9uIjoxLCJzZWNy!"), "[token]!");
        assert_eq!(redact(&format!("shelf_2-{token}")), "[token]");
    }

    #[test]
    fn a_token_is_found_at_any_depth_and_as_a_name() {
        let token = generate_token();
        for (value, shown) in [
            (json!({"a": [1, [token]]}), json!({"a": [1, ["[token]"]]})),
            (json!([{ &token: true }]), json!([{"[token]": true}])),
        ] {
            assert!(holds_token(&value));
            assert_eq!(redact_value(value), shown);
        }
        assert!(!holds_token(&json!("shelf_2026122609000001")));
    }
}
