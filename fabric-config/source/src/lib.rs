//! A file that a person wrote, and mistakes that point into it.

mod marks;

use std::fmt;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use fabric_schemas::json;
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub const MAX_SOURCE_BYTES: usize = 1 << 20;
/// How many mistakes of one file are listed.
const MAX_MISTAKES: usize = 50;

/// Serde's words for the shapes of values, and ours.
const PLAIN_WORDS: [(&str, &str); 6] = [
    ("invalid type: map", "found a table"),
    ("invalid type: sequence", "found a list"),
    ("invalid type:", "found the"),
    (
        "expected a sequence",
        "expected a list: `[…]`, or tables headed `[[…]]`",
    ),
    ("expected u64", "expected a whole number, 0 or more"),
    ("expected f64", "expected a number"),
];

/// What is wrong with a file, where, and how to put it right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    pub file: String,
    pub line: Option<usize>,
    pub message: String,
    /// The file's later mistakes, if they were looked for.
    pub others: Vec<Mistake>,
}

impl Mistake {
    /// A mistake about a file as a whole.
    pub fn new(file: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self {
            file: file.to_string(),
            line: None,
            message: message.to_string(),
            others: Vec::new(),
        }
    }

    /// Fails with all of these, if there are any, in the order of their lines.
    pub fn gather(mistakes: impl IntoIterator<Item = Self>) -> Result<(), Self> {
        let mut all = Vec::new();
        for mut mistake in mistakes {
            let others = std::mem::take(&mut mistake.others);
            all.push(mistake);
            all.extend(others);
        }
        all.sort_by_key(|mistake| mistake.line);
        all.dedup();
        let mut all = all.into_iter().take(MAX_MISTAKES);
        all.next().map_or(Ok(()), |first| {
            let others = all.collect();
            Err(Self { others, ..first })
        })
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        // The message quotes the file, whose text must not drive the reader's terminal.
        format!("{}{line}: {}", self.file, self.message)
            .chars()
            .try_for_each(|c| match c.is_control() {
                true => write!(f, "{}", c.escape_default()),
                false => write!(f, "{c}"),
            })?;
        (self.others.iter()).try_for_each(|other| write!(f, "\n{other}"))
    }
}

impl std::error::Error for Mistake {}

/// A file as it reads without the keys that could not be read.
pub struct Salvaged<T> {
    pub value: T,
    pub mistakes: Vec<Mistake>,
    /// The path of each of those keys, as [`Source::mistake_at`] takes it.
    pub left_out: Vec<Vec<String>>,
}

