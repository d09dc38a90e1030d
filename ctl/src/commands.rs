//! The list of commands, and the dispatch to them.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use xce_cli::{Columns, CommandResult, GlobalOptions, examples};
use xce_protocol::message::{JobVerb, RELEASE};

use crate::control::{self, Targets};
use crate::{
    access, backup, cluster, controllers, events, hosts, jobs, logs, members, queues, replay, run,
    sessions, shared_resources, show, submit, tasks, wait,
};

/// Runs jobs on an XCE cluster, and looks after the cluster.
#[derive(Parser)]
#[command(name = "xcectl", version = RELEASE, max_term_width = 100, after_help = examples!(
    "run -- hostname",
    "submit -a 1-100 -m 2G job.sh",
    "jobs",
    "why 12",
    "logs -f 12_7",
))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    global: GlobalOptions,
}

// Each command also has a place in `help.rs`. The subcommands are built lazily, since building
// every one's options would cost each call a millisecond.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Submits a command or a script, and prints the job's id
    Submit(submit::Submit),
    /// Runs a command on the cluster as if it ran here, and exits with its code
    Run(run::RunCommand),
    /// Submits a new job like an ended one, with changes
    Resubmit(crate::resubmit::Resubmit),
    /// Lists the live jobs, and those that have just ended
    Jobs(jobs::Jobs),
    /// Shows one job in full, with what each attempt used
    Show(show::Show),
    /// Says why a job waits, or why it ended
    Why(show::Why),
    /// Prints a job's output, from whichever host has it
    Logs(logs::Logs),
    /// Prints what a function task returned; exits 0 only if it is done
    Results(crate::results::Results),
    /// Waits for jobs to end; exits 0 if all are done, 1 if any is not, 124 on timeout
    Wait(wait::Wait),
    /// Ends jobs: TERM, then KILL after the grace period
    #[command(after_help = examples!("cancel 12 13_4", "cancel --name sweep", "cancel --all"))]
    Cancel(Targets),
    /// Keeps pending jobs from starting
    #[command(after_help = examples!("hold 12", "hold --state pending --queue long"))]
    Hold(Targets),
    /// Lets held jobs start
    #[command(after_help = examples!("release 12", "release --state held"))]
    Release(Targets),
    /// Stops running jobs in place; the time does not count against their limit
    #[command(after_help = examples!("suspend 12", "suspend --state running --name sweep"))]
    Suspend(Targets),
    /// Lets suspended jobs go on
    #[command(after_help = examples!("resume 12", "resume --state suspended"))]
    Resume(Targets),
    /// Runs jobs again from the start, whether they are running or have ended
    #[command(after_help = examples!("requeue 12", "requeue 12 --state failed"))]
    Requeue(Targets),
    /// Asks jobs to write a checkpoint, by sending them their --checkpoint-signal
    Checkpoint(control::Checkpoint),
    /// Sends a signal to running jobs
    Signal(control::SendSignal),
    /// Changes jobs' options
    Update(control::Update),
    /// Changes how many members an elastic job has
    Resize(members::ResizeCommand),
    /// Prints a running job's hosts as HOST:SLOTS lines
    Members(members::Members),
    /// Starts tasks on a running job's hosts, and exits with their worst code
    Tasks(tasks::TasksCommand),
    /// Opens a terminal inside a running job, or runs a command there
    Shell(sessions::shell::Shell),
    /// Holds an allocation for a local shell, from which to start tasks
    Alloc(sessions::alloc::Alloc),
    /// Listens on a local port that reaches a job's, for Jupyter or TensorBoard
    Forward(sessions::forward::Forward),
    /// Prints the lines that make `ssh ID.xce` enter a job
    SshConfig(sessions::ssh::SshConfig),
    /// Carries one of OpenSSH's connections to a job
    #[command(hide = true)]
    SshProxy(sessions::ssh::SshProxy),
    /// Inside a job, runs a shell command on one of its hosts, as MPI's launchers do
    Rsh(tasks::Rsh),
    #[command(subcommand)]
    Flow(xce_flow::FlowCommand),
    /// Lists the hosts
    #[command(after_help = examples!("hosts", "hosts n[1-4] @gpu -o name,state,detail", "hosts --json"))]
    Hosts(hosts::HostListing),
    #[command(subcommand)]
    Host(hosts::HostCommand),
    /// Lists the accounts, with their shares, their use and their limits
    #[command(after_help = examples!("accounts", "accounts --json"))]
    Accounts(Columns),
    /// Lists the GPUs, with their jobs and how busy they are
    #[command(after_help = examples!("gpus", "gpus --json"))]
    Gpus(hosts::HostListing),
    /// Lists the times for which hosts are set aside
    #[command(after_help = examples!("reservations"))]
    Reservations(Columns),
    /// Lists the queues
    #[command(after_help = examples!("queues", "queues --json"))]
    Queues(Columns),
    #[command(subcommand)]
    Queue(queues::QueueCommand),
    /// Lists the resources that hosts share, such as licences
    #[command(after_help = examples!("resources"))]
    Resources(Columns),
    #[command(subcommand)]
    Resource(shared_resources::ResourceCommand),
    /// Shows the cluster as a whole
    #[command(after_help = examples!("cluster", "cluster --json"))]
    Cluster,
    #[command(subcommand)]
    Controller(controllers::ControllerCommand),
    /// Saves the cluster's state, history and keys in one file, while it runs
    Backup(backup::Backup),
    /// Prints what has happened recently, an event to a line
    Events(events::EventsCommand),
    /// Shows the cluster live, in the terminal
    Top(crate::top::Top),
    /// Prints a link that signs you in to the web page
    Web(crate::web::Web),
    /// Sums up CPU and GPU hours and efficiency over a period
    Usage(crate::usage::Usage),
    /// Makes the controller apply its settings file again; a bad file changes nothing
    #[command(after_help = examples!("reload"))]
    Reload,
    #[command(subcommand)]
    Access(access::AccessCommand),
    /// Gets you an access file, on a host of the cluster
    Login(crate::login::Login),
    /// Checks your access and the cluster's health, and says what to do; exits 1 on an error
    #[command(after_help = examples!("doctor", "doctor --access worker.access --json"))]
    Doctor,
    /// Stops the controllers and their local workers; running jobs go on
    #[command(after_help = examples!("shutdown"))]
    Shutdown,
    /// Puts look-alikes of Slurm's commands in a folder
    Compat(xce_slurm::Compat),
    /// Replays a recorded workload through the scheduler, without a cluster
    Replay(replay::ReplayCommand),
}

