//! What a reply must look like, and where its value is.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::notation::{Piece, one_or_more, one_or_more_schema, pieces};

const NUMBER: &str = r"(?:[+-]\s*)?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?";
const WORD: &str = r"[^\s,;]+";
const UNIT: &str = r"[^\s,;0-9.+-][^\s,;]*";
/// What stands for a block of binary data in the text of a reply.
pub const BLOCK_MARK: char = '\u{FFFC}';
const MAX_FORMS: usize = 64;

static NUMBERS: LazyLock<Regex> = LazyLock::new(|| Regex::new(NUMBER).expect("a constant"));
static WHOLE_UNIT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("^{UNIT}$")).expect("a constant"));

/// The number that `text` is, however it is spelled. Its sign may stand apart.
pub fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    let magnitude = text.strip_prefix(['+', '-']).unwrap_or(text).trim_start();
    if magnitude.starts_with(['+', '-']) {
        return None;
    }
    let magnitude: f64 = magnitude.parse().ok()?;
    Some(match text.starts_with('-') {
        true => 0.0 - magnitude,
        false => magnitude,
    })
}

/// Whether two texts spell one number. Hexadecimal codes of one length, such as `0E10` and `0000`,
/// do not, though the first can be read as zero with an exponent.
pub fn is_same_number(a: &str, b: &str) -> bool {
    let is_code = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let are_two_codes = a != b && a.len() == b.len() && is_code(a) && is_code(b);
    !are_two_codes && number(a).is_some_and(|it| number(b) == Some(it))
}

/// A whole reply, such as `P={value} mW`; or a list of them, of which the first that fits counts.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub written: String,
    forms: Vec<Form>,
}

#[derive(Clone, Debug)]
struct Form {
    /// It has one group for each of `parts`.
    regex: Arc<Regex>,
    parts: Vec<Part>,
    /// What stands between a `{*}` and the `{value}` after it.
    separator: Option<Arc<Regex>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    /// Text that must be there, as a regular expression.
    Literal(String),
    /// Text that may be missing, as a regular expression.
    Optional(String),
    Value(Shape),
    Skipped(Shape),
    Sign {
        either: String,
        minus: String,
    },
    Unit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    /// The shortest text that lets the rest of the pattern fit.
    Any,
    Width(u8),
    Word,
    Number,
    Block,
}

/// The value in a reply that fits.
#[derive(Default)]
pub struct Found<'a> {
    pub text: &'a str,
    /// With its blanks, which may be the bytes of a number.
    pub untrimmed: &'a str,
    pub is_negative: bool,
    pub unit: Option<&'a str>,
    /// Which of the reply's blocks it is, if it is one.
    pub block: Option<usize>,
    /// The `{*}` before it could as well have taken the first part of it.
    pub could_start_later: bool,
    reply: &'a str,
    place: Range<usize>,
    has_fixed_width: bool,
    /// The `{sign}` is empty, and the wildcard before it ends with the minus.
    wildcard_took_the_minus: bool,
    wildcards: Vec<Range<usize>>,
}

/// Instruments pad their columns, so a space stands for any run of blanks.
fn literal(text: &str) -> String {
    let mut expression = String::new();
    for c in text.chars() {
        if !c.is_whitespace() {
            expression += &regex::escape(c.encode_utf8(&mut [0; 4]));
        } else if !expression.ends_with(r"\s+") {
            expression += r"\s+";
        }
    }
    expression
}

