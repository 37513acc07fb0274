//! The check digits that an instrument puts in each frame.

use crc::Crc;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::wire::ByteOrder;

/// What `{checksum}` stands for. It covers the bytes of the frame that come before it.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Checksum {
    kind: Algorithm,
    #[serde(default, rename = "as")]
    pub spelling: Spelling,
    #[serde(default)]
    byte_order: ByteOrder,
    /// How many bytes at the start of the frame it leaves out.
    #[serde(default)]
    skip_first: u8,
    /// How many bytes just before itself it leaves out.
    #[serde(default)]
    skip_last: u8,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ChecksumKind")]
enum Algorithm {
    Sum8,
    Sum16,
    NegatedSum8,
    InvertedSum8,
    Xor8,
    Crc8,
    Crc8Maxim,
    Crc16Arc,
    Crc16Modbus,
    Crc16Xmodem,
    Crc16CcittFalse,
    Crc16Kermit,
    Crc32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ChecksumSpelling")]
pub enum Spelling {
    #[default]
    Hex,
    /// With as many digits as its largest value has.
    Decimal,
    Bytes,
}

impl Algorithm {
    /// Its value, of which only the lowest bytes count, and how many those are.
    fn of(self, bytes: &[u8]) -> (u64, usize) {
        let sum: u64 = bytes.iter().copied().map(u64::from).sum();
        let crc8 = |algorithm| (Crc::<u8>::new(algorithm).checksum(bytes).into(), 1);
        let crc16 = |algorithm| (Crc::<u16>::new(algorithm).checksum(bytes).into(), 2);
        match self {
            Self::Sum8 => (sum, 1),
            Self::Sum16 => (sum, 2),
            Self::NegatedSum8 => (sum.wrapping_neg(), 1),
            Self::InvertedSum8 => (!sum, 1),
            Self::Xor8 => (bytes.iter().fold(0, |all, byte| all ^ byte).into(), 1),
            Self::Crc8 => crc8(&crc::CRC_8_SMBUS),
            Self::Crc8Maxim => crc8(&crc::CRC_8_MAXIM_DOW),
            Self::Crc16Arc => crc16(&crc::CRC_16_ARC),
            Self::Crc16Modbus => crc16(&crc::CRC_16_MODBUS),
            Self::Crc16Xmodem => crc16(&crc::CRC_16_XMODEM),
            Self::Crc16CcittFalse => crc16(&crc::CRC_16_IBM_3740),
            Self::Crc16Kermit => crc16(&crc::CRC_16_KERMIT),
            Self::Crc32 => (
                Crc::<u32>::new(&crc::CRC_32_ISO_HDLC)
                    .checksum(bytes)
                    .into(),
                4,
            ),
        }
    }
}

impl Checksum {
    /// The checksum that follows these bytes. Its length is the same whatever they are.
    pub fn after(&self, frame: &[u8]) -> Vec<u8> {
        let end = frame.len().saturating_sub(self.skip_last.into());
        let covered = frame.get(self.skip_first.into()..end).unwrap_or_default();
        let (value, size) = self.kind.of(covered);
        let bytes = self.byte_order.bytes(value, size);
        match self.spelling {
            Spelling::Bytes => bytes,
            Spelling::Hex => hex::encode_upper(bytes).into(),
            Spelling::Decimal => {
                let largest = (1u64 << (8 * size)) - 1;
                let width = largest.to_string().len();
                format!("{:0width$}", value & largest).into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CRCs' values are the `check` entries of the catalogue of parametrised CRC algorithms.
    #[test]
    fn each_kind_gives_its_known_value_for_the_digits_one_to_nine() {
        for (keys, known) in [
            ("'sum8'", "DD"),
            ("'sum8'\nas = 'decimal'", "221"),
            (
                "'sum8'\nas = 'decimal'\nskip_first = 1\nskip_last = 7",
                "050",
            ),
            ("'sum16'", "01DD"),
            ("'negated_sum8'", "23"),
            ("'inverted_sum8'", "22"),
            ("'xor8'", "31"),
            ("'crc8'", "F4"),
            ("'crc8_maxim'", "A1"),
            ("'crc16_arc'", "BB3D"),
            (
                "'crc16_modbus'\nas = 'bytes'\nbyte_order = 'little'",
                "\x37\x4B",
            ),
            ("'crc16_xmodem'", "31C3"),
            ("'crc16_ccitt_false'", "29B1"),
            ("'crc16_kermit'", "2189"),
            ("'crc32'", "CBF43926"),
        ] {
            let checksum: Checksum = toml::from_str(&format!("kind = {keys}")).unwrap();
            assert_eq!(checksum.after(b"123456789"), known.as_bytes(), "{keys}");
        }
    }
}
