//! The command line of `xced`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  xced                                  Run a controller and a local worker, with the defaults
  xced -c conf/controller.conf          The same, from a file
  xced -c controller.conf --check       Only check the file
  xced -- xcectl run -- hostname        Run one command on a throw-away cluster
  xced init -c three.conf --out keys    Make the access files of a replicated cluster
  xced -c three.conf --access keys/c1.access --state-dir c1
                                        Run one of its controllers";

/// The XCE controller. It runs in the foreground; stopping it leaves running jobs alone.
#[derive(Parser)]
#[command(name = "xced", version, after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
#[command(subcommand_value_name = "TASK", subcommand_help_heading = "Tasks")]
pub struct Arguments {
    #[command(subcommand)]
    pub task: Option<Task>,
    #[command(flatten)]
    pub paths: Paths,
    /// Which controller of a replicated cluster this is, from `xced init` or `xcectl controller add`
    #[arg(long, value_name = "FILE")]
    pub access: Option<PathBuf>,
    /// Check the settings, and exit
    #[arg(long, requires = "config", conflicts_with = "command")]
    pub check: bool,
    /// Run this with XCE_ACCESS set, then stop the cluster and its jobs, and exit with its code
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Paths {
    /// The settings, in TOML
    #[arg(short, long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the log, the history and the credentials are kept [default: ~/.local/state/xce]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Task {
    /// Writes NAME.access for each [[candidate]] of a new cluster, and admin.access
    Init {
        /// The settings, in TOML
        #[arg(short, long, value_name = "FILE")]
        config: PathBuf,
        /// The folder for the access files
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Fills an empty state folder from a file of `xcectl backup`, as a cluster of one controller
    Restore {
        #[arg(value_name = "BACKUP")]
        backup: PathBuf,
        /// The controller whose name and address it takes [default: the one that made the backup]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        new_epoch: NewEpoch,
    },
    /// Makes a stopped controller the only one, when too many others are lost for good
    Recover {
        #[command(flatten)]
        new_epoch: NewEpoch,
        /// Leaves out this entry of the log and all later ones; see `xced replay`
        #[arg(long, value_name = "ENTRY")]
        discard_from: Option<u64>,
    },
    /// Lists and applies a stopped controller's log, to find an entry that makes it crash
    Replay(Paths),
}

#[derive(Args)]
pub struct NewEpoch {
    #[command(flatten)]
    pub paths: Paths,
    /// Leaves this many job ids unused, for the jobs that this state has missed
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    pub skip_ids: u32,
}
