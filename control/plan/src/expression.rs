//! What stands between `${` and `}`: a reference to a value, or CEL over such references.
//!
//! CEL sees a variable in place of each reference, since a step's name may hold a `-`. All of its
//! numbers are doubles, so `7 / 2` is 3.5 and `level * 2` needs no conversion. It has no macros, so
//! an expression costs no more than its length.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread;

use cel::common::ast::{CallExpr, Expr, LiteralValue, operators};
use cel::{Context, Env, ExecutionError, IdedExpr};
use fabric_schemas::json::abridge;
use serde_json::Value;

use super::{INPUTS, Plan, Unfilled, Work};

const MAX_CHARS: usize = 1024;
/// Of brackets, and of operators on one another's results. Each level takes stack.
const MAX_DEPTH: u16 = 16;
/// The parser can need more stack than a runtime's worker has, so it gets a thread of its own.
const PARSER_STACK_BYTES: usize = 32 << 20;
/// Up to here a double holds every whole number.
const MAX_WHOLE: f64 = 9_007_199_254_740_992.0;

const KEYWORDS: [&str; 4] = ["true", "false", "null", "in"];
/// Those of CEL's own functions that a plan may call.
const STANDARD: [&str; 5] = ["size", "string", "contains", "startsWith", "endsWith"];
type Unary = (&'static str, fn(f64) -> f64);
const UNARY: [Unary; 10] = [
    ("abs", f64::abs),
    ("round", f64::round),
    ("floor", f64::floor),
    ("ceil", f64::ceil),
    ("sqrt", f64::sqrt),
    ("exp", f64::exp),
    ("ln", f64::ln),
    ("log10", f64::log10),
    ("sin", f64::sin),
    ("cos", f64::cos),
];
type Binary = (&'static str, fn(f64, f64) -> f64);
const BINARY: [Binary; 4] = [
    ("min", f64::min),
    ("max", f64::max),
    ("pow", f64::powf),
    ("mod", |a, b| a % b),
];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::default().with_stdlib()));

/// `source.path.to.a.part`.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    /// `inputs`, a loop's variable, or a step's name.
    pub source: String,
    pub path: Vec<String>,
    /// It stands in `has(...)`, and gives whether there is such a value.
    pub is_test: bool,
}

#[derive(Debug)]
pub struct Expression {
    pub references: Vec<Reference>,
    /// None if it is one reference and nothing else.
    tree: Option<IdedExpr>,
}

/// Remembers what a plan's expressions parse to. It has no say in what they give.
#[derive(Clone, Debug, Default)]
pub struct Expressions(Arc<Mutex<BTreeMap<String, Arc<Expression>>>>);

impl PartialEq for Expressions {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Plan {
    pub(super) fn expression(&self, text: &str) -> Result<Arc<Expression>, String> {
        let mut parsed = (self.expressions.0.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some(expression) = parsed.get(text) {
            return Ok(expression.clone());
        }
        let expression = Expression::parse(text.trim(), &self.names())
            .map_err(|why| format!("${{{}}}: {why}", abridge(text, 80)))?;
        let expression = Arc::new(expression);
        parsed.insert(text.to_owned(), expression.clone());
        Ok(expression)
    }

    /// All that a reference can begin with.
    fn names(&self) -> BTreeSet<String> {
        let steps = self.steps.iter().map(|step| step.own_name().to_owned());
        let variables = self.steps.iter().filter_map(|step| match &step.work {
            Work::Loop { variable, .. } => Some(variable.as_ref()?.name.to_string()),
            _ => None,
        });
        let inputs = self.inputs.keys().map(|name| format!("{INPUTS}.{name}"));
        steps.chain(variables).chain(inputs).collect()
    }
}

impl Reference {
    fn of(text: &str, is_test: bool) -> Self {
        let mut parts = text.split('.').map(str::to_owned);
        Self {
            source: parts.next().unwrap_or_default(),
            path: parts.collect(),
            is_test,
        }
    }

    pub fn text(&self) -> String {
        let path: String = self.path.iter().flat_map(|key| [".", key]).collect();
        format!("${{{}}}", abridge(&format!("{}{path}", self.source), 80))
    }
}

impl Expression {
    fn parse(text: &str, names: &BTreeSet<String>) -> Result<Self, String> {
        if is_one_reference(text, names) {
            return Ok(Self {
                references: vec![Reference::of(text, false)],
                tree: None,
            });
        }
        if text.chars().count() > MAX_CHARS {
            return Err(format!("it has more than {MAX_CHARS} characters"));
        }
        let (source, references) = replace_references(text, names);
        let mut tree = parse_cel(&source)?;
        restrict(&mut tree)?;
        Ok(Self {
            references,
            tree: Some(tree),
        })
    }

