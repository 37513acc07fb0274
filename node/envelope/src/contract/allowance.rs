//! What the limits allow at one leaf of an input, and who said so.

use std::fmt;
use std::sync::Arc;

use fabric_schemas::json;
use fabric_schemas::json::MAX_SAFE_INTEGER;
use fabric_schemas::manifest::{Bound, LimitRule, LimitSource};
use serde::Serialize;
use serde_json::Value;

/// The four sources of limits (CORE-042).
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Class,
    Binding,
    /// With its key, if that is a pattern.
    Envelope(Option<String>),
    Overlay,
}

impl Source {
    /// As `details.source` spells it.
    pub fn code(&self) -> String {
        match self {
            Self::Class => "class".to_owned(),
            Self::Binding => "binding".to_owned(),
            Self::Envelope(None) => "envelope".to_owned(),
            Self::Envelope(Some(pattern)) => format!("envelope:{pattern}"),
            Self::Overlay => "overlay".to_owned(),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Class => "the class's limit",
            Self::Binding => "the binding's limit",
            Self::Envelope(_) => "the envelope's limit",
            Self::Overlay => "the site limit",
        })
    }
}

/// A rule and where it was written.
#[derive(Debug)]
pub(crate) struct Origin {
    pub source: Source,
    pub path: String,
    pub rule: LimitRule,
}

#[derive(Clone, Debug)]
pub(crate) struct Sourced<T> {
    pub bound: T,
    pub origin: Arc<Origin>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Allowance {
    pub min: Option<Sourced<f64>>,
    pub max: Option<Sourced<f64>>,
    pub allowed: Option<Sourced<Vec<Value>>>,
    /// Nothing may be set here until site limits give a bound.
    pub awaits_operator: bool,
    pub element_name: Option<String>,
    /// The positions, among the binding's budgets, of those that a value here draws on.
    pub budgets: Vec<usize>,
}

/// One rule's bounds for one leaf.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds<'a> {
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub allowed: Option<&'a [Value]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BreachKind {
    Min,
    Max,
    Allowed,
    Type,
}

pub(crate) struct Breach<'a> {
    pub kind: BreachKind,
    pub bound: Value,
    pub origin: &'a Origin,
}

impl Allowance {
    pub fn is_bounded(&self) -> bool {
        self.min.is_some() || self.max.is_some() || self.allowed.is_some()
    }

    pub fn is_limited(&self) -> bool {
        self.is_bounded() || self.awaits_operator || !self.budgets.is_empty()
    }

    /// Keeps the tighter of each bound. Fails if that leaves no value.
    pub fn narrow(&mut self, by: Bounds<'_>, origin: &Arc<Origin>) -> Result<(), String> {
        let sourced = |bound| Sourced {
            bound,
            origin: origin.clone(),
        };
        if let Some(min) = by.min.filter(|min| *min >= self.floor()) {
            self.min = Some(sourced(min));
        }
        if let Some(max) = by.max.filter(|max| *max <= self.ceiling()) {
            self.max = Some(sourced(max));
        }
        if let Some(allowed) = by.allowed {
            let kept = allowed.iter().filter(|value| self.lists(value));
            self.allowed = Some(Sourced {
                bound: kept.cloned().collect(),
                origin: origin.clone(),
            });
        }
        if let (Some(min), Some(max)) = (&self.min, &self.max)
            && min.bound > max.bound
        {
            return Err(format!(
                "min {} ({}) is above max {} ({}), so no value is left; correct one of them",
                number(min.bound),
                min.origin.source,
                number(max.bound),
                max.origin.source
            ));
        }
        if self.allowed.is_some() && self.usable_values().is_empty() {
            return Err("no allowed value satisfies every limit on this field".to_owned());
        }
        Ok(())
    }

