//! Parallel jobs. The attempt of one holds nothing itself: it has a [`Gang`] of members, each an
//! attempt of its own to the books and to its worker. Verbs act on the whole, and spread from
//! there.

mod depart;
mod place;
mod resize;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::event::EventKind;
use xce_model::job::{Ending, Layout, MemberInfo, Outcome, Roster};
use xce_model::schedule::{Change, ElasticBounds};
use xce_model::units::Size;
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Assignment, Membership, Order};

pub use self::resize::check_generation;
use super::{Attempt, State};

/// The member that runs the command of a job that is not elastic.
pub const FIRST_MEMBER: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gang {
    layout: Layout,
    /// All that hold resources, by id, which is oldest first.
    members: BTreeMap<u32, Member>,
    last_member: u32,
    /// Those of them that are not leaving.
    roster: Arc<Roster>,
    /// The latest to have ended.
    departed: VecDeque<MemberInfo>,
    /// The members that an elastic job is to have, as room allows.
    target: u32,
    replaced: u32,
    /// A member has exited with 0, so the others are about to: it neither grows nor shrinks.
    is_finishing: bool,
    shortfall: Option<Shortfall>,
    /// How it will have ended once its members are gone, and on which host that was decided.
    verdict: Option<(String, Outcome)>,
    cpu_time: Duration,
    peak_mem: Size,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub attempt: Attempt,
    pub slots: u32,
    /// These three are as they were when it joined.
    rank: u32,
    size: u32,
    generation: u32,
    /// How long the job had run by then, which its own time limit is shorter by.
    late: Duration,
    is_leaving: bool,
}

/// What took an elastic job below its least size.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Shortfall {
    host: String,
    ending: Ending,
    /// Until when it waits for newcomers. The wait begins once the leavers have gone.
    until: Option<Timestamp>,
}

impl Gang {
    pub fn member(&self, id: u32) -> Option<&Member> {
        self.members.get(&id)
    }

    pub(super) fn member_mut(&mut self, id: u32) -> Option<&mut Member> {
        self.members.get_mut(&id)
    }

    pub fn roster(&self) -> &Arc<Roster> {
        &self.roster
    }

    pub fn members(&self, whole: AttemptId) -> impl Iterator<Item = (AttemptId, &Member)> {
        self.members.iter().map(move |(&member, it)| (AttemptId { member, ..whole }, it))
    }

    /// The present members and the latest past ones, in the order in which they joined.
    pub fn member_infos(&self) -> Vec<MemberInfo> {
        let present = self.members.iter().map(|(&id, member)| member.info(id));
        let mut all: Vec<_> = self.departed.iter().cloned().chain(present).collect();
        all.sort_by_key(|member| member.id);
        all
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    fn size(&self) -> u32 {
        self.staying().count() as u32
    }

    fn staying(&self) -> impl DoubleEndedIterator<Item = (u32, &Member)> {
        self.members.iter().filter(|(_, it)| !it.is_leaving).map(|(&id, it)| (id, it))
    }

    fn least(&self) -> u32 {
        self.layout.range().map_or(0, |(min, _)| min)
    }
}

impl Member {
    fn info(&self, id: u32) -> MemberInfo {
        let Self { attempt, slots, rank, generation, .. } = self;
        let mut gpus = attempt.grant.devices.clone();
        gpus.dedup();
        let (host, exit, reason) = (attempt.host.clone(), None, None);
        MemberInfo {
            id,
            host,
            rank: *rank,
            generation: *generation,
            slots: *slots,
            gpus,
            exit,
            reason,
            cpus: attempt.grant.need.cpus,
            started_at: attempt.since,
            run_time: None,
        }
    }
}

impl Attempt {
    /// The parts of it that workers have: its members, or else itself.
    pub fn parts(&self, id: AttemptId) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        let members = self.gang.iter().flat_map(move |gang| gang.members(id));
        let members = members.map(|(id, member)| (id, &member.attempt));
        members.chain(self.gang.is_none().then_some((id, self)))
    }

