//! Intersecting the four sources of limits (CORE-042), and refusing what cannot be enforced.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::allowance::{Bounds, Origin, Source, number};
use super::field::{Content, Field};
use super::path::{Path, Step};
use super::schema::Kind;
use super::{invalid, list};
use crate::json::MAX_SAFE_INTEGER;
use crate::manifest::{
    Binding, Bound, Description, Limit, LimitMap, LimitRule, LimitSource, Window,
};
use crate::site_limits::Overlay;
use crate::{MhsError, catalogue};

const MAX_RULES: usize = 1024;

/// A cumulative limit. All bindings of one class on a device draw on one pool (CORE-047).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub path: String,
    pub window: Window,
    pub limit: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
}

/// A binding's `x-mhs-effective-limits` (CORE-031).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EffectiveLimits {
    pub limits: LimitMap,
    pub cumulative: Vec<Budget>,
    /// Paths that nothing may set until site limits bound them.
    pub operator_required: Vec<String>,
    /// Numeric paths that no limit covers.
    pub unlimited: Vec<String>,
    /// What site limits changed, in words.
    pub narrowed: Vec<String>,
}

/// One binding's input, with every limit in its place.
#[derive(Debug)]
pub(crate) struct Envelope {
    pub input: Field,
    pub budgets: Vec<Budget>,
    pub narrowed: Vec<String>,
}

/// One envelope for each binding of an effective description, in order.
pub(crate) fn intersect(
    device: &Description,
    overlay: &Overlay,
) -> Result<Vec<Envelope>, MhsError> {
    let rules = gather(device, overlay);
    if rules.len() > MAX_RULES {
        let message = format!(
            "the device has {} limits; at most {MAX_RULES} are allowed",
            rules.len()
        );
        return Err(invalid("limits_invalid", message));
    }
    let inputs: Vec<Field> = device.capabilities.iter().map(input_of).collect();
    let mut placed = Vec::new();
    for rule in &rules {
        let path = Path::parse(&rule.origin.path).map_err(|why| rule.refuse(&why))?;
        rule.find_field(&path, &device.capabilities, &inputs)?;
        placed.push((rule, path));
    }
    let bindings = device.capabilities.iter().zip(inputs);
    bindings
        .map(|(binding, input)| envelope(binding, input, &placed))
        .collect()
}

fn input_of(binding: &Binding) -> Field {
    Field::of(binding.input_schema.as_ref().unwrap_or(&Value::Null))
}

/// A limit as it was declared.
struct Declared<'a> {
    /// The capability id or pattern that it is for.
    class: &'a str,
    /// The binding that it was written on, if it was.
    binding: Option<&'a Binding>,
    operator_required: bool,
    origin: Arc<Origin>,
}

fn gather<'a>(device: &'a Description, overlay: &'a Overlay) -> Vec<Declared<'a>> {
    let mut rules = Vec::new();
    let mut add = |class, binding, source, path: &String, rule: Option<&LimitRule>| {
        rules.push(Declared {
            class,
            binding,
            operator_required: rule.is_none(),
            origin: Arc::new(Origin {
                source,
                path: path.clone(),
                rule: rule.cloned().unwrap_or_default(),
            }),
        });
    };
    for binding in &device.capabilities {
        let id = &binding.capability_id;
        let of_class = catalogue::class(id)
            .into_iter()
            .flat_map(|class| &class.limits);
        for (path, limit) in of_class {
            add(
                id.as_str(),
                Some(binding),
                Source::Class,
                path,
                rule_of(limit),
            );
        }
        for (path, limit) in &binding.limits {
            add(
                id.as_str(),
                Some(binding),
                Source::Binding,
                path,
                rule_of(limit),
            );
        }
    }
    for (key, limits) in &device.safety.envelope {
        let source = Source::Envelope(key.contains('*').then(|| key.clone()));
        for (path, limit) in limits {
            add(key, None, source.clone(), path, rule_of(limit));
        }
    }
    for site in &overlay.rules {
        add(
            site.capability_id.as_str(),
            None,
            Source::Overlay,
            &site.path,
            Some(&site.rule),
        );
    }
    rules
}

fn rule_of(limit: &Limit) -> Option<&LimitRule> {
    match limit {
        Limit::OperatorRequired => None,
        Limit::Rule(rule) => Some(rule),
    }
}

impl Declared<'_> {
    fn is_for(&self, binding: &Binding) -> bool {
        binding.capability_id.matches(self.class)
            && self
                .binding
                .is_none_or(|own| own.resource == binding.resource)
    }

    fn is_site_limit(&self) -> bool {
        self.origin.source == Source::Overlay
    }

    fn refuse(&self, why: &str) -> MhsError {
        let Origin { source, path, .. } = &*self.origin;
        let message = format!("{source} on {path:?} of {}: {why}", self.class);
        let error = invalid("limits_invalid", message).detail("source", source.code());
        if self.is_site_limit() {
            return error.remedy("Correct the bench's site limits.");
        }
        error
    }

    /// A limit that lands on no field protects nothing, whatever its author believes.
    fn find_field(
        &self,
        path: &Path<'_>,
        bindings: &[Binding],
        inputs: &[Field],
    ) -> Result<(), MhsError> {
        let matched = || {
            bindings
                .iter()
                .zip(inputs)
                .filter(|(binding, _)| self.is_for(binding))
        };
        // A binding may drop an optional field of its class.
        if self.origin.source == Source::Class
            || matched().any(|(_, input)| input.at(path).is_some())
        {
            return Ok(());
        }
        if matched().next().is_none() {
            let bound = list(bindings.iter().map(|binding| &binding.capability_id));
            return Err(self.refuse(&format!(
                "the device has no such capability; it has {bound}"
            )));
        }
        let leaves = matched().flat_map(|(_, input)| input.leaves());
        let fields = list(leaves.map(|leaf| leaf.path));
        Err(self.refuse(&format!(
            "no field that can be set has this path; there are {fields}"
        )))
    }
}