    /// How `by` would admit something that is refused now.
    pub fn widening(&self, by: Bounds<'_>) -> Option<String> {
        let past = |side: &str, wanted: f64, limit: &Sourced<f64>| {
            let (wanted, bound, source) =
                (number(wanted), number(limit.bound), &limit.origin.source);
            format!("{side} {wanted} would widen {source} of {bound}")
        };
        if let (Some(wanted), Some(limit)) = (by.min, &self.min)
            && wanted < limit.bound
        {
            return Some(past("min", wanted, limit));
        }
        if let (Some(wanted), Some(limit)) = (by.max, &self.max)
            && wanted > limit.bound
        {
            return Some(past("max", wanted, limit));
        }
        by.allowed?.iter().find_map(|value| {
            let Breach { bound, origin, .. } = self.breach(value)?;
            let source = &origin.source;
            Some(format!("allowing {value} would widen {source} of {bound}"))
        })
    }

    pub fn breach(&self, value: &Value) -> Option<Breach<'_>> {
        let sides = [(BreachKind::Min, &self.min), (BreachKind::Max, &self.max)];
        for (side, limit) in sides {
            let Some(limit) = limit else { continue };
            let kind = match value.as_f64() {
                None => BreachKind::Type,
                Some(given) if side == BreachKind::Min && given < limit.bound => side,
                Some(given) if side == BreachKind::Max && given > limit.bound => side,
                Some(_) => continue,
            };
            return Some(Breach {
                kind,
                bound: number(limit.bound),
                origin: &limit.origin,
            });
        }
        let allowed = self.allowed.as_ref().filter(|_| !self.lists(value))?;
        Some(Breach {
            kind: BreachKind::Allowed,
            bound: allowed.bound.clone().into(),
            origin: &allowed.origin,
        })
    }

    /// The intersection as one rule. It cites a source only if all its bounds share one.
    pub fn rule(&self, unit: Option<&str>) -> Option<LimitRule> {
        let sides = [&self.max, &self.min].into_iter().flatten();
        let mut origins = sides
            .map(|side| &side.origin)
            .chain(self.allowed.iter().map(|allowed| &allowed.origin));
        let first = origins.next()?;
        let cited = origins.all(|other| Arc::ptr_eq(first, other));
        let class_default = (first.source == Source::Class).then_some(LimitSource::ClassDefault);
        Some(LimitRule {
            min: self.min.as_ref().map(|min| Bound::Scalar(min.bound)),
            max: self.max.as_ref().map(|max| Bound::Scalar(max.bound)),
            allowed: self.allowed.as_ref().map(|_| self.usable_values()),
            unit: unit.map(str::to_owned),
            reason: first.rule.reason.clone(),
            source: first.rule.source.or(class_default).filter(|_| cited),
            reference: first.rule.reference.clone().filter(|_| cited),
            ..LimitRule::default()
        })
    }

    fn usable_values(&self) -> Vec<Value> {
        let listed = self.allowed.iter().flat_map(|allowed| &allowed.bound);
        let usable = listed.filter(|value| self.breach(value).is_none());
        usable.cloned().collect()
    }

    fn lists(&self, value: &Value) -> bool {
        let listed =
            |allowed: &Sourced<Vec<Value>>| allowed.bound.iter().any(|one| same(one, value));
        self.allowed.as_ref().is_none_or(listed)
    }

    fn floor(&self) -> f64 {
        self.min.as_ref().map_or(f64::NEG_INFINITY, |min| min.bound)
    }

    fn ceiling(&self) -> f64 {
        self.max.as_ref().map_or(f64::INFINITY, |max| max.bound)
    }
}

/// Equality as JSON has it: 1 is 1.0.
pub(crate) fn same(a: &Value, b: &Value) -> bool {
    a == b || a.is_number() && a.as_f64() == b.as_f64()
}

/// A number that prints as people write it: 12, not 12.0.
pub(crate) fn number(value: f64) -> Value {
    if value.fract() == 0.0 && value.abs() <= MAX_SAFE_INTEGER as f64 {
        return (value as i64).into();
    }
    value.into()
}

/// A value with its unit, for a message: `48 V`.
pub(crate) fn quantity(value: &Value, unit: Option<&str>) -> String {
    let text = json::abridge(&json::canonical(value), 200);
    match unit {
        Some(unit) if unit != "1" => format!("{text} {unit}"),
        _ => text,
    }
}
