//! Steps 7 to 9 of CORE-060: structure, limits, and the schema's remaining bounds.

use fabric_schemas::json;
use fabric_schemas::json::{MAX_INPUT_DEPTH, MAX_SAFE_INTEGER};
use fabric_schemas::manifest::LimitSource;
use fabric_schemas::{CapabilityId, Code, MhsError, Object, ResourceId};
use jsonschema::ValidationError;
use jsonschema::paths::LocationSegment;
use serde::Serialize;
use serde_json::Value;

use super::allowance::{Allowance, Breach, BreachKind, number, quantity};
use super::field::{Content, Field};
use super::path::{Path, Step};
use super::schema::Kind;
use super::{BindingContract, Purpose, list};

/// How many faults of one kind a refusal lists.
const MAX_LISTED: usize = 16;

/// A command that passed its binding's checks. Nothing else can be given to a driver, and only
/// [`BindingContract::check`] makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct Checked {
    capability_id: CapabilityId,
    resource: ResourceId,
    /// Always an object.
    input: Value,
    draws: Vec<f64>,
}

impl Checked {
    pub fn capability_id(&self) -> &CapabilityId {
        &self.capability_id
    }

    pub fn resource(&self) -> &ResourceId {
        &self.resource
    }

    /// What the caller sent, put on the instrument's steps. Nothing is
    /// clamped, converted or filled in.
    pub fn input(&self) -> &Value {
        &self.input
    }

    /// The patch of a write, or the input of an action.
    pub fn fields(&self) -> &Object {
        self.input
            .as_object()
            .expect("a checked input is an object")
    }

    pub fn number(&self, field: &str) -> Option<f64> {
        self.input.get(field)?.as_f64()
    }

    /// What it takes from each of its binding's `budgets`, in their order.
    pub fn draws(&self) -> &[f64] {
        &self.draws
    }
}

impl BindingContract {
    pub fn check(&self, input: Value) -> Result<Checked, MhsError> {
        check_hashable(&input)?;
        let input = self.on_steps(input);
        if let Some(state) = &self.patches {
            check_patch(state, &input)?;
        }
        let valid = self.input_schema.is_valid(&input);
        if !valid {
            let errors = self.input_schema.iter_errors(&input);
            let structural = errors.filter(|error| !self.is_left_to_limits(error));
            schema_refusal(Code::InputInvalid, "the input", structural).map_or(Ok(()), Err)?;
        }
        let mut inspection = Inspection {
            draws: vec![0.0; self.envelope.budgets.len()],
            wants_limits: self.needs_limit_on_every_number,
            ..Inspection::default()
        };
        inspection.visit(Some(&self.envelope.input), &input);
        let mut draws = inspection.verdict(self.purpose)?;
        if !valid {
            let errors = self.input_schema.iter_errors(&input);
            return Err(
                schema_refusal(Code::InputInvalid, "the input", errors).unwrap_or_else(|| {
                    MhsError::new(Code::InputInvalid, "the input does not fit its schema")
                }),
            );
        }
        self.check_steps(&input)?;
        // A binding that is exempt from budgets lists none.
        draws.truncate(self.budgets.len());
        Ok(Checked {
            capability_id: self.capability_id.clone(),
            resource: self.resource.clone(),
            input,
            draws,
        })
    }

    /// An input as the instrument is sent it. A number that misses a step only by floating-point
    /// noise is put on it, and so is any other if its field rounds. Limits apply to the result.
    fn on_steps(&self, mut input: Value) -> Value {
        for (field, steps) in &self.guards.steps {
            if let Some(value) = input.get_mut(field)
                && let Some(asked) = value.as_f64()
                && let Ok(fitted) = steps.fit(asked)
                && fitted != asked
            {
                *value = number(fitted);
            }
        }
        input
    }

