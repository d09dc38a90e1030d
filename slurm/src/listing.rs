//! The jobs that `squeue`, `sacct`, `scancel` and `scontrol` are about, in Slurm's terms.

use std::cell::OnceCell;

use anyhow::Result;
use xce_model::fault::FaultKind;
use xce_model::hostlist;
use xce_model::job::{JobDetail, JobInfo, JobSpec, JobState};
use xce_model::{IndexSet, Invalid, JobRef, Timestamp, indexes, invalid};
use xce_protocol::message::Filter;
use xceclient::{Client, Error};

use crate::flags::Flags;
use crate::values;

/// Slurm's name for each state, and its code. The last few never occur, but can be asked for.
const STATES: [(&str, &str); 15] = [
    ("PENDING", "PD"),
    ("RUNNING", "R"),
    ("SUSPENDED", "S"),
    ("COMPLETED", "CD"),
    ("CANCELLED", "CA"),
    ("FAILED", "F"),
    ("TIMEOUT", "TO"),
    ("OUT_OF_MEMORY", "OOM"),
    ("NODE_FAIL", "NF"),
    ("COMPLETING", "CG"),
    ("CONFIGURING", "CF"),
    ("PREEMPTED", "PR"),
    ("REQUEUED", "RQ"),
    ("BOOT_FAIL", "BF"),
    ("DEADLINE", "DL"),
];

/// A job, an element, or an array's waiting elements together.
pub struct JobRow<'a> {
    pub job: JobInfo,
    pub elements: Option<IndexSet>,
    client: &'a Client,
    /// The job's details, which are fetched only for the fields that need them.
    detail: OnceCell<Option<JobDetail>>,
}

impl JobRow<'_> {
    pub fn detail(&self) -> Option<&JobDetail> {
        self.detail.get_or_init(|| self.client.job(self.job.reference()).wait().ok()).as_ref()
    }

    pub fn expected_start(&self) -> Option<Timestamp> {
        let why = self.is_waiting().then(|| self.client.why(self.job.reference()))?;
        why.wait().ok()?.1.expected_start
    }

    /// The job's request, which only its owner and administrators may see.
    pub fn spec(&self) -> Option<&JobSpec> {
        self.detail()?.spec.as_ref()
    }

    /// The row's indexes and throttle, as they stand between the brackets of `12_[4-9%2]`.
    pub fn indexes(&self) -> Option<String> {
        let Some(elements) = &self.elements else {
            return self.job.index.map(|index| index.to_string());
        };
        let throttle = self.spec().and_then(|spec| spec.options.array()?.throttle);
        let throttle = throttle.map(|most| format!("%{most}")).unwrap_or_default();
        Some(indexes::format(elements, usize::MAX) + &throttle)
    }

    pub fn id(&self) -> String {
        match (self.indexes(), &self.elements) {
            (Some(indexes), Some(_)) => format!("{}_[{indexes}]", self.job.id),
            _ => self.job.reference().to_string(),
        }
    }

    pub fn code(&self) -> &str {
        self.job.reason.as_ref().map_or("", |reason| &reason.code)
    }

    /// Slurm's name for the row's state, and its short code.
    pub fn state(&self) -> (&'static str, &'static str) {
        STATES[match (self.job.state, self.code()) {
            (JobState::Pending | JobState::Held, _) => 0,
            (JobState::Running, _) => 1,
            (JobState::Suspended, _) => 2,
            (JobState::Done, _) => 3,
            (JobState::Cancelled, _) => 4,
            (JobState::Failed, "time_limit") => 6,
            (JobState::Failed, "out_of_memory") => 7,
            (JobState::Failed, "host_lost") => 8,
            (JobState::Failed, _) => 5,
        }]
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.job.state, JobState::Pending | JobState::Held)
    }
}

/// Which jobs a command is about. `None` is a filter that was not given, and matches every job.
///
/// An empty list matches no job, so that `scancel --name "$unset"` cancels nothing.
#[derive(Default)]
pub struct Selection {
    pub jobs: Option<Vec<JobRef>>,
    pub users: Option<Vec<String>>,
    pub names: Option<Vec<String>>,
    pub queues: Option<Vec<String>>,
    pub accounts: Option<Vec<String>>,
    pub hosts: Option<Vec<String>>,
    /// The states, by Slurm's names.
    pub states: Option<Vec<&'static str>>,
    pub includes_history: bool,
}

pub fn live_states() -> Vec<&'static str> {
    STATES[..3].iter().map(|(name, _)| *name).collect()
}

