//! Changes in how commands are applied.
//!
//! Every controller must reach the same state from the same log, whatever its release, and an old
//! log must mean what it meant when it was written. So a changed rule holds only from the entry on
//! at which the cluster reaches the rule's level.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// A requeued job waits again for those of its dependencies that are live.
    RequeueWaitsForDependencies,
    /// The waiting dependants of an ended job that is requeued wait for it again.
    DependantsWaitAgain,
    /// A job that is not frozen without a lease fails with its host, even if it was being requeued,
    /// and cannot be requeued while it may still run there.
    LostHostOverrulesRequeue,
    /// An update holds each element's own options to the queue's limits.
    UpdateChecksElements,
    /// The copies of an array's indexes that its dependencies need are limited.
    DependenciesAreLimited,
    /// A job ends when its last attempt did, however late that is reported.
    EndIsTheLastAttempts,
    /// A host that an administrator has drained stays closed when its worker comes back.
    DrainOutlastsTheWorker,
    /// An element that was held while prefetched stays held if its host is lost.
    HoldOutlastsTheHost,
    /// An owner can keep a job suspended only for as long as its queue's `max_time`.
    SuspensionIsLimited,
    /// A job's credential ends with the one that submitted the job.
    JobsKnowTheirIssuers,
    /// Peaks of memory are kept, and a job that asked for no memory runs again with a claim.
    MemoryIsSized,
    /// A job that hosts keep handing back lets other jobs go first for a while.
    HandedBackJobsPause,
    /// Fair share counts more than CPUs.
    FairShareWeighsAllResources,
    /// A parallel job keeps its hosts and its place through a host's failure, and a checkpoint
    /// forgives its earlier lost hosts.
    RestartsAreQuick,
    /// A host is held to account for being the first of a parallel job to fail.
    FirstFailuresAreTraced,
    /// The times of faults are kept, for goodput.
    GoodputIsCounted,
    /// A host group that leaves the file stays for the jobs and reservations that name it.
    HostGroupsOutlastTheFile,
}

impl Rule {
    pub fn level(self) -> u16 {
        match self {
            Self::RequeueWaitsForDependencies
            | Self::DependantsWaitAgain
            | Self::LostHostOverrulesRequeue
            | Self::UpdateChecksElements
            | Self::DependenciesAreLimited
            | Self::EndIsTheLastAttempts
            | Self::DrainOutlastsTheWorker
            | Self::HoldOutlastsTheHost
            | Self::SuspensionIsLimited
            | Self::JobsKnowTheirIssuers
            | Self::HandedBackJobsPause
            | Self::MemoryIsSized
            | Self::FirstFailuresAreTraced
            | Self::GoodputIsCounted
            | Self::HostGroupsOutlastTheFile
            | Self::RestartsAreQuick
            | Self::FairShareWeighsAllResources => 2,
        }
    }
}
