//! A member's issuing key and its own certificate, which change together while it runs.

use std::path::{Path, PathBuf};

use fabric_schemas::time::FacilityTime;
use fabric_trust::spare::{load_key, mend_key, spare_folder};
use fabric_trust::{Authority, Identity, TrustError};
use parking_lot::{Mutex, RwLock};

use crate::ControlError;

pub struct Keys {
    pub identity: Identity,
    folder: PathBuf,
    authority: RwLock<Authority>,
    /// Held while the key's files are written, so that a repair cannot put a replaced key back.
    writing: Mutex<()>,
    renewing: Mutex<()>,
}

pub fn load_authority(folder: &Path) -> Result<Authority, ControlError> {
    let authority = load_key(folder, Authority::load)?;
    authority.ok_or_else(|| ControlError::LostIdentity(folder.to_owned()))
}

impl Keys {
    pub fn load(folder: &Path, identity: Identity) -> Result<Self, ControlError> {
        let authority = load_authority(folder)?;
        if authority.fingerprint() != identity.ca().fingerprint() {
            return Err(ControlError::LostIdentity(folder.to_owned()));
        }
        Ok(Self {
            identity,
            folder: folder.to_owned(),
            authority: RwLock::new(authority),
            writing: Mutex::default(),
            renewing: Mutex::default(),
        })
    }

    /// The present issuing key. Its certificates pass on the revocation that this member knows of,
    /// as far as this key may make it.
    pub fn authority(&self) -> Authority {
        let authority = self.authority.read().clone();
        let known = self.identity.revoked_before().min(authority.generation());
        authority.revoking_before(known.max(self.identity.certificate().revoked_before))
    }

    /// Renews this member's own certificate, which needs no quorum. False if it needs none.
    pub fn renew(&self, now: FacilityTime) -> Result<bool, TrustError> {
        let _in_turn = self.renewing.lock();
        self.identity.renew(&self.authority(), now)
    }

    /// Overwrites both copies of the key, unless this member has a later one. It blocks.
    pub fn replace(&self, new: Authority) -> Result<(), TrustError> {
        let _in_turn = self.writing.lock();
        let held = self.authority.read().clone();
        if new.generation() <= held.generation() && new.certificate_pem() != held.certificate_pem()
        {
            let cause = "another rotation has brought a later issuing key";
            return Err(TrustError::certificate(cause));
        }
        new.save(&self.folder)?;
        let spare = new.save(&spare_folder(&self.folder));
        *self.authority.write() = new;
        spare
    }

    /// Writes both copies of the keys again, unless they are there and equal. It blocks.
    pub fn mend(&self) -> Result<(), TrustError> {
        let _in_turn = self.writing.lock();
        let authority = self.authority();
        let save = |to: &Path| authority.save(to);
        mend_key(&self.folder, &[Authority::FILE], Authority::load, save)?;
        self.identity.mend_files(&self.folder)
    }
}
