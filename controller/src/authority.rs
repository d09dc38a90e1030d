//! The cluster's certificate authority, and the identities that its certificates carry.

use std::path::Path;

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use x509_parser::prelude::{FromDer, X509Certificate};
use xce_protocol::message::Role;
use xce_protocol::net::{AccessFile, tls};

use crate::state::Digest;
use crate::tokens::TokenMint;

/// Attribute types of a certificate's subject.
const NAME: &[u64] = &[2, 5, 4, 3];
const ROLE: &[u64] = &[2, 5, 4, 11];
const TITLE: &[u64] = &[2, 5, 4, 12];
const USER: &[u64] = &[0, 9, 2342, 19_200_300, 100, 1, 1];
const ADMIN_TITLE: &str = "admin";

/// Who a certificate's holder is. Its subject has the role as OU, the name as CN, the title
/// `admin`, and the bound user as UID.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub role: Role,
    /// A client's Unix user, or the one name that a worker may take.
    pub name: Option<String>,
    pub admin: bool,
    /// The only user whose jobs a worker may be given.
    pub user: Option<String>,
}

impl Identity {
    pub fn of_role(role: Role) -> Self {
        Self { role, name: None, admin: false, user: None }
    }

    /// The certificate must already have been verified.
    pub fn read(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let attribute = |wanted: &[u64]| {
            let mut attributes = certificate.subject().iter_attributes();
            let found = attributes
                .find(|a| a.attr_type().iter().is_some_and(|arcs| arcs.eq(wanted.iter().copied())));
            found?.as_str().ok().map(String::from)
        };
        Some(Self {
            role: attribute(ROLE)?.parse().ok()?,
            name: attribute(NAME),
            admin: attribute(TITLE).is_some_and(|title| title == ADMIN_TITLE),
            user: attribute(USER),
        })
    }

    fn subject(&self) -> DistinguishedName {
        let title = self.admin.then_some(ADMIN_TITLE);
        let attributes = [
            (ROLE, Some(self.role.name())),
            (NAME, self.name.as_deref()),
            (TITLE, title),
            (USER, self.user.as_deref()),
        ];
        let mut subject = DistinguishedName::new();
        for (kind, value) in attributes {
            value.inspect(|value| subject.push(DnType::from_oid(kind), *value));
        }
        subject
    }
}

/// P-256, whose handshake costs a tenth of that of rcgen's default, P-384.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        let mut params = CertificateParams::default();
        let name = format!("XCE cluster {:032x}", xce_protocol::system::random_id());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = new_key()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
    }

    /// From a controller's access file, which holds the CA's key.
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

    pub fn issue(
        &self,
        identity: &Identity,
        controllers: Vec<String>,
    ) -> anyhow::Result<AccessFile> {
        let is_controller = identity.role == Role::Controller;
        let mut params = CertificateParams::new(Vec::from_iter(
            is_controller.then(|| tls::CONTROLLER_NAME.into()),
        ))?;
        params.distinguished_name = identity.subject();
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params
            .extended_key_usages
            .extend(is_controller.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        let key = new_key()?;
        Ok(AccessFile {
            version: AccessFile::VERSION,
            controllers,
            ca: self.certificate.clone(),
            certificate: params.signed_by(&key, &self.issuer)?.pem(),
            key: key.serialize_pem(),
            ca_key: is_controller.then(|| self.issuer.key().serialize_pem()),
            candidacy: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_survives_its_certificate() {
        let authority = Authority::generate().unwrap();
        let admin =
            Identity { name: Some("zoë".into()), admin: true, ..Identity::of_role(Role::Client) };
        let bound = Identity { user: Some("ann".into()), ..Identity::of_role(Role::Worker) };
        for identity in [admin, bound, Identity::of_role(Role::Job)] {
            let access = authority.issue(&identity, Vec::new()).unwrap();
            let (_, pem) = x509_parser::pem::parse_x509_pem(access.certificate.as_bytes()).unwrap();
            assert_eq!(Identity::read(&pem.contents), Some(identity));
            assert_eq!(access.ca_key, None);
        }
    }
}
