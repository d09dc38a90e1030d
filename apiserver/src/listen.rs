//! Accepting connections, with or without TLS.

use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::Router;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use xce_system::host_name;

/// The limit on open connections. Further connections wait to be accepted.
const MOST_CONNECTIONS: usize = 10_000;
/// The time allowed for a TLS handshake, and for a request's head. It also ends an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const HEAD_BYTES: usize = 64 * 1024;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    /// Starts listening. `tls` names the files of a certificate and its key.
    pub fn bind(address: &str, tls: Option<(PathBuf, PathBuf)>) -> anyhow::Result<Self> {
        let failure = || format!("cannot listen on {address}");
        let addresses = Vec::from_iter(address.to_socket_addrs().with_context(failure)?);
        ensure!(
            tls.is_some() || addresses.iter().all(|address| address.ip().is_loopback()),
            "{address} is not on loopback, so tokens would cross the network in the clear; give \
             --tls-cert and --tls-key"
        );
        let tls = tls.map(|(certificate, key)| acceptor(&certificate, &key)).transpose()?;
        let socket = std::net::TcpListener::bind(&addresses[..]).with_context(failure)?;
        socket.set_nonblocking(true)?;
        // Each page and stream takes a descriptor, and the usual soft limit is 1024.
        let limit = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
        Ok(Self { socket: TcpListener::from_std(socket)?, tls })
    }

    pub fn url(&self) -> std::io::Result<String> {
        let (scheme, bound) =
            (if self.tls.is_some() { "https" } else { "http" }, self.socket.local_addr()?);
        Ok(match bound.ip().is_unspecified() {
            true => format!("{scheme}://{}:{}", host_name(), bound.port()),
            false => format!("{scheme}://{bound}"),
        })
    }

    pub async fn serve(self, router: Router) {
        let permits = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((socket, _)) = self.socket.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let _ = socket.set_nodelay(true);
            let (tls, router) = (self.tls.clone(), router.clone());
            tokio::spawn(async move {
                let _held = permit;
                let Some(tls) = tls else { return serve_connection(socket, router).await };
                if let Ok(Ok(socket)) = tokio::time::timeout(HEAD_TIMEOUT, tls.accept(socket)).await
                {
                    serve_connection(socket, router).await;
                }
            });
        }
    }
}

async fn serve_connection(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(HEAD_BYTES);
    // A connection that fails concerns only its peer.
    let _ = http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router)).await;
}

fn acceptor(certificate: &Path, key: &Path) -> anyhow::Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("cannot read {}", certificate.display()))?;
    let private = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a private key from {}", key.display()))?;
    #[allow(
        deprecated,
        reason = "it is the provider of XCE's other links, and needs no C++ or CMake"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ServerConfig::builder_with_provider(provider.into());
    let config = config
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, private);
    let config = config
        .with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?;
    Ok(Arc::new(config).into())
}
