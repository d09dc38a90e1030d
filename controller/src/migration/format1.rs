//! The types of stored format 1 that differ from today's, and what each becomes.
//!
//! Format 1 is untagged. A type that has only grown since is read as itself, from its level 1
//! fields, and so needs no copy here.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::cluster::{ClusterConf, Reservation, ResourceConf};
use xce_model::host::Offer;
use xce_model::job::{
    Environment, JobSpec, JobState, Layout, MemberInfo, Outcome, Requirement, Roster,
};
use xce_model::resources::{GpuShare, Grant, ResourceRequest, Resources};
use xce_model::scheduler_interface::Decision;
use xce_model::shape::Shape;
use xce_model::units::{Gpus, Size};
use xce_model::{AttemptId, IndexSet, JobId, JobRef, Timestamp};
use xce_protocol::codec::{self, level::FIRST_LEVEL};
use xce_protocol::message::{
    HostControl, Incarnation, JobVerb, QueueControl, Report, RequestKey, StepId, WorkerJoin,
};

use crate::state::{
    Actor, Attempt, Conclusion, ControlCommand, Digest, ElementNotes, ElementResults, EvictedJob,
    FromHistory, Gang, HostConnection, HostRecord, Intent, Job, JobProgress, JobVariant, Keys,
    Member, MemberChange, MemberPhase, Pause, ProvisionChange, Provisions, QueueSwitches,
    RaftMembers, Shortfall, Snapshot, StepAllocation, Trust, TrustChange, UnmetDependency,
    UserRecord,
};

#[derive(Deserialize)]
pub struct SnapshotV1 {
    now: Timestamp,
    epoch: u64,
    last_job: JobId,
    last_event: u64,
    last_connection: u64,
    last_ticket: u64,
    members: RaftMembers,
    conf: ClusterConf,
    file_digest: Option<Digest>,
    resources_in_file: Vec<ResourceConf>,
    switches: BTreeMap<String, QueueSwitches>,
    reservations: Vec<Reservation>,
    hosts: BTreeMap<String, HostRecord>,
    jobs: Vec<(JobId, JobV1)>,
    environments: BTreeMap<Digest, (Environment, u64)>,
    keys: Keys,
    users: BTreeMap<String, UserRecord>,
    trust: Trust,
    provisions: Provisions,
    hooked_event: Option<u64>,
}

/// Builds a record of the present format from its fields, in the order of their tags. The parts of
/// the state have private fields, so the migration encodes such a record and decodes the real type.
macro_rules! record {
    ($($field:ident: $value:expr),* $(,)?) => {{
        #[derive(Serialize)]
        struct Fields<$($field),*> { $($field: $field),* }
        Fields { $($field: $value),* }
    }};
}

#[allow(non_camel_case_types, reason = "in `record!`, each field is also the name of its type")]
impl SnapshotV1 {
    pub fn convert(self) -> anyhow::Result<Snapshot> {
        let mut in_file =
            ClusterConf { resources: self.resources_in_file.clone(), ..self.conf.clone() };
        in_file.queues.retain(|queue| self.switches.get(&queue.name).is_none_or(|it| !it.retired));
        let settings = record! {
            conf: self.conf,
            file_digest: self.file_digest.map(|_| Digest::of(&in_file)),
            resources_in_file: self.resources_in_file,
            switches: self.switches,
            reservations: self.reservations,
            hooked_event: self.hooked_event,
        };
        let all_but_jobs = record! {
            now: self.now,
            last_event: self.last_event,
            cluster: record! {
                level: FIRST_LEVEL,
                epoch: self.epoch,
                members: self.members,
                settings: settings,
                trust: self.trust,
                provisions: self.provisions,
            },
            hosts: record! {
                last_connection: self.last_connection,
                last_ticket: self.last_ticket,
                by_name: self.hosts,
            },
            accounts: record! { keys: self.keys, users: self.users },
            jobs: record! { last_id: self.last_job, environments: self.environments },
        };
        let mut snapshot: Snapshot = codec::decode_strict(&codec::encode(&all_but_jobs))?;
        snapshot.jobs.load(self.jobs.into_iter().map(|(_, job)| Arc::new(job.into())));
        Ok(snapshot)
    }
}