    /// The member of its roster with this id, and its number of slots.
    pub fn part(&self, member: u32) -> Option<(&Attempt, u32)> {
        match &self.gang {
            Some(gang) => gang.member(member).map(|member| (&member.attempt, member.slots)),
            None => (member == 0).then_some((self, 1)),
        }
    }

    /// How long it has run, without its pauses.
    fn elapsed(&self, now: Timestamp) -> Duration {
        self.pause.map_or(now, |pause| pause.since).since(self.since + self.paused_for)
    }

    /// Whether it has been decided that it ends.
    pub fn is_ending(&self) -> bool {
        self.stop_cause().is_some() || self.gang.as_ref().is_some_and(|gang| gang.verdict.is_some())
    }

    /// How it may change now, if it is elastic.
    pub(super) fn bounds(&self) -> Option<ElasticBounds> {
        let gang = self.gang.as_ref().filter(|gang| gang.layout.is_elastic())?;
        let is_fixed = self.is_ending() || gang.is_finishing;
        let unless = |barred: bool, count: u32| if barred { 0 } else { count };
        // Leavers count, so that they are gone before anyone starts in their place.
        let room = gang.target.saturating_sub(gang.members.len() as u32);
        Some(ElasticBounds {
            shape: self.shape.clone(),
            missing: gang.least().saturating_sub(gang.size()),
            is_owed: gang.shortfall.is_some(),
            room: unless(is_fixed || self.pause.is_some(), room),
            surplus: unless(is_fixed, gang.size().saturating_sub(gang.least())),
        })
    }

    /// When time alone will end it: for want of members, or at its limit while it has none.
    pub(super) fn gang_deadline(&self) -> Option<Timestamp> {
        let gang = self.gang.as_ref().filter(|_| !self.is_ending() && self.pause.is_none())?;
        let limit = self.shape.time_limit.filter(|_| gang.members.is_empty());
        let limit = limit.map(|limit| self.since + self.paused_for + limit);
        limit.into_iter().chain(gang.shortfall.as_ref().and_then(|short| short.until)).min()
    }
}

impl State {
    fn gang(&self, id: AttemptId) -> Option<&Gang> {
        self.attempt(id.whole())?.gang.as_deref()
    }

    fn gang_mut(&mut self, id: AttemptId) -> &mut Gang {
        let attempt = self.edit(id.job).progress_mut().attempts.get_mut(&id.index);
        attempt.and_then(|it| it.gang.as_deref_mut()).expect("the caller has looked the gang up")
    }

    /// The members of the attempt, if it is the whole of a parallel job.
    pub(super) fn member_ids(&self, id: AttemptId) -> Vec<AttemptId> {
        let gang = self.attempt(id).and_then(|attempt| attempt.gang.as_ref());
        gang.into_iter().flat_map(|gang| gang.members(id)).map(|(id, _)| id).collect()
    }

    /// The members of a running attempt. An ordinary job is its own.
    pub fn roster(&self, attempt: &Attempt) -> Arc<Roster> {
        attempt.gang.as_ref().map_or_else(
            || Arc::new(Roster { generation: 0, members: vec![self.listing(0, &attempt.host, 1)] }),
            |gang| gang.roster.clone(),
        )
    }

    fn listing(&self, id: u32, host: &str, slots: u32) -> xce_model::job::Member {
        use xce_model::job::Member;
        let label =
            self.allocations.host(host).and_then(|it| it.offer.labels.get(Member::ADDRESS_LABEL));
        Member { id, host: host.into(), address: label.map_or(host, |label| label).into(), slots }
    }

