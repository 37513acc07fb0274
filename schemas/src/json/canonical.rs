//! RFC 8785, from text to text in one pass. What is canonical already is not even copied.

use std::borrow::Cow;
use std::ops::Range;

use serde::Serialize;
use serde_json::Value;

use super::RESERVED_KEYS;

/// `serde_json` reads nothing deeper.
const READABLE_DEPTH: usize = 127;
/// An integer of no more digits is a double, and is written as it stands.
const SAFE_DIGITS: usize = 15;

/// The canonical form of one of our own types. A number that is not finite becomes null.
pub fn canonical(document: &impl Serialize) -> String {
    let text = serde_json::to_string(document).expect("our types have text keys");
    match rewrite(&text, None, usize::MAX).expect("serde writes JSON") {
        Cow::Owned(rewritten) => rewritten,
        Cow::Borrowed(_) => text,
    }
}

pub fn canonical_value(value: &Value) -> String {
    canonical(value)
}

/// Whether reading a JSON text and writing it canonically would give the same text.
/// It does not check that the text is JSON.
pub fn is_canonical(text: &str) -> bool {
    let mut rewriter = Rewriter::of(text);
    rewriter.document(None, READABLE_DEPTH).is_some()
        && !rewriter.has_reserved_key
        && rewriter.finish() == text
}

/// The canonical form of a JSON object, less one of its own members.
pub fn canonical_without(text: &str, key: &str) -> Option<String> {
    rewrite(text, Some(key), READABLE_DEPTH).map(Cow::into_owned)
}

fn rewrite<'a>(text: &'a str, omitted: Option<&str>, depth: usize) -> Option<Cow<'a, str>> {
    let mut rewriter = Rewriter::of(text);
    rewriter.document(omitted, depth)?;
    Some(rewriter.finish())
}

/// The output so far is `changed`, and then `text[copied..at]`.
#[derive(Default)]
struct Rewriter<'a> {
    text: &'a str,
    at: usize,
    copied: usize,
    changed: String,
    /// Those of the open objects: each key, and the member's place in the output.
    members: Vec<(Cow<'a, str>, Range<usize>)>,
    has_reserved_key: bool,
}

impl<'a> Rewriter<'a> {
    fn of(text: &'a str) -> Self {
        Self {
            text,
            ..Self::default()
        }
    }

    fn document(&mut self, omitted: Option<&str>, depth: usize) -> Option<()> {
        self.value(omitted, depth)?;
        self.peek().is_none().then_some(())
    }

    fn finish(mut self) -> Cow<'a, str> {
        if self.copied == 0 {
            return self.text.into();
        }
        self.replace(self.at, "");
        self.changed.into()
    }

    fn output_len(&self) -> usize {
        self.changed.len() + self.at - self.copied
    }

    /// Writes `with` for what was read since `start`.
    fn replace(&mut self, start: usize, with: &str) {
        self.changed.reserve(self.text.len() - self.copied);
        self.changed.push_str(&self.text[self.copied..start]);
        self.changed.push_str(with);
        self.copied = self.at;
    }

    fn take_while(&mut self, belongs: impl Fn(u8) -> bool) -> &'a str {
        let (start, rest) = (self.at, self.text.as_bytes()[self.at..].iter());
        self.at += rest.take_while(|byte| belongs(**byte)).count();
        &self.text[start..self.at]
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        let (start, next) = (self.at, *self.text.as_bytes().get(self.at)?);
        if !next.is_ascii_whitespace() {
            return Some(next);
        }
        self.take_while(|byte| byte.is_ascii_whitespace());
        self.replace(start, "");
        self.text.as_bytes().get(self.at).copied()
    }

    fn takes(&mut self, mark: u8) -> bool {
        let is_next = self.peek() == Some(mark);
        self.at += usize::from(is_next);
        is_next
    }

    fn value(&mut self, omitted: Option<&str>, depth: usize) -> Option<()> {
        match self.peek()? {
            b'{' => self.object(omitted, depth.checked_sub(1)?),
            b'[' => self.array(depth.checked_sub(1)?),
            b'"' => self.string().map(drop),
            b't' | b'f' | b'n' => Some(_ = self.take_while(|byte| byte.is_ascii_lowercase())),
            _ => self.number(),
        }
    }

    fn array(&mut self, depth: usize) -> Option<()> {
        self.at += 1;
        while !self.takes(b']') {
            self.value(None, depth)?;
            self.takes(b',');
        }
        Some(())
    }

    fn object(&mut self, omitted: Option<&str>, depth: usize) -> Option<()> {
        self.at += 1;
        let (first, inside, mut is_in_order) = (self.members.len(), self.output_len(), true);
        while self.peek()? == b'"' {
            let (start, key) = (self.output_len(), self.string()?);
            self.takes(b':').then_some(())?;
            self.value(None, depth)?;
            self.has_reserved_key |= key.starts_with(RESERVED_KEYS);
            let earlier = self.members[first..].last();
            is_in_order = is_in_order && earlier.is_none_or(|it| by_utf16(&it.0, &key).is_lt());
            match omitted == Some(&key) {
                true => is_in_order = false,
                false => self.members.push((key, start..self.output_len())),
            }
            self.takes(b',');
        }
        if !is_in_order {
            self.sort(first, inside);
        }
        self.members.truncate(first);
        self.takes(b'}').then_some(())
    }

    /// Of members with one key the last stays, as in a [`Value`].
    fn sort(&mut self, first: usize, inside: usize) {
        self.replace(self.at, "");
        let (unsorted, members) = (self.changed.split_off(inside), &mut self.members[first..]);
        members.sort_by(|a, b| by_utf16(&a.0, &b.0));
        for same in members.chunk_by(|a, b| a.0 == b.0) {
            if self.changed.len() > inside {
                self.changed.push(',');
            }
            let (_, place) = &same[same.len() - 1];
            (self.changed).push_str(&unsorted[place.start - inside..place.end - inside]);
        }
    }

    /// `serde_json` escapes strings as the RFC does.
    fn string(&mut self) -> Option<Cow<'a, str>> {
        let (start, bytes) = (self.at, self.text.as_bytes());
        let (mut end, mut has_escape) = (start + 1, false);
        loop {
            end += memchr::memchr2(b'"', b'\\', bytes.get(end..)?)?;
            if bytes[end] == b'"' {
                break;
            }
            (end, has_escape) = (end + 2, true);
        }
        self.at = end + 1;
        if !has_escape {
            return Some(self.text[start + 1..end].into());
        }
        let meant: String = serde_json::from_str(&self.text[start..self.at]).ok()?;
        self.replace(start, &serde_json::to_string(&meant).ok()?);
        Some(meant.into())
    }

    /// Every number is written as JavaScript writes a double.
    fn number(&mut self) -> Option<()> {
        let start = self.at;
        let spelled = self.take_while(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte));
        if (1..=SAFE_DIGITS).contains(&spelled.len())
            && spelled.bytes().all(|it| it.is_ascii_digit())
        {
            return Some(());
        }
        let double = spelled.parse().ok().filter(|it: &f64| it.is_finite())?;
        self.replace(start, ryu_js::Buffer::new().format_finite(double));
        Some(())
    }
}