#[derive(Deserialize)]
pub struct JobV1 {
    id: JobId,
    user: String,
    spec: Arc<JobSpec>,
    environment: Digest,
    bytes: u32,
    submitted_at: Timestamp,
    ended_at: Option<Timestamp>,
    results: ElementResults,
    waits: Vec<UnmetDependency>,
    progress: Option<Box<ProgressV1>>,
}

impl From<JobV1> for Job {
    fn from(old: JobV1) -> Self {
        // A job counts against its user by its encoded size, as one replayed from the log does.
        let spec = super::sbatch::without_helper(old.spec.clone());
        let sizes = [codec::positional::encode(&old.spec), codec::encode(&spec)];
        let [old_size, new_size] = sizes.map(|bytes| bytes.len() as u32);
        let mut job = Self::new(old.id, &old.user, spec, old.environment, old.submitted_at);
        job.bytes = old.bytes.saturating_add(new_size).saturating_sub(old_size);
        (job.ended_at, job.results, job.waits) = (old.ended_at, old.results, old.waits.into());
        if let Some(progress) = old.progress {
            *job.progress_mut() = (*progress).into();
            let account = job.spec.options.account().cloned();
            job.edit_attempts(|attempt| {
                Arc::make_mut(&mut attempt.shape).account.clone_from(&account)
            });
        }
        job
    }
}

#[derive(Deserialize)]
struct ProgressV1 {
    attempts: BTreeMap<u32, AttemptV1>,
    tried: IndexSet,
    notes: BTreeMap<u32, ElementNotes>,
    delayed: BTreeSet<(Timestamp, u32)>,
    variants: Vec<JobVariant>,
    first_started_at: Option<Timestamp>,
    hosts: Vec<String>,
    highest_attempt: u32,
    run_time_estimate: Option<Duration>,
    spooled: u64,
    frozen: bool,
    steps: BTreeMap<(u32, u32), StepV1>,
}

/// A step's key, its sharing, and for each member its id, its host and its slots.
type StepV1 = (u128, SharingV1, Vec<(u32, String, Vec<u32>)>);

#[derive(Deserialize)]
#[allow(dead_code, reason = "it is only read past")]
enum SharingV1 {
    Own,
    Overlap,
    Launcher,
    Part(u16),
}

impl From<ProgressV1> for JobProgress {
    fn from(old: ProgressV1) -> Self {
        let step = |(id, (key, ..)): (_, StepV1)| {
            (id, StepAllocation { key, members: Vec::new(), record: None })
        };
        Self {
            attempts: old
                .attempts
                .into_iter()
                .map(|(index, it)| (index, Arc::<Attempt>::new(it.into())))
                .collect(),
            last_end: None,
            paused_until: None,
            held_when_back: Default::default(),
            auto_mem: Default::default(),
            tried: old.tried,
            notes: old.notes,
            delayed: old.delayed.into_iter().collect(),
            variants: old.variants.into(),
            first_started_at: old.first_started_at,
            hosts: old.hosts,
            highest_attempt: old.highest_attempt,
            run_time_estimate: old.run_time_estimate,
            spooled: old.spooled,
            frozen: old.frozen,
            steps: old.steps.into_iter().map(step).collect(),
        }
    }
}

/// A whole attempt, or one member of a parallel job.
#[derive(Deserialize)]
struct AttemptV1 {
    number: u32,
    host: String,
    shape: ShapeV1,
    resources: Resources,
    gpu_ids: Vec<String>,
    phase: MemberPhase,
    since: Timestamp,
    intent: Option<Intent>,
    pause: Option<Pause>,
    paused_for: Duration,
    gang: Option<Box<GangV1>>,
}