    pub(super) fn grant(&self, id: AttemptId) -> Option<Assignment> {
        let membership = |gang: &Gang| {
            let &Member { slots, rank, size, generation, .. } = gang.member(id.member)?;
            let runs_command = gang.layout.is_elastic() || id.member == FIRST_MEMBER;
            let roster = gang.roster.clone();
            let tasks = || roster.members.iter().map(|member| member.slots).sum();
            let size = if gang.layout.is_elastic() { size } else { tasks() };
            Some(Box::new(Membership { slots, runs_command, rank, size, generation, roster }))
        };
        let membership = id.is_member().then(|| self.gang(id).and_then(membership)).flatten();
        Some(Assignment { membership, ..self.attempt(id)?.grant() })
    }

    /// Makes the members that stay the next generation, tells all of the old ones, and starts the
    /// `newcomers`.
    fn announce(&mut self, whole: AttemptId, newcomers: &[AttemptId]) {
        let Some(gang) = self.gang(whole) else { return };
        let listed = gang.staying().map(|(id, it)| self.listing(id, &it.attempt.host, it.slots));
        let (members, is_first) =
            (Vec::from_iter(listed), gang.last_member == newcomers.len() as u32);
        let size = members.len() as u32;

        let job = self.edit(whole.job);
        let counter = &mut job.progress_mut().notes.entry(whole.index).or_default().generations;
        let generation = std::mem::replace(counter, *counter + 1);
        let (reference, roster) =
            (job.reference(whole.index), Arc::new(Roster { generation, members }));
        let gang = self.gang_mut(whole);
        gang.roster = roster.clone();
        let mut old = BTreeMap::<String, Vec<AttemptId>>::new();
        for (&id, member) in &mut gang.members {
            let attempt = AttemptId { member: id, ..whole };
            match roster.rank_of(id).filter(|_| newcomers.contains(&attempt)) {
                Some(rank) => {
                    (member.rank, member.size, member.generation) = (rank, size, generation)
                }
                None => old.entry(member.attempt.host.clone()).or_default().push(attempt),
            }
        }

        for (host, attempts) in old {
            self.order(&host, Order::Roster { attempts, roster: roster.clone() });
        }
        let hosts = roster.members.iter().skip(size as usize - newcomers.len()).map(|it| &it.host);
        let mut starts = BTreeMap::<_, Vec<_>>::new();
        hosts.zip(newcomers).for_each(|(host, &id)| starts.entry(host).or_default().push(id));
        starts.into_iter().for_each(|(host, ids)| self.order_start(host, &ids));
        self.note_hosts(whole);
        if !is_first {
            let kept = size - newcomers.len() as u32;
            self.event(EventKind::Resized { job: reference, generation, size, kept });
        }
    }

    /// Keeps the hosts that a single job's row shows once it has ended.
    pub(super) fn note_hosts(&mut self, whole: AttemptId) {
        let hosts =
            self.gang(whole).filter(|gang| !gang.is_finishing).map(|gang| gang.roster.hosts());
        let hosts = hosts.into_iter().flatten().map(|(host, _)| host.to_owned());
        let hosts: Vec<_> = hosts.take(super::view::GANG_HOSTS_LISTED).collect();
        if !hosts.is_empty() && !self.stored.jobs[&whole.job].results.is_array() {
            self.edit(whole.job).progress_mut().hosts = hosts;
        }
    }

    /// After a reconnect.
    pub(super) fn repeat_roster(&mut self, id: AttemptId, host: &str) {
        if let Some(gang) = self.gang(id).filter(|gang| gang.layout.is_elastic()) {
            self.order(host, Order::Roster { attempts: vec![id], roster: gang.roster.clone() });
        }
    }

    /// Gives each member what is left of the job's new time limit.
    pub(super) fn limit_members(&mut self, whole: AttemptId, limit: Duration) {
        let members = self.gang(whole).into_iter().flat_map(|gang| gang.members(whole));
        for (id, late) in members.map(|(id, member)| (id, member.late)).collect::<Vec<_>>() {
            self.set_time_limit(id, limit.saturating_sub(late));
        }
    }

    fn publish_bounds(&mut self, attempt: AttemptId) {
        let bounds = self.attempt(attempt).and_then(Attempt::bounds);
        self.publish(Change::ElasticBounds { attempt, bounds });
    }
}