fn by_utf16(a: &str, b: &str) -> std::cmp::Ordering {
    match a.is_ascii() || b.is_ascii() {
        true => a.cmp(b),
        false => a.encode_utf16().cmp(b.encode_utf16()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn value() -> impl Strategy<Value = Value> {
        let letters = "aB1\"\\/\0\n\u{1f}\u{7f}é\u{2028}\u{fb33}\u{1f600}".chars();
        let text = prop::collection::vec(prop::sample::select(Vec::from_iter(letters)), 0..4);
        let text = text.prop_map(String::from_iter);
        let leaf = prop_oneof![
            any::<Option<bool>>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            text.clone().prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 24, 5, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::vec((text.clone(), inner), 0..5).prop_map(Value::from_iter),
            ]
        })
    }

    #[test]
    fn other_spellings_are_not_canonical() {
        let deep = "[".repeat(128) + &"]".repeat(128);
        let numbers = ["1.0", "-0", "1E2", "1e999", "9007199254740993"];
        let strings = [r#""\u0041""#, r#""\/""#, r#""\u001F""#, r#""\ud800""#];
        let objects = [
            r#"{"b":1,"a":2}"#,
            r#"{"a":1,"a":1}"#,
            r#"{"a": 1}"#,
            "{} ",
            "{}{}",
        ];
        let unreadable = [r#"{"$serde_json::private::RawValue":"1"}"#, &deep];
        for text in [&numbers[..], &strings, &objects, &unreadable].concat() {
            assert!(!is_canonical(text), "{text}");
        }
    }

    #[test]
    fn only_a_member_at_the_top_is_left_out() {
        let without = |text| canonical_without(text, "e").unwrap();
        assert_eq!(
            without(r#"{"z":{"e":1},"e":[2], "a":3}"#),
            r#"{"a":3,"z":{"e":1}}"#
        );
        assert_eq!(without(r#"{"\u0065":1}"#), "{}");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(8785),
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_writes_what_the_general_canonicaliser_writes(value in value()) {
            let expected = serde_json_canonicalizer::to_string(&value).unwrap();
            prop_assert_eq!(&canonical_value(&value), &expected);
            prop_assert!(is_canonical(&expected));
            let pretty = serde_json::to_string_pretty(&value).unwrap();
            prop_assert_eq!(rewrite(&pretty, None, usize::MAX).unwrap(), expected);
        }

        #[test]
        fn a_text_is_canonical_only_if_it_is_what_its_value_writes(
            value in value(),
            at in any::<prop::sample::Index>(),
            dropped in 0..3usize,
            added in r#"[ "\\,:{}\[\]0-9aeu.+é-]{0,2}"#,
        ) {
            let mut letters = Vec::from_iter(canonical_value(&value).chars());
            let at = at.index(letters.len());
            letters.splice(at..letters.len().min(at + dropped), added.chars());
            let text = String::from_iter(letters);
            let verdict = is_canonical(&text);
            if let Ok(value) = serde_json::from_str::<Value>(&text) {
                prop_assert_eq!(verdict, serde_json_canonicalizer::to_string(&value).unwrap() == text);
            }
        }
    }
}
