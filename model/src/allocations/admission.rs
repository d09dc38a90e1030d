//! Whether tasks may start on a host now.

use std::borrow::Cow;

use super::{Allocations, Holder, Host, HostId};
use crate::account::Holding;
use crate::cluster::Reservation;
use crate::resources::{Grant, Resource, ResourceRequest, Used};

use crate::shape::Shape;
use crate::{AttemptId, JobId, Timestamp};

/// Why tasks cannot start on a host now.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum AdmissionRefusal {
    #[error("the host takes no work")]
    HostNotOpen,
    #[error("the job's queue is inactive")]
    QueueInactive,
    #[error("the job would exceed a limit")]
    Limit(Holder),
    #[error("the host is not one that the job may use")]
    Mismatch,
    #[error("the host is reserved before the job would end")]
    Reserved,
    #[error("the host has too little free")]
    NoRoom,
    #[error("the chosen GPUs are not free")]
    GpusTaken,
    #[error("a shared resource is used up")]
    SharedResource,
    #[error("the job is parallel, and its tasks must be placed together")]
    Parallel,
    #[error("the job allows no more tasks on one host")]
    TooManyTasks,
    #[error("the host leaves before the job would end")]
    Leaves,
}

fn require(holds: bool, otherwise: AdmissionRefusal) -> Result<(), AdmissionRefusal> {
    if holds { Ok(()) } else { Err(otherwise) }
}

impl Allocations {
    /// The grant of a new member of `whole` with this many tasks, if all the hard rules allow it on
    /// the host now. Without `gpu_ids`, its GPUs are chosen here.
    pub fn admit(
        &self,
        shape: &Shape,
        whole: AttemptId,
        (id, tasks): (HostId, u32),
        gpu_ids: Option<&[String]>,
        now: Timestamp,
    ) -> Result<Grant, AdmissionRefusal> {
        let grant = self.find_grant(shape, whole, (id, tasks), gpu_ids, now)?;
        if !self.has_limits() {
            return Ok(grant);
        }
        let mut more = Holding::of_member(shape, &grant, &self.hosts[id].offer);
        if self.members_of(whole) == 0 {
            more += &Holding::of_job(shape);
        }
        self.breach(shape, &more, now)
            .map_or(Ok(grant), |breach| Err(AdmissionRefusal::Limit(breach.holder)))
    }

    fn find_grant(
        &self,
        shape: &Shape,
        whole: AttemptId,
        (id, tasks): (HostId, u32),
        gpu_ids: Option<&[String]>,
        now: Timestamp,
    ) -> Result<Grant, AdmissionRefusal> {
        let host = &self.hosts[id];
        require(host.takes_work(), AdmissionRefusal::HostNotOpen)?;
        require(self.is_active(&shape.queue), AdmissionRefusal::QueueInactive)?;
        let request = self.request_on(shape, host).map_err(|_| AdmissionRefusal::Mismatch)?;
        self.check_span(shape, host, now)?;
        require(tasks <= host.tasks_allowed(shape, whole), AdmissionRefusal::TooManyTasks)?;
        let alone = !request.exclusive || host.allocations.is_empty();
        require(alone && tasks <= self.room(&request, host, &host.used), AdmissionRefusal::NoRoom)?;
        let shared =
            self.shared_room(&request, host, &self.shared_used, &self.pools_held_by(whole));
        require(tasks <= shared, AdmissionRefusal::SharedResource)?;
        let Some(gpu_ids) = gpu_ids else {
            return Ok(host.used.next_grant(&*host.offer, &request, tasks));
        };
        let grant = request.grant(tasks, &*host.offer, gpu_ids.into());
        let mut chosen = host.offer.gpus.iter().filter(|gpu| gpu_ids.contains(&gpu.id));
        let will_do = chosen.all(|gpu| request.admits_gpu(gpu));
        require(
            will_do && self.has_room_for(&grant, host, &host.used),
            AdmissionRefusal::GpusTaken,
        )?;
        Ok(grant)
    }