impl Part {
    fn named(name: &str) -> Option<Self> {
        let width = |digits: &str| digits.parse().ok().map(Shape::Width);
        let either = |choices: &str| Vec::from_iter(choices.split('|').map(literal)).join("|");
        Some(match (name, name.split_once(':')) {
            ("value", _) => Self::Value(Shape::Any),
            ("value:word", _) => Self::Value(Shape::Word),
            ("value:number", _) => Self::Value(Shape::Number),
            ("value:block", _) => Self::Value(Shape::Block),
            (_, Some(("value", digits))) => Self::Value(width(digits)?),
            ("*", _) => Self::Skipped(Shape::Any),
            ("word", _) => Self::Skipped(Shape::Word),
            ("number", _) => Self::Skipped(Shape::Number),
            ("block", _) => Self::Literal(BLOCK_MARK.into()),
            (_, Some(("*", digits))) => Self::Skipped(width(digits)?),
            ("unit", _) => Self::Unit,
            ("sign", _) => Self::Sign {
                either: "[+-]?".into(),
                minus: "-".into(),
            },
            (_, Some(("sign", signs))) => {
                let (plus, minus) = signs.split_once('|')?;
                Self::Sign {
                    either: either(&format!("{minus}|{plus}")),
                    minus: minus.into(),
                }
            }
            _ if !name.contains('|') => return None,
            _ if name.split('|').any(str::is_empty) => Self::Optional(either(name)),
            _ => Self::Literal(format!("(?:{})", either(name))),
        })
    }

    fn expression(&self) -> String {
        match self {
            Self::Literal(it) | Self::Optional(it) | Self::Sign { either: it, .. } => it.clone(),
            Self::Unit => UNIT.into(),
            Self::Value(shape) | Self::Skipped(shape) => match shape {
                Shape::Any => ".*?".into(),
                Shape::Width(width) => format!(".{{{width}}}"),
                Shape::Word => WORD.into(),
                Shape::Number => NUMBER.into(),
                Shape::Block => BLOCK_MARK.into(),
            },
        }
    }

    /// Its shape, if only the reply says how long it is.
    fn free_shape(&self) -> Option<Shape> {
        match self {
            Self::Value(Shape::Width(_)) | Self::Skipped(Shape::Width(_)) => None,
            Self::Value(shape) | Self::Skipped(shape) => Some(*shape),
            Self::Unit => Some(Shape::Word),
            Self::Literal(_) | Self::Optional(_) | Self::Sign { .. } => None,
        }
    }

    fn is_value(&self) -> bool {
        matches!(self, Self::Value(_))
    }
}

fn parts(written: &str) -> Result<Vec<Part>, String> {
    let mut parts = Vec::new();
    for piece in pieces(written.trim())? {
        let part = match piece {
            Piece::Text(text) if text.is_empty() => continue,
            Piece::Text(text) => Part::Literal(literal(&text)),
            Piece::Bytes(bytes) => Part::Literal(regex::escape(&bytes)),
            Piece::Placeholder(name) => Part::named(&name).ok_or(format!(
                "a reply knows `{{value}}`, `{{value:WIDTH}}`, `{{value:word}}`, \
                 `{{value:number}}`, `{{value:block}}`, `{{*}}`, `{{*:WIDTH}}`, `{{word}}`, \
                 `{{number}}`, `{{block}}`, `{{sign}}`, `{{unit}}`, \
                 `{{THIS|THAT}}` and `{{hex 0A}}`, not `{{{name}}}`"
            ))?,
        };
        match (parts.last_mut(), part) {
            (Some(Part::Literal(before)), Part::Literal(more)) => *before += &more,
            (Some(Part::Skipped(Shape::Any)), Part::Skipped(Shape::Any)) => {}
            // Otherwise the unit could begin at the number's `E`.
            (Some(Part::Value(shape @ Shape::Any)), Part::Unit) => {
                *shape = Shape::Number;
                parts.push(Part::Unit);
            }
            (_, part) => parts.push(part),
        }
    }
    Ok(parts)
}

/// Whether the value shares its place between two texts with a part whose end is anyone's guess.
fn fits_in_two_ways(parts: &[Part]) -> bool {
    let mut runs = parts.split(|part| matches!(part, Part::Literal(_) | Part::Value(Shape::Block)));
    let run = runs.find(|run| run.iter().any(Part::is_value));
    let free = Vec::from_iter(run.into_iter().flatten().filter_map(Part::free_shape));
    // A number and a word end by themselves, at the first character that is not theirs.
    let ends_by_itself = |pair: &[Shape]| {
        matches!(
            pair,
            [Shape::Number, Shape::Word | Shape::Any] | [Shape::Word, Shape::Any]
        )
    };
    !free.windows(2).all(ends_by_itself)
}

