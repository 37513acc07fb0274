//! A schema as a tree of fields. Each leaf holds what the limits allow there.

use std::collections::BTreeMap;

use fabric_schemas::catalogue::UNIT;
use serde_json::Value;

use super::allowance::Allowance;
use super::path::{Path, Step};
use super::schema::{self, Kind};

/// How many elements of one array may have limits of their own.
const MAX_ELEMENTS: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub kind: Kind,
    pub unit: Option<String>,
    pub description: Option<String>,
    pub default: Option<Value>,
    pub choices: Option<Vec<Value>>,
    pub required: bool,
    pub read_only: bool,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    Leaf(Box<Allowance>),
    Object {
        members: BTreeMap<String, Field>,
        open: bool,
    },
    Array(Box<Elements>),
}

#[derive(Clone, Debug)]
pub(crate) struct Elements {
    /// Stands for each element that is not in `own`.
    pub others: Field,
    /// The elements that a limit singles out. Each began as a copy of `others`.
    pub own: BTreeMap<usize, Field>,
    pub max_len: Option<usize>,
    pub fixed_len: Option<usize>,
}

impl Elements {
    pub fn get(&self, index: usize) -> &Field {
        self.own.get(&index).unwrap_or(&self.others)
    }

    pub fn has_others(&self) -> bool {
        self.max_len != Some(self.own.len())
    }
}

impl Field {
    pub fn of(schema: &Value) -> Self {
        Self::within(schema, None, false)
    }

    /// An array's unit is its elements'; what lies in a read-only field is read-only.
    fn within(schema: &Value, unit: Option<&str>, read_only: bool) -> Self {
        let kind = Kind::of(schema).unwrap_or(Kind::Object);
        let unit = schema[UNIT].as_str().or(unit);
        let read_only = read_only || schema["readOnly"] == true;
        let length = |keyword: &str| schema[keyword].as_u64()?.try_into().ok();
        let content = match kind {
            Kind::Object => {
                let member = |(name, member): (&String, &Value)| {
                    let mut field = Self::within(member, None, read_only);
                    field.required = schema::required(schema).any(|listed| listed == name);
                    (name.clone(), field)
                };
                Content::Object {
                    members: schema::properties(schema).map(member).collect(),
                    open: schema["additionalProperties"] == true,
                }
            }
            Kind::Array => Content::Array(Box::new(Elements {
                others: Self::within(&schema["items"], unit, read_only),
                own: BTreeMap::new(),
                max_len: length("maxItems"),
                fixed_len: length("maxItems").filter(|most| length("minItems") == Some(*most)),
            })),
            _ => Content::Leaf(Box::default()),
        };
        Self {
            kind,
            unit: unit.map(str::to_owned),
            description: schema["description"].as_str().map(str::to_owned),
            default: schema.get("default").cloned(),
            choices: schema["enum"].as_array().cloned(),
            required: false,
            read_only,
            content,
        }
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &Field)> {
        let members = match &self.content {
            Content::Object { members, .. } => Some(members),
            _ => None,
        };
        let members = members.into_iter().flatten();
        members.map(|(name, field)| (name.as_str(), field))
    }

    pub fn child(&self, step: Step<'_>) -> Option<&Field> {
        match (&self.content, step) {
            (Content::Object { members, .. }, Step::Member(name)) => members.get(name),
            (Content::Array(elements), Step::Every) => Some(&elements.others),
            (Content::Array(elements), Step::Element(index)) => {
                (index < elements.max_len.unwrap_or(usize::MAX)).then(|| elements.get(index))
            }
            _ => None,
        }
    }

    pub fn at(&self, path: &Path<'_>) -> Option<&Field> {
        path.0
            .iter()
            .try_fold(self, |field, step| field.child(*step))
    }

    /// What is left once every level of array is taken off.
    pub fn innermost(&self) -> &Field {
        match &self.content {
            Content::Array(elements) => elements.others.innermost(),
            _ => self,
        }
    }

    pub fn allowance(&self) -> Option<&Allowance> {
        match &self.content {
            Content::Leaf(allowance) => Some(allowance),
            _ => None,
        }
    }

    /// The allowances that a path addresses. A path that ends at an array means its elements.
    pub fn addressed(&mut self, steps: &[Step<'_>]) -> Result<Vec<&mut Allowance>, String> {
        let (step, rest) = steps.split_first().unwrap_or((&Step::Every, &[]));
        match (&mut self.content, *step) {
            (Content::Leaf(allowance), _) if steps.is_empty() => Ok(vec![allowance]),
            (Content::Object { members, .. }, Step::Member(name)) => members
                .get_mut(name)
                .ok_or_else(|| format!("there is no field {name}"))?
                .addressed(rest),
            (Content::Array(elements), Step::Element(index)) => {
                let Elements { others, own, .. } = &mut **elements;
                if own.len() >= MAX_ELEMENTS && !own.contains_key(&index) {
                    return Err(format!(
                        "at most {MAX_ELEMENTS} elements can have limits of their own; use [*]"
                    ));
                }
                let element = own.entry(index).or_insert_with(|| others.clone());
                element.addressed(rest)
            }
            (Content::Array(elements), Step::Every) => {
                let has_others = elements.has_others();
                let others = has_others.then_some(&mut elements.others);
                let mut allowances = Vec::new();
                for element in elements.own.values_mut().chain(others) {
                    allowances.extend(element.addressed(rest)?);
                }
                Ok(allowances)
            }
            _ => Err("it holds an object; limit the fields inside it".to_owned()),
        }
    }

    /// Every field that has no fields of its own, in order.
    pub fn leaves(&self) -> Vec<Leaf<'_>> {
        let mut leaves = Vec::new();
        for (name, member) in self.members() {
            member.gather(Path(vec![Step::Member(name)]), member, true, &mut leaves);
        }
        leaves
    }

    fn gather<'a>(
        &'a self,
        path: Path<'a>,
        named: &'a Field,
        required: bool,
        leaves: &mut Vec<Leaf<'a>>,
    ) {
        match &self.content {
            Content::Object { members, .. } if !members.is_empty() => {
                for (name, member) in members {
                    let required = required && named.required;
                    member.gather(path.with(Step::Member(name)), member, required, leaves);
                }
            }
            Content::Array(elements) => {
                let others = Some((Step::Every, &elements.others));
                let own = elements
                    .own
                    .iter()
                    .map(|(at, own)| (Step::Element(*at), own));
                for (step, element) in others
                    .filter(|_| elements.has_others())
                    .into_iter()
                    .chain(own)
                {
                    element.gather(path.with(step), named, required, leaves);
                }
            }
            _ => leaves.push(Leaf {
                path,
                field: self,
                named,
                required: required && named.required,
            }),
        }
    }
}

pub(crate) struct Leaf<'a> {
    pub path: Path<'a>,
    pub field: &'a Field,
    /// The field that has the path's last name: `field` itself, or the array that it lies in.
    pub named: &'a Field,
    /// It is required, and so is everything around it.
    pub required: bool,
}
