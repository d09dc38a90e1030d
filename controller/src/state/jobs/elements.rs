//! Where each element of a job stands, held as sets so that a huge array stays small.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;
use xce_model::job::{Counts, Exit, JobState, Reason};
use xce_model::{IndexSet, Timestamp};

use super::end_reason::OUT_OF_MEMORY;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// The element waits for a dependency, its start time, or the delay before a retry.
    Blocked,
    /// The element waits only for resources.
    Ready,
    Held,
    /// The element waits in a worker's prefetch queue for a slot.
    Prefetched,
    Running,
    Suspended,
    Done,
    Failed,
    Cancelled,
}

impl Status {
    pub const ALL: [Self; 9] = [
        Self::Blocked,
        Self::Ready,
        Self::Held,
        Self::Prefetched,
        Self::Running,
        Self::Suspended,
        Self::Done,
        Self::Failed,
        Self::Cancelled,
    ];
    /// The statuses of live elements that no worker has.
    pub const WAITING: [Self; 3] = [Self::Blocked, Self::Ready, Self::Held];
    /// The statuses of live elements that a worker has.
    pub const PLACED: [Self; 3] = [Self::Prefetched, Self::Running, Self::Suspended];
    pub const ENDED: [Self; 3] = [Self::Done, Self::Failed, Self::Cancelled];