#[derive(Deserialize)]
struct GangV1 {
    layout: Layout,
    members: BTreeMap<u32, MemberV1>,
    last_member: u32,
    roster: Arc<Roster>,
    departed: VecDeque<MemberInfo>,
    target: u32,
    replaced: u32,
    is_finishing: bool,
    shortfall: Option<Shortfall>,
    conclusion: Option<(String, Outcome)>,
    cpu_time: Duration,
    peak_mem: Size,
}

#[derive(Deserialize)]
struct MemberV1 {
    attempt: AttemptV1,
    tasks: u32,
    rank: u32,
    size: u32,
    generation: u32,
    late: Duration,
    is_leaving: bool,
}

impl AttemptV1 {
    /// Converts an ordinary job's attempt to its single member. Format 1 counted a share of a GPU
    /// once in `resources`, however many tasks had one.
    fn as_member(&self) -> Member {
        let share = Gpus(self.resources.gpus.share());
        let gpus = Vec::from_iter(self.gpu_ids.iter().map(|id| GpuShare { id: id.clone(), share }));
        let resources =
            Resources { gpus: Gpus(share.0 * gpus.len() as u32), ..self.resources.clone() };
        Member {
            id: 0,
            host: self.host.clone(),
            tasks: 1,
            grant: Grant { resources, gpus },
            phase: self.phase,
            since: self.since,
            stop_cause: if let Some(Intent::Stop(cause)) = self.intent {
                Some(cause)
            } else {
                None
            },
            paused_for: self.paused_for,
            late: Duration::ZERO,
            is_leaving: false,
            rank: 0,
            size: 0,
            generation: 0,
            is_unadopted: false,
            is_quiet: false,
            deadline: None,
        }
    }
}

impl From<AttemptV1> for Attempt {
    fn from(old: AttemptV1) -> Self {
        let only_member = old.as_member();
        let mut attempt = Self::new(old.number, Arc::new(old.shape.into()), old.host, old.since);
        attempt.has_started = old.phase == MemberPhase::Started;
        (attempt.intent, attempt.pause, attempt.paused_for) =
            (old.intent, old.pause, old.paused_for);
        let Some(gang) = old.gang else {
            attempt.granted = only_member.grant.clone();
            attempt.members.push(Box::new(only_member));
            return attempt;
        };
        attempt.granted.resources = old.resources;
        for (id, MemberV1 { attempt: part, tasks, rank, size, generation, late, is_leaving }) in
            gang.members
        {
            let member = part.as_member();
            attempt.members.push(Box::new(Member {
                id,
                tasks,
                rank,
                size,
                generation,
                late,
                is_leaving,
                ..member
            }));
        }
        attempt.conclusion =
            gang.conclusion.map(|(host, outcome)| Conclusion { host, outcome }.into());
        (attempt.cpu_time, attempt.peak_mem) = (gang.cpu_time, gang.peak_mem);
        attempt.gang = Some(Box::new(Gang {
            layout: gang.layout,
            last_member: gang.last_member,
            roster: gang.roster,
            departed: gang.departed,
            target: gang.target,
            replaced: gang.replaced,
            failed_tasks: Vec::new(),
            is_finishing: gang.is_finishing,
            shortfall: gang.shortfall,
        }));
        attempt
    }
}

#[derive(Deserialize)]
struct ShapeV1 {
    user: String,
    queue: String,
    priority: i32,
    per_task: Resources,
    task_type: Option<String>,
    requirements: Vec<Requirement>,
    exclusive: bool,
    time_limit: Option<Duration>,
    avoid: Option<String>,
    requeueable: bool,
    layout: Option<Layout>,
}

impl From<ShapeV1> for Shape {
    fn from(old: ShapeV1) -> Self {
        let (per_task, exclusive) = (old.per_task, old.exclusive);
        Self {
            user: old.user,
            queue: old.queue,
            priority: old.priority,
            request: ResourceRequest { per_task, exclusive, ..ResourceRequest::default() },
            task_type: old.task_type,
            requirements: old.requirements,
            time_limit: old.time_limit,
            avoid: old.avoid,
            requeueable: old.requeueable,
            layout: old.layout,
            ..Self::default()
        }
    }
}