    fn check_steps(&self, input: &Value) -> Result<(), MhsError> {
        for (field, steps) in &self.guards.steps {
            let Some(Err(around)) = input[field].as_f64().map(|asked| steps.fit(asked)) else {
                continue;
            };
            let passes = |value: &Value| self.breach(field, value).is_none();
            let nearest: Vec<_> = around.into_iter().map(number).filter(passes).collect();
            let declared = self.envelope.input.child(Step::Member(field));
            let in_unit = |value| quantity(value, declared.and_then(|it| it.unit.as_deref()));
            let advice = match &nearest[..] {
                [] => "no step near it is within the limits".to_owned(),
                [only] => format!("the nearest value that passes is {}", in_unit(only)),
                [below, .., above] => format!(
                    "the nearest values that pass are {} and {}",
                    in_unit(below),
                    in_unit(above)
                ),
            };
            let asked = in_unit(&input[field]);
            let message = format!("{field} {asked} is not one of the instrument's steps; {advice}");
            return Err(MhsError::new(Code::InputInvalid, message)
                .reason("between_steps")
                .detail("field", field)
                .detail("nearest", &nearest));
        }
        Ok(())
    }

    /// What an input that has acted took from each budget, whatever the limits are today.
    pub fn draws_of(&self, input: &Value) -> Vec<f64> {
        let mut inspection = Inspection {
            draws: vec![0.0; self.envelope.budgets.len()],
            ..Inspection::default()
        };
        inspection.visit(Some(&self.envelope.input), input);
        inspection.draws
    }

    /// How the limits of the input `field` would refuse `value`, if they would.
    pub fn breach(&self, field: &str, value: &Value) -> Option<String> {
        let declared = self.envelope.input.child(Step::Member(field))?;
        let breach = declared.allowance()?.breach(value)?;
        let mut path = Path::default();
        path.0.push(Step::Member(field));
        Some(Violation::new(&path, declared, value, breach).message())
    }

    /// Whether any value of this input field could be a [`Self::breach`].
    pub fn is_limited(&self, field: &str) -> bool {
        let declared = self.envelope.input.child(Step::Member(field));
        (declared.and_then(Field::allowance)).is_some_and(Allowance::is_limited)
    }

    pub fn check_output(&self, output: &Value) -> Result<(), MhsError> {
        if self.output_schema.is_valid(output) {
            return Ok(());
        }
        let errors = self.output_schema.iter_errors(output);
        schema_refusal(Code::OutputInvalid, "the driver's output", errors).map_or(Ok(()), Err)
    }

    /// Whether a limit covers the field of this schema error. If so, the limit's refusal is
    /// reported instead (CORE-045).
    fn is_left_to_limits(&self, error: &ValidationError<'_>) -> bool {
        let mut segments = error.instance_path().segments();
        let field = segments.try_fold(&self.envelope.input, |field, segment| match segment {
            LocationSegment::Property(name) => field.child(Step::Member(&name)),
            LocationSegment::Index(index) => field.child(Step::Element(index)),
        });
        is_numeric_bound(error)
            && field
                .and_then(Field::allowance)
                .is_some_and(Allowance::is_limited)
    }
}

/// Holds an input to all of `schema` but its numeric bounds, which are a bench's to refuse.
pub fn check_structure(schema: &Value, input: &Value) -> Result<(), MhsError> {
    let validator = super::schema::validator(schema)
        .map_err(|why| super::invalid("schema_invalid", format!("the input's schema {why}")))?;
    let errors = validator.iter_errors(input);
    let structural = errors.filter(|error| !is_numeric_bound(error));
    schema_refusal(Code::InputInvalid, "the input", structural).map_or(Ok(()), Err)
}

pub(super) fn is_numeric_bound(error: &ValidationError<'_>) -> bool {
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"].contains(&error.kind().keyword())
}

pub(super) fn schema_refusal<'a>(
    code: Code,
    subject: &str,
    errors: impl Iterator<Item = ValidationError<'a>>,
) -> Option<MhsError> {
    let describe = |error: ValidationError<'_>| {
        // The value is abridged first, so that a long one does not crowd out what is wrong with it.
        let shown = json::abridge(&error.instance().to_string(), 60);
        let text = format!("{} {}", error.instance_path(), error.masked_with(shown));
        json::abridge(text.trim_start(), 300).replace(char::is_control, "\u{fffd}")
    };
    let errors: Vec<String> = errors.take(MAX_LISTED).map(describe).collect();
    let message = format!("{subject} does not fit its schema: {}", errors.first()?);
    Some(MhsError::new(code, message).detail("errors", errors))
}

