//! The XCE API server, `xce-apiserver`: REST, streams of events, metrics and the web page.
//!
//! The server keeps no state that matters, and decides nobody's rights: each request goes on to the
//! controller with its user's token. What many streams share is fetched once, by [`events`] and
//! [`overview`].

mod auth;
mod blocking;
mod checked_request;
mod events;
mod field;
mod listen;
mod metrics;
mod openapi;
mod overview;
mod page;
mod problem;
mod response;
mod route;
mod router;
mod server;
mod stream;
mod v1;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use xce_model::identity::Role;
use xce_model::units::LONGEST_DURATION;
use xce_protocol::message::RELEASE;
use xceclient::{Client, Settings};

use crate::listen::Listener;
use crate::server::Server;

const MOST_THREADS: usize = 4;
const JOIN_RETRY: Duration = Duration::from_secs(1);

/// Serves an XCE cluster's REST API, metrics and web page.
#[derive(Parser)]
#[command(name = "xce-apiserver", version = RELEASE, max_term_width = 100)]
struct Arguments {
    /// An access file from `xcectl access issue --role apiserver`
    #[arg(long, value_name = "FILE")]
    access: PathBuf,
    /// Where to listen; anywhere but on loopback it needs TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7480")]
    listen: String,
    /// The certificate chain to serve HTTPS with, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How users reach it, for the links of `xcectl web` [default: from --listen]
    #[arg(long)]
    url: Option<String>,
}

/// The command line's definition, from which the man page and the completions are made.
pub fn command() -> clap::Command {
    <Arguments as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    logger.with_max_level(tracing::Level::INFO).with_target(false).init();
    let Err(error) = run(arguments);
    eprintln!("xce-apiserver: {}", xce_model::text::printable(format!("{error:#}")));
    ExitCode::FAILURE
}

fn run(arguments: Arguments) -> anyhow::Result<std::convert::Infallible> {
    let Arguments { access, listen, tls_cert, tls_key, url } = arguments;
    let is_web = |url: &String| url.starts_with("http://") || url.starts_with("https://");
    ensure!(url.iter().all(is_web), "the URL must start with http:// or https://");
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(threads).enable_all().build()?;
    let _inside = runtime.enter();

    let listener = Listener::bind(&listen, tls_cert.zip(tls_key))?;
    let url = url.map_or_else(|| listener.url(), |url| Ok(url.trim_end_matches('/').into()))?;
    let settings = Settings {
        access: Some(access.clone()),
        connect_timeout: Some(LONGEST_DURATION),
        ..Settings::default()
    };
    let member = Client::new(settings)?;
    let server = Server::start(&access).context("cannot connect")?;
    runtime.spawn(listener.serve(router::router(server)));
    tracing::info!("listening on {url}, and waiting for the controller");
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let role = member.greeting().wait()?.role;
    ensure!(
        role == Role::Apiserver,
        "{} is of the {role} role; `xcectl access issue --role apiserver` makes the right file",
        access.display()
    );

    loop {
        let joining = member.serve_api(url.clone());
        // The controller handles a connection's requests in order, so the join is done once this
        // query is answered.
        if member.apiservers().wait().is_ok_and(|urls| urls.contains(&url)) {
            tracing::info!("ready on {url}; `xcectl web` prints a link that signs you in");
        }
        match joining.wait() {
            Err(xceclient::Error::Protocol(_) | xceclient::Error::Unreachable(_)) | Ok(()) => {
                std::thread::sleep(JOIN_RETRY);
            }
            Err(refusal) => return Err(refusal.into()),
        }
    }
}
