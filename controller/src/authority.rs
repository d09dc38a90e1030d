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

use crate::state::{CaReplacement, Digest};
use crate::tokens::TokenMint;

/// Keys are P-256, whose handshake costs a tenth of that of rcgen's default, P-384.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
    name: String,
    cluster_id: u128,
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

pub fn new_credential_id(issued_at: Timestamp) -> CredentialId {
    CredentialId { issued_at, random: xce_system::random_id() as u32 }
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        let (name, key) = (format!("XCE cluster {:032x}", xce_system::random_id()), new_key()?);
        Self::load(&ca_params(&name).self_signed(&key)?.pem(), &key.serialize_pem())
    }

    /// Loads the authority from a controller's access file, which holds the CA's key.
    pub fn from_access(access: &AccessFile, path: &Path) -> anyhow::Result<Self> {
        let key = access.ca_key.as_deref().context("it lacks the CA's key");
        let authority = key.and_then(|key| Self::load(&access.ca, key));
        authority.with_context(|| format!("cannot use {}", path.display()))
    }

    /// Loads the first of the `certificates`, with its key.
    pub fn load(certificates: &str, key: &str) -> anyhow::Result<Self> {
        let (later, pem) = x509_parser::pem::parse_x509_pem(certificates.as_bytes())?;
        let certificate = &certificates[..certificates.len() - later.len()];
        let (parsed, key) = (pem.parse_x509()?, KeyPair::from_pem(key)?);
        let subject = parsed.subject();
        let name = subject.iter_common_name().next().context("the CA has no name")?.as_str()?;
        let cluster_id = match subject.iter_organization().next() {
            Some(inherited) => u128::from_str_radix(inherited.as_str()?, 16)?,
            None => u128::from_be_bytes(Digest::of(&key.public_key_raw()).0),
        };
        Ok(Self {
            certificate: certificate.into(),
            issuer: Issuer::from_ca_cert_pem(certificate, key)?,
            name: name.into(),
            cluster_id,
        })
    }

    /// Makes the CA that is to follow this one. It keeps the cluster's name and id.
    pub fn replacement(&self, at: Timestamp) -> anyhow::Result<CaReplacement> {
        let (mut params, key) = (ca_params(&self.name), new_key()?);
        let subject = &mut params.distinguished_name;
        subject.push(DnType::OrganizationName, format!("{:032x}", self.cluster_id));
        subject.push(DnType::OrganizationalUnitName, format!("{:032x}", xce_system::random_id()));
        Ok(CaReplacement {
            at,
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
            cross_certificate: params.signed_by(&key, &self.issuer)?.pem(),
            old_certificate: self.certificate.clone(),
            token_secret: key.serialized_der().into(),
            old_token_secret: self.issuer.key().serialized_der().into(),
        })
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn cluster_id(&self) -> u128 {
        self.cluster_id
    }

    pub fn token_mint(&self) -> TokenMint {
        TokenMint::new(self.issuer.key().serialized_der())
    }

    pub fn has_issued(&self, access: &AccessFile) -> bool {
        access.ca.trim() == self.certificate.trim()
    }

    /// Whether this CA's own key has signed a certificate. The issuer's name would not tell, since
    /// whoever has an old CA's key can make a CA of any name below that one.
    pub fn has_signed(&self, certificate: &[u8]) -> bool {
        use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
        let Ok((_, parsed)) = X509Certificate::from_der(certificate) else { return false };
        let key =
            UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, self.issuer.key().public_key_raw());
        key.verify(parsed.tbs_certificate.as_ref(), &parsed.signature_value.data).is_ok()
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
