//! Tool names (TPT-030). Each follows from its device's manifest alone, so it never changes.

use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::{DeviceId, Digest};

const MAX_NAME: usize = 63;
const DEVICE_SLUG: usize = 24;
const CLASS_SLUG: usize = 20;
/// What is left of each slug in a name that would be too long.
const SHORT_SLUG: usize = 12;

pub fn tool_name(device: &Manifest, binding: &Binding) -> String {
    let class = binding.capability_id.as_str();
    let bare = class.split_once('.').map_or(class, |(_, rest)| rest);
    let mut words = bare
        .rsplit_once('.')
        .map_or(bare, |(name, _)| name)
        .to_owned();
    let mut identity = class.to_owned();
    let siblings = device.description.capabilities.iter();
    if siblings.filter(|it| it.capability_id == class).count() > 1 {
        words = format!("{words}_{}", binding.resource);
        identity = format!("{identity}@{}", binding.resource);
    }
    let id = &device.device_id;
    let (of_device, of_class) = (device_slug(id), slug(&words, CLASS_SLUG, &identity));
    let name = format!("mhs__{of_device}__{of_class}");
    if name.len() <= MAX_NAME {
        return name;
    }
    let (of_device, of_class) = (cut(&of_device, SHORT_SLUG), cut(&of_class, SHORT_SLUG));
    format!(
        "mhs__{of_device}__{of_class}_{}",
        mark(&format!("{id}|{identity}"))
    )
}

/// False if none of the device's tools can have this name.
pub fn may_name(tool: &str, device: &DeviceId) -> bool {
    let own = device_slug(device);
    let named = tool
        .strip_prefix("mhs__")
        .and_then(|it| it.split_once("__"));
    named.is_some_and(|(named, _)| named == own || named == cut(&own, SHORT_SLUG))
}

fn device_slug(id: &DeviceId) -> String {
    slug(id.path(), DEVICE_SLUG, id.as_str())
}

fn slug(text: &str, limit: usize, identity: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let whole = words.join("_").to_ascii_lowercase();
    match whole.len() > limit {
        true => format!("{}_{}", cut(&whole, limit), mark(identity)),
        false => whole,
    }
}

fn cut(slug: &str, limit: usize) -> &str {
    slug[..limit.min(slug.len())].trim_end_matches('_')
}

fn mark(identity: &str) -> String {
    let [a, b, c, ..] = Digest::of_json(&identity).0;
    format!("{a:02x}{b:02x}{c:02x}")
}