#[derive(Deserialize)]
pub struct RecordV1 {
    pub at: Timestamp,
    pub command: CommandV1,
}

#[derive(Deserialize)]
pub enum CommandV1 {
    Lead { name: String },
    Configure(Box<ClusterConf>),
    Tick,
    Evict { count: u32 },
    ExpireKeys { sessions_before: Timestamp, named_before: Timestamp },
    Submit(SubmitV1),
    Control(ControlV1),
    Decide(Vec<Decision>),
    Join(WorkerJoinV1),
    Reports { from: HostConnection, reports: Vec<Report> },
    Offer { from: HostConnection, offer: Offer },
    Disconnected(HostConnection),
    Lost(HostConnection),
    Hosts(HostControl),
    Queue(QueueControl),
    SetResource { name: String, host_group: Option<String>, count: u64 },
    ReserveSet(NewStepV1),
    FinishSets(Vec<StepId>),
    Member(MemberChange),
    Trust(TrustChange),
    Deed { by: String, action: String, command: Option<Box<CommandV1>> },
    Provision(ProvisionChange),
    Hooked { event: u64 },
}

#[derive(Deserialize)]
pub struct WorkerJoinV1 {
    name: String,
    session: u128,
    incarnation: Incarnation,
    offer: Offer,
    attempts: Vec<AttemptId>,
    draining: bool,
    unhealthy: Option<String>,
    release: String,
}

/// A migrated cluster is at level 1 when its workers list their unadopted attempts, so that list is
/// a field of level 1 although format 1 lacks it.
impl From<WorkerJoinV1> for WorkerJoin {
    fn from(old: WorkerJoinV1) -> Self {
        Self {
            name: old.name,
            session: old.session,
            incarnation: old.incarnation,
            offer: old.offer,
            attempts: old.attempts,
            draining: old.draining,
            unhealthy: old.unhealthy,
            release: old.release,
            unadopted: Vec::new(),
            sequence: 0,
        }
    }
}

#[derive(Deserialize)]
pub struct SubmitV1 {
    pub user: String,
    pub key: RequestKey,
    pub environment_id: Digest,
    pub environment: Arc<Environment>,
    pub jobs: Vec<Arc<JobSpec>>,
    pub from_history: FromHistoryV1,
    /// Each host, with the number of elements or tasks that start there at once.
    pub hosts: Vec<(String, u32)>,
    pub unamended: BTreeMap<u32, Digest>,
}

#[derive(Deserialize)]
pub struct ControlV1 {
    actor: Actor,
    key: Option<RequestKey>,
    verb: JobVerb,
    jobs: Vec<JobRef>,
    only_states: Vec<JobState>,
    from_history: FromHistoryV1,
}

impl From<ControlV1> for ControlCommand {
    fn from(ControlV1 { actor, key, verb, jobs, only_states, from_history }: ControlV1) -> Self {
        Self {
            reviews: Default::default(),
            affiliation: Default::default(),
            actor,
            key,
            verb,
            jobs,
            only_states,
            from_history: from_history.into(),
        }
    }
}

#[derive(Deserialize)]
pub struct FromHistoryV1 {
    jobs: BTreeMap<JobId, Option<EvictedJob>>,
    revived: BTreeMap<JobId, JobV1>,
    environments: BTreeMap<Digest, Arc<Environment>>,
}

impl From<FromHistoryV1> for FromHistory {
    fn from(FromHistoryV1 { jobs, revived, environments }: FromHistoryV1) -> Self {
        let revived = revived.into_iter().map(|(id, job)| (id, Arc::new(job.into()))).collect();
        Self { jobs, revived, environments }
    }
}

#[derive(Deserialize)]
pub struct NewStepV1 {
    pub job: JobRef,
    pub key: u128,
    _tasks_nodes_and_tasks_per_node: [Option<u32>; 3],
    _hosts: Vec<String>,
    _sharing: SharingV1,
    _generation: Option<u32>,
    _now: bool,
}
