//! The certificate by which servers know a bench, and its renewal.
//!
//! A server trusts one exact certificate, so a new one shuts the bench out until somebody has
//! trusted that too. The next one is therefore made long before it is needed, and is used only once
//! the old one ends, or an operator puts it in its place.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use fabric_schemas::Timestamp;
use opcua::crypto::{CertificateStore, X509, X509Data};
use opcua::types::ApplicationDescription;

pub const APPLICATION_NAME: &str = "Labfabric";
pub const APPLICATION_URI: &str = "urn:labfabric:bench";
const CURRENT: &str = "own/cert.der";
const NEXT: &str = "own/next.der";
const RENEW_BEFORE: Duration = Duration::from_secs(60 * 24 * 3600);
const RENEWED_DAYS: u32 = 5 * 365;

/// Devices share one key and one certificate, so only one of them may make it.
pub static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

/// The state of a bench's OPC UA certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpcUaCertificate {
    pub ends_at: Timestamp,
    /// The next one has been made, and servers must be told to trust it.
    pub has_next: bool,
}

impl OpcUaCertificate {
    /// None if no device has needed one.
    pub fn read(pki_dir: &Path) -> Option<Self> {
        let certificate = CertificateStore::read_cert(&pki_dir.join(CURRENT)).ok()?;
        let ends_ms = certificate.not_after().ok()?.timestamp_millis();
        Some(Self {
            ends_at: Timestamp::from_ms(ends_ms.try_into().ok()?),
            has_next: pki_dir.join(NEXT).is_file(),
        })
    }

    /// Makes the next certificate, or puts it in place, if the time for that has come. It blocks.
    pub fn renew(pki_dir: &Path, now: Timestamp) -> io::Result<()> {
        let _alone = ONE_AT_A_TIME.lock();
        let Some(current) = Self::read(pki_dir) else {
            return Ok(());
        };
        if !current.has_next && now.plus(RENEW_BEFORE) >= current.ends_at {
            make_next(pki_dir)?;
            tracing::warn!(
                ends_at = %current.ends_at,
                "the OPC UA certificate is ending; have each server trust opcua/{NEXT}",
            );
        }
        if now >= current.ends_at {
            fs::rename(pki_dir.join(NEXT), pki_dir.join(CURRENT))?;
        }
        Ok(())
    }
}

/// It is for the same key, so one rename puts it in place.
fn make_next(pki_dir: &Path) -> io::Result<()> {
    let key = CertificateStore::new(pki_dir).read_own_pkey();
    let subject = X509Data {
        certificate_duration_days: RENEWED_DAYS,
        ..X509Data::from(ApplicationDescription {
            application_name: APPLICATION_NAME.into(),
            application_uri: APPLICATION_URI.into(),
            ..ApplicationDescription::default()
        })
    };
    let certificate = key.and_then(|key| X509::from_pkey(&key, &subject));
    let der = certificate.map_err(io::Error::other)?.to_der();
    let draft = pki_dir.join(NEXT).with_extension("draft");
    let mut file = fs::File::create(&draft)?;
    file.write_all(&der.map_err(io::Error::other)?)?;
    file.sync_all()?;
    fs::rename(draft, pki_dir.join(NEXT))
}

/// Whether this server's certificate waits in `rejected/` for somebody to trust it.
pub fn is_rejected(pki_dir: &Path, certificate: &X509) -> bool {
    let name = CertificateStore::cert_file_name(certificate);
    let folder = CertificateStore::new(pki_dir).rejected_certs_dir();
    folder.join(name).is_file()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_certificate_is_made_early_and_used_when_the_old_one_ends() {
        let folder = tempfile::tempdir().unwrap();
        let (pki_dir, store) = (folder.path(), CertificateStore::new(folder.path()));
        let first = X509Data {
            key_size: 1024,
            certificate_duration_days: 365,
            ..X509Data::sample_cert()
        };
        (store.create_and_store_application_instance_cert(&first, false)).unwrap();
        let on_day = |day: u64| {
            let then = Timestamp::now().plus(Duration::from_secs(day * 24 * 3600));
            OpcUaCertificate::renew(pki_dir, then).unwrap();
            OpcUaCertificate::read(pki_dir).unwrap()
        };
        let young = on_day(300);
        assert!(!young.has_next);
        let old = on_day(310);
        assert!(old.has_next && old.ends_at == young.ends_at);
        let next = fs::read(pki_dir.join(NEXT)).unwrap();

        let renewed = on_day(366);
        assert!(!renewed.has_next && renewed.ends_at > old.ends_at);
        assert_eq!(fs::read(pki_dir.join(CURRENT)).unwrap(), next);
        let certificate = store.read_own_cert().unwrap();
        assert!(
            certificate
                .is_application_uri_valid(APPLICATION_URI)
                .is_ok()
        );
    }
}