#[derive(Clone, Debug)]
pub struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    pub fn new(name: impl fmt::Display, text: &str) -> Self {
        Self {
            name: name.to_string(),
            text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
        }
    }

    /// Takes in a file that the caller opened: `Source::read(path, File::open(path))`.
    pub fn read(path: &Path, opened: io::Result<impl Read>) -> Result<Self, Mistake> {
        let mistake = |message: String| Mistake::new(path.display(), message);
        let mut bytes = Vec::new();
        opened
            .and_then(|file| (file.take(MAX_SOURCE_BYTES as u64 + 1)).read_to_end(&mut bytes))
            .map_err(|error| mistake(format!("cannot read it: {error}")))?;
        if bytes.len() > MAX_SOURCE_BYTES {
            return Err(mistake("it is larger than the limit of 1 MiB".into()));
        }
        if bytes.contains(&0) {
            let message = "it holds NUL bytes, as UTF-16 (\"Unicode\") text does; save it as UTF-8";
            return Err(mistake(message.into()));
        }
        match str::from_utf8(&bytes) {
            Ok(text) => Ok(Self::new(path.display(), text)),
            Err(error) => Err(Mistake {
                line: Some(line_of(&bytes, error.valid_up_to())),
                ..mistake("this line is not UTF-8; save the file as UTF-8".into())
            }),
        }
    }

    /// Reads the text as TOML.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Mistake> {
        self.interpret(self.table()?)
    }

    /// Reads TOML that must say `version = {version}`. `T` has no field for that key.
    ///
    /// The version is checked first, so that a newer file is not refused for its newer keys.
    pub fn parse_versioned<T: DeserializeOwned>(&self, version: u32) -> Result<T, Mistake> {
        self.interpret(self.versioned_table(version)?)
    }

    /// Like [`Self::parse_versioned`], but it goes on after a key that it cannot read, so that its
    /// caller can list all mistakes at once. It fails if a whole entry of a list had to be left out.
    pub fn salvage_versioned<T: DeserializeOwned>(
        &self,
        version: u32,
    ) -> Result<Salvaged<T>, Mistake> {
        let mut table = self.versioned_table(version)?;
        self.keep_all_to_json(&mut table)?;
        let (mut mistakes, mut left_out) = (Vec::new(), Vec::<Vec<String>>::new());
        let mut has_every_entry = true;
        for _ in 0..MAX_MISTAKES {
            let (mistake, mut path) = match self.deserialize(table.clone()) {
                Ok(value) if has_every_entry => {
                    return Ok(Salvaged {
                        value,
                        mistakes,
                        left_out,
                    });
                }
                Ok(_) => break,
                Err(failure) => failure,
            };
            // A table that lacks a key which was left out here has no new mistake.
            if !left_out.iter().any(|gone| gone.starts_with(&path)) {
                mistakes.push(mistake);
            }
            let Some(depth) = remove_key(table.get_mut(), &path) else {
                break;
            };
            path.truncate(depth);
            if path.pop_if(|key| key.parse::<usize>().is_ok()).is_some() {
                // The entries after it have moved up, so paths into the list no longer hold.
                left_out.retain(|gone| !gone.starts_with(&path));
                has_every_entry = false;
            }
            left_out.push(path);
        }
        Mistake::gather(mistakes)?;
        Err(self.mistake("it cannot be read"))
    }

    fn versioned_table(&self, version: u32) -> Result<Spanned<DeTable<'_>>, Mistake> {
        let mut table = self.table()?;
        let Some(stated) = table.get_mut().remove("version") else {
            let message =
                format!("the file states no version; begin it with `version = {version}`");
            return Err(self.mistake_in(0..0, message));
        };
        let number = stated.get_ref().as_integer();
        let message = match number.and_then(|n| u32::from_str_radix(n.as_str(), n.radix()).ok()) {
            Some(found) if found == version => return Ok(table),
            Some(found) if found > version => format!(
                "the file is of version {found}, and this Labfabric reads version {version}; \
                 upgrade Labfabric"
            ),
            _ => format!(
                "a version is a whole number from 1, with no quotes; write `version = {version}`"
            ),
        };
        Err(self.mistake_in(stated.span(), message))
    }

    /// Reads the text as JSON.
    pub fn parse_json<T: DeserializeOwned>(&self) -> Result<T, Mistake> {
        let mut text = serde_json::Deserializer::from_str(&self.text);
        let parsed = serde_path_to_error::deserialize(&mut text).map_err(|error| {
            let (line, column) = (error.inner().line(), error.inner().column());
            let message = error.inner().to_string();
            let message = message.trim_end_matches(&format!(" at line {line} column {column}"));
            let line = line.max(1);
            let message = match error.inner().is_data() {
                true => explain(error.path(), message),
                false => format!("this is not JSON: {message}, in `{}`", self.excerpt(line)),
            };
            Mistake {
                line: Some(line),
                ..self.mistake(message)
            }
        })?;
        // Serde would keep the last of two equal keys, and a limit would silently be lost.
        json::parse(self.text.as_bytes()).map_err(|error| self.mistake(error))?;
        Ok(parsed)
    }

    /// A mistake about the file as a whole.
    pub fn mistake(&self, message: impl fmt::Display) -> Mistake {
        Mistake::new(&self.name, message)
    }

    /// A mistake on the line where a span of bytes starts.
    pub fn mistake_in(&self, span: Range<usize>, message: impl fmt::Display) -> Mistake {
        Mistake {
            line: Some(line_of(self.text.as_bytes(), span.start)),
            ..self.mistake(message)
        }
    }

    /// A mistake at a TOML key, such as `["device", "2", "name"]`, in which a number indexes
    /// an array. If the file lacks that key, it points at the nearest table that is there.
    pub fn mistake_at(&self, keys: &[&str], message: impl fmt::Display) -> Mistake {
        let Ok(table) = self.table() else {
            return self.mistake(message);
        };
        let root = DeValue::Table(table.into_inner());
        let (mut value, mut span) = (&root, None);
        for key in keys {
            let by_index = || value.get(key.parse::<usize>().ok()?);
            let Some(inner) = value.get(*key).or_else(by_index) else {
                break;
            };
            (value, span) = (inner.get_ref(), Some(inner.span()));
        }
        match span {
            Some(span) => self.mistake_in(span, message),
            None => self.mistake(message),
        }
    }

    fn excerpt(&self, line: usize) -> String {
        let written = self.text.lines().nth(line - 1).unwrap_or_default();
        json::abridge(written.trim_ascii(), 80)
    }

    fn table(&self) -> Result<Spanned<DeTable<'_>>, Mistake> {
        DeTable::parse(&self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let line = line_of(self.text.as_bytes(), span.start);
            let mut message = format!(
                "this is not TOML: {}, in `{}`",
                error.message(),
                self.excerpt(line)
            );
            // A word processor's quotes and spaces look like the plain ones.
            let mut culprits = self.text.get(span.clone()).unwrap_or_default().chars();
            if let Some(c) = culprits.find(|c| !c.is_ascii()) {
                let code = u32::from(c);
                message += &format!("; `{c}` (U+{code:04X}) may stand only inside plain quotes");
            }
            self.mistake_in(span, message)
        })
    }

    /// Keeps a value to what JSON can say, because that is how it will be served.
    fn keep_to_json(&self, value: &mut Spanned<DeValue<'_>>) -> Result<(), Mistake> {
        let span = value.span();
        match value.get_mut() {
            // A limit of `nan` would compare false with everything, and so limit nothing.
            DeValue::Float(number) if !number.as_str().parse().is_ok_and(f64::is_finite) => {
                let message = "this number is not finite; write one that is, or remove the key";
                return Err(self.mistake_in(span, message));
            }
            DeValue::Datetime(time) => *value.get_mut() = DeValue::String(time.to_string().into()),
            DeValue::Array(items) => items.iter_mut().try_for_each(|v| self.keep_to_json(v))?,
            DeValue::Table(keys) => keys
                .iter_mut()
                .try_for_each(|(_, v)| self.keep_to_json(v))?,
            _ => {}
        }
        Ok(())
    }

    fn interpret<T: DeserializeOwned>(
        &self,
        mut table: Spanned<DeTable<'_>>,
    ) -> Result<T, Mistake> {
        self.keep_all_to_json(&mut table)?;
        self.deserialize(table).map_err(|(mistake, _)| mistake)
    }

    fn keep_all_to_json(&self, table: &mut Spanned<DeTable<'_>>) -> Result<(), Mistake> {
        let mut keys = table.get_mut().iter_mut();
        keys.try_for_each(|(_, value)| self.keep_to_json(value))
    }

    /// A mistake comes with the path of its key.
    fn deserialize<T: DeserializeOwned>(
        &self,
        table: Spanned<DeTable<'_>>,
    ) -> Result<T, (Mistake, Vec<String>)> {
        serde_path_to_error::deserialize(toml::de::Deserializer::from(table)).map_err(|error| {
            let message = explain(error.path(), error.inner().message());
            let mistake = self.mistake_in(error.inner().span().unwrap_or_default(), message);
            let key = |segment: &Segment| match segment {
                Segment::Seq { index } => index.to_string(),
                named => named.to_string(),
            };
            (mistake, error.path().iter().map(key).collect())
        })
    }
}

