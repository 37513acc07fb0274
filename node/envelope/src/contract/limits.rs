//! Intersecting the four sources of limits (CORE-042), and refusing what cannot be enforced.

use std::sync::Arc;

use fabric_schemas::manifest::{Binding, Description, Limit, LimitMap, LimitRule, Window};
use fabric_schemas::{CapabilityId, MhsError, catalogue, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::allowance::{Origin, Source};
use super::field::Field;
use super::path::Path;
use super::rule::{Part, budget_of, narrowing, split};
use super::{invalid, list};
use crate::site_limits::Overlay;

const MAX_RULES: usize = 1024;
const STEP: &str = "cap.world.step.v1";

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
    let mut rules = gather(device, overlay);
    if rules.len() > MAX_RULES {
        let message = format!(
            "the device has {} limits; at most {MAX_RULES} are allowed",
            rules.len()
        );
        return Err(invalid("limits_invalid", message));
    }
    let inputs: Vec<Field> = device.capabilities.iter().map(input_of).collect();
    rules.extend(carried_to_steps(&rules, &device.capabilities, &inputs)?);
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

/// A world's step sets writable fields through its `action`, so a site limit on such a field holds
/// there too.
fn carried_to_steps<'a>(
    rules: &[Declared<'a>],
    bindings: &'a [Binding],
    inputs: &[Field],
) -> Result<Vec<Declared<'a>>, MhsError> {
    let on_writes = |it: &&Declared<'a>| it.is_site_limit() && it.class == CapabilityId::CONFIGURE;
    let mut carried = Vec::new();
    for (binding, input) in bindings.iter().zip(inputs) {
        if binding.capability_id != STEP {
            continue;
        }
        for declared in rules.iter().filter(on_writes) {
            let path = format!("action.{}", declared.origin.path);
            if !Path::parse(&path).is_ok_and(|path| input.at(&path).is_some()) {
                continue;
            }
            if declared.origin.rule.per.is_some() {
                return Err(declared.refuse(
                    "a step can also set this field, and would not draw on the budget; \
                     use `min` and `max` without `per`",
                ));
            }
            carried.push(Declared {
                class: STEP,
                binding: Some(binding),
                operator_required: false,
                origin: Arc::new(Origin {
                    source: Source::Overlay,
                    path,
                    rule: declared.origin.rule.clone(),
                }),
            });
        }
    }
    Ok(carried)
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
        let (path, why) = (json::abridge(path, 120), json::abridge(why, 1000));
        let message = format!("{source} on {path:?} of {}: {why}", self.class);
        let error = invalid("limits_invalid", message).detail("source", source.code());
        if self.is_site_limit() {
            return error.remedy("Correct the bench's site limits.");
        }
        error
    }

    /// Finds the field that a limit is for. A limit on no field would protect nothing, so it is an
    /// error.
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