    pub fn shown(self) -> JobState {
        match self {
            Self::Blocked | Self::Ready | Self::Prefetched => JobState::Pending,
            Self::Held => JobState::Held,
            Self::Running => JobState::Running,
            Self::Suspended => JobState::Suspended,
            Self::Done => JobState::Done,
            Self::Failed => JobState::Failed,
            Self::Cancelled => JobState::Cancelled,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Statuses {
    /// The status of a job that is not an array, whose only element is 0.
    One(Status),
    Many(Box<ArrayStatuses>),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
struct ArrayStatuses {
    /// The elements, in one set for each status.
    sets: [IndexSet; 9],
    /// The elements that have been given a status since the job was last settled.
    #[serde(skip)]
    changed: IndexSet,
}

/// How an element ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    /// Why the element ended, or `None` for a plain success.
    pub reason: Option<Reason>,
    pub exit: Option<Exit>,
    pub post_exec: Option<Exit>,
    /// When the element ended. It is set only if there was no attempt, since history then has no
    /// row with the time.
    pub at: Option<Timestamp>,
}

impl Completion {
    pub fn explained(&self) -> Reason {
        self.reason.clone().unwrap_or_else(|| Reason::new("exit", Exit::Code(0).to_string()))
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.reason.as_ref().is_some_and(|reason| reason.code == OUT_OF_MEMORY)
    }

    /// Compares exits and reason codes but not texts, which may differ by a path. History keeps
    /// each attempt's own text.
    fn is_like(&self, other: &Self) -> bool {
        let codes =
            [self, other].map(|completion| completion.reason.as_ref().map(|reason| &reason.code));
        (self.exit, self.post_exec, codes[0]) == (other.exit, other.post_exec, codes[1])
    }
}

/// Each element's status and, once the element has ended, how it ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ElementResults {
    statuses: Statuses,
    completions: ThinVec<(Completion, IndexSet)>,
}

impl ElementResults {
    /// With this many completions, elements that never ran share an earlier one's time, which keeps
    /// look-ups short.
    const MOST_TIMED_COMPLETIONS: usize = 64;

    pub fn new(array: Option<&IndexSet>, status: Status) -> Self {
        let statuses = array.map_or(Statuses::One(status), |indexes| {
            let mut array = Box::<ArrayStatuses>::default();
            array.sets[status as usize] = indexes.clone();
            Statuses::Many(array)
        });
        Self { statuses, completions: ThinVec::new() }
    }

    pub fn is_array(&self) -> bool {
        matches!(self.statuses, Statuses::Many(_))
    }

    pub fn status(&self, index: u32) -> Option<Status> {
        match &self.statuses {
            Statuses::One(status) => (index == 0).then_some(*status),
            Statuses::Many(array) => {
                Status::ALL.into_iter().find(|&s| array.sets[s as usize].contains(index))
            }
        }
    }

    pub fn count(&self, status: Status) -> u64 {
        match &self.statuses {
            Statuses::One(only) => u64::from(*only == status),
            Statuses::Many(array) => array.sets[status as usize].len(),
        }
    }

    pub fn with(&self, status: Status) -> Cow<'_, IndexSet> {
        match &self.statuses {
            Statuses::One(only) => Cow::Owned((*only == status).then_some(0).into_iter().collect()),
            Statuses::Many(array) => Cow::Borrowed(&array.sets[status as usize]),
        }
    }

    pub fn with_any(&self, statuses: impl IntoIterator<Item = Status>) -> IndexSet {
        let mut statuses = statuses.into_iter();
        match &self.statuses {
            Statuses::One(only) if statuses.any(|status| status == *only) => IndexSet::from([0]),
            Statuses::One(_) => IndexSet::new(),
            Statuses::Many(array) => {
                statuses.fold(IndexSet::new(), |all, status| all | &array.sets[status as usize])
            }
        }
    }

    /// The elements that show as one of `states`, or all of them if it is empty.
    pub fn shown_as(&self, states: &[JobState]) -> IndexSet {
        let wanted = |status: &Status| states.is_empty() || states.contains(&status.shown());
        self.with_any(Status::ALL.into_iter().filter(wanted))
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for status in Status::ALL {
            counts[status.shown()] += self.count(status);
        }
        counts
    }

    pub fn has_ended(&self) -> bool {
        let counts = self.counts();
        counts.ended() == counts.total()
    }

    pub fn set(&mut self, indexes: &IndexSet, status: Status) {
        match &mut self.statuses {
            _ if indexes.is_empty() => {}
            Statuses::One(only) => *only = status,
            Statuses::Many(array) => {
                let ArrayStatuses { sets, changed } = &mut **array;
                *changed |= indexes;
                for set in sets.iter_mut() {
                    *set -= indexes;
                }
                sets[status as usize] |= indexes;
                sets[status as usize].optimize();
            }
        }
    }

    pub fn set_one(&mut self, index: u32, status: Status) {
        match &mut self.statuses {
            Statuses::One(only) => *only = status,
            Statuses::Many(array) => {
                let ArrayStatuses { sets, changed } = &mut **array;
                changed.insert(index);
                for set in sets.iter_mut() {
                    if set.remove(index) {
                        break;
                    }
                }
                sets[status as usize].insert(index);
            }
        }
    }

    /// The elements of an array that have been given a status since the last call.
    pub fn take_changed(&mut self) -> IndexSet {
        match &mut self.statuses {
            Statuses::One(_) => IndexSet::new(),
            Statuses::Many(array) => std::mem::take(&mut array.changed),
        }
    }

    /// The set of elements that ended in this way, for the caller to add to.
    pub fn ended_with(&mut self, completion: &Completion) -> &mut IndexSet {
        let exact = self.completions.len() < Self::MOST_TIMED_COMPLETIONS;
        let same =
            |known: &Completion| known.is_like(completion) && (known.at == completion.at || !exact);
        let known = self.completions.iter().rposition(|(known, _)| same(known));
        let position = known.unwrap_or_else(|| {
            self.completions.reserve_exact(1);
            self.completions.push((completion.clone(), IndexSet::new()));
            self.completions.len() - 1
        });
        &mut self.completions[position].1
    }

    pub fn forget_completions(&mut self, indexes: &IndexSet) {
        self.completions.retain_mut(|(_, elements)| {
            *elements -= indexes;
            !elements.is_empty()
        });
    }

    pub fn completions(&self) -> impl Iterator<Item = &(Completion, IndexSet)> {
        self.completions.iter()
    }

    pub fn completion(&self, index: u32) -> Option<&Completion> {
        self.completions()
            .find(|(_, elements)| elements.contains(index))
            .map(|(completion, _)| completion)
    }
}
