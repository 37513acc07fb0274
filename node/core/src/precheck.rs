//! The work on a command's input that needs no state, and grows with the input's size.

use std::sync::Arc;

use fabric_envelope::contract::Checked;
use fabric_proto::bench::Command;
use fabric_schemas::receipt::input_document;
use fabric_schemas::{Code, Digest, MhsError, json};

use crate::config::Installed;

/// In canonical form, which can be longer than what was sent.
const MAX_INPUT_BYTES: usize = 1024 * 1024;

/// A large input takes tens of milliseconds to hash and check, and no stop should wait for that.
/// So the runtime does it before it calls the bench. The bench does it again only if the device's
/// configuration has changed in between.
pub struct Precheck {
    configuration: Arc<Installed>,
    /// An error if the input is too large.
    pub(crate) digest: Result<Digest, MhsError>,
    /// The contract's verdict. It is reported at its place in the order of checks.
    pub(crate) checked: Result<Arc<Checked>, MhsError>,
}

impl Precheck {
    pub fn new(command: &Command, configuration: &Arc<Installed>) -> Self {
        let (class, named) = (&command.capability_id, command.resource.as_ref());
        let binding = configuration.config.rules.contract.resolve(class, named);
        let resource = binding.as_ref().ok().map(|it| &it.resource).or(named);
        let document = input_document(class, resource, &command.input);
        let digest = check_size(command, &document).map(|()| Digest::of_bytes(document.as_bytes()));
        let checked = (digest.clone().and(binding))
            .and_then(|binding| binding.check(command.input.clone()))
            .map(Arc::new);
        Self {
            configuration: configuration.clone(),
            digest,
            checked,
        }
    }

    pub(crate) fn is_for(&self, configuration: &Arc<Installed>) -> bool {
        Arc::ptr_eq(&self.configuration, configuration)
    }
}

/// The `document` holds the input, so that is written out again only if it may be too large.
fn check_size(command: &Command, document: &str) -> Result<(), MhsError> {
    if document.len() > MAX_INPUT_BYTES
        && json::canonical_value(&command.input).len() > MAX_INPUT_BYTES
    {
        let message = format!("an input may take {MAX_INPUT_BYTES} bytes in canonical form");
        return Err(MhsError::new(Code::PayloadTooLarge, message));
    }
    Ok(())
}
