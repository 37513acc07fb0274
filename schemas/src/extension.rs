//! How commands, events and bindings name the extension profiles that they depend on.

use schemars::JsonSchema;
pub use semver::Version;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json;
use crate::published::definition;
use crate::secrets::holds_token;

const MAX_URI_BYTES: usize = 256;
/// For one command or event.
const MAX_USES: usize = 8;
const MAX_USED_BYTES: usize = 16 * 1024;

/// Names a profile. Nothing is ever fetched from it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(extend("$ref" = definition("uri")))]
pub struct Uri(String);

impl TryFrom<String> for Uri {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let is_uri = scheme.starts_with(|c: char| c.is_ascii_lowercase())
            && !rest.is_empty()
            && text.len() <= MAX_URI_BYTES
            && text.bytes().all(|byte| byte.is_ascii_graphic());
        is_uri.then_some(Self(text)).ok_or(format!(
            "a URI has a scheme, as in `https://lab.example/custody`, and at most {MAX_URI_BYTES} ASCII characters with no space"
        ))
    }
}

impl std::fmt::Display for Uri {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a command, an event or a binding says of a profile that it depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExtensionRef {
    pub uri: Uri,
    #[schemars(with = "String")]
    pub version: Version,
    pub critical: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
}

/// Whether a caller's uses may stand in the record.
pub fn check_extension_refs(uses: &[ExtensionRef]) -> Result<(), String> {
    if uses.len() > MAX_USES || json::canonical(&uses).len() > MAX_USED_BYTES {
        return Err(format!(
            "at most {MAX_USES} profiles, with {MAX_USED_BYTES} bytes in all"
        ));
    }
    let mut data = uses.iter().filter_map(|used| used.data.as_ref());
    if data.any(|data| json::depth(data) > json::MAX_INPUT_DEPTH) {
        let most = json::MAX_INPUT_DEPTH;
        return Err(format!("its data nests more than {most} levels deep"));
    }
    match holds_token(&json::to_value(&uses)) {
        true => Err("it holds a token, which would stand in the record".to_owned()),
        false => Ok(()),
    }
}