/// A receipt must hold the input unaltered, and a limit must see the number that was sent.
fn check_hashable(input: &Value) -> Result<(), MhsError> {
    fn rounds(value: &Value) -> bool {
        match value {
            Value::Number(n) => {
                !n.is_f64()
                    && n.as_i64()
                        .is_none_or(|n| n.unsigned_abs() > MAX_SAFE_INTEGER)
            }
            Value::Array(items) => items.iter().any(rounds),
            Value::Object(members) => members.values().any(rounds),
            _ => false,
        }
    }
    if json::depth(input) > MAX_INPUT_DEPTH {
        let message = format!("the input nests more than {MAX_INPUT_DEPTH} levels deep");
        return Err(MhsError::new(Code::InputInvalid, message).reason("too_deep"));
    }
    if rounds(input) {
        let message = "the input has an integer beyond ±(2^53 − 1)";
        return Err(MhsError::new(Code::InputInvalid, message).reason("not_canonical_json"));
    }
    Ok(())
}

/// A patch names only fields of the state, and only writable ones (CORE-022).
fn check_patch(state: &Field, patch: &Value) -> Result<(), MhsError> {
    let mut keys = PatchKeys::default();
    keys.visit(state, patch);
    let (code, fields, fault) = match keys {
        PatchKeys { unknown, .. } if !unknown.is_empty() => {
            (Code::FieldUnknown, unknown, "has no field")
        }
        PatchKeys { read_only, .. } if !read_only.is_empty() => {
            (Code::NotWritable, read_only, "only reports")
        }
        _ => return Ok(()),
    };
    let leaves = state.leaves();
    let writable = leaves.iter().filter(|leaf| !leaf.field.read_only);
    let writable = list(writable.map(|leaf| leaf.path.shortest()));
    let message = format!(
        "the resource {fault} {}; you can write {writable}",
        fields.join(", ")
    );
    Err(MhsError::new(code, message).detail("fields", fields))
}

#[derive(Default)]
struct PatchKeys<'a> {
    path: Path<'a>,
    unknown: Vec<String>,
    read_only: Vec<String>,
}

impl<'a> PatchKeys<'a> {
    fn visit(&mut self, field: &Field, value: &'a Value) {
        let (open, is_root) = (
            matches!(field.content, Content::Object { open: true, .. }),
            self.path.0.is_empty(),
        );
        for (step, value) in children(field, value) {
            self.path.0.push(step);
            match field.child(step) {
                Some(child) if child.read_only => note(&mut self.read_only, &self.path),
                Some(child) => self.visit(child, value),
                // An array that is too long is the schema's to refuse.
                None if matches!(step, Step::Element(_)) || open && !is_root => {}
                None => note(&mut self.unknown, &self.path),
            }
            self.path.0.pop();
        }
    }
}

/// What lies directly in `value`, if it is the kind of container that `field` describes.
fn children<'a>(
    field: &Field,
    value: &'a Value,
) -> impl Iterator<Item = (Step<'a>, &'a Value)> + use<'a> {
    let fits = match field.content {
        Content::Object { .. } => value.is_object(),
        Content::Array(_) => value.is_array(),
        Content::Leaf(_) => false,
    };
    contents(if fits { value } else { &Value::Null })
}

fn contents(value: &Value) -> impl Iterator<Item = (Step<'_>, &Value)> {
    let members = value.as_object().into_iter().flatten();
    let elements = value.as_array().into_iter().flatten().enumerate();
    let members = members.map(|(name, value)| (Step::Member(name), value));
    members.chain(elements.map(|(index, value)| (Step::Element(index), value)))
}

fn note(paths: &mut Vec<String>, path: &Path<'_>) {
    if paths.len() < MAX_LISTED {
        paths.push(path.to_string());
    }
}

/// One pass over every leaf of an input, and over the defaults of what it omits (CORE-044).
#[derive(Default)]
struct Inspection<'a> {
    wants_limits: bool,
    path: Path<'a>,
    violations: Vec<Violation>,
    awaiting_operator: Vec<String>,
    unlimited: Vec<String>,
    draws: Vec<f64>,
}

