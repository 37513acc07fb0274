//! An action's arrays: in its output if they fit a receipt, and else as NumPy files beside it.

use fabric_envelope::instrument::Blob;
use fabric_schemas::{Object, catalogue};
use serde_json::Value;

use super::file::{Action, Output};
use crate::Artifact;

/// A receipt holds 64 KiB of output, and this leaves room for the single values.
const MAX_INLINE_BYTES: usize = 60 * 1024;
/// Where a class of the catalogue names the artifact that stands for its arrays.
pub const CLASS_REFERENCE: &str = "artifact_ref";

/// The output of an `x-cap` action that names the artifact of a large array.
pub fn reference_to(array: &str) -> String {
    format!("{array}_ref")
}

/// Enters the arrays in `output`. If they are too large, it enters their digests in their place,
/// and returns their files.
pub fn place(
    action: &Action,
    arrays: Vec<(&Output, Vec<f64>)>,
    output: &mut Object,
) -> Vec<Artifact> {
    let count: usize = arrays.iter().map(|(_, numbers)| numbers.len()).sum();
    if count < MAX_INLINE_BYTES {
        let listed = (arrays.iter()).map(|(it, numbers)| (it.name.clone(), numbers[..].into()));
        let listed: Object = listed.collect();
        if Value::from(listed.clone()).to_string().len() <= MAX_INLINE_BYTES {
            output.extend(listed);
            return Vec::new();
        }
    }
    let class = catalogue::class(&action.capability);
    let store = |(declared, numbers): (&Output, Vec<f64>)| {
        let bytes = Blob::from(npy(&numbers));
        let reference = match class {
            Some(class) => (class.output_schema["properties"].get(CLASS_REFERENCE))
                .map(|_| CLASS_REFERENCE.to_owned()),
            None => Some(reference_to(&declared.name)),
        };
        output.extend(reference.map(|name| (name, bytes.digest().to_string().into())));
        let unit = declared.unit.as_deref().unwrap_or("1");
        Artifact {
            name: format!("{}.npy", declared.name),
            media_type: format!("application/x-npy; unit={unit:?}"),
            bytes,
        }
    };
    arrays.into_iter().map(store).collect()
}

/// Version 1.0 of NumPy's format, with one dimension of little-endian doubles.
fn npy(numbers: &[f64]) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    /// With the magic and its own length, it fills 128 bytes, which keeps the data aligned.
    const HEADER_BYTES: u16 = 118;
    let count = numbers.len();
    let header = format!("{{'descr': '<f8', 'fortran_order': False, 'shape': ({count},), }}");
    let header = format!("{header:width$}\n", width = usize::from(HEADER_BYTES) - 1);
    let mut bytes = [MAGIC, &HEADER_BYTES.to_le_bytes(), header.as_bytes()].concat();
    bytes.reserve_exact(size_of_val(numbers));
    for number in numbers {
        bytes.extend_from_slice(&number.to_le_bytes());
    }
    bytes
}