fn envelope(
    binding: &Binding,
    input: Field,
    rules: &[(&Declared<'_>, Path<'_>)],
) -> Result<Envelope, MhsError> {
    let mut envelope = Envelope {
        input,
        budgets: Vec::new(),
        narrowed: Vec::new(),
    };
    // Site limits come last. Each is held against the other three sources alone, so their
    // order among themselves does not matter.
    let mut regular = None;
    for (declared, path) in rules {
        let Some(field) = envelope.input.at(path) else {
            continue;
        };
        let rule = &declared.origin.rule;
        let pooled = rule.per.is_some() && binding.capability_id.matches(declared.class);
        if !pooled && !declared.is_for(binding) {
            continue;
        }
        let refuse = |why: String| declared.refuse(&why);
        let unit = field.innermost().unit.clone();
        let parts = split(rule, path, field).map_err(refuse)?;
        if declared.is_site_limit() {
            let (input, budgets) =
                regular.get_or_insert_with(|| (envelope.input.clone(), envelope.budgets.clone()));
            let changes = narrowing(rule, path, &parts, input, budgets).map_err(refuse)?;
            envelope.narrowed.extend(changes);
        }
        if declared.is_for(binding) {
            envelope.narrow(declared, &parts).map_err(refuse)?;
        }
        if let Some((window, limit)) = budget_of(rule) {
            envelope
                .add_budget(path, window, limit, unit)
                .map_err(refuse)?;
        }
    }
    envelope.narrowed.sort();
    envelope.narrowed.dedup();
    Ok(envelope)
}

fn budget_of(rule: &LimitRule) -> Option<(Window, f64)> {
    match (rule.per, &rule.max) {
        (Some(window), Some(Bound::Scalar(limit))) => Some((window, *limit)),
        _ => None,
    }
}

/// What a rule says of one element, or of its whole field if it treats all elements alike.
struct Part<'a> {
    path: Path<'a>,
    bounds: Bounds<'a>,
    name: Option<&'a String>,
}

fn split<'a>(rule: &'a LimitRule, path: &Path<'a>, field: &Field) -> Result<Vec<Part<'a>>, String> {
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
fn narrowing(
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

impl Envelope {
    fn narrow(&mut self, declared: &Declared<'_>, parts: &[Part<'_>]) -> Result<(), String> {
        for Part { path, bounds, name } in parts {
            let has_bound =
                bounds.min.is_some() || bounds.max.is_some() || bounds.allowed.is_some();
            if !has_bound && name.is_none() && !declared.operator_required {
                continue;
            }
            for allowance in self.input.addressed(&path.0)? {
                allowance.narrow(*bounds, &declared.origin)?;
                allowance.awaits_operator |= declared.operator_required;
                allowance.awaits_operator &= !(declared.is_site_limit() && has_bound);
                if let Some(name) = *name {
                    let had = allowance.element_name.get_or_insert_with(|| name.clone());
                    if had != name {
                        return Err(format!(
                            "it calls {path} {name:?}, and another limit calls it {had:?}"
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    fn add_budget(
        &mut self,
        at: &Path<'_>,
        window: Window,
        limit: f64,
        unit: Option<String>,
    ) -> Result<(), String> {
        let path = at.shortest();
        let mut known = self.budgets.iter_mut();
        if let Some(known) = known.find(|known| known.path == path && known.window == window) {
            known.limit = known.limit.min(limit);
            return Ok(());
        }
        for allowance in self.input.addressed(&at.0)? {
            allowance.budgets.push(self.budgets.len());
        }
        self.budgets.push(Budget {
            path,
            window,
            limit,
            unit,
        });
        Ok(())
    }

    pub fn effective(&self) -> EffectiveLimits {
        let mut effective = EffectiveLimits {
            cumulative: self.budgets.clone(),
            narrowed: self.narrowed.clone(),
            ..EffectiveLimits::default()
        };
        for leaf in self.input.leaves() {
            let Some(allowance) = leaf.field.allowance() else {
                continue;
            };
            let path = leaf.path.shortest();
            if allowance.awaits_operator {
                effective.operator_required.push(path.clone());
            }
            if let Some(rule) = allowance.rule(leaf.field.unit.as_deref()) {
                effective.limits.insert(path, rule.into());
            } else if leaf.field.kind.is_numeric() && !allowance.is_limited() {
                effective.unlimited.push(path);
            }
        }
        effective
    }
}
