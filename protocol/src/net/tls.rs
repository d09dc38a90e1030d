//! Mutual TLS 1.3, with the cluster's own CA as the only trust.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

pub use rustls::ClientConfig;

use super::AccessFile;
use xce_model::{Invalid, invalid};

/// The name in every controller's certificate and in no other, so addresses can change freely.
pub const CONTROLLER_NAME: &str = "controller.xce.internal";

pub fn client_config(access: &AccessFile) -> Result<Arc<ClientConfig>, Invalid> {
    let (roots, chain, key) = credentials(access)?;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| builder.with_root_certificates(roots).with_client_auth_cert(chain, key))
        .map_err(unusable)?;
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

pub fn server_config(access: &AccessFile) -> Result<Arc<ServerConfig>, Invalid> {
    let (roots, chain, key) = credentials(access)?;
    let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider());
    let verifier = verifier.build().map_err(unusable)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| {
            builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
        })
        .map_err(unusable)?;
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with only a C compiler"
)]
pub(super) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    // valgrind takes the tags of ring's AES-GCM for uninitialised memory, and would report errors
    // in every C program that uses the client.
    let preferred = rustls::CipherSuite::TLS13_CHACHA20_POLY1305_SHA256;
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != preferred);
    // If it is offered more groups, a rustls server asks for P-384, which costs a round trip and
    // two milliseconds.
    provider.kx_groups.retain(|group| group.name() == rustls::NamedGroup::X25519);
    Arc::new(provider)
}

type Credentials = (RootCertStore, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

fn credentials(access: &AccessFile) -> Result<Credentials, Invalid> {
    let mut roots = RootCertStore::empty();
    for ca in certificates(&access.ca)? {
        roots.add(ca).map_err(unusable)?;
    }
    let key = PrivateKeyDer::from_pem_slice(access.key.as_bytes()).map_err(unusable)?;
    Ok((roots, certificates(&access.certificate)?, key))
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    Some(all.map_err(unusable)?)
        .filter(|all| !all.is_empty())
        .ok_or_else(|| unusable("one is missing"))
}

fn unusable(cause: impl std::fmt::Display) -> Invalid {
    invalid!("the access file's certificates or key are damaged: {cause}")
}
