//! Limit paths: `field`, `a.b`, `a[*]` and `a[3]` (CORE-041).

use std::fmt;
use std::str::FromStr;

use fabric_schemas::json;

const MAX_PATH_CHARS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step<'a> {
    Member(&'a str),
    Element(usize),
    Every,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Path<'a>(pub Vec<Step<'a>>);

impl<'a> Path<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        Self::steps(text).map(Self).ok_or_else(|| {
            let text = json::abridge(text, 80);
            format!("{text:?} is not a path; write field, a.b, a[*] or a[3]")
        })
    }

    fn steps(text: &'a str) -> Option<Vec<Step<'a>>> {
        let mut steps = Vec::new();
        for segment in text.split('.') {
            let mut pieces = segment.split('[');
            steps.push(Step::Member(pieces.next().filter(|name| is_name(name))?));
            for subscript in pieces {
                steps.push(match subscript.strip_suffix(']')? {
                    "*" => Step::Every,
                    signed if signed.starts_with('+') => return None,
                    digits => Step::Element(usize::from_str(digits).ok()?),
                });
            }
        }
        (text.len() <= MAX_PATH_CHARS).then_some(steps)
    }

    pub fn with(&self, step: Step<'a>) -> Self {
        Self(self.0.iter().copied().chain([step]).collect())
    }

    /// The one spelling of a path: `a[*]` says no more than `a`.
    pub fn shortest(&self) -> String {
        let end = self.0.iter().rposition(|step| *step != Step::Every);
        Self(self.0[..end.map_or(0, |last| last + 1)].to_vec()).to_string()
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, step) in self.0.iter().enumerate() {
            let dot = if position == 0 { "" } else { "." };
            match step {
                Step::Member(name) if is_name(name) => write!(f, "{dot}{name}")?,
                // A caller chose this key, so it is quoted.
                Step::Member(key) => write!(f, "{dot}{:?}", json::abridge(key, 40))?,
                Step::Element(index) => write!(f, "[{index}]")?,
                Step::Every => f.write_str("[*]")?,
            }
        }
        Ok(())
    }
}

/// Whether a path can name a field that is called this.
pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= 64
        && text.starts_with(|first: char| !first.is_ascii_digit())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
