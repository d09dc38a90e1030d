//! Which hosts a job may use at all, and what it takes on each.

use std::borrow::Cow;

use super::{Allocations, Host};
use crate::cluster::ClusterConf;
use crate::gpu::GpuFilter;
use crate::host::Offer;
use crate::job::{Explanation, Fact, Reason, Requirement};
use crate::resources::{ResourceRequest, Resources};
use crate::shape::Shape;

/// Why a host could never take a shape, however idle it were, in the order of the checks.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch<'a> {
    /// The job's queue does not use the host.
    Queue,
    /// The host's worker runs another user's jobs only.
    User,
    /// The host does not serve the shape's type, or serves nothing but types.
    Type,
    Label(&'a Requirement),
    /// The host lacks the label of the level within which the job must stay.
    Domain(&'a str),
    /// With all their threads, the job's cores are more CPUs than its queue allows.
    Threads,
    /// None of the host's GPUs will do, whether it is in service or not.
    Gpu(&'a GpuFilter),
    /// The host's worker is too old to read the job's options.
    Level,
}

impl Mismatch<'_> {
    /// Why the job waits, when no host gets past this check.
    pub fn explain(&self, shape: &Shape) -> Explanation {
        let Shape { user, queue, level, .. } = shape;
        let (code, text, fact) = match (self, &shape.task_type) {
            (Self::Queue, _) => (
                "no_host_in_queue",
                format!("is in queue {queue}, which has none of the cluster's hosts"),
                Some(("queue", Fact::Text(queue.clone()))),
            ),
            (Self::User, _) => (
                "no_host_for_user",
                match user.as_str() {
                    "root" => "needs a worker that runs as root".into(),
                    _ => format!("needs a worker that runs as root or as {user}"),
                },
                Some(("user", Fact::Text(user.clone()))),
            ),
            (Self::Type, Some(name)) => (
                "no_host_for_type",
                format!("needs a host that serves the type {name}"),
                Some(("type", Fact::Text(name.clone()))),
            ),
            (Self::Type, None) => (
                "no_host_for_type",
                "has no --type, and the hosts are kept for theirs".into(),
                None,
            ),
            (Self::Label(requirement), _) => (
                "no_host_with_label",
                format!("requires {}, which no host has", requirement.abridged()),
                Some(("require", Fact::Text(requirement.abridged()))),
            ),
            (Self::Domain(level), _) => (
                "no_host_with_label",
                format!("must stay within one {level}, and no host has that label"),
                Some(("within", Fact::Text(level.to_string()))),
            ),
            (Self::Threads, _) => (
                "too_large",
                format!("takes whole cores, whose threads are more CPUs than queue {queue} allows"),
                None,
            ),
            (Self::Gpu(filter), _) => (
                "no_host_with_gpu",
                format!("needs a GPU {filter}, which no host has; `xcectl gpus` lists them"),
                None,
            ),
            (Self::Level, _) => (
                "no_host_with_level",
                format!("has an option that needs a worker of level {level}; upgrade a worker"),
                Some(("level", Fact::Number((*level).into()))),
            ),
        };
        let facts = Vec::from_iter(fact.map(|(name, fact)| (name.into(), fact)));
        Explanation { facts, ..Reason::new(code, text).into() }
    }

    /// What is wrong with a group of such hosts, in words that follow "they".
    pub fn describe_hosts(&self) -> String {
        match self {
            Self::Queue => "are not among the queue's hosts".into(),
            Self::User => "are not for this user".into(),
            Self::Type => "do not serve its type".into(),
            Self::Label(requirement) => format!("lack {}", requirement.abridged()),
            Self::Domain(level) => format!("lack the label {level}"),
            Self::Threads => "have too many threads for its queue".into(),
            Self::Gpu(filter) => format!("have no GPU {filter}"),
            Self::Level => "are too old for its options".into(),
        }
    }
}

impl Offer {
    /// The value of a label on the host that makes this offer.
    fn label<'a>(&'a self, key: &str, host: &'a str) -> Option<&'a str> {
        match key {
            Requirement::HOST_LABEL => Some(host),
            _ => self.labels.get(key).map(String::as_str),
        }
    }
}

impl ClusterConf {
    /// Whether the host with this name and offer meets a job's `--require`.
    pub fn host_meets(&self, wanted: &Requirement, host: &str, offer: &Offer) -> bool {
        match wanted.label.as_str() {
            Requirement::HOST_LABEL => self.lists_host(&wanted.values, host) != wanted.negated,
            _ => wanted.is_met_among(|key| offer.label(key, host)),
        }
    }
}

impl Allocations {
    /// The shape's request in this host's terms: with its type's cost there, its cores as CPUs, its
    /// GPU memory as a share, and all of the host's memory as a number.
    pub fn request_on<'a>(
        &self,
        shape: &'a Shape,
        host: &Host,
    ) -> Result<Cow<'a, ResourceRequest>, Mismatch<'a>> {
        let offer = &host.offer;
        if !self.conf.queue_uses(&shape.queue, &host.name) {
            return Err(Mismatch::Queue);
        }
        if offer.only_user.as_ref().is_some_and(|user| *user != shape.user) {
            return Err(Mismatch::User);
        }
        let mut request = Cow::Borrowed(&shape.request);
        match &shape.task_type {
            None if offer.types_only => return Err(Mismatch::Type),
            None => {}
            Some(name) => {
                let cost = offer.types.get(name).ok_or(Mismatch::Type)?;
                let per_task = &mut request.to_mut().per_task;
                per_task.cpus = 0;
                *per_task += &Resources::from(cost);
            }
        }

        let is_met = |wanted: &Requirement| self.conf.host_meets(wanted, &host.name, offer);
        if let Some(unmet) = shape.requirements.iter().find(|wanted| !is_met(wanted)) {
            return Err(Mismatch::Label(unmet));
        }
        if let Some(level) = &shape.within
            && offer.label(level, &host.name).is_none()
        {
            return Err(Mismatch::Domain(level));
        }
        if request.whole_cores && offer.threads_per_core > 1 {
            let cpus = request.per_task.cpus.saturating_mul(offer.threads_per_core);
            let queue = self.conf.queue(&shape.queue);
            let most = queue.and_then(|queue| queue.max_cpus).unwrap_or(u32::MAX);
            if cpus.saturating_mul(shape.tasks().most_tasks()) > most {
                return Err(Mismatch::Threads);
            }
            request.to_mut().per_task.cpus = cpus;
        }
        if let Some(filter) = &shape.request.gpu_filter {
            if filter.sizes_the_share {
                request.to_mut().per_task.gpus = filter.share_among(offer.gpus.iter());
            }
            if !offer.gpus.iter().any(|gpu| request.admits_gpu(gpu)) {
                return Err(Mismatch::Gpu(filter));
            }
        }
        if shape.level > offer.level {
            return Err(Mismatch::Level);
        }
        if request.per_host.mem == ResourceRequest::ALL_MEMORY {
            request.to_mut().per_host.mem = offer.mem;
        }
        Ok(request)
    }
}
