//! One limit rule, held against the field that it is for (CORE-040, CORE-043).

use fabric_schemas::json::MAX_SAFE_INTEGER;
use fabric_schemas::manifest::{Bound, LimitRule, LimitSource, Window};
use serde_json::Value;

use super::Budget;
use super::allowance::{Bounds, number};
use super::field::{Content, Field};
use super::path::{Path, Step};
use super::schema::Kind;

pub(super) fn budget_of(rule: &LimitRule) -> Option<(Window, f64)> {
    match (rule.per, &rule.max) {
        (Some(window), Some(Bound::Scalar(limit))) => Some((window, *limit)),
        _ => None,
    }
}

/// What a rule says of one element, or of its whole field if it treats all elements alike.
pub(super) struct Part<'a> {
    pub path: Path<'a>,
    pub bounds: Bounds<'a>,
    pub name: Option<&'a String>,
}

pub(super) fn split<'a>(
    rule: &'a LimitRule,
    path: &Path<'a>,
    field: &Field,
) -> Result<Vec<Part<'a>>, String> {
    check_rule(rule, field.innermost())?;
    let part = |path, index: usize| {
        let side = |bound: &Option<Bound>| match bound.as_ref()? {
            Bound::Scalar(all) => Some(*all),
            Bound::PerElement(each) => each.get(index).copied(),
        };
        let bounds = Bounds {
            min: side(&rule.min),
            max: side(&rule.max).filter(|_| rule.per.is_none()),
            allowed: rule.allowed.as_deref(),
        };
        let name = rule.names.as_ref().and_then(|names| names.get(index));
        Part { path, bounds, name }
    };
    let sides = [&rule.min, &rule.max]
        .into_iter()
        .filter_map(|bound| match bound {
            Some(Bound::PerElement(each)) => Some(each.len()),
            _ => None,
        });
    let lengths: Vec<usize> = sides.chain(rule.names.as_ref().map(Vec::len)).collect();
    if lengths.is_empty() {
        return Ok(vec![part(path.clone(), 0)]);
    }
    let fixed_len = match &field.content {
        Content::Array(elements) => elements.fixed_len,
        _ => None,
    };
    let length = fixed_len.ok_or("a list of bounds or names needs an array of fixed length")?;
    if let Some(given) = lengths.iter().find(|given| **given != length) {
        return Err(format!(
            "the field has {length} elements but the rule lists {given}"
        ));
    }
    Ok((0..length)
        .map(|index| part(path.with(Step::Element(index)), index))
        .collect())
}

fn check_rule(rule: &LimitRule, leaf: &Field) -> Result<(), String> {
    let kind = leaf.kind;
    let largest = if kind == Kind::Integer {
        MAX_SAFE_INTEGER as f64
    } else {
        f64::MAX
    };
    for bound in [&rule.min, &rule.max].into_iter().flatten() {
        let numbers = match bound {
            Bound::Scalar(all) => std::slice::from_ref(all),
            Bound::PerElement(each) => each,
        };
        if !kind.is_numeric() {
            return Err(format!(
                "`min` and `max` need a number, and this field has the type {kind}"
            ));
        }
        if !numbers.iter().all(|bound| bound.abs() <= largest) {
            return Err("a bound must be finite, and for an integer within ±(2^53 − 1)".to_owned());
        }
    }
    if let Some(odd) = rule
        .allowed
        .iter()
        .flatten()
        .find(|value| !kind.admits(value))
    {
        return Err(format!(
            "it allows {odd}, but this field has the type {kind}"
        ));
    }
    if let Some(unit) = &rule.unit
        && unit != leaf.unit.as_deref().unwrap_or("1")
    {
        let own = leaf.unit.as_deref().unwrap_or("1");
        return Err(format!(
            "its unit is {unit:?} but the field's is {own:?}; give the bound in {own:?}"
        ));
    }
    if rule.per.is_some() && !budget_of(rule).is_some_and(|(_, limit)| limit >= 0.0) {
        return Err("`per` needs `max`, one number of 0 or more: the budget".to_owned());
    }
    let needs_ref = matches!(
        rule.source,
        Some(LimitSource::VendorDoc | LimitSource::UpstreamCode)
    );
    if needs_ref && rule.reference.as_deref().is_none_or(str::is_empty) {
        return Err("this `source` needs a `ref` that says where the bound is stated".to_owned());
    }
    Ok(())
}

/// What a site limit changes, in words. Fails if it would widen anything.
pub(super) fn narrowing(
    rule: &LimitRule,
    path: &Path<'_>,
    parts: &[Part<'_>],
    regular: &mut Field,
    budgets: &[Budget],
) -> Result<Vec<String>, String> {
    let widens = |how: String| format!("{how}; site limits may only narrow");
    let mut changes = Vec::new();
    let mut note = |what: String, before: Option<Value>, after: Option<Value>| {
        if let Some(after) = after.filter(|after| Some(after) != before.as_ref()) {
            let before = before.map_or("none".to_owned(), |before| before.to_string());
            changes.push(format!("{what}: {before} -> {after}"));
        }
    };
    for Part { path, bounds, .. } in parts {
        for was in regular.addressed(&path.0)? {
            if let Some(how) = was.widening(*bounds) {
                return Err(widens(how));
            }
            for (side, before, after) in
                [("min", &was.min, bounds.min), ("max", &was.max, bounds.max)]
            {
                let before = before.as_ref().map(|before| number(before.bound));
                note(format!("{path}.{side}"), before, after.map(number));
            }
            let before = was
                .allowed
                .as_ref()
                .map(|before| before.bound.clone().into());
            note(
                format!("{path}.allowed"),
                before,
                bounds.allowed.map(Value::from),
            );
        }
    }
    if let Some((window, limit)) = budget_of(rule) {
        let path = path.shortest();
        let was = budgets
            .iter()
            .find(|was| was.path == path && was.window == window);
        if let Some(was) = was.filter(|was| limit > was.limit) {
            let (limit, was) = (number(limit), number(was.limit));
            return Err(widens(format!(
                "{limit} per {window} would widen the budget of {was}"
            )));
        }
        note(
            format!("{path}.max per {window}"),
            was.map(|was| number(was.limit)),
            Some(number(limit)),
        );
    }
    Ok(changes)
}