/// An expression in use takes tens of kilobytes, and a rack of like instruments has the same ones
/// in each device. So those that are equal are compiled once, for as long as a device has them.
fn compile(expression: &str) -> Result<Arc<Regex>, String> {
    static IN_USE: Mutex<BTreeMap<String, Weak<Regex>>> = Mutex::new(BTreeMap::new());
    let mut in_use = IN_USE.lock();
    if let Some(regex) = in_use.get(expression).and_then(Weak::upgrade) {
        return Ok(regex);
    }
    let regex = Arc::new(Regex::new(expression).map_err(|error| error.to_string())?);
    in_use.retain(|_, regex| regex.strong_count() > 0);
    in_use.insert(expression.to_owned(), Arc::downgrade(&regex));
    Ok(regex)
}

impl Form {
    fn parse(written: &str) -> Result<Self, String> {
        let parts = parts(written)?;
        let count = |is_it: fn(&Part) -> bool| parts.iter().filter(|part| is_it(part)).count();
        if count(Part::is_value) > 1 {
            return Err("write `{value}` once, and `{*}` for the other parts".into());
        }
        if count(|it| *it == Part::Unit) > 1 || count(|it| matches!(it, Part::Sign { .. })) > 1 {
            return Err("a value has one `{unit}` and one `{sign}`".into());
        }
        if fits_in_two_ways(&parts) {
            return Err(format!(
                "{written:?} could fit a reply in two ways, because nothing says where the value \
                 begins or ends; write the text that stands next to it, or a width, as in \
                 `{{*:4}}{{value:4}}{{*}}`, or `{{value:number}}{{*}}`"
            ));
        }
        let separator = parts.windows(3).find_map(|three| match three {
            [
                Part::Skipped(Shape::Any),
                Part::Literal(between),
                Part::Value(Shape::Any),
            ] => Some(compile(between)),
            _ => None,
        });
        let groups = String::from_iter(parts.iter().map(|it| format!("({})", it.expression())));
        Ok(Self {
            regex: compile(&format!("(?s)^{groups}$"))?,
            separator: separator.transpose()?,
            parts,
        })
    }

    fn find<'a>(&self, reply: &'a str) -> Option<Found<'a>> {
        let groups = self.regex.captures(reply)?;
        let mut found = Found {
            reply,
            ..Found::default()
        };
        for (part, group) in self.parts.iter().zip(groups.iter().skip(1)) {
            let group = group?;
            match part {
                Part::Value(shape) => {
                    found.untrimmed = group.as_str();
                    found.text = group.as_str().trim();
                    let blocks_before = || reply[..group.start()].matches(BLOCK_MARK).count();
                    found.block = (*shape == Shape::Block).then(blocks_before);
                    found.place = group.range();
                    found.has_fixed_width = matches!(shape, Shape::Width(_));
                }
                Part::Skipped(Shape::Width(_)) | Part::Literal(_) | Part::Optional(_) => {}
                Part::Skipped(_) => found.wildcards.push(group.range()),
                Part::Sign { minus, .. } => {
                    found.is_negative = group.as_str() == minus;
                    let took_it = |it: &Range<usize>| {
                        it.end == group.start() && reply[it.clone()].ends_with(minus.as_str())
                    };
                    found.wildcard_took_the_minus = group.is_empty()
                        && !found.is_negative
                        && found.wildcards.iter().any(took_it);
                }
                Part::Unit => found.unit = Some(group.as_str()),
            }
        }
        found.could_start_later = self.separator.iter().any(|it| it.is_match(found.text));
        Some(found)
    }
}

impl<'a> Found<'a> {
    /// A reply that is nothing but its value.
    pub fn whole(reply: &'a str) -> Self {
        Self {
            text: reply,
            untrimmed: reply,
            ..Self::default()
        }
    }