impl<'a> Inspection<'a> {
    /// `field` is None inside an open object.
    fn visit(&mut self, field: Option<&'a Field>, value: &'a Value) {
        let allowance = field.and_then(Field::allowance);
        if let Some((field, allowance)) = field.zip(allowance) {
            self.judge(field, allowance, value);
        }
        if self.wants_limits && value.is_number() && !allowance.is_some_and(Allowance::is_limited) {
            note(&mut self.unlimited, &self.path);
        }
        let declared = field.into_iter().flat_map(Field::members);
        let omitted = declared.filter(|(name, _)| value.get(name).is_none());
        let defaults = omitted.filter_map(|(name, field)| {
            // An omitted object with no default of its own still brings its fields' defaults.
            let empty = (field.kind == Kind::Object).then_some(&Value::Null);
            Some((Step::Member(name), field.default.as_ref().or(empty)?))
        });
        for (step, value) in contents(value).chain(defaults) {
            self.path.0.push(step);
            self.visit(field.and_then(|field| field.child(step)), value);
            self.path.0.pop();
        }
    }

    fn judge(&mut self, field: &Field, allowance: &Allowance, value: &Value) {
        if self.violations.len() < MAX_LISTED
            && let Some(breach) = allowance.breach(value)
        {
            self.violations
                .push(Violation::new(&self.path, field, value, breach));
        }
        if allowance.awaits_operator {
            note(&mut self.awaiting_operator, &self.path);
        }
        for budget in &allowance.budgets {
            // A negative value draws its magnitude, and refunds nothing. The total stays finite, so
            // that JSON can hold it.
            let total = self.draws[*budget] + value.as_f64().map_or(0.0, f64::abs);
            self.draws[*budget] = total.min(f64::MAX);
        }
    }

    fn verdict(self, purpose: Purpose) -> Result<Vec<f64>, MhsError> {
        if let Some(first) = self.violations.first() {
            let mut error = MhsError::new(Code::EnvelopeViolation, first.message());
            if let Value::Object(details) = json::to_value(first) {
                error.details = details;
            }
            return Err(error
                .detail("field", &first.limit_path)
                .detail("violations", &self.violations));
        }
        if matches!(
            purpose,
            Purpose::Read | Purpose::Stop | Purpose::EmergencyStop
        ) {
            return Ok(self.draws);
        }
        for (paths, reason, why) in [
            (
                self.awaiting_operator,
                "operator_required",
                "its limit depends on the site",
            ),
            (
                self.unlimited,
                "no_limit",
                "hardware takes no number without a limit",
            ),
        ] {
            if !paths.is_empty() {
                let fields = list(&paths);
                let message =
                    format!("{fields} cannot be set until site limits give a bound: {why}");
                return Err(MhsError::new(Code::LimitsUnset, message)
                    .reason(reason)
                    .detail("paths", paths));
            }
        }
        Ok(self.draws)
    }
}

#[derive(Serialize)]
struct Violation {
    path: String,
    kind: BreachKind,
    bound: Value,
    value: Value,
    unit: Option<String>,
    source: String,
    limit_path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    element_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    provenance: Option<Provenance>,
}

#[derive(Serialize)]
struct Provenance {
    source: LimitSource,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    reference: Option<String>,
}

impl Violation {
    fn new(path: &Path<'_>, field: &Field, value: &Value, breach: Breach<'_>) -> Self {
        let rule = &breach.origin.rule;
        Self {
            path: path.to_string(),
            kind: breach.kind,
            bound: breach.bound,
            value: value
                .as_str()
                .map_or_else(|| value.clone(), |text| json::abridge(text, 200).into()),
            unit: field.unit.clone(),
            source: breach.origin.source.code(),
            limit_path: breach.origin.path.clone(),
            element_name: field
                .allowance()
                .and_then(|allowance| allowance.element_name.clone()),
            reason: rule.reason.clone(),
            provenance: rule.source.map(|source| Provenance {
                source,
                reference: rule.reference.clone(),
            }),
        }
    }

    fn message(&self) -> String {
        let unit = self.unit.as_deref();
        let (value, bound) = (quantity(&self.value, unit), quantity(&self.bound, unit));
        let path = match &self.element_name {
            Some(name) => format!("{} ({name})", self.path),
            None => self.path.clone(),
        };
        match self.kind {
            BreachKind::Min => format!("{path} {value} is below the limit of {bound}"),
            BreachKind::Max => format!("{path} {value} is above the limit of {bound}"),
            BreachKind::Allowed => format!("{path} {value} is not one of {bound}"),
            BreachKind::Type => format!("{path} has a limit of {bound}, so it must be a number"),
        }
    }
}