/// Removes the innermost value that `path` leads to. Returns how many of its keys led there.
fn remove_key(table: &mut DeTable<'_>, path: &[String]) -> Option<usize> {
    let (key, rest) = path.split_first()?;
    match remove_within(table.get_mut(key.as_str())?.get_mut(), rest) {
        Some(depth) => Some(depth + 1),
        None => table.remove(key.as_str()).map(|_| 1),
    }
}

fn remove_within(value: &mut DeValue<'_>, path: &[String]) -> Option<usize> {
    match value {
        DeValue::Table(table) => remove_key(table, path),
        DeValue::Array(items) => {
            let (index, rest) = path.split_first()?;
            let index: usize = index.parse().ok()?;
            if let Some(depth) = remove_within(items.get_mut(index)?.get_mut(), rest) {
                return Some(depth + 1);
            }
            let kept = items[..index].iter().chain(&items[index + 1..]);
            *items = kept.cloned().collect();
            Some(1)
        }
        _ => None,
    }
}

fn line_of(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|b| **b == b'\n').count()
}

/// Serde's message in the words of someone who edits the file.
pub fn explain(path: &serde_path_to_error::Path, message: &str) -> String {
    let unknown = |prefix: &str| {
        let (written, expected) = message.strip_prefix(prefix)?.rsplit_once("`, expected ")?;
        let allowed = expected.split('`').skip(1).step_by(2);
        Some((json::abridge(written, 80), suggest(written, allowed)))
    };
    if let Some((key, advice)) = unknown("unknown field `") {
        return format!("unknown key `{key}`; {advice}");
    }
    let message = if let Some((value, advice)) = unknown("unknown variant `") {
        format!("unknown value `{value}`; {advice}")
    } else if let Some(key) = message.strip_prefix("missing field ") {
        format!("the key {key} is missing; add it")
    } else {
        let plainly = |text: String, (serde, plain)| text.replace(serde, plain);
        PLAIN_WORDS
            .into_iter()
            .fold(json::abridge(message, 400), plainly)
    };
    match path.iter().next() {
        Some(_) => format!("{}: {message}", json::abridge(&path.to_string(), 200)),
        None => message,
    }
}

/// The one of `words` that was probably meant.
pub fn nearest<'a>(written: &str, words: &[&'a str]) -> Option<&'a str> {
    let written = json::abridge(written, 80).to_lowercase();
    let likeness = |word: &str| strsim::jaro_winkler(&written, &word.to_lowercase());
    let alike = words.iter().copied().filter(|word| likeness(word) > 0.8);
    alike.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// What to write instead of a word that is not allowed: "did you mean `x`? …".
pub fn suggest<'a>(written: &str, allowed: impl IntoIterator<Item = &'a str>) -> String {
    let allowed: Vec<&str> = allowed.into_iter().collect();
    let list = allowed.join(", ");
    match nearest(written, &allowed) {
        Some(word) => format!("did you mean `{word}`? (allowed: {list})"),
        None => format!("allowed: {list}"),
    }
}

#[cfg(test)]
mod tests;