    /// `values` has one entry for each reference. One that is missing is an error only if the
    /// result depends on it.
    pub fn evaluate(&self, values: &[Option<&Value>]) -> Result<Value, Unfilled> {
        let missing = |place: usize| {
            let reference = self.references.get(place).map(Reference::text);
            Unfilled::Failed(format!("{} has no value", reference.unwrap_or_default()))
        };
        let Some(tree) = &self.tree else {
            return (values.first().copied().flatten().cloned()).ok_or_else(|| missing(0));
        };
        let mut context = Context::with_env(ENV.clone());
        add_functions(&mut context, tree);
        for (place, (reference, value)) in self.references.iter().zip(values).enumerate() {
            // A null is a device's way to say that it has no reading, and must compare with nothing.
            let value = value.filter(|it| !it.is_null());
            let value = match reference.is_test {
                true => Some(value.is_some().into()),
                false => value.map(to_cel),
            };
            if let Some(value) = value {
                context.add_variable_from_value(format!("_{place}"), value);
            }
        }
        match context.resolve(tree) {
            Ok(value) => from_cel(&value).map_err(Unfilled::Failed),
            Err(ExecutionError::UndeclaredReference(name))
                if let Some(Ok(place)) = name.strip_prefix('_').map(str::parse) =>
            {
                Err(missing(place))
            }
            Err(error) => Err(Unfilled::Failed(abridge(&error.to_string(), 200))),
        }
    }
}

fn parse_cel(source: &str) -> Result<IdedExpr, String> {
    let parse = || {
        let parser = ENV.parser().max_recursion_depth(MAX_DEPTH);
        parser.parse(source).map_err(|failure| {
            let first = failure.errors.first().map(|error| error.msg.as_str());
            abridge(first.unwrap_or("it is not an expression"), 200)
        })
    };
    thread::scope(|scope| {
        let parsing = thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let parsing = parsing
            .spawn_scoped(scope, parse)
            .map_err(|it| it.to_string())?;
        parsing
            .join()
            .unwrap_or_else(|_| Err("it is not an expression".to_owned()))
    })
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn word_length(text: &str) -> usize {
    text.find(|c| !is_word(c)).unwrap_or(text.len())
}

/// The length of the longest name that `text` begins with.
fn name_length(text: &str, names: &BTreeSet<String>) -> Option<usize> {
    let lengths = names.iter().filter_map(|name| {
        let rest = text.strip_prefix(name.as_str())?;
        let has_member =
            (rest.strip_prefix('.')).is_some_and(|it| it.starts_with(char::is_alphabetic));
        // A step may be called `1`, and then `1.5` is still a number.
        let is_number = name.bytes().all(|byte| byte.is_ascii_digit()) && !has_member;
        (!rest.starts_with(is_word) && !is_number).then_some(name.len())
    });
    lengths.max()
}

/// A member of an output may hold a `-`. Before a number or a name, that is a minus.
fn is_one_reference(text: &str, names: &BTreeSet<String>) -> bool {
    let Some(length) = name_length(text, names) else {
        return false;
    };
    let path = &text[length..];
    let is_minus = |(at, _): (usize, &str)| {
        let rest = &path[at + 1..];
        rest.starts_with(|c: char| c.is_ascii_digit()) || name_length(rest, names).is_some()
    };
    (path.is_empty() || path.starts_with('.'))
        && path.chars().all(|c| is_word(c) || c == '.' || c == '-')
        && path.split('.').skip(1).all(|key| !key.is_empty())
        && !path.match_indices('-').any(is_minus)
}

/// The length of the quoted text that `text` begins with, or of all of it if the quote stays open.
fn quoted_length(text: &str, quote: char) -> usize {
    let mut chars = text.char_indices().skip(1);
    while let Some((at, c)) = chars.next() {
        match c {
            '\\' => drop(chars.next()),
            _ if c == quote => return at + 1,
            _ => {}
        }
    }
    text.len()
}

/// The length of the reference that `text` begins with, if it does.
fn reference_length(text: &str, names: &BTreeSet<String>) -> Option<usize> {
    let is_call = |rest: &str| rest.trim_start().starts_with('(');
    let word = &text[..word_length(text)];
    let is_other = word.starts_with(|c: char| c.is_ascii_digit()) || KEYWORDS.contains(&word);
    let mut length = name_length(text, names).or((!is_other).then_some(word.len()))?;
    if length == 0 || is_call(&text[length..]) {
        return None;
    }
    while let Some(rest) = text[length..].strip_prefix('.')
        && let key @ 1.. = word_length(rest)
        && !is_call(&rest[key..])
    {
        length += 1 + key;
    }
    Some(length)
}

/// The text with `_0`, `_1` and so on in place of its references.
fn replace_references(text: &str, names: &BTreeSet<String>) -> (String, Vec<Reference>) {
    let (mut source, mut references, mut rest) = (String::new(), Vec::new(), text);
    while let Some(first) = rest.chars().next() {
        let reference = reference_length(rest, names).filter(|_| !source.ends_with('.'));
        let length = match reference {
            Some(length) => length,
            None if first == '\'' || first == '"' => quoted_length(rest, first),
            None => word_length(rest).max(first.len_utf8()),
        };
        let (token, after) = rest.split_at(length);
        if reference.is_some() {
            let test = source.trim_end().strip_suffix("has(").map(str::len);
            if let Some(before) = test {
                source.replace_range(before.., "(");
            }
            source += &format!("_{}", references.len());
            references.push(Reference::of(token, test.is_some()));
        } else {
            source += token;
        }
        rest = after;
    }
    (source, references)
}

/// Makes every number a double, and refuses what plans do not offer.
fn restrict(tree: &mut IdedExpr) -> Result<(), String> {
    match &mut tree.expr {
        Expr::Literal(literal) => match literal {
            LiteralValue::Int(n) => *literal = LiteralValue::Double((**n as f64).into()),
            LiteralValue::UInt(n) => *literal = LiteralValue::Double((**n as f64).into()),
            _ => {}
        },
        Expr::Ident(_) => {}
        Expr::Select(select) => restrict(&mut select.operand)?,
        Expr::List(list) => list.elements.iter_mut().try_for_each(restrict)?,
        Expr::Call(call) => {
            let operands = call.target.as_deref_mut().into_iter().chain(&mut call.args);
            operands.into_iter().try_for_each(restrict)?;
            check_function(&call.func_name)?;
            if call.func_name == operators::MODULO {
                call.func_name = "mod".to_owned();
            } else if call.func_name == "size" {
                let (id, size) = (tree.id, std::mem::take(tree));
                let expr = Expr::Call(CallExpr {
                    func_name: "double".to_owned(),
                    target: None,
                    args: vec![size],
                });
                *tree = IdedExpr { id, expr };
            }
        }
        _ => return Err("an expression cannot build a table".to_owned()),
    }
    Ok(())
}

fn check_function(name: &str) -> Result<(), String> {
    let (unary, binary) = (UNARY.map(|it| it.0), BINARY.map(|it| it.0));
    let known = [&unary[..], &binary, &STANDARD].concat();
    let is_operator = !name.starts_with(char::is_alphabetic);
    match is_operator || known.contains(&name) {
        true => Ok(()),
        false => Err(format!(
            "there is no function `{}`; there are {} and has(STEP.FIELD)",
            abridge(name, 40),
            known.join(", ")
        )),
    }
}

/// Adds only those that the tree calls, since a long sweep evaluates it at every point.
fn add_functions(context: &mut Context, tree: &IdedExpr) {
    let called = tree.references();
    // Adding is refused only for a name that CEL has itself.
    for (name, function) in UNARY.into_iter().filter(|it| called.has_function(it.0)) {
        drop(context.add_function(name, move |x: f64| function(x)));
    }
    for (name, function) in BINARY.into_iter().filter(|it| called.has_function(it.0)) {
        drop(context.add_function(name, move |a: f64, b: f64| function(a, b)));
    }
}

fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(flag) => cel::Value::Bool(*flag),
        Value::Number(number) => cel::Value::Float(number.as_f64().unwrap_or(f64::NAN)),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => cel::Value::List(Arc::new(items.iter().map(to_cel).collect())),
        Value::Object(members) => {
            let members = members.iter().map(|(key, it)| (key.clone(), to_cel(it)));
            members.collect::<HashMap<String, cel::Value>>().into()
        }
    }
}

fn from_cel(value: &cel::Value) -> Result<Value, String> {
    Ok(match value {
        cel::Value::Bool(flag) => (*flag).into(),
        // Rounded to 15 digits, so that 0.1 + 0.2 is not above a limit of 0.3.
        cel::Value::Float(exact) if exact.fract() != 0.0 => {
            number(format!("{exact:.14e}").parse().unwrap_or(*exact))?
        }
        cel::Value::Float(whole) => number(*whole)?,
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::List(items) => items.iter().map(from_cel).collect::<Result<_, _>>()?,
        _ => return Err("it gives no number, text, truth value or list".to_owned()),
    })
}

/// A whole number stays whole, for an input that takes only those.
pub fn number(value: f64) -> Result<Value, String> {
    match value {
        _ if !value.is_finite() => Err(format!("it gives {value}, which is not a finite number")),
        _ if value.fract() == 0.0 && value.abs() < MAX_WHOLE => Ok((value as i64).into()),
        _ => Ok(value.into()),
    }
}

/// A part of a text that holds `${...}`.
pub enum Piece<'a> {
    Text(&'a str),
    Expression(&'a str),
}

pub fn pieces(text: &str) -> Result<Vec<Piece<'_>>, String> {
    let (mut pieces, mut rest) = (Vec::new(), text);
    while let Some((before, opened)) = rest.split_once("${") {
        let unclosed = || format!("{:?} has a `${{` without its `}}`", abridge(text, 80));
        let (inner, after) = opened.split_once('}').ok_or_else(unclosed)?;
        pieces.extend((!before.is_empty()).then_some(Piece::Text(before)));
        pieces.push(Piece::Expression(inner));
        rest = after;
    }
    pieces.extend((!rest.is_empty()).then_some(Piece::Text(rest)));
    Ok(pieces)
}
