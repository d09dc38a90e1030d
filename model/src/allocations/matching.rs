//! Which hosts a job may use at all, and what it takes on each.

use std::borrow::Cow;

use super::{Allocations, Host};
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
                format!("requires {requirement}, which no host has"),
                Some(("require", Fact::Text(requirement.to_string()))),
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
            Self::Label(requirement) => format!("lack {requirement}"),
            Self::Level => "are too old for its options".into(),
        }
    }
}

impl Allocations {
    /// The shape's request in this host's terms: with its type's cost there, and all of the host's
    /// memory as a number.
    pub fn request_on<'a>(
        &self,
        shape: &'a Shape,
        host: &Host,
    ) -> Result<Cow<'a, ResourceRequest>, Mismatch<'a>> {
        let offer = &host.offer;
        let hosts = self.conf.queue(&shape.queue).map_or(&[][..], |queue| &queue.hosts);
        if !hosts.is_empty() && !self.conf.lists_host(hosts, &host.name) {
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
        let label = |key: &str| match key {
            Requirement::HOST_LABEL => Some(host.name.as_str()),
            _ => offer.labels.get(key).map(String::as_str),
        };
        if let Some(unmet) = shape.requirements.iter().find(|r| !r.is_met_by(label(&r.label))) {
            return Err(Mismatch::Label(unmet));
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
