//! `xcectl controller`, which changes the cluster's list of controllers.

use clap::Subcommand;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::cluster::Candidate;
use xce_model::identity::Role;
use xce_protocol::message::{Access, ControllerControl};

use crate::access;

/// Adds or removes a controller, or hands it the lead
#[derive(Subcommand)]
#[command(after_help = examples!("controller add c2 head2:7460 -o c2.access", "controller lead c2"))]
pub enum ControllerCommand {
    /// Adds a controller, and writes the access file to start it with; it votes once it has caught up
    #[command(after_help = examples!("controller add c2 head2:7460 -o c2.access"))]
    Add {
        name: String,
        /// Where it will listen
        #[arg(value_name = "HOST:PORT")]
        address: String,
        #[command(flatten)]
        destination: access::AccessFileTarget,
    },
    /// Takes a controller out of the cluster, on which it exits
    #[command(after_help = examples!("controller remove c2"))]
    Remove { name: String },
    /// Makes a controller the leader
    #[command(after_help = examples!("controller lead c2"))]
    Lead { name: String },
}

impl ControllerCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let client = global.client()?;
        let control = |control| client.control_controllers(control).wait();
        match self {
            Self::Remove { name } => control(ControllerControl::Remove { name })?,
            Self::Lead { name } => control(ControllerControl::Lead { name })?,
            Self::Add { name, address, destination } => {
                let candidate = Candidate::at(&name, &address)?;
                let mut known = client.cluster().wait()?.candidates.into_iter();
                anyhow::ensure!(
                    !known.any(|it| it.name == name && it.version.is_some()),
                    "{name} is a controller already; to replace it, remove it first"
                );
                destination.save(|| {
                    control(ControllerControl::Add(candidate))?;
                    let (role, name) = (Role::Controller, Some(name.clone()));
                    client
                        .issue_access(Access::Issue {
                            role,
                            name,
                            admin: false,
                            user: None,
                            login: false,
                            life: None,
                        })
                        .wait()
                })?;
                print::note(format_args!(
                    "{name} is added; start it on its machine with `xced --access FILE --state-dir \
                     DIR`, where FILE is the one just issued and DIR is empty"
                ));
            }
        }
        Ok(status::SUCCESS)
    }
}