fn state_named(text: &str) -> Result<&'static str, Invalid> {
    let is_it = |(name, code): &&(&str, &str)| {
        text.eq_ignore_ascii_case(name) || text.eq_ignore_ascii_case(code)
    };
    STATES
        .iter()
        .find(is_it)
        .map(|(name, _)| *name)
        .ok_or_else(|| invalid!("Invalid job state specified: {text}"))
}

impl Selection {
    /// Reads the filters, which all of the commands name alike.
    pub fn from(flags: &Flags, client: &Client) -> Result<Self> {
        let is_any = |states: &Vec<String>| states.iter().any(|it| it.eq_ignore_ascii_case("all"));
        let states = flags.filter("states").filter(|states| !is_any(states));
        let mut users = flags.filter("user");
        if flags.has("me") && !users.as_ref().is_some_and(Vec::is_empty) {
            users.get_or_insert_default().push(client.greeting().wait()?.name);
        }
        Ok(Self {
            jobs: flags.filter("jobs").as_deref().map(values::all_job_ids).transpose()?,
            users,
            names: flags.filter("name"),
            queues: flags.filter("partition"),
            accounts: flags.filter("account"),
            hosts: flags.read("nodelist", hostlist::expand)?,
            states: states
                .map(|states| states.iter().map(|it| state_named(it)).collect())
                .transpose()?,
            includes_history: false,
        })
    }

    fn matches(&self, row: &JobRow) -> bool {
        let holds = |list: &[String], value: &[u8]| list.iter().any(|it| it.as_bytes() == value);
        let (job, account) = (&row.job, || row.spec()?.options.account());
        self.users.as_ref().is_none_or(|users| users.contains(&job.user))
            && self.names.as_ref().is_none_or(|names| holds(names, &job.name))
            && self.queues.as_ref().is_none_or(|queues| queues.contains(&job.queue))
            && self.states.as_ref().is_none_or(|states| states.contains(&row.state().0))
            && self.hosts.as_ref().is_none_or(|hosts| {
                !row.is_waiting() && job.hosts.iter().any(|it| hosts.contains(it))
            })
            && self
                .accounts
                .as_ref()
                .is_none_or(|accounts| account().is_some_and(|it| holds(accounts, it)))
    }

    /// The matching rows, in the order of their ids. An id that is unknown gives no row.
    pub fn rows<'a>(&self, client: &'a Client, joins_elements: bool) -> Result<Vec<JobRow<'a>>> {
        // The controller can filter by a single value. Longer lists are matched here.
        let only =
            |list: &Option<Vec<String>>| list.as_ref().filter(|it| it.len() == 1)?.first().cloned();
        let (user, queue, name) =
            (only(&self.users), only(&self.queues), only(&self.names).map(Into::into));
        let is_live = self
            .states
            .as_ref()
            .is_some_and(|states| states.iter().all(|it| live_states().contains(it)));
        let states =
            JobState::ALL.into_iter().filter(|state| is_live && !state.has_ended()).collect();
        let filter = Filter {
            user,
            queue,
            name,
            states,
            all: self.includes_history,
            elements: true,
            ..Filter::default()
        };
        let mut named = self.jobs.clone().unwrap_or_default();
        named.sort();
        let mut filters: Vec<_> = (named.chunk_by(|one, next| one.job == next.job))
            .map(|jobs| Filter { jobs: jobs.into(), ..filter.clone() })
            .collect();
        if self.jobs.is_none() {
            filters.push(filter);
        }

        let joins_elements = joins_elements && named.iter().all(|job| job.index.is_none());
        let mut rows = Vec::<JobRow>::new();
        for page in filters.into_iter().flat_map(|filter| client.jobs(filter)) {
            let page = match page {
                Err(Error::Refused(fault)) if fault.kind == FaultKind::NotFound => continue,
                page => page?,
            };
            let each = page.into_iter().map(|job| JobRow {
                job,
                elements: None,
                client,
                detail: OnceCell::new(),
            });
            for row in each.filter(|row| self.matches(row)) {
                add(&mut rows, row, joins_elements);
            }
        }
        Ok(rows)
    }
}

fn add<'a>(rows: &mut Vec<JobRow<'a>>, mut row: JobRow<'a>, joins_elements: bool) {
    // An element that has run before keeps a row of its own, since its times and reason differ.
    let index =
        row.job.index.filter(|_| joins_elements && row.is_waiting() && row.job.attempt == 0);
    let Some(index) = index else { return rows.push(row) };
    let of_array = rows.iter_mut().rev().take_while(|other| other.job.id == row.job.id);
    let alike = of_array
        .filter(|other| other.job.state == row.job.state)
        .find_map(|other| other.elements.as_mut());
    match alike {
        Some(elements) => {
            elements.insert(index);
        }
        None => {
            row.elements = Some(IndexSet::from([index]));
            rows.push(row);
        }
    }
}