/// The commands that scripts call in loops. Building all the others would cost each call 0.4 ms.
#[derive(Parser)]
struct Shortcut {
    #[command(subcommand)]
    command: Frequent,
    #[command(flatten)]
    global: GlobalOptions,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Frequent {
    Submit(submit::Submit),
    Run(run::RunCommand),
}

impl Cli {
    pub fn read(words: &[OsString]) -> Result<Self, clap::Error> {
        let is_frequent =
            words.get(1).and_then(|it| it.to_str()).is_some_and(Frequent::has_subcommand);
        // Help and usage errors come from the full parser, so that they list every command.
        let Some(Ok(Shortcut { command, global })) =
            is_frequent.then(|| Shortcut::try_parse_from(words))
        else {
            return Self::read_any(words);
        };
        let command = match command {
            Frequent::Submit(command) => Command::Submit(command),
            Frequent::Run(command) => Command::Run(command),
        };
        Ok(Self { command, global })
    }

    /// Grouping the help builds every command, so it is left until help has been asked for.
    fn read_any(words: &[OsString]) -> Result<Self, clap::Error> {
        Self::try_parse_from(words).map_err(|error| match error.kind() {
            ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
                let program = crate::help::grouped(Self::command());
                program.try_get_matches_from(words).err().unwrap_or(error)
            }
            _ => error,
        })
    }

    pub fn execute(self) -> CommandResult {
        let global = &self.global;
        match self.command {
            Command::Submit(command) => command.execute(global),
            Command::Run(command) => command.execute(global),
            Command::Resubmit(command) => command.execute(global),
            Command::Jobs(command) => command.execute(global),
            Command::Show(command) => command.execute(global),
            Command::Why(command) => command.execute(global),
            Command::Logs(command) => command.execute(global),
            Command::Results(command) => command.execute(global),
            Command::Flow(command) => command.execute(global),
            Command::Wait(command) => command.execute(global),
            Command::Cancel(targets) => targets.apply(JobVerb::Cancel, global),
            Command::Hold(targets) => targets.apply(JobVerb::Hold, global),
            Command::Release(targets) => targets.apply(JobVerb::Release, global),
            Command::Suspend(targets) => targets.apply(JobVerb::Suspend, global),
            Command::Resume(targets) => targets.apply(JobVerb::Resume, global),
            Command::Requeue(targets) => targets.apply(JobVerb::Requeue, global),
            Command::Checkpoint(command) => command.execute(global),
            Command::Signal(command) => command.execute(global),
            Command::Update(command) => command.execute(global),
            Command::Resize(command) => command.execute(global),
            Command::Members(command) => command.execute(global),
            Command::Tasks(command) => command.execute(global),
            Command::Rsh(command) => command.execute(global),
            Command::Shell(command) => command.execute(global),
            Command::Alloc(command) => command.execute(global),
            Command::Forward(command) => command.execute(global),
            Command::SshConfig(command) => command.execute(global),
            Command::SshProxy(command) => command.execute(global),
            Command::Hosts(listing) => hosts::list(&listing, global),
            Command::Host(command) => command.execute(global),
            Command::Accounts(columns) => crate::accounts::list(&columns, global),
            Command::Gpus(listing) => crate::gpus::list(&listing, global),
            Command::Reservations(columns) => hosts::list_reservations(&columns, global),
            Command::Queues(columns) => queues::list(&columns, global),
            Command::Queue(command) => command.execute(global),
            Command::Resources(columns) => shared_resources::list(&columns, global),
            Command::Resource(command) => command.execute(global),
            Command::Cluster => cluster::show(global),
            Command::Controller(command) => command.execute(global),
            Command::Backup(command) => command.execute(global),
            Command::Events(command) => command.execute(global),
            Command::Top(command) => command.execute(global),
            Command::Web(command) => command.execute(global),
            Command::Usage(command) => command.execute(global),
            Command::Reload => cluster::reload(global),
            Command::Access(command) => command.execute(global),
            Command::Login(command) => command.execute(),
            Command::Doctor => crate::doctor::run(global),
            Command::Shutdown => cluster::shutdown(global),
            Command::Compat(command) => command.execute(),
            Command::Replay(command) => command.execute(global),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let mut root = Cli::command();
        root.build();
        let mut commands = vec![&root];
        while let Some(command) = commands.pop() {
            commands.extend(command.get_subcommands().filter(|sub| sub.get_name() != "help"));
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.starts_with("Examples:\n"), "{}", command.get_name());
            for example in help.lines().skip(1) {
                let parsed = Cli::try_parse_from(shlex::split(example).unwrap());
                assert_eq!(parsed.err().map(|error| error.to_string()), None, "{example}");
            }
        }
    }
}
