//! `"${source.member.deeper}"`: a value that is known only when the plan runs.

use fabric_schemas::json::abridge;
use serde_json::Value;

use super::MAX_EXPANDED_BYTES;

pub struct Placeholder<'a> {
    /// `inputs`, or a step's name.
    pub source: &'a str,
    member: &'a str,
    deeper: Vec<&'a str>,
}

impl<'a> Placeholder<'a> {
    /// None for ordinary text.
    fn parse(text: &'a str) -> Result<Option<Self>, String> {
        if !text.contains("${") {
            return Ok(None);
        }
        let path = text.strip_prefix("${").and_then(|it| it.strip_suffix('}'));
        let parts: Vec<_> = path.unwrap_or_default().split('.').collect();
        let is_plain = |part: &&str| !part.is_empty() && !part.contains(['$', '{', '}', ' ']);
        match &parts[..] {
            [source, member, deeper @ ..] if parts.iter().all(is_plain) => Ok(Some(Self {
                source,
                member,
                deeper: deeper.to_vec(),
            })),
            _ => Err(format!(
                "{:?} is not a placeholder; write \"${{inputs.NAME}}\" or \"${{STEP.FIELD}}\", \
                 with nothing around it",
                abridge(text, 80)
            )),
        }
    }

    pub fn path(&self) -> Vec<&'a str> {
        [&[self.member], &self.deeper[..]].concat()
    }

    /// What it stands for, if `look_up` knows that member of that source.
    pub fn value<'v>(
        &self,
        look_up: impl Fn(&str, &str) -> Option<&'v Value>,
    ) -> Option<&'v Value> {
        let member = look_up(self.source, self.member)?;
        self.deeper.iter().try_fold(member, |value, key| {
            (value.get(key)).or_else(|| value.get(key.parse::<usize>().ok()?))
        })
    }
}

/// Each text in `template` that is, or tries to be, a placeholder.
pub fn all(template: &Value) -> Vec<(&str, Result<Placeholder<'_>, String>)> {
    match template {
        Value::String(text) => {
            let parsed = Placeholder::parse(text).transpose();
            Vec::from_iter(parsed.map(|parsed| (text.as_str(), parsed)))
        }
        Value::Array(items) => items.iter().flat_map(all).collect(),
        Value::Object(members) => members.values().flat_map(all).collect(),
        _ => Vec::new(),
    }
}

/// What is filled in is not searched for placeholders again, so a device's output is only data.
pub fn fill<'v>(
    template: &Value,
    look_up: impl Fn(&str, &str) -> Option<&'v Value>,
) -> Result<Value, String> {
    let (mut filled, mut bytes) = (template.clone(), 0);
    let mut open = vec![&mut filled];
    while let Some(slot) = open.pop() {
        if let Some(text) = slot.as_str()
            && let Some(placeholder) = Placeholder::parse(text)?
        {
            let value = placeholder.value(&look_up);
            let value = value.ok_or_else(|| format!("{} has no value", abridge(text, 80)))?;
            bytes += value.to_string().len();
            if bytes > MAX_EXPANDED_BYTES {
                return Err(format!(
                    "its placeholders fill more than {MAX_EXPANDED_BYTES} bytes"
                ));
            }
            *slot = value.clone();
            continue;
        }
        match slot {
            Value::Array(items) => open.extend(items),
            Value::Object(members) => open.extend(members.values_mut()),
            _ => {}
        }
    }
    Ok(filled)
}
