//! The cluster's certificate authority.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use x509_parser::prelude::{FromDer, X509Certificate};
use xce_model::Timestamp;
use xce_model::identity::{CredentialId, Role};
use xce_protocol::net::{AccessFile, Credential, Identity, Validity, tls};

use crate::state::Digest;
use crate::tokens::TokenMint;

/// Keys are P-256, whose handshake costs a tenth of that of rcgen's default, P-384.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

pub fn new_credential_id(issued_at: Timestamp) -> CredentialId {
    CredentialId { issued_at, random: xce_system::random_id() as u32 }
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        let mut params = CertificateParams::default();
        let name = format!("XCE cluster {:032x}", xce_system::random_id());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = new_key()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
    }

    /// Loads the authority from a controller's access file, which holds the CA's key.
    pub fn from_access(access: &AccessFile, path: &Path) -> anyhow::Result<Self> {
        let load = || {
            let key =
                KeyPair::from_pem(access.ca_key.as_deref().context("it lacks the CA's key")?)?;
            anyhow::Ok(Issuer::from_ca_cert_pem(&access.ca, key)?)
        };
        let issuer = load().with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { certificate: access.ca.clone(), issuer })
    }

    pub fn cluster_id(&self) -> u128 {
        u128::from_be_bytes(Digest::of(&self.issuer.key().public_key_raw()).0)
    }

    pub fn token_mint(&self) -> TokenMint {
        TokenMint::new(self.issuer.key().serialized_der())
    }

    pub fn has_issued(&self, access: &AccessFile) -> bool {
        access.ca == self.certificate
    }

    /// Issues a credential that never expires.
    pub fn issue(
        &self,
        identity: &Identity,
        controllers: Vec<String>,
    ) -> anyhow::Result<AccessFile> {
        let (id, identity) = (new_credential_id(Timestamp::now()), identity.clone());
        self.grant(
            &Credential { id, identity, life: Validity::Endless, issuers: Vec::new() },
            controllers,
        )
    }

    pub fn grant(
        &self,
        credential: &Credential,
        controllers: Vec<String>,
    ) -> anyhow::Result<AccessFile> {
        let (key, is_controller) = (new_key()?, credential.identity.role == Role::Controller);
        Ok(AccessFile {
            version: AccessFile::VERSION,
            controllers,
            ca: self.certificate.clone(),
            certificate: self.certify(credential, &key)?,
            key: key.serialize_pem(),
            ca_key: is_controller.then(|| self.issuer.key().serialize_pem()),
            candidacy: None,
        })
    }

    /// Certifies again the key of an `old` certificate, which the caller must have verified. No
    /// private key has to travel.
    pub fn renew(&self, credential: &Credential, old: &[u8]) -> anyhow::Result<String> {
        let (_, old) = X509Certificate::from_der(old)?;
        self.certify(credential, &SubjectPublicKeyInfo::from_der(old.public_key().raw)?)
    }

    /// The certificate is valid from long ago, so that a peer whose clock is behind still accepts
    /// it.
    fn certify(&self, credential: &Credential, key: &impl PublicKeyData) -> anyhow::Result<String> {
        let is_controller = credential.identity.role == Role::Controller;
        let mut params = CertificateParams::new(Vec::from_iter(
            is_controller.then(|| tls::CONTROLLER_NAME.into()),
        ))?;
        params.distinguished_name = DistinguishedName::new();
        for (kind, value) in credential.subject() {
            params.distinguished_name.push(DnType::from_oid(kind), value);
        }
        if let Some(end) = credential.life.end() {
            params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_micros(end.0);
        }
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params
            .extended_key_usages
            .extend(is_controller.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_survives_its_certificate() {
        let authority = Authority::generate().unwrap();
        let admin = Identity { admin: true, ..Identity::of_user("zoë") };
        let bound =
            Identity { user: Some("ann".into()), login: true, ..Identity::of_role(Role::Worker) };
        let end = Timestamp(2_000_000_000_000_000);
        for (identity, life) in [
            (admin, Validity::Renewed(end)),
            (bound, Validity::Fixed(end)),
            (Identity::of_role(Role::Job), Validity::Endless),
        ] {
            let credential = Credential {
                id: new_credential_id(Timestamp::now()),
                identity,
                life,
                issuers: Vec::new(),
            };
            let access = authority.grant(&credential, Vec::new()).unwrap();
            assert_eq!((access.credential(), access.ca_key), (Ok(credential), None));
        }
    }
}
