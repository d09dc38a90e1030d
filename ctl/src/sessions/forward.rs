//! `xcectl forward`: a local port that reaches a port on a job's host.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples, format, print, status, tunnel};
use xce_model::JobRef;
use xce_model::job::Words;
use xce_model::json::Value;
use xce_protocol::message::Session;
use xce_system::sockets;
use xceclient::{Client, Error, TaskSpec};

/// Accepting fails again at once for as long as descriptors are short.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = examples!("forward 12 8888", "forward 12 6006 --host node7 --local-port 16006"))]
pub struct Forward {
    /// A running job of yours
    id: JobRef,
    /// The port on which the job listens
    port: NonZeroU16,
    /// One of the job's hosts [default: its first]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on here, or 0 for any [default: the same, or any if that is taken]
    #[arg(long, value_name = "PORT")]
    local_port: Option<u16>,
}

struct Destination {
    client: Client,
    job: JobRef,
    session: TaskSpec,
}

impl Forward {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let (client, job, port) = (global.client()?, self.id, self.port.get());
        super::check_running(&client, job)?;
        // A session that does nothing shows now whether the job is this user's, and has that host.
        let trial = TaskSpec {
            command: Words::new(["true"])?,
            ..TaskSpec::session(Session::Command, self.host.clone())
        };
        let host = client.run_tasks(job, &trial)?.host_of(0).unwrap_or_default().to_owned();

        let listener = self.listen()?;
        let local = listener.local_addr()?;
        match global.json {
            true => print::line(Value::from_iter([("address", local.to_string())])),
            false => print::line(format_args!(
                "http://{local} reaches port {port} of job {job} on {host}"
            )),
        }?;
        let session = TaskSpec::session(Session::Port(port), self.host);
        let destination = Arc::new(Destination { client: client.clone(), job, session });
        std::thread::Builder::new().spawn(move || accept(&listener, &destination))?;
        loop {
            match client.ended(job).wait() {
                Err(Error::Unreachable(_)) => continue,
                ended => print::note(format::ending(&ended?)),
            }
            return Ok(status::SUCCESS);
        }
    }

    fn listen(&self) -> anyhow::Result<TcpListener> {
        let port = self.local_port.unwrap_or(self.port.get());
        let is_unavailable =
            |kind| matches!(kind, ErrorKind::AddrInUse | ErrorKind::PermissionDenied);
        match TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
            Err(error) if self.local_port.is_none() && is_unavailable(error.kind()) => {
                Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)
            }
            bound => bound.with_context(|| format!("cannot listen on port {port}")),
        }
    }
}

fn accept(listener: &TcpListener, destination: &Arc<Destination>) {
    for connection in listener.incoming() {
        let destination = destination.clone();
        let started = connection.and_then(|connection| {
            std::thread::Builder::new().spawn(move || {
                if let Err(error) = destination.serve(&connection) {
                    print::note(format_args!("{error:#}"));
                }
            })
        });
        if let Err(error) = started {
            print::note(format_args!("cannot take a connection: {error}"));
            std::thread::sleep(PAUSE_AFTER_FAILURE);
        }
    }
}

impl Destination {
    fn serve(&self, connection: &TcpStream) -> anyhow::Result<()> {
        // On a login host, every user can reach the loopback address.
        ensure!(
            sockets::has_own_peer(connection)?,
            "refused a connection that no process of yours holds"
        );
        connection.set_nodelay(true)?;
        let session = self.client.run_tasks(self.job, &self.session)?;
        tunnel::relay(session, connection.as_fd(), connection.as_fd())
    }
}
