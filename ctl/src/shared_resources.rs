//! `xcectl resources` and `xcectl resource`.

use clap::Subcommand;
use xce_cli::format::joined;
use xce_cli::{Columns, CommandResult, GlobalOptions, examples, status};

pub fn list(columns: &Columns, global: &GlobalOptions) -> CommandResult {
    let headings = ["NAME", "HOST GROUP", "COUNT", "USED", "HELD BY"];
    columns.list(global, &global.client()?.resources().wait()?, headings, |resource| {
        [
            resource.conf.name.clone(),
            resource.conf.host_group.clone().unwrap_or_default(),
            resource.conf.count.to_string(),
            resource.used.to_string(),
            joined(&resource.holders, ","),
        ]
    })
}

/// Changes a shared resource
#[derive(Subcommand)]
#[command(after_help = examples!("resource set matlab 5"))]
pub enum ResourceCommand {
    /// Sets its count, which holds until its count in the settings file changes
    #[command(after_help = examples!("resource set matlab 5", "resource set scratch 2 --host-group east"))]
    Set {
        /// The resource
        name: String,
        /// How many there are; jobs that hold more than that go on
        #[arg(value_name = "N")]
        count: u64,
        /// The host group that this count is for
        #[arg(long, value_name = "GROUP")]
        host_group: Option<String>,
    },
}

impl ResourceCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let Self::Set { name, count, host_group } = self;
        global.client()?.set_resource(name, host_group, count).wait()?;
        Ok(status::SUCCESS)
    }
}
