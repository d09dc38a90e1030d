//! The options that every `xcectl` command takes.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use xce_model::units::{LONGEST_DURATION, Span};
use xceclient::{Client, Settings};

#[derive(Args)]
#[command(next_help_heading = "Global options", next_display_order = 1000)]
pub struct GlobalOptions {
    /// The cluster's access file [default: $XCE_ACCESS, ~/.config/xce/access, /etc/xce/access]
    #[arg(long, global = true, value_name = "FILE")]
    pub access: Option<PathBuf>,
    /// How long to keep trying while no controller answers [default: 30s once connected]
    #[arg(long, global = true, value_name = "TIME")]
    connect_timeout: Option<Span>,
    /// Prints results as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl GlobalOptions {
    pub fn client(&self) -> xceclient::Result<Client> {
        self.client_with(None)
    }

    /// A client that, inside a job, waits out any absence of the controller, since giving up would
    /// fail the job.
    pub fn patient_client(&self) -> xceclient::Result<Client> {
        self.client_with(xceclient::calling_job().is_ok().then_some(LONGEST_DURATION))
    }

    fn client_with(&self, default_timeout: Option<Duration>) -> xceclient::Result<Client> {
        let connect_timeout = self.connect_timeout.map(|span| span.0).or(default_timeout);
        Client::new(Settings {
            access: self.access.clone(),
            connect_timeout,
            ..Settings::default()
        })
    }
}
