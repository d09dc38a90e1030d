//! `xcectl logs`.

use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::fault::FaultKind;
use xce_model::job::paths::Destination;
use xce_model::job::{JobDetail, Layout};
use xce_model::{JobRef, invalid};
use xce_protocol::message::{Filter, Stream};
use xceclient::{Client, JobLog, member_output};

#[derive(Args)]
#[command(after_help = examples!("logs 12", "logs -f 12_7", "logs --stderr 12"))]
pub struct Logs {
    /// A job or an element. A whole array gives its elements' output in order
    id: JobRef,
    /// Goes on until the job has ended
    #[arg(short, long)]
    follow: bool,
    /// Standard error instead of standard output
    #[arg(long)]
    stderr: bool,
    /// Of an elastic job, only the members that joined with this rank [default: all, in turn]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
}

impl Logs {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let client = global.client()?;
        let job = client.job(self.id).wait()?;
        if job.info.counts.is_some() {
            return self.print_array(&client);
        }
        self.mention_merging(&job);
        self.print(&client, &job)?;
        if job.info.attempt == 0 && !self.follow {
            let verb = if job.info.state.has_ended() { "never started" } else { "has not started" };
            print::note(format_args!("job {} {verb}, so it has no output", self.id));
        }
        Ok(status::SUCCESS)
    }

    fn print_array(&self, client: &Client) -> CommandResult {
        let filter = Filter { jobs: vec![self.id], elements: true, ..Filter::default() };
        let (mut is_first, mut is_complete) = (true, true);
        for page in client.jobs(filter) {
            for element in page?.iter().filter(|element| self.follow || element.attempt > 0) {
                let job = client.job(element.reference()).wait()?;
                if std::mem::take(&mut is_first) {
                    self.mention_merging(&job);
                }
                match self.print(client, &job) {
                    Err(error) if is_host_away(&error) => {
                        print::note(error);
                        is_complete = false;
                    }
                    printed => printed?,
                }
                if self.shares_a_file(&job) {
                    return self.finish_shared(client, &job, is_complete);
                }
            }
        }
        if is_first {
            print::note(format_args!("no element of job {} has started", self.id));
        }
        Ok(status::of(is_complete))
    }

    /// Ends the listing of an array whose elements share one file, since reading it for each
    /// element would repeat it.
    fn finish_shared(
        &self,
        client: &Client,
        first: &JobDetail,
        is_complete: bool,
    ) -> CommandResult {
        let array = client.job(self.id).wait()?.info;
        if !array.state.has_ended() || array.hosts.len() > 1 {
            let (id, element) = (self.id, first.info.reference());
            print::note(format_args!(
                "the elements of job {id} share one file; this is what {element} sees of it so far"
            ));
        }
        Ok(status::of(is_complete))
    }

    fn print(&self, client: &Client, job: &JobDetail) -> anyhow::Result<()> {
        // Such a job may never have opened its file, which then holds another job's output.
        if let Some(reason) = job.info.reason.as_ref().filter(|_| has_ended_unstarted(job)) {
            print::note(format_args!(
                "job {} never started: {}",
                job.info.reference(),
                reason.text
            ));
            return Ok(());
        }
        let stream = if self.stderr { Stream::Stderr } else { Stream::Stdout };
        let layout = job.spec.as_ref().and_then(|spec| Layout::of(&spec.options).ok()?);
        match layout.is_some_and(Layout::is_elastic) {
            true => self.print_members(client, job.clone(), stream),
            false if self.rank.is_some() => {
                Err(invalid!("--rank is for elastic jobs, whose members each have a log").into())
            }
            false => print_log(client.log(job, stream, self.follow)?),
        }
    }

    /// Prints the logs of the latest attempt's members, in the order in which they joined.
    fn print_members(
        &self,
        client: &Client,
        mut job: JobDetail,
        stream: Stream,
    ) -> anyhow::Result<()> {
        let (id, mut last, mut generation, mut files) =
            (job.info.reference(), (0, 0), 0, Vec::new());
        loop {
            let members = job.attempts.last().map_or(&[][..], |attempt| &attempt.members);
            for member in members {
                if (job.info.attempt, member.id) <= last {
                    continue;
                }
                last = (job.info.attempt, member.id);
                // Members may share one file, which is then printed once.
                let file = (member.host.clone(), member_output(&job, member));
                if self.rank.is_none_or(|rank| rank == member.rank) && !files.contains(&file) {
                    print::note(format_args!(
                        "rank {} of generation {}, on {}:",
                        member.rank, member.generation, member.host
                    ));
                    print_log(client.log(&job, stream, self.follow)?.of_member(&job, member))?;
                    files.push(file);
                }
            }
            if !self.follow || job.info.state.has_ended() {
                let unseen = self.rank.filter(|_| files.is_empty());
                return unseen
                    .map_or(Ok(()), |rank| Err(anyhow::anyhow!("no member has had rank {rank}")));
            }
            generation =
                client.members(id, Some(generation)).wait()?.map_or(0, |it| it.generation + 1);
            job = client.job(id).wait()?;
        }
    }

    fn mention_merging(&self, job: &JobDetail) {
        if self.stderr && matches!(job.output, Some([_, Destination::WithStdout])) {
            print::note(
                "this job's stderr goes with its stdout; submit with --stderr to part them",
            );
        }
    }

    fn shares_a_file(&self, job: &JobDetail) -> bool {
        let Some([stdout, stderr]) = &job.output else { return false };
        let read = if self.stderr && *stderr != Destination::WithStdout { stderr } else { stdout };
        matches!(read, Destination::File { shared: true, .. })
    }
}

/// Whether the job has had attempts, and has ended although none of them ran anything.
fn has_ended_unstarted(job: &JobDetail) -> bool {
    let outcomes = job.attempts.iter().filter_map(|attempt| attempt.outcome.as_ref());
    let unstarted = outcomes.filter(|outcome| outcome.is_unstarted()).count();
    job.info.state.has_ended() && unstarted > 0 && unstarted == job.info.attempt as usize
}

fn print_log(mut log: JobLog) -> anyhow::Result<()> {
    while let Some(chunk) = log.next_chunk()? {
        print::bytes(chunk)?;
    }
    Ok(())
}

fn is_host_away(error: &anyhow::Error) -> bool {
    error.downcast_ref::<xceclient::Error>().is_some_and(|error| error.is(FaultKind::HostAway))
}