    /// [`Self::admit`] for a new element of an ordinary job.
    pub fn admit_element(
        &self,
        shape: &Shape,
        id: HostId,
        now: Timestamp,
    ) -> Result<Grant, AdmissionRefusal> {
        require(shape.layout.is_none(), AdmissionRefusal::Parallel)?;

        let unstarted = AttemptId { job: JobId(0), index: 0, number: 0, member: 0 };
        self.admit(shape, unstarted, (id, 1), None, now)
    }

    /// The shape's request on the host, if one task could start there now were the cluster idle.
    pub fn could_take<'a>(
        &self,
        shape: &'a Shape,
        host: &Host,
        now: Timestamp,
    ) -> Option<Cow<'a, ResourceRequest>> {
        let open = host.takes_work() && self.check_span(shape, host, now).is_ok();
        self.request_on(shape, host).ok().filter(|it| open && self.fits_when_idle(host, it))
    }

    pub fn fits_when_idle(&self, host: &Host, request: &ResourceRequest) -> bool {
        self.shortage(&Used::default(), host, request).is_none()
            && self.shared_shortage(&[], host, request).is_none()
    }

    /// How many tasks would fit on the host if `used` were in use there.
    pub fn room(&self, request: &ResourceRequest, host: &Host, used: &Used) -> u32 {
        used.room(&*host.offer, request, |name| !self.is_shared(name))
    }

    /// What the host would lack for one task if `used` were in use there.
    pub fn shortage<'a>(
        &self,
        used: &Used,
        host: &Host,
        request: &'a ResourceRequest,
    ) -> Option<Resource<'a>> {
        used.shortage(&*host.offer, request, |name| !self.is_shared(name))
    }

    /// Whether the grant would fit on the host if `used` were in use there.
    pub fn has_room_for(&self, grant: &Grant, host: &Host, used: &Used) -> bool {
        used.has_room_for(&*host.offer, grant, |name| !self.is_shared(name))
    }

    /// Checks that the host is neither reserved nor gone between an element's `start` and its time
    /// limit.
    pub fn check_span(
        &self,
        shape: &Shape,
        host: &Host,
        start: Timestamp,
    ) -> Result<(), AdmissionRefusal> {
        require(
            self.reservation_against(shape, host, start).is_none(),
            AdmissionRefusal::Reserved,
        )?;
        require(host.leaves_before_end(shape, start).is_none(), AdmissionRefusal::Leaves)
    }

    /// A reservation of the host for others that an element starting at `start` would run into.
    pub fn reservation_against(
        &self,
        shape: &Shape,
        host: &Host,
        start: Timestamp,
    ) -> Option<&Reservation> {
        let end = shape.time_limit.map_or(Timestamp::NEVER, |limit| start + limit);
        self.reservations.iter().find(|reserved| {
            reserved.start < end
                && start < reserved.end
                && self.conf.lists_host(&reserved.hosts, &host.name)
                && !self.conf.lists_user(&reserved.users, &shape.user)
        })
    }

    /// Whether elements may wait on the host to take over each other's slots. Nothing checks such
    /// a takeover when it happens, so it is allowed only where no check could fail.
    pub fn allows_prefetch(&self, shape: &Shape, host: &Host, now: Timestamp) -> bool {
        let request = &shape.request;
        let needs_only_cpus_and_memory = request.per_task.disk.0 == 0
            && request.gpu_share().0 == 0
            && request.names().next().is_none();
        let reserved = |reserved: &Reservation| self.conf.lists_host(&reserved.hosts, &host.name);
        needs_only_cpus_and_memory
            && (shape.requeueable && !request.exclusive && shape.task_type.is_none())
            && shape.layout.is_none()
            && host.takes_work()
            && self.is_active(&shape.queue)
            && (!self.has_limits() || self.limits_allow_takeover(shape, now))
            && !self.reservations.iter().any(reserved)
            && (shape.time_limit.is_none() || host.offer.leaves_at.is_none())
            && host.allocations.values().all(|other| !other.activity.is_preempted())
            && self.request_on(shape, host).is_ok_and(|it| self.fits_when_idle(host, &it))
    }
}