    /// Whether the value is only a part of a number in the reply, and a wildcard took the rest.
    pub fn splits_a_number(&self) -> bool {
        if self.wildcard_took_the_minus || self.wildcard_took_more_decimals() {
            return true;
        }
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        NUMBERS.find_iter(self.reply).any(|whole| {
            let range = whole.range();
            overlap(&range, &self.place)
                && self.wildcards.iter().any(|it| overlap(&range, it))
                && number(whole.as_str()) != number(self.text)
                && !self.only_looks_like_one_number(range)
        })
    }

    /// As the `.3` of `1.2.3`. Only a width can say where such a number ends.
    fn wildcard_took_more_decimals(&self) -> bool {
        let after = &self.reply[self.place.end..];
        let has_more = after.starts_with('.')
            && (after.trim_start_matches('.')).starts_with(|c: char| c.is_ascii_digit());
        let is_taken = self.wildcards.iter().any(|it| it.contains(&self.place.end));
        has_more && is_taken && !self.has_fixed_width
    }

    fn only_looks_like_one_number(&self, range: Range<usize>) -> bool {
        let (before, after) = (&self.reply[..range.start], &self.reply[range.end..]);
        let whole = &self.reply[range.clone()];
        // The `--` of an empty column is no sign of the next.
        if before.ends_with('-') && whole.starts_with("- ") {
            return true;
        }
        // Columns of fixed widths run into each other, as in `100000300` and `10.0020.00`.
        let digits = whole.trim_start_matches(['+', '-']);
        let has_lost_its_sign = whole.starts_with('-') && range.start < self.place.start;
        let has_two_points = after.starts_with('.') || before.ends_with(char::is_numeric);
        let is_columns = has_two_points || digits.chars().all(|c| c.is_ascii_digit());
        self.has_fixed_width && is_columns && !has_lost_its_sign
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let forms = vec![Form::parse(&written)?];
        Ok(Self { written, forms })
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written: Vec<String> = one_or_more(deserializer)?;
        if !(1..=MAX_FORMS).contains(&written.len()) {
            let message = format!("write 1 to {MAX_FORMS} patterns");
            return Err(de::Error::custom(message));
        }
        let forms: Result<_, _> = written.iter().map(|it| Form::parse(it)).collect();
        Ok(Self {
            forms: forms.map_err(de::Error::custom)?,
            written: written.join(" or "),
        })
    }
}

impl JsonSchema for Pattern {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Pattern".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        one_or_more_schema::<String>(generator)
    }
}

impl Pattern {
    pub fn has_value(&self) -> bool {
        (self.forms.iter()).all(|form| form.parts.iter().any(Part::is_value))
    }

    /// Whether its value is a block.
    pub fn is_of_a_block(&self) -> bool {
        (self.forms.iter()).any(|form| form.parts.contains(&Part::Value(Shape::Block)))
    }

    pub fn has_blocks(&self) -> bool {
        (self.forms.iter()).any(|form| form.regex.as_str().contains(BLOCK_MARK))
    }

    pub fn has_unit(&self) -> bool {
        (self.forms.iter()).any(|form| form.parts.contains(&Part::Unit))
    }

    pub fn always_has_unit(&self) -> bool {
        (self.forms.iter()).all(|form| form.parts.contains(&Part::Unit))
    }

    /// Whether `{unit}` can fit this text.
    pub fn is_unit(text: &str) -> bool {
        WHOLE_UNIT.is_match(text)
    }

    pub fn matches(&self, reply: &str) -> bool {
        self.forms.iter().any(|form| form.regex.is_match(reply))
    }

    /// Whether an acknowledgement that fits says more than an echo, or an empty reply, would.
    pub fn is_more_than_an_echo_of(&self, command: &str) -> bool {
        !self.matches(command.trim()) && !self.matches("")
    }

    pub(super) fn find<'a>(&self, reply: &'a str) -> Option<Found<'a>> {
        self.forms.iter().find_map(|form| form.find(reply))
    }
}
