//! `xcectl members` and `xcectl resize`.

use clap::Args;
use xce_cli::format::joined;
use xce_cli::table::Table;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::fault::FaultKind;
use xce_model::job::{MemberInfo, Roster};
use xce_model::text::suggestion;
use xce_model::{Invalid, JobRef, invalid, json};
use xce_protocol::message::Resize;
use xceclient::{Client, Error, calling_job, calling_member};

#[derive(Args)]
#[command(after_help = examples!("members", "members 12 --json", "members --watch"))]
pub struct Members {
    /// A running job [default: the one that runs this]
    id: Option<JobRef>,
    /// Prints a line for each new generation, `NUMBER HOST:SLOTS...`, until the job ends
    #[arg(short, long)]
    watch: bool,
}

#[derive(Args)]
#[command(after_help = examples!("resize 12 4", "resize 12 --remove 2,3 --generation 5", "resize 12 4 --remove node7"))]
pub struct ResizeCommand {
    /// An elastic job
    id: JobRef,
    /// The members that it is to have, as room allows [default: those that stay]
    #[arg(value_name = "N", required_unless_present = "remove")]
    size: Option<u32>,
    /// Members that must leave, by rank or by host, such as 2,n[7-8],@group. If more must, they are the youngest
    #[arg(long, value_name = "MEMBER")]
    remove: Vec<String>,
    /// Fails unless the job is in this generation
    #[arg(long, value_name = "N")]
    generation: Option<u32>,
}

/// The job that was named, or else the one that this process is part of.
pub fn named_or_own(job: Option<JobRef>, how_to_name: &str) -> Result<JobRef, Invalid> {
    let outside =
        |_| invalid!("this is not inside a job; submit one that runs it, or {how_to_name}");
    job.map_or_else(|| calling_job().map_err(outside), Ok)
}

fn present_roster(client: &Client, job: JobRef) -> anyhow::Result<Roster> {
    client.members(job, None).wait()?.ok_or_else(|| anyhow::anyhow!("job {job} has ended"))
}

impl Members {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let job = named_or_own(self.id, "give a running job's id")?;
        let (client, own) = (global.patient_client()?, calling_member(job));
        if !self.watch {
            let roster = present_roster(&client, job)?;
            match global.json {
                true => print::object(&json::GenerationView::new(&roster, own)),
                false => print::bytes(roster.host_lines(":")),
            }?;
            return Ok(status::SUCCESS);
        }
        let mut next = 0;
        loop {
            let roster = match client.members(job, Some(next)).wait() {
                Ok(Some(roster)) => roster,
                Ok(None) => return Ok(status::SUCCESS),
                // The job keeps running while the controller is away, so the watch must keep trying
                // too.
                Err(error)
                    if next > 0
                        && (matches!(error, Error::Unreachable(_))
                            || error.is(FaultKind::Again)) =>
                {
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            next = roster.generation.saturating_add(1);
            let hosts = roster.hosts().into_iter().map(|(host, slots)| format!(" {host}:{slots}"));
            match global.json {
                true => print::line(json::compact(&json::GenerationView::new(&roster, own))),
                false => print::line(format_args!("{}{}", roster.generation, joined(hosts, ""))),
            }?;
        }
    }
}

impl ResizeCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let Self { id, size, remove: names, mut generation } = self;
        let (client, mut remove, mut keeps_none) = (global.client()?, Vec::new(), false);
        if !names.is_empty() {
            let roster = present_roster(&client, id)?;
            // The ranks are looked up only in the generation that the user named. In any other, the
            // controller refuses the request.
            let is_present = *generation.get_or_insert(roster.generation) == roster.generation;
            let own = Vec::from_iter(roster.members.iter().map(|member| member.host.as_str()));
            let names = if is_present {
                client.conf().wait()?.select_hosts(&names, &own)?
            } else {
                Vec::new()
            };
            for name in &names {
                remove.extend(
                    ranks_named(&roster, name).map_err(|why| anyhow::anyhow!("job {id} {why}"))?,
                );
            }
            keeps_none = (0..roster.members.len() as u32).all(|rank| remove.contains(&rank));
        }
        client.resize(id, Resize { size, remove, generation })?;
        if keeps_none {
            print::note(format_args!(
                "warning: no member of job {id} stays, so the new ones start from its files alone"
            ));
        }
        Ok(status::SUCCESS)
    }
}

fn ranks_named(roster: &Roster, name: &str) -> Result<Vec<u32>, String> {
    let on_host = (0..).zip(&roster.members).filter(|(_, member)| member.host == name);
    let ranks: Vec<_> =
        name.parse().map_or_else(|_| on_host.map(|(rank, _)| rank).collect(), |rank| vec![rank]);
    let near = || suggestion(name, roster.members.iter().map(|member| member.host.as_str()));
    if ranks.is_empty() { Err(format!("has no member on {name:?}{}", near())) } else { Ok(ranks) }
}

/// Prints the table of members in `xcectl show`: each member as it joined, and how it left.
pub fn print_history(members: &[MemberInfo]) -> anyhow::Result<()> {
    let mut table = Table::new(["MEMBER", "HOST", "GENERATION", "RANK", "SLOTS", "GPUS", "RESULT"]);
    for MemberInfo { id, host, generation, rank, slots, gpus, reason, .. } in members {
        let [id, generation, rank, slots] = [id, generation, rank, slots].map(u32::to_string);
        let result = reason.as_ref().map_or("has not ended", |reason| &reason.text).into();
        table.push([id, host.clone(), generation, rank, slots, gpus.join(","), result]);
    }
    table.print()
}
