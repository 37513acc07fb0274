//! Postcard under LZ4. Neighbouring receipts differ in little, so together they shrink to a fraction.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn pack(document: &impl Serialize) -> Vec<u8> {
    let plain = postcard::to_stdvec(document).expect("our packed types have known lengths");
    lz4_flex::block::compress_prepend_size(&plain)
}

/// It refuses what would take more than `max_bytes`, before it allocates for that.
pub fn unpack<T: DeserializeOwned>(packed: &[u8], max_bytes: usize) -> Result<T, String> {
    let (size, block) = lz4_flex::block::uncompressed_size(packed).map_err(|it| it.to_string())?;
    if size > max_bytes {
        return Err(format!(
            "it unpacks to {size} bytes, and {max_bytes} is the most"
        ));
    }
    let plain = lz4_flex::block::decompress(block, size).map_err(|it| it.to_string())?;
    postcard::from_bytes(&plain).map_err(|it| it.to_string())
}

/// A batch's bodies in JSON: packed, in base 64.
pub(crate) mod bodies {
    use super::*;

    /// What members can still pass on in one message, unpacked.
    pub(super) const MAX_BYTES: usize = 7 * 1024 * 1024;

    pub fn serialize<S: Serializer>(bodies: &[String], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&BASE64.encode(pack(&bodies)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
        let text = String::deserialize(from)?;
        let packed = BASE64.decode(text).map_err(D::Error::custom)?;
        unpack(&packed, MAX_BYTES).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_come_back_from_their_packed_form() {
        let texts = vec!["{\"é\":1}".to_owned(), String::new(), "\n".repeat(9000)];
        let packed = bodies::serialize(&texts, serde_json::value::Serializer).unwrap();
        assert!(packed.as_str().unwrap().len() < 200);
        assert_eq!(bodies::deserialize(packed).unwrap(), texts);
    }

    #[test]
    fn bodies_past_the_limit_are_refused() {
        // Their count and the length of the one take five bytes.
        for (length, fits) in [
            (bodies::MAX_BYTES - 5, true),
            (bodies::MAX_BYTES - 4, false),
        ] {
            let texts = ["a".repeat(length)];
            let packed = bodies::serialize(&texts, serde_json::value::Serializer).unwrap();
            assert_eq!(bodies::deserialize(packed).is_ok(), fits);
        }
    }

    #[test]
    fn what_is_cut_short_or_unpacks_too_far_is_refused() {
        let packed = pack(&"x".repeat(1000));
        let refusal = unpack::<String>(&packed, 1000).unwrap_err();
        assert_eq!(refusal, "it unpacks to 1002 bytes, and 1000 is the most");
        for end in 0..packed.len() {
            assert!(unpack::<String>(&packed[..end], 2000).is_err(), "{end}");
        }
    }
}
